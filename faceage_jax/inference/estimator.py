"""`AgeEstimator` gives ages for the faces in photos and videos. This module imports no JAX."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol, Self

import numpy as np
from jaxtyping import UInt8

from faceage_jax import wording
from faceage_jax.distribution import ModelOutput
from faceage_jax.errors import UserError
from faceage_jax.faces import decode, listing, tracking
from faceage_jax.faces.box import Box
from faceage_jax.faces.crops import FaceCrop, FaceCropper
from faceage_jax.faces.decode import Photo, Rgb, UnreadablePhoto
from faceage_jax.faces.video import Video, frames_of
from faceage_jax.inference import age_fields
from faceage_jax.inference.age_check import Rule
from faceage_jax.inference.age_fields import AtLeast, Thresholds
from faceage_jax.inference.answers import Answers, Explanation, Face, Result, Skipped, Track
from faceage_jax.inference.onnx_backend import OnnxBackend
from faceage_jax.runtime import parallel
from faceage_jax.runtime.library_call import library_call
from faceage_jax.scoring.challenge import FALSE_ACCEPTS
from faceage_jax.stored import model_info, onnx_file
from faceage_jax.stored.model_info import ModelInfo

_BATCH = 16  # `predict_many` collects this many faces before it runs the model.
_loaded_in: set[int] = set()  # Process ids.


class Backend(Protocol):
    """Runs a model's network. Detection, calibration and all checks are the estimator's work."""

    def predict(self, faces: UInt8[np.ndarray, "faces res res 3"]) -> ModelOutput:
        """Returns ages, probabilities and embeddings as NumPy arrays, for one or more aligned faces."""

    def explain(self, face: Rgb) -> Explanation: ...


class AgeEstimator:
    """Estimates the age of each face in a photo or a video. Create one with `AgeEstimator.load()`."""

    @library_call()
    def __init__(
        self,
        model: ModelInfo,
        detector: str | os.PathLike[str] | None = None,
        backend: Backend | None = None,
        *,
        max_faces: float = math.inf,
    ) -> None:
        """A photo with more than `max_faces` detections raises `TooManyFaces`, early in the search."""
        _refuse_after_fork()
        # The detector comes first, so that its failure does not follow a large download of weights.
        self._cropper = FaceCropper(model.alignment, model.res, detector, max_faces)
        if backend is None:
            _loaded_in.add(os.getpid())
            model, backend = _with_backend(model)
        self.model, self._backend = model, backend

    @classmethod
    def load(cls, model: str | os.PathLike[str] = "builtin", *, detector: str | os.PathLike[str] | None = None) -> Self:
        """Loads a built-in model, a workdir, the model folder in it, a Hugging Face repo, or an .onnx file."""
        return cls(read_model(model), detector)

    def predict(
        self,
        photo: Photo,
        *,
        at_least: AtLeast = None,
        age_check: int | None = None,
        false_accepts: float = FALSE_ACCEPTS,
        cropped: bool = False,
        boxes: Iterable[Sequence[float]] | None = None,
        embedding: bool = False,
    ) -> Answers[Face]:
        """Returns the faces that get an age, largest first. The list's `skipped` has the others.

        `photo` is a path, bytes, an open file, a PIL image or a uint8 RGB array. With `cropped`, it counts as one face.
        With `boxes` (x, y, width, height), each box counts as one face. Such faces are never skipped.
        With `age_check`, the list's `age_check` says whether the photo shows one person who is clearly of that age.
        """
        if isinstance(photo, str | os.PathLike) and os.path.isdir(photo):
            raise UserError(f"{photo} is a folder. Use predict_many for folders.")
        ages, rule = self._ready(at_least), Rule.of(self.model, age_check, false_accepts)
        found = self._find(photo, cropped, None if boxes is None else _checked(boxes))
        if found.error:
            raise UnreadablePhoto(f"{wording.one_line(found.path or 'The photo')}: {found.error}")
        return next(self._answer([found], ages, rule, embedding)).faces

    def predict_many(
        self,
        photos: Photo | Iterable[Photo],
        *,
        at_least: AtLeast = None,
        age_check: int | None = None,
        false_accepts: float = FALSE_ACCEPTS,
        cropped: bool = False,
        embedding: bool = False,
    ) -> Iterator[Result[Face]]:
        """Yields a result for each photo, in order and in constant memory. A folder stands for its photos.

        An unreadable photo has an `error`, and does not stop the rest.
        """
        ages, waiting, each = self._ready(at_least), [], _one_by_one(photos)
        rule = Rule.of(self.model, age_check, false_accepts)
        for found in parallel.map_in_threads(lambda photo: self._find(photo, cropped), each, decode.bulk):
            waiting.append(found)
            if sum(len(found.faces) or 0.25 for found in waiting) >= _BATCH:
                yield from self._answer(waiting, ages, rule, embedding)
                waiting = []
        yield from self._answer(waiting, ages, rule, embedding)

    def predict_video(
        self,
        video: Video,
        *,
        fps: float | None = None,
        at_least: AtLeast = None,
        age_check: int | None = None,
        false_accepts: float = FALSE_ACCEPTS,
    ) -> Answers[Track]:
        """Follows each face through a video, and returns one age for each, in order of appearance.

        `video` is a path, bytes or an open file, or frames together with their `fps`.
        """
        ages, tracks = self._ready(at_least), Answers[Track]()
        rule = Rule.of(self.model, age_check, false_accepts)
        for tracklet in tracking.tracklets(frames_of(video, fps), self._cropper):
            first, last = tracklet.path[0][0], tracklet.path[-1][0]
            if tracklet.skip_reason:
                tracks.skipped.append(Skipped(tracklet.last.box.xywh, tracklet.skip_reason, first, last))
                continue
            views = [view for _, view in tracklet.kept if not view.skip_reason]
            fields = age_fields.age_fields(self.model, views, self._predict_batch(views), ages)
            tracks.append(
                Track(**fields, first_second=first, last_second=last, frames=len(views), boxes=np.array(tracklet.path))
            )
        tracks.sort(key=lambda track: (track.first_second, track.box))
        return rule.decided(tracks)

    def explain(self, face: Face) -> Explanation:
        """Shows where the model's ABC heads respond to a face, and which paths its forest takes."""
        _refuse_after_fork()
        return self._backend.explain(face.aligned)

    def _ready(self, at_least: AtLeast) -> Thresholds:
        _refuse_after_fork()
        return age_fields.thresholds(at_least, self.model.scale)

    def _find(self, photo: Photo | UnreadablePhoto, cropped: bool, boxes: list[Box] | None = None) -> Result[FaceCrop]:
        """Crops the faces of a photo. The photo itself is dropped, so that little memory waits for the model."""
        path = os.fsdecode(photo) if isinstance(photo, str | os.PathLike) else None
        try:
            if isinstance(photo, UnreadablePhoto):
                raise photo
            photo = decode.detached(photo, copy=False)  # An open file can be read only once.
            faces = self._cropper.in_photo(photo, cropped) if boxes is None else self._cropper.in_boxes(photo, boxes)
        except UnreadablePhoto as error:
            return Result(path, Answers(), str(error))
        if cropped or boxes:
            return Result(path, Answers(faces))
        skipped = [Skipped(face.box.xywh, face.skip_reason) for face in faces if face.skip_reason]
        return Result(path, Answers([face for face in faces if not face.skip_reason], skipped))

    def _answer(
        self, photos: list[Result[FaceCrop]], ages: Thresholds, rule: Rule, embedding: bool
    ) -> Iterator[Result[Face]]:
        batch = [face for photo in photos for face in photo.faces]
        outputs = map(self._predict_batch(batch).at, ([row] for row in range(len(batch)))) if batch else ()
        for photo in photos:
            faces = [
                Face(
                    **age_fields.age_fields(self.model, [face], output, ages),
                    box=face.box.xywh,
                    aligned=face.crop,
                    face_found=face.found,
                    score=face.score,
                    landmarks=face.landmarks,
                    embedding=output.embedding[0] if embedding else None,
                )
                for face, output in zip(photo.faces, outputs, strict=False)
            ]
            yield Result(photo.path, rule.decided(Answers(faces, photo.faces.skipped), photo.error), photo.error)

    def _predict_batch(self, faces: list[FaceCrop]) -> ModelOutput:
        return self._backend.predict(np.stack([face.crop for face in faces]))


