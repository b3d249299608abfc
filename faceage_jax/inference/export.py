"""Exports a trained model as one ONNX or StableHLO file, which is written only if it agrees with JAX."""

import dataclasses
import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath

from faceage_jax.distribution import Estimate
from faceage_jax.errors import UserError
from faceage_jax.faces.align import resize
from faceage_jax.io import files
from faceage_jax.models import target
from faceage_jax.models.interface import Compute
from faceage_jax.models.model import Images
from faceage_jax.models.weights import model_with
from faceage_jax.stored.model_folder import SavedModel

TOLERANCE_YEARS = 0.01
_TOLERANCE_PROBABILITY = 1e-3
_IN_YEARS = ("age", "low", "high")
_LARGEST_BYTES = 2 << 30  # The limit of both formats.
# The metadata of an export: a line of JSON after binary data in StableHLO, and a protobuf entry in ONNX.
_METADATA = re.compile(
    rb'\0\n\{"outputs": \["age", "probabilities"|\n\x07outputs\x12.\["age", "probabilities"', re.DOTALL
)

Function = Callable[[Any], Sequence[Any]]  # uint8 images to the outputs.


def output_names(model: SavedModel) -> list[str]:
    return ["age", "probabilities", *([] if model.architecture.scale.groups else ["low", "high", "p_at_least"])]


def export(model: SavedModel, kind: str, out: epath.Path) -> float:
    """Writes the model to `out`, and returns its largest difference from JAX in years."""

    def estimate(arrays: Any, images: Images) -> Estimate:
        network = model_with(model.architecture, Compute(), arrays)
        return model.correction(network.predict(images).estimate, model.architecture.scale)

    def outputs(images: Images) -> tuple[Any, ...]:
        raw = estimate(arrays, images)
        return *raw, *_calibrated(model, raw)

    if out.exists() and not _is_replaceable(out):
        raise UserError(f"{out} exists and is not an earlier export. Remove it, or give --out another name.")
    arrays = jax.device_put(model.arrays)
    with jax.default_matmul_precision("highest"):  # By default, accelerators round more than the tolerance.
        content, reloaded = _WRITERS[kind](outputs, model)
        images = _probe_images(model.architecture.res)
        # Two batch sizes check that the size is not fixed.
        got = [np.concatenate(parts) for parts in zip(reloaded(images[:1]), reloaded(images[1:]), strict=True)]
        # The expected intervals start from the file's own distribution, because a quantile magnifies rounding errors.
        expected = *jax.device_get(target.jit(estimate)(arrays, images)), *_calibrated(model, Estimate(*got[:2]))
    gaps = np.array([np.abs(ours - theirs).max() for ours, theirs in zip(got, expected, strict=True)])
    in_years = np.isin(output_names(model), _IN_YEARS)
    years, probability = float(gaps[in_years].max()), float(gaps[~in_years].max())
    if not (years <= TOLERANCE_YEARS and probability <= _TOLERANCE_PROBABILITY):
        raise UserError(
            f"The {kind} model differs from JAX by {years:.3g} years and {probability:.3g} in a probability, so "
            "nothing was written. Try the other format, or the package versions in constraints.txt."
        )
    files.write_atomically(out, content)
    return years


def _is_replaceable(path: epath.Path) -> bool:
    """Tells whether a file is an earlier export, or empty."""
    small_file = os.path.isfile(path) and os.path.getsize(path) < _LARGEST_BYTES
    if path.is_dir() or not (small_file or files.is_bucket(path)):
        return False
    content = path.read_bytes()
    return not content or bool(_METADATA.search(content[-(1 << 20) :]))


def _calibrated(model: SavedModel, estimate: Estimate) -> tuple[Any, ...]:
    """Returns the interval, and P(age >= t) for each t of the range."""
    scale, calibration = model.architecture.scale, model.calibration
    if scale.groups:
        return ()
    return *calibration.interval(estimate, scale), calibration.at_least_each(estimate, scale)


def _metadata(model: SavedModel) -> dict[str, Any]:
    scale, run = model.architecture.scale, model.record["run"]
    inherited = f"The model inherits the terms of its data ({run['dataset']}) and initial weights ({run['init']})."
    return {
        "outputs": output_names(model),
        "res": model.architecture.res,
        "alignment": dataclasses.asdict(model.alignment),
        "ages": None if scale.groups else [scale.first, scale.last],
        "groups": model.groups,
        "calibrated": all(model.calibration.at(age).calibrated for age in scale.bins),
        "terms": model.card() or " ".join([*model.terms, inherited]),
    }


def _stablehlo(function: Function, model: SavedModel) -> tuple[bytes, Function]:
    res = model.architecture.res
    images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), res, res, 3), np.uint8)
    forms = {"cpu": target.traced_for(function, "cpu"), "default": target.traced_for(function, "portable")}
    on_any_platform = jax.jit(lambda images: jax.lax.platform_dependent(images, **forms))
    content = jax.export.export(on_any_platform, platforms=("cpu", "cuda", "tpu"))(images).serialize()
    # JAX has no field for metadata. Its FlatBuffer is read by offsets from the start, so a last line is harmless.
    content += f"\n{json.dumps(_metadata(model) | {'jax_version': jax.__version__})}\n".encode()
    return bytes(content), jax.export.deserialize(content).call


def _onnx(function: Function, model: SavedModel) -> tuple[bytes, Function]:
    try:
        import jax2onnx
        import onnxruntime
    except ImportError as error:
        raise UserError('ONNX export needs an extra. In the checkout, run: pip install ".[onnx]"') from error
    res = model.architecture.res
    with target.tracing_for("portable"), jax.numpy_rank_promotion("allow"):  # The converter relies on broadcasting.
        graph = jax2onnx.to_onnx(
            function,
            [jax.ShapeDtypeStruct(("batch", res, res, 3), np.uint8)],
            model_name="faceage",
            input_names=["images"],
            output_names=output_names(model),
        )
    for key, value in _metadata(model).items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    content = graph.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda images: session.run(None, {"images": images})


_WRITERS = {"stablehlo": _stablehlo, "onnx": _onnx}


def _probe_images(res: int) -> np.ndarray:
    """Returns random images, from broad blobs to pixel noise."""
    random = np.random.default_rng(0)
    coarse = (random.integers(0, 256, (side, side, 3), np.uint8) for side in (3, 7, 20, res))
    return np.stack([resize(image, res) for image in coarse])
