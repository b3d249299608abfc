"""Writes and reads aligned faces as JPEGs in ArrayRecord shards, through TFDS."""

import contextlib
import functools
import io
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import array_record  # noqa: F401  TFDS would miss it only after every face is aligned.
import cv2
import numpy as np
import tensorflow_datasets as tfds
from etils import epath

from faceage_jax import errors
from faceage_jax.data.dataset import Damaged
from faceage_jax.errors import Unavailable, UserError
from faceage_jax.faces.decode import Rgb
from faceage_jax.runtime.library_call import shared

FACES_PER_SHARD = 1024  # TFDS holds a whole shard in memory while it writes it.
_JPEG = (cv2.IMWRITE_JPEG_QUALITY, 95, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444)


def encode(face: Rgb) -> bytes:
    return cv2.imencode(".jpg", cv2.cvtColor(face, cv2.COLOR_RGB2BGR), _JPEG)[1].tobytes()


def decode(jpeg: bytes) -> Rgb:
    face = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB)
    assert face is not None  # ArrayRecord has checked the record's hash.
    return face


class AlignedFaces(tfds.core.dataset_builder.ShardBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Aligned faces, in the order of the data set's index.json."""

    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, folder: epath.Path, jpegs: Iterable[bytes], at_most: int) -> None:
        self._jpegs = enumerate(jpegs)
        self._shard_count = math.ceil(at_most / FACES_PER_SHARD)
        super().__init__(data_dir=folder, file_format="array_record")

    def _info(self) -> tfds.core.DatasetInfo:
        features = tfds.features.FeaturesDict({"jpeg": tfds.features.Tensor(shape=(), dtype=np.str_)})
        return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, list[Callable[[], Iterator[Any]]]]:
        return {"faces": [self._next_shard] * self._shard_count}

    def _next_shard(self) -> Iterator[tuple[int, dict[str, bytes]]]:
        return ((index, {"jpeg": jpeg}) for index, jpeg in itertools.islice(self._jpegs, FACES_PER_SHARD))


def write_shards(folder: epath.Path, jpegs: Iterable[bytes], at_most: int) -> None:
    """Writes the faces. `folder` must come from `files.filling`, because TFDS uses its path as a glob pattern."""
    with _quiet_tfds():
        # One more than can come, so that `jpegs` always runs to its end.
        builder = AlignedFaces(folder, jpegs, at_most + 1)
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))


@shared
@contextlib.contextmanager
def _quiet_tfds() -> Iterator[None]:
    """Hides the progress bars and the messages that TFDS prints."""
    with contextlib.ExitStack() as undo:
        if tfds.core.utils.tqdm_utils._active:
            tfds.disable_progress_bar()
            undo.callback(tfds.enable_progress_bar)
        undo.enter_context(contextlib.redirect_stdout(io.StringIO()))
        yield


class FaceSource:
    """Reads a data set's faces by their index, from any thread. Keep the `Dataset`, which locks the shards."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        _open(folder)  # The reader is not kept here, so that this object can be sent to another process.

    def __getitem__(self, index: int) -> Rgb:
        try:
            jpeg = _open(self._folder)[int(index)]["jpeg"]
        except (RuntimeError, OSError, IndexError) as error:
            raise _damaged(self._folder, error) from error
        return decode(jpeg)


@functools.cache
def _open(folder: epath.Path) -> Any:
    try:
        # By folder, never by name: a lookup by name can go to Google Cloud Storage.
        builder = tfds.builder_from_directory(folder / AlignedFaces.name / str(AlignedFaces.VERSION))
        return builder.as_data_source("faces")
    except (TypeError, AttributeError, NameError, ImportError):
        raise
    except Exception as error:  # TFDS passes on whatever its JSON and protobuf parsers raise.
        raise _damaged(folder, error) from error


def _damaged(folder: epath.Path, error: Exception) -> UserError:
    if errors.is_transient(error):
        return Unavailable(f"{folder} could not be read ({errors.first_line(error)}). Run the same command again.")
    return Damaged(folder, error)