def read_model(model: str | os.PathLike[str], threads: int | None = None) -> ModelInfo:
    """Reads a model for `AgeEstimator`, without JAX. `threads` limits the cores for one run of an export."""
    return onnx_file.load(model, threads) if model_info.is_export(model) else model_info.load(model)


def _with_backend(model: ModelInfo) -> tuple[ModelInfo, Backend]:
    if isinstance(model, onnx_file.ExportedModel):
        return model, OnnxBackend(model)
    from faceage_jax.inference.jax_backend import JaxBackend

    backend = JaxBackend(model)
    return backend.model, backend


def _refuse_after_fork() -> None:
    """Fails at once in a forked process, where the model's runtime would hang because its threads are gone."""
    if _loaded_in - {os.getpid()}:
        raise UserError(
            "This process was forked after a model was loaded, and a model does not work after a fork. Load it in "
            "each worker instead: run gunicorn without --preload, or use multiprocessing's spawn or forkserver."
        )


def _checked(boxes: Iterable[Sequence[float]]) -> list[Box]:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        checked = [Box.from_xywh(*(round(float(number)) for number in box)) for box in boxes]
        if all(min(box.width, box.height) >= 2 for box in checked):
            return checked
    raise UserError("`boxes` must be a list of (x, y, width, height), in pixels of the upright photo.")


def _one_by_one(photos: Any) -> Iterator[Photo | UnreadablePhoto]:
    """Yields a copy of each photo, since a generator may refill its array or close its file for the next one."""
    array = isinstance(photos, np.ndarray) and photos.ndim < 4
    single = isinstance(photos, str | bytes | bytearray | memoryview) or hasattr(photos, "read") or array
    for photo in [photos] if single or not isinstance(photos, Iterable) else photos:
        try:
            own = decode.detached(photo)
        except UnreadablePhoto as error:
            yield error
        else:
            yield from listing.photos_at(own) if isinstance(own, str) else [own]
