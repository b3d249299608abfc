"""From a reader's list of photos to a stored data set."""

import collections
import dataclasses
import hashlib
import logging
from collections.abc import Iterator
from typing import Any

import cv2
import tqdm
from etils import epath

from faceage_jax import files, parallel
from faceage_jax.data import dataset, shards
from faceage_jax.data_prep import summary
from faceage_jax.data_prep.source import Photo, Problem, Source
from faceage_jax.errors import UserError
from faceage_jax.faces import choose, decode
from faceage_jax.faces.align import Alignment
from faceage_jax.faces.detect import Detector

# Change it with anything here that changes the stored faces, so that `prepare` runs again.
_PREPARATION = 1

log = logging.getLogger(__name__)


def prepare(
    source: Source, folder: epath.Path, alignment: Alignment, detector_path: str | None, max_bad_percent: float
) -> dict[str, Any]:
    """Stores the data set in `folder`, unless it is there already, and returns its summary."""
    problems = _Problems(len(source.photos) + len(source.problems), max_bad_percent)
    for problem in source.problems:
        problems.add(problem)
    photos = _with_digests(source.photos, problems)
    problems.refuse_if_too_many()

    detects = alignment.method == "auto" and any(photo.landmarks is None for photo in photos)
    detector = Detector(detector_path) if detects else None
    landmarks = [photo.landmarks.tolist() for photo in photos if photo.landmarks is not None]
    preparation = files.fingerprint([_PREPARATION, detector and detector.sha256, landmarks])
    description = dataclasses.replace(source.description, alignment=alignment, preparation=preparation)
    source_fingerprint = files.fingerprint(
        [
            dataclasses.asdict(description),
            dataset.fingerprint_rows(photo.row for photo in photos),
            [dataclasses.astuple(problem) for problem in problems.found],
        ]
    )

    def write(target: epath.Path) -> tuple[list[dataset.Row], dict[str, Any]]:
        cutter = _Cutter(alignment, detector, source.centred)
        rows: list[dataset.Row] = []

        def jpegs() -> Iterator[bytes]:
            results = parallel.map_in_threads(cutter, photos)
            for result in tqdm.tqdm(results, "Aligning", len(photos), unit="photo", mininterval=1):
                if isinstance(result, Problem):
                    problems.add(result)
                else:
                    rows.append(result[0])
                    yield result[1]

        cv2.setNumThreads(1)  # Each core has a photo of its own.
        shards.write_shards(target, jpegs(), len(photos))
        problems.refuse_if_too_many()
        return rows, summary.summarise(rows, problems.found, description.scale, source.notes)

    with files.locked(folder / ".lock", busy=f"Another `prepare` is writing {folder}. Wait for it to end."):
        stored = dataset.read_manifest(folder)
        if stored and stored["source_fingerprint"] == source_fingerprint:
            log.info("The source is unchanged, so %s is left as it is.", folder)
            return stored["summary"]
        if stored:
            log.info("The source differs from what %s holds, which is replaced once this succeeds.", folder)
        return dataset.publish(folder, description, source_fingerprint, write)["summary"]


class _Problems:
    """Lists each photo that is left out, and judges whether they are too many."""

    def __init__(self, total: int, max_bad_percent: float) -> None:
        self.found: list[Problem] = []
        self._total, self._max_bad_percent = total, max_bad_percent

    def add(self, problem: Problem) -> None:
        self.found.append(problem)
        if not problem.expected:
            log.warning("Left out %s", ": ".join(filter(None, (problem.where, problem.path, problem.reason))))

    def refuse_if_too_many(self) -> None:
        bad = [problem for problem in self.found if not problem.expected]
        wanted = self._total - len(self.found) + len(bad)
        if not wanted:
            raise UserError("The source lists no photo with a label. Nothing was stored.")
        if len(bad) == wanted or 100 * len(bad) > self._max_bad_percent * wanted:
            reasons = collections.Counter(summary.short_reason(problem) for problem in bad)
            raise UserError(
                f"{len(bad):,} of {wanted:,} photos are unusable ({summary.list_counts(reasons)}); the limit is "
                f"{self._max_bad_percent:g}%. Nothing was stored. Mend the rows listed above, or raise "
                "--max_bad_percent to go on without them."
            )


def _with_digests(photos: list[Photo], problems: _Problems) -> list[Photo]:
    """Orders the photos by content, so that no name, path or row order reaches training."""

    def digested(photo: Photo) -> Photo | Problem:
        try:
            with photo.file.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()[:24]
        except (OSError, ValueError) as error:
            return Problem(photo.where, photo.row.path, decode.why_unopened(error))
        return dataclasses.replace(photo, row=dataclasses.replace(photo.row, digest=digest))

    readable = []
    results = parallel.map_in_threads(digested, photos)
    for result in tqdm.tqdm(results, "Checking", len(photos), unit="file", delay=2, mininterval=1):
        if isinstance(result, Problem):
            problems.add(result)
        else:
            readable.append(result)

    def content(photo: Photo) -> tuple[Any, ...]:
        row = photo.row
        return row.digest, row.age, row.person, row.part, row.fold or 0, tuple(row.groups.values())

    return sorted(readable, key=content)


@dataclasses.dataclass(frozen=True)
class _Cutter:
    """Turns one photo into its row and its aligned face as a JPEG."""

    alignment: Alignment
    detector: Detector | None
    centred: bool

    def __call__(self, photo: Photo) -> tuple[dataset.Row, bytes] | Problem:
        try:
            pixels = decode.read_photo(photo.file)
        except decode.UnreadablePhoto as error:
            return Problem(photo.where, photo.row.path, str(error))
        row = photo.row
        landmarks = photo.landmarks if self.alignment.method == "auto" else None
        if self.detector and landmarks is None:
            if faces := self.detector.main_faces(pixels):
                face = choose.most_central(faces, pixels) if self.centred else choose.clearly_dominant(faces)
                if face is None:
                    reason = f"ambiguous ({len(faces)} faces and none dominates; crop it to the labelled one)"
                    return Problem(photo.where, row.path, reason)
                landmarks = face.landmarks
            else:
                row = dataclasses.replace(row, face_found=False)
        return row, shards.encode(self.alignment.cut(pixels, landmarks))
