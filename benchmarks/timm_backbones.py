"""A training or inference step of the same backbones in timm."""

from typing import Any

import timm
import torch
from timing import Step

MODELS = {
    "swin_t": "swin_tiny_patch4_window7_224",
    "swin_b": "swin_base_patch4_window7_224",
    "resnext50": "resnext50_32x4d",
}
VARIANTS = ("eager", "channels-last", "compiled")  # The last is channels-last too.


def peer_step(
    name: str, mode: str, res: int, batch: int, device: str, variant: str, calls: int = 1, mixed: bool = False
) -> Step:
    """Autocast is on for a GPU, and with `mixed` for a CPU too."""
    torch.backends.cudnn.benchmark = True
    sized: dict[str, Any] = {"img_size": res, "drop_path_rate": 0.0} if name.startswith("swin") else {}
    layout = torch.contiguous_format if variant == "eager" else torch.channels_last
    model: Any = timm.create_model(MODELS[name], num_classes=0, **sized)
    model = model.to(device, memory_format=layout).train(mode == "training")
    images = torch.randn(batch, 3, res, res, device=device).contiguous(memory_format=layout)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    forward = torch.compile(model) if variant == "compiled" else model
    autocast = mixed or device == "cuda"

    def step() -> None:
        for _ in range(calls):
            with torch.autocast(device, torch.bfloat16, autocast), torch.set_grad_enabled(model.training):
                pooled = forward(images)
            if model.training:
                pooled.float().square().mean().backward()
                optimiser.step()
                optimiser.zero_grad()
        if device == "cuda":
            torch.cuda.synchronize()

    return step
