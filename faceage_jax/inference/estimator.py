"""Ages for the faces in photos and videos, from a trained model."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from faceage_jax import parallel, wording, xla
from faceage_jax.errors import UserError
from faceage_jax.faces import decode, following, listing
from faceage_jax.faces.decode import Photo, UnreadablePhoto
from faceage_jax.faces.sightings import Box, Sighter, Sighting
from faceage_jax.faces.video import Video, frames_of
from faceage_jax.inference import forks, reading
from faceage_jax.inference.answers import Answers, Face, Result, Skipped, Track
from faceage_jax.inference.explain import Explainer, Explanation
from faceage_jax.inference.reading import AtLeast, Thresholds
from faceage_jax.models.model import Examined
from faceage_jax.models.weights import model_with
from faceage_jax.stored import model_folder

BATCH_SIZES = (1, 4, 16)  # The only shapes that are ever compiled.


class _Cut(NamedTuple):
    """A photo reduced to its faces, so that little memory waits for the model."""

    path: str | None
    sightings: Sequence[Sighting] = ()
    skipped: Sequence[Skipped] = ()
    error: str | None = None


class AgeEstimator:
    def __init__(self, model: model_folder.SavedModel, detector: str | os.PathLike[str] | None = None) -> None:
        forks.refuse_after_fork()
        self.model = model
        self._sighter = Sighter(model.alignment, model.architecture.res, detector)
        self._arrays = jax.device_put(model.arrays)
        self._examine = jax.jit(
            lambda arrays, images: model_with(model.architecture, model.compute, arrays).examine(images),
            compiler_options=xla.compiler_options(),
        )
        self._explainer = Explainer(model.architecture, self._arrays)

    @classmethod
    def load(cls, model: str | os.PathLike[str] = "builtin", *, detector: str | os.PathLike[str] | None = None) -> Self:
        """`model` is `builtin`, `zero-shot`, a workdir, the model folder in it, or a Hugging Face repo id."""
        forks.refuse_after_fork()
        xla.take_memory_as_needed()
        return cls(model_folder.load(model), detector)

    def predict(
        self,
        photo: Photo,
        *,
        at_least: AtLeast = None,
        cropped: bool = False,
        boxes: Iterable[Sequence[float]] | None = None,
        embedding: bool = False,
    ) -> Answers[Face]:
        """Every face that can be judged, largest first. The list's `skipped` has the others.

        `photo` is a path, bytes, an open file, a PIL image or a uint8 RGB array. With `cropped` it is taken to show one
        face, and with `boxes` (x, y, width, height) one in each, in their order. Those get an age whatever is found.
        """
        if isinstance(photo, str | os.PathLike) and os.path.isdir(photo):
            raise UserError(f"{photo} is a folder. Use predict_many for folders.")
        ages = self._ready(at_least)
        cut = self._cut(photo, cropped, None if boxes is None else _checked(boxes))
        if cut.error:
            raise UnreadablePhoto(f"{wording.one_line(cut.path or 'The photo')}: {cut.error}")
        return next(self._finish([cut], ages, embedding)).faces

    def predict_many(
        self,
        photos: Photo | Iterable[Photo],
        *,
        at_least: AtLeast = None,
        cropped: bool = False,
        embedding: bool = False,
    ) -> Iterator[Result]:
        """A result for each photo, and for each in a folder, in order and in constant memory.

        An unreadable photo has an `error`, and does not stop the rest.
        """
        ages, waiting = self._ready(at_least), []
        for cut in parallel.map_in_threads(lambda photo: self._cut(photo, cropped), _one_by_one(photos), decode.bulk):
            waiting.append(cut)
            if sum(len(cut.sightings) or 0.25 for cut in waiting) >= BATCH_SIZES[-1]:
                yield from self._finish(waiting, ages, embedding)
                waiting = []
        yield from self._finish(waiting, ages, embedding)

    def predict_video(self, video: Video, *, fps: float | None = None, at_least: AtLeast = None) -> Answers[Track]:
        """One age for each face that was followed, in the order of their coming.

        `video` is a path, bytes or an open file, or frames together with their `fps`.
        """
        ages, tracks = self._ready(at_least), Answers[Track]()
        for trail in following.trails(frames_of(video, fps), self._sighter):
            first, last = trail.path[0][0], trail.path[-1][0]
            if trail.unfit:
                tracks.skipped.append(Skipped(trail.last.box, trail.unfit, first, last))
                continue
            fit = [sighting for _, sighting in trail.kept if not sighting.unfit]
            fields = reading.age_fields(self.model, fit, Examined.joined(self._run(fit)), ages)
            tracks.append(
                Track(**fields, first_second=first, last_second=last, frames=len(fit), boxes=np.array(trail.path))
            )
        tracks.sort(key=lambda track: (track.first_second, track.box))
        return tracks

    def explain(self, face: Face) -> Explanation:
        forks.refuse_after_fork()
        return self._explainer(face.aligned)

    def _ready(self, at_least: AtLeast) -> Thresholds:
        forks.refuse_after_fork()
        return reading.thresholds(at_least, self.model.architecture.scale)

    def _cut(self, photo: Photo | UnreadablePhoto, cropped: bool, boxes: list[Box] | None = None) -> _Cut:
        path = os.fsdecode(photo) if isinstance(photo, str | os.PathLike) else None
        try:
            if isinstance(photo, UnreadablePhoto):
                raise photo
            photo = decode.detached(photo, copy=False)  # An open file can be read only once.
            if boxes is not None:
                with decode.decoded(photo, reduce=False) as whole:
                    return _Cut(path, [self._sighter.in_box(whole, box) for box in boxes])
            sightings = self._sighter.in_photo(photo, cropped)
        except UnreadablePhoto as error:
            return _Cut(path, error=str(error))
        if cropped:
            return _Cut(path, sightings)
        skipped = [Skipped(sighting.box, sighting.unfit) for sighting in sightings if sighting.unfit]
        return _Cut(path, [sighting for sighting in sightings if not sighting.unfit], skipped)

    def _finish(self, cuts: list[_Cut], ages: Thresholds, embedding: bool) -> Iterator[Result]:
        results = self._run([sighting for cut in cuts for sighting in cut.sightings])
        for cut in cuts:
            faces = [
                Face(
                    **reading.age_fields(self.model, [sighting], examined, ages),
                    box=sighting.box,
                    aligned=sighting.crop,
                    face_found=sighting.found,
                    score=sighting.score,
                    landmarks=sighting.landmarks,
                    embedding=examined.embedding[0].copy() if embedding else None,
                )
                for sighting, examined in zip(cut.sightings, results, strict=False)
            ]
            yield Result(cut.path, Answers(faces, cut.skipped), cut.error)

    def _run(self, sightings: list[Sighting]) -> Iterator[Examined]:
        """A batch of one for each."""
        crops = [sighting.crop for sighting in sightings]
        while crops:
            size = max(size for size in BATCH_SIZES if len(crops) >= 0.75 * size)  # Padding costs as much as a face.
            batch, crops = crops[:size], crops[size:]
            padded = np.stack(batch + batch[:1] * (size - len(batch)))
            examined = jax.device_get(self._examine(self._arrays, padded))
            yield from (examined.at(slice(at, at + 1)) for at in range(len(batch)))


def _checked(boxes: Iterable[Sequence[float]]) -> list[Box]:
    try:
        whole = [(round(float(x)), round(float(y)), round(float(w)), round(float(h))) for x, y, w, h in boxes]
    except (TypeError, ValueError, OverflowError):
        whole = [(0, 0, 0, 0)]
    if any(min(box[2:]) < 2 for box in whole):
        raise UserError("`boxes` is a list of (x, y, width, height), in pixels of the upright photo.")
    return whole


def _one_by_one(photos: Any) -> Iterator[Photo | UnreadablePhoto]:
    """Each is detached before the next is asked for, since a generator may refill one array, or close its file."""
    array = isinstance(photos, np.ndarray) and photos.ndim < 4
    single = isinstance(photos, str | bytes | bytearray | memoryview) or hasattr(photos, "read") or array
    for photo in [photos] if single or not isinstance(photos, Iterable) else photos:
        try:
            own = decode.detached(photo)
        except UnreadablePhoto as error:
            yield error
        else:
            yield from listing.photos_at(own) if isinstance(own, str) else [own]
