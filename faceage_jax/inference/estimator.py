"""Ages for the faces in photos, from a trained model."""

import dataclasses
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float

from faceage_jax import distribution, parallel, xla
from faceage_jax.distribution import Estimate
from faceage_jax.errors import UserError
from faceage_jax.faces import choose, decode, listing
from faceage_jax.faces.align import model_input
from faceage_jax.faces.decode import Rgb, UnreadablePhoto
from faceage_jax.faces.detect import Detection, Detector
from faceage_jax.inference.explain import Explainer, Explanation
from faceage_jax.models.weights import model_with
from faceage_jax.stored import model_folder

Photo = str | os.PathLike[str] | Rgb
Box = tuple[int, int, int, int]

BATCH_SIZES = (1, 4, 16)  # The only shapes that are ever compiled.


@dataclasses.dataclass(frozen=True, eq=False)
class Face:
    """A model that was trained on age groups sets `group`. One with those as classes leaves the years None."""

    box: Box  # x, y, width, height, in the upright photo's pixels.
    aligned: Rgb = dataclasses.field(repr=False)  # What the model saw.
    probabilities: Float[np.ndarray, " bins"] = dataclasses.field(repr=False)  # The head's, over its range.
    age: float | None = None
    low: float | None = None  # With `high`, the 90% interval.
    high: float | None = None
    calibrated: bool = False
    p_at_least: float | None = None  # Of the age given as `at_least`.
    group: str | None = None


class Result(NamedTuple):
    path: str | None  # None for an array.
    faces: list[Face]
    error: str | None = None


class _Cut(NamedTuple):
    """A photo reduced to its faces, so that little memory waits for the model."""

    path: str | None
    boxes: list[Box]
    crops: list[Rgb]
    error: str | None = None


