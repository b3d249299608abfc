"""CA-XTree's backbone (Lu et al., 2022) is a ResNeXt with local channel attention in every block."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from flax import nnx

from faceage_jax.errors import UserError
from faceage_jax.io.hub import Published
from faceage_jax.models import target
from faceage_jax.models.backbones import resnext_weights
from faceage_jax.models.interface import (
    Backbone,
    BackboneSpec,
    Compute,
    FeatureMap,
    Features,
    Keys,
    Link,
    NamedArrays,
    Stages,
    follow,
)
from faceage_jax.models.layers.basic import Dense, block_link, channel_means, convolution
from faceage_jax.models.layers.channel_attention import ChannelAttention, adaptive_kernel_size
from faceage_jax.models.layers.grouped_conv import GroupedConv
from faceage_jax.models.layers.norms import BatchNorm
from faceage_jax.models.registry import register

# The stem's width and the blocks in each stage. Stage 1 is twice the stem inside, and four times outside.
SIZES = {"nano": (16, (1, 1, 1)), "base": (64, (3, 4, 6, 3))}
ATTENTION = ("adaptive", "fixed", "off")
_IMAGENET = Published(
    "timm/resnext50_32x4d.a1h_in1k", "b952952a7b3e856b16ebf82fb44d2aa8c502e73ec678976c9e3b970fcd530bd5"
)


@register("resnext")
@dataclasses.dataclass(frozen=True)
class ResNeXtSpec(BackboneSpec):
    size: str
    cardinality: int = 16
    attention: str = "adaptive"
    fixed_kernel: int = 3
    import_scale: float = 1.0  # Multiplies imported kernels; the BatchNorm after each cancels it.
    reopen_last_stage: bool = False  # Starts that stage near the identity. It applies only to ImageNet weights.

    def __post_init__(self) -> None:
        if self.size not in SIZES:
            raise UserError(f"CA-XTree's ResNeXt has no size {self.size!r}. Choose from {', '.join(SIZES)}.")
        inner = 2 * SIZES[self.size][0]
        if self.cardinality < 1 or inner % self.cardinality:
            raise UserError(
                f"model.resnext.cardinality is {self.cardinality}, which does not divide the width {inner}. "
                "Use 8, 16 or 32."
            )
        if self.attention not in ATTENTION:
            raise UserError(f"model.resnext.attention is {self.attention!r}. Choose from {', '.join(ATTENTION)}.")
        if self.import_scale <= 0:
            raise UserError(f"model.resnext.import_scale is {self.import_scale}. Set it above 0.")
        if self.fixed_kernel not in range(1, 32, 2):
            raise UserError(f"model.resnext.fixed_kernel is {self.fixed_kernel}. Use an odd size up to 31.")

    def build(self, res: int, compute: Compute, rngs: nnx.Rngs) -> "ResNeXt":
        return ResNeXt(self, compute, rngs)

    def published(self) -> Published | None:
        return _IMAGENET if self.size == "base" else None

    def convert(self, fresh: NamedArrays, stored: NamedArrays, published: bool) -> NamedArrays:
        gated, reopen = self.attention != "off", self.reopen_last_stage and published
        return resnext_weights.convert(fresh, stored, gated=gated, reopen=reopen, kernel_scale=self.import_scale)


def pointwise(inputs: int, outputs: int, dtype: str, rngs: nnx.Rngs) -> Dense:
    return Dense(inputs, outputs, dtype, rngs, bias=False, std=(2 / inputs) ** 0.5)


class Bottleneck(nnx.Module):
    def __init__(self, spec: ResNeXtSpec, inputs: int, inner: int, stride: int, dtype: str, rngs: nnx.Rngs) -> None:
        outputs = 2 * inner
        self.stride = stride
        self.conv1, self.bn1 = pointwise(inputs, inner, dtype, rngs), BatchNorm(inner)
        self.conv2, self.bn2 = GroupedConv(inner, spec.cardinality, stride, rngs), BatchNorm(inner)
        self.conv3, self.bn3 = pointwise(inner, outputs, dtype, rngs), BatchNorm(outputs)
        size = adaptive_kernel_size(outputs) if spec.attention == "adaptive" else spec.fixed_kernel
        self.attention = None if spec.attention == "off" else ChannelAttention(size)
        self.projects = inputs != outputs
        if self.projects:
            self.shortcut, self.shortcut_bn = pointwise(inputs, outputs, dtype, rngs), BatchNorm(outputs)

    def __call__(self, x: FeatureMap, keys: Keys) -> FeatureMap:
        frozen = keys is None
        y = nnx.relu(self.bn2(self._grouped(_pointwise(self.conv1, x), frozen), frozen))
        y = self.bn3(_pointwise(self.conv3, y), frozen)
        if self.attention is not None:
            y = self.attention(y)
        if self.projects:
            x = self.shortcut_bn(_pointwise(self.shortcut, x, self.stride), frozen)
        return nnx.relu(x + y)

    def _grouped(self, x: FeatureMap, frozen: bool) -> FeatureMap:
        normalise = self.bn1.fitted_to(x, frozen)

        def convolve(x: FeatureMap) -> FeatureMap:
            return self.conv2(nnx.relu(normalise(x)))

        # A CPU's backward pass copies this input into another layout anyway, and would do so early and hold the copy.
        return (jax.checkpoint(convolve) if target.platform() == "cpu" and not frozen else convolve)(x)


class ResNeXt(Backbone):
    def __init__(self, spec: ResNeXtSpec, compute: Compute, rngs: nnx.Rngs) -> None:
        stem, depths = SIZES[spec.size]
        self.remat = compute.remat
        self.conv1 = convolution(3, stem, 7, compute.dtype, rngs, stride=2, bias=False)
        self.bn1 = BatchNorm(stem)
        self.width = stem
        self.stages = nnx.List[nnx.List[Bottleneck]]()
        for stage, depth in enumerate(depths):
            blocks, inner = nnx.List[Bottleneck](), 2 * stem * 2**stage
            for index in range(depth):
                stride = 2 if stage and not index else 1
                blocks.append(Bottleneck(spec, self.width, inner, stride, compute.dtype, rngs))
                self.width = 2 * inner
            self.stages.append(blocks)

    def __call__(self, images: FeatureMap, keys: Keys) -> Features:
        return Features(follow(self.links(), images, keys))

    def links(self) -> list[Link]:
        stem = Link([self.conv1, self.bn1], lambda x, keys: _max_pool(nnx.relu(self.bn1(self.conv1(x), keys is None))))
        blocks = [block_link(block, self.remat) for stage in self.stages for block in stage]
        return [stem, *blocks, Link([], lambda x, keys: channel_means(x))]

    def stages_in_order(self) -> Stages:
        return [[self.conv1, self.bn1], *self.stages]


def _pointwise(layer: Dense, x: FeatureMap, stride: int = 1) -> FeatureMap:
    """Applies a 1x1 convolution, as a matrix product where that is the better form.

    ONNX runtimes fuse BatchNorm and ReLU only into convolutions, and a strided slice before a matrix product aborts
    XLA's GPU compiler.
    """
    if target.platform() == "cpu" or (stride == 1 and target.platform() != "onnx"):
        return layer(x[:, ::stride, ::stride])
    kernel = layer.kernel[...].astype(x.dtype)[None, None]
    return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def _max_pool(x: FeatureMap) -> FeatureMap:
    """Pools 3x3 with stride 2, after a ReLU. On a CPU, slices have a faster gradient than `reduce_window`."""
    side = x.shape[1]
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    if target.platform() == "onnx":
        return nnx.max_pool(x, window_shape=(3, 3), strides=(2, 2))
    x = functools.reduce(jnp.maximum, [x[:, start : start + side : 2] for start in range(3)])
    return functools.reduce(jnp.maximum, [x[:, :, start : start + side : 2] for start in range(3)])
