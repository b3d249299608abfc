"""Reads an exported .onnx file as a whole model, without JAX. The file holds its model folder's metadata as a ZIP."""

import base64
import contextlib
import dataclasses
import io
import json
import os
import zipfile
import zlib
from typing import Any

from faceage_jax.errors import UserError, first_line
from faceage_jax.io import buckets, files
from faceage_jax.runtime import ort
from faceage_jax.runtime.library_call import library_call
from faceage_jax.stored import model_info
from faceage_jax.stored.model_info import ModelInfo

FOLDER_KEY = "model_folder"
NETWORK_OUTPUTS = ("raw_age", "raw_probabilities", "embedding")  # A `ModelOutput`, before any correction.
_EXPORT_AGAIN = "Export the model again, with `faceage export --format=onnx`."


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportedModel(ModelInfo):
    """A model's metadata together with its network in ONNX Runtime."""

    session: Any


def packed(model: ModelInfo) -> str:
    """Returns the model's metadata files as they are stored, in a ZIP in Base64."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in model_info.METADATA_FILES:
            with contextlib.suppress(FileNotFoundError, UserError):  # Reading it back shows whether one was needed.
                archive.writestr(zipfile.ZipInfo(name), model.locate(name).read_bytes(), zipfile.ZIP_DEFLATED)
    return base64.b64encode(buffer.getvalue()).decode()


@library_call()
def load(named: str | os.PathLike[str], threads: int | None = None) -> ExportedModel:
    path = buckets.path(named)
    if not path.exists():
        raise UserError(f"{path} does not exist. Name a file that `faceage export --format=onnx` wrote.")
    try:
        session = ort.session(path.read_bytes() if files.is_bucket(path) else str(path), threads)
    except (UserError, OSError):
        raise
    except Exception as error:  # ONNX Runtime's errors have no common base class.
        raise UserError(f"ONNX Runtime cannot load {path} ({first_line(error)}). {_EXPORT_AGAIN}") from error
    return from_session(session, str(path))


def from_session(session: Any, name: str) -> ExportedModel:
    metadata = session.get_modelmeta().custom_metadata_map
    if FOLDER_KEY not in metadata:
        if {"outputs", "alignment"} <= metadata.keys():
            raise UserError(f"{name} is an older export, which lacks what the checks of faces need. {_EXPORT_AGAIN}")
        raise UserError(f"{name} is not a faceage-jax model. Name a file that `faceage export --format=onnx` wrote.")
    try:
        archive = zipfile.ZipFile(io.BytesIO(base64.b64decode(json.loads(metadata[FOLDER_KEY]))))
        archive.filename = name  # For messages.
        folder: Any = zipfile.Path(archive)
        return ExportedModel(**vars(model_info.read(folder.joinpath)), session=session)
    except (ValueError, TypeError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"The metadata in {name} is damaged ({first_line(error)}). {_EXPORT_AGAIN}") from error