class AgeEstimator:
    def __init__(self, model: model_folder.SavedModel, detector: str | os.PathLike[str] | None = None) -> None:
        self.model = model
        self._detector = Detector(detector) if model.alignment.method == "auto" else None
        self._arrays = jax.device_put(model.arrays)
        self._estimate = jax.jit(
            lambda arrays, images: model_with(model.architecture, model.compute, arrays).estimate(images),
            compiler_options=xla.compiler_options(),
        )
        self._explainer = Explainer(model.architecture, self._arrays)

    @classmethod
    def load(cls, model: str | os.PathLike[str] = "builtin", *, detector: str | os.PathLike[str] | None = None) -> Self:
        """`model` is `builtin`, `zero-shot`, a workdir, the model folder in it, or a Hugging Face repo id."""
        return cls(model_folder.load(model), detector)

    def predict(self, photo: Photo, *, at_least: int | None = None, cropped: bool = False) -> list[Face]:
        """Every face in a file or a uint8 RGB array, largest first.

        With `cropped` the photo is taken to show one face, and gets an age even if none is detected.
        """
        if not isinstance(photo, np.ndarray) and os.path.isdir(_as_path(photo)):
            raise UserError(f"{photo} is a folder. Use predict_many for folders.")
        self.check_threshold(at_least)
        (result,) = self._finish([self._cut(photo, cropped)], at_least)
        if result.error:
            raise UnreadablePhoto(f"{result.path or 'The array'}: {result.error}")
        return result.faces

    def predict_many(
        self, photos: Photo | Iterable[Photo], *, at_least: int | None = None, cropped: bool = False
    ) -> Iterator[Result]:
        """A result for each file, each photo in a folder, and each array, in order and in constant memory.

        An unreadable photo has an `error`, and does not stop the rest.
        """
        self.check_threshold(at_least)
        single = isinstance(photos, str | os.PathLike) or (isinstance(photos, np.ndarray) and photos.ndim < 4)
        listed = _with_folders_opened([photos] if single else photos)  # type: ignore[arg-type, list-item]
        waiting: list[_Cut] = []
        for cut in parallel.map_in_threads(lambda photo: self._cut(photo, cropped), listed):
            waiting.append(cut)
            if sum(len(cut.crops) or 0.25 for cut in waiting) >= BATCH_SIZES[-1]:
                yield from self._finish(waiting, at_least)
                waiting = []
        yield from self._finish(waiting, at_least)

    def explain(self, face: Face) -> Explanation:
        return self._explainer(face.aligned)

    def _cut(self, photo: Photo, cropped: bool) -> _Cut:
        path = None if isinstance(photo, np.ndarray) else _as_path(photo)
        try:
            pixels = _checked(np.asarray(photo)) if path is None else decode.read_photo(path)
        except UnreadablePhoto as error:
            return _Cut(path, [], [], str(error))
        found = self._locate(pixels, cropped)
        aligned = [self.model.alignment.cut(pixels, face.landmarks if face else None) for face in found]
        crops = [model_input(face, self.model.architecture.res) for face in aligned]
        return _Cut(path, [_box(face, pixels) for face in found], crops)

    def _locate(self, pixels: Rgb, cropped: bool) -> list[Detection | None]:
        """None stands for the whole photo, which `prepare` also falls back on."""
        if self._detector is None:
            return [None]
        if not cropped:
            return list(self._detector.all_faces(pixels))
        faces = self._detector.main_faces(pixels)
        return [choose.most_central(faces, pixels) if faces else None]

    def _finish(self, cuts: list[_Cut], at_least: int | None) -> Iterator[Result]:
        estimates = self._run([crop for cut in cuts for crop in cut.crops])
        for cut in cuts:
            faces = [
                self._face(box, crop, next(estimates), at_least) for box, crop in zip(cut.boxes, cut.crops, strict=True)
            ]
            yield Result(cut.path, faces, cut.error)

    def _run(self, crops: list[Rgb]) -> Iterator[Estimate]:
        """An estimate, as a batch of one, for each crop."""
        while crops:
            size = max(size for size in BATCH_SIZES if len(crops) >= 0.75 * size)  # Padding costs as much as a face.
            batch, crops = crops[:size], crops[size:]
            padded = np.stack(batch + batch[:1] * (size - len(batch)))
            ages, probabilities = jax.device_get(self._estimate(self._arrays, padded))
            yield from (Estimate(ages[at : at + 1], probabilities[at : at + 1]) for at in range(len(batch)))

    def _face(self, box: Box, crop: Rgb, estimate: Estimate, at_least: int | None) -> Face:
        scale, calibration, groups = self.model.architecture.scale, self.model.calibration, self.model.groups
        group = groups[distribution.likeliest_group(estimate.probabilities, scale, groups)[0]] if groups else None
        face = Face(box, crop, estimate.probabilities[0], group=group)
        if scale.groups:
            return face
        low, high = calibration.interval(estimate, scale)
        chance = None if at_least is None else calibration.at_least(int(at_least), estimate, scale).item()
        years = {"age": estimate.age.item(), "low": low.item(), "high": high.item()}
        return dataclasses.replace(face, **years, calibrated=calibration.calibrated, p_at_least=chance)

    def check_threshold(self, at_least: int | None) -> None:
        scale = self.model.architecture.scale
        if at_least is not None and scale.groups:
            raise UserError("This model names age groups, so it has no probability of being at least an age.")
        if at_least is not None and at_least not in range(scale.first + 1, scale.last + 1):
            raise UserError(
                f"This model knows {scale}, so it cannot tell who is at least {at_least}. "
                f"Ask about a whole age from {scale.first + 1} to {scale.last}."
            )


def _as_path(photo: object) -> str:
    if not isinstance(photo, str | os.PathLike):
        raise UserError(f"A photo is a path or a uint8 RGB array, not a {type(photo).__name__}.")
    return os.fspath(photo)


def _checked(array: np.ndarray) -> Rgb:
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3 or not array.size:
        raise UnreadablePhoto(f"is {array.dtype} {array.shape}, not uint8 RGB of shape (height, width, 3)")
    return np.ascontiguousarray(array)


def _box(face: Detection | None, pixels: Rgb) -> Box:
    height, width = pixels.shape[:2]
    x, y, w, h = face.box if face else (0, 0, width, height)
    left, top = max(0, round(x)), max(0, round(y))
    return left, top, min(width, round(x + w)) - left, min(height, round(y + h)) - top


def _with_folders_opened(photos: Iterable[Photo]) -> Iterator[Photo]:
    for photo in photos:
        if isinstance(photo, str | os.PathLike):
            yield from listing.photos_at(photo)
        else:
            yield photo
