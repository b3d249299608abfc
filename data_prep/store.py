"""Turns a reader's list of photos into a stored data set."""

import contextlib
import dataclasses
import hashlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import cv2
import tqdm
from etils import epath

from faceage_jax.data import shards, storage
from faceage_jax.data.dataset import Row
from faceage_jax.data.leakage import near_copies
from faceage_jax.data.leakage.graph import PhotoGraph
from faceage_jax.data_prep.cutting import Cutter
from faceage_jax.data_prep.source import Photo, Problem, Source
from faceage_jax.data_prep.summary import Problems, summarise
from faceage_jax.faces import decode
from faceage_jax.faces.align import Alignment
from faceage_jax.faces.detect import Detector
from faceage_jax.io import files
from faceage_jax.runtime import parallel
from faceage_jax.runtime.library_call import shared

# Raise this with any change to decoding, detection or alignment, so that `prepare` replaces stale faces.
_PREPARATION = 2

log = logging.getLogger(__name__)


@shared
@contextlib.contextmanager
def _opencv_on_one_thread() -> Iterator[None]:
    """Stops OpenCV from using threads, because each core already works on its own photo."""
    threads = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        cv2.setNumThreads(threads)


def store(
    source: Source, folder: epath.Path, alignment: Alignment, detector_path: str | None, max_bad_percent: float
) -> dict[str, Any]:
    """Stores the data set in `folder`, unless it is there already, and returns its summary."""
    problems = Problems(len(source.photos) + len(source.problems), max_bad_percent)
    for problem in source.problems:
        problems.add(problem)
    # Ordered by content, so that no name, path or row order reaches training.
    photos = sorted(_each(_digested, source.photos, problems, "Checking"), key=_content)
    problems.refuse_if_too_many()

    # Only FG-NET gives landmarks, and its photos show one person each. So it needs no detector.
    detects = alignment.method == "auto" and any(photo.landmarks is None for photo in photos)
    detector = Detector(detector_path) if detects else None
    landmarks = [photo.landmarks.tolist() for photo in photos if photo.landmarks is not None]
    preparation = files.fingerprint([_PREPARATION, detector and detector.sha256, landmarks, alignment.hide_neighbours])
    description = dataclasses.replace(source.description, alignment=alignment, preparation=preparation)
    entries = [files.fingerprint(repr(entry)) for entry in (*(photo.row for photo in photos), *problems.found)]
    source_fingerprint = files.fingerprint([source.columns, source.notes, entries])

    def write(target: epath.Path) -> tuple[list[Row], dict[str, Any]]:
        rows: list[Row] = []
        hashes: list[dict[str, bytes]] = []

        def jpegs() -> Iterator[bytes]:
            for cut in _each(Cutter(description, detector), photos, problems, "Aligning"):
                rows.append(cut.row)
                hashes.append(cut.hashes)
                yield cut.jpeg

        with _opencv_on_one_thread():
            shards.write_shards(target, jpegs(), len(photos))
        problems.refuse_if_too_many()
        table = {kind: near_copies.as_hashes([own[kind] for own in hashes]) for kind in hashes[0]}
        for kind, column in table.items():
            near_copies.save(target, kind, column)
        return rows, summarise(rows, PhotoGraph.of(rows, near_copies.matches(table)), problems.found, source)

    with files.locked(folder / ".lock", busy=f"Another `prepare` is writing {folder}. Wait for it to end."):
        stored = storage.read_manifest(folder)
        if stored and (stored["source_fingerprint"], stored["description"]) == (source_fingerprint, description):
            # The limit may be stricter now than when the faces were cut.
            for left_out in stored["summary"]["left_out"][sum(not known.expected for known in problems.found) :]:
                problems.add(Problem(*left_out))
            problems.refuse_if_too_many()
            log.info("The source is unchanged, so %s is left as it is.", folder)
            storage.remove_unused_shards(folder, stored["shards"])
            return stored["summary"]
        if (folder / "dataset.json").exists():
            log.info("%s is out of date or damaged, and will be replaced if this command succeeds.", folder)
        return storage.publish(folder, description, source_fingerprint, write)["summary"]


def _each[Result](
    step: Callable[[Photo], Result | Problem], photos: list[Photo], problems: Problems, title: str
) -> Iterator[Result]:
    results, quiet = parallel.map_in_threads(step, photos), not log.isEnabledFor(logging.INFO)
    for result in tqdm.tqdm(results, title, len(photos), unit="photo", delay=1, mininterval=1, disable=quiet):
        if isinstance(result, Problem):
            problems.add(result)
        else:
            yield result


def _digested(photo: Photo) -> Photo | Problem:
    try:
        with photo.file.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
    except (OSError, ValueError) as error:
        return photo.left_out(decode.why_unopened(error))
    if photo.box:  # Two boxes in one photo are two faces.
        digest.update(repr(tuple(photo.box)).encode())
    return dataclasses.replace(photo, row=dataclasses.replace(photo.row, digest=digest.hexdigest()[:24]))


def _content(photo: Photo) -> tuple[Any, ...]:
    row = photo.row
    return row.digest, row.age or 0, row.age_to or 0, row.person, row.part, row.fold or 0, tuple(row.groups.values())
