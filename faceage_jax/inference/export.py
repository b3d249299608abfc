"""A trained model as one file for another runtime, written only once it agrees with JAX."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from etils import epath

from faceage_jax import files
from faceage_jax.errors import UserError
from faceage_jax.faces.align import resize
from faceage_jax.models.interface import Compute
from faceage_jax.models.layers import grouped_conv
from faceage_jax.models.model import Images
from faceage_jax.models.weights import model_with
from faceage_jax.stored.model_folder import SavedModel

TOLERANCE_YEARS = 0.01
_TOLERANCE_PROBABILITY = 1e-3

Function = Callable[[Any], Any]  # uint8 images to (age, probabilities).


def export(model: SavedModel, kind: str, out: epath.Path) -> float:
    """Returns the largest difference from JAX in years."""
    architecture = model.architecture

    def estimate(arrays: Any, images: Images) -> tuple[Any, ...]:
        return tuple(model_with(architecture, Compute(), arrays).estimate(images))

    arrays = jax.device_put(model.arrays)
    with jax.default_matmul_precision("highest"):  # Or accelerators would round more than the tolerance.
        content, reloaded = _WRITERS[kind](lambda images: estimate(arrays, images), architecture.res)
        images = _probe_images(architecture.res)
        ages, probabilities = jax.device_get(jax.jit(estimate)(arrays, images))
        # Two batch sizes, to show that the size is free.
        got = [np.concatenate(parts) for parts in zip(reloaded(images[:1]), reloaded(images[1:]), strict=True)]
    years, chance = float(np.abs(got[0] - ages).max()), float(np.abs(got[1] - probabilities).max())
    if not (years <= TOLERANCE_YEARS and chance <= _TOLERANCE_PROBABILITY):
        raise UserError(
            f"The {kind} model differs from JAX by {years:.3g} years and {chance:.3g} in a probability, so "
            "nothing was written. Try the other format, or the package versions in constraints.txt."
        )
    files.write_atomically(out, content)
    return years


def _stablehlo(function: Function, res: int) -> tuple[bytes, Function]:
    images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), res, res, 3), np.uint8)
    content = jax.export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))(images).serialize()
    return bytes(content), jax.export.deserialize(content).call


def _onnx(function: Function, res: int) -> tuple[bytes, Function]:
    try:
        import jax2onnx
        import onnxruntime
    except ImportError as error:
        raise UserError('ONNX export needs an extra. In the checkout, run: pip install ".[onnx]"') from error
    with grouped_conv.native_only(), jax.numpy_rank_promotion("allow"):  # The converter relies on broadcasting.
        graph = jax2onnx.to_onnx(
            function,
            [jax.ShapeDtypeStruct(("batch", res, res, 3), np.uint8)],
            model_name="faceage",
            input_names=["images"],
            output_names=["age", "probabilities"],
        )
    content = graph.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda images: session.run(None, {"images": images})


_WRITERS = {"stablehlo": _stablehlo, "onnx": _onnx}


def _probe_images(res: int) -> np.ndarray:
    """Random pictures, from broad blobs to pixel noise."""
    random = np.random.default_rng(0)
    coarse = (random.integers(0, 256, (side, side, 3), np.uint8) for side in (3, 7, 20, res))
    return np.stack([resize(image, res) for image in coarse])
