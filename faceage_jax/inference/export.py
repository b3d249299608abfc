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

from faceage_jax.distribution import Estimate, ModelOutput
from faceage_jax.errors import UserError
from faceage_jax.faces.align import resize
from faceage_jax.inference import onnx_graph
from faceage_jax.io import files
from faceage_jax.models import target
from faceage_jax.models.interface import Compute
from faceage_jax.models.model import Images
from faceage_jax.models.weights import model_with
from faceage_jax.runtime import ort
from faceage_jax.stored import onnx_file
from faceage_jax.stored.model_folder import SavedModel

TOLERANCE_YEARS = 0.01
_TOLERANCE_PROBABILITY = 1e-3
_IN_YEARS = ("age", "low", "high", "raw_age")
_LARGEST_BYTES = 2 << 30  # The limit of both formats.
# The metadata of an export: a line of JSON after binary data in StableHLO, and a protobuf entry in ONNX.
_METADATA = re.compile(
    rb'\0\n\{"outputs": \["age", "probabilities"|\n\x07outputs\x12.\["age", "probabilities"', re.DOTALL
)

Function = Callable[[Any], Sequence[Any]]  # uint8 images to the outputs.


def output_names(model: SavedModel, kind: str) -> list[str]:
    calibrated = () if model.architecture.scale.groups else ("low", "high", "p_at_least")
    return ["age", "probabilities", *calibrated, *(onnx_file.NETWORK_OUTPUTS if kind == "onnx" else ())]


def export(model: SavedModel, kind: str, out: epath.Path) -> float:
    """Writes the model to `out`, and returns its largest difference from JAX in years."""

    def predict(arrays: Any, images: Images) -> ModelOutput:
        return model_with(model.architecture, Compute(), arrays).predict(images)

    def outputs(output: ModelOutput, spread_from: Estimate | None = None) -> tuple[Any, ...]:
        estimate = model.corrected(output)
        every = *estimate, *_calibrated(model, spread_from or estimate), *output.estimate, output.embedding
        return every[: len(names)]

    if out.exists() and not _is_replaceable(out):
        raise UserError(f"{out} exists and is not an earlier export. Remove it, or give --out another name.")
    arrays, names = jax.device_put(model.arrays), output_names(model, kind)
    with jax.default_matmul_precision("highest"):  # By default, accelerators round more than the tolerance.
        content, reloaded = _WRITERS[kind](lambda images: outputs(predict(arrays, images)), model)
        images = _probe_images(model.architecture.res)
        # Two batch sizes check that the size is not fixed.
        got = [np.concatenate(parts) for parts in zip(reloaded(images[:1]), reloaded(images[1:]), strict=True)]
        # The expected intervals start from the file's own distribution, because a quantile magnifies rounding errors.
        expected = outputs(jax.device_get(target.jit(predict)(arrays, images)), Estimate(*got[:2]))
    gaps = np.array([np.abs(ours - theirs).max() for ours, theirs in zip(got, expected, strict=True)])
    gaps /= np.where(np.equal(names, "embedding"), np.abs(expected[-1]).max(), 1)  # Features have no fixed scale.
    in_years = np.isin(names, _IN_YEARS)
    years, probability = float(gaps[in_years].max()), float(gaps[~in_years].max())
    if not (years <= TOLERANCE_YEARS and probability <= _TOLERANCE_PROBABILITY):
        raise UserError(
            f"The {kind} model differs from JAX by {years:.3g} years and {probability:.3g} in another output, so "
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


def _metadata(model: SavedModel, kind: str) -> dict[str, Any]:
    scale, run = model.architecture.scale, model.record["run"]
    inherited = f"The model inherits the terms of its data ({run['dataset']}) and initial weights ({run['init']})."
    return {
        "outputs": output_names(model, kind),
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
    content += f"\n{json.dumps(_metadata(model, 'stablehlo') | {'jax_version': jax.__version__})}\n".encode()
    return bytes(content), jax.export.deserialize(content).call


def _onnx(function: Function, model: SavedModel) -> tuple[bytes, Function]:
    metadata = {onnx_file.FOLDER_KEY: onnx_file.packed(model)} | _metadata(model, "onnx")
    entries = {key: json.dumps(value) for key, value in metadata.items()}
    content = onnx_graph.convert(function, model.architecture.res, output_names(model, "onnx"), entries)
    session = onnx_file.from_session(ort.session(content), "the export").session
    return content, lambda images: session.run(None, {"images": images})


_WRITERS = {"stablehlo": _stablehlo, "onnx": _onnx}


def _probe_images(res: int) -> np.ndarray:
    """Returns random images, from broad blobs to pixel noise."""
    random = np.random.default_rng(0)
    coarse = (random.integers(0, 256, (side, side, 3), np.uint8) for side in (3, 7, 20, res))
    return np.stack([resize(image, res) for image in coarse])
