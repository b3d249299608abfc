"""Finds the photos in a folder."""

import collections
import contextlib
import logging
import os
import unicodedata
from collections.abc import Callable
from pathlib import Path

from faceage_jax import wording

_PHOTOS = "jpg jpeg jpe jfif mpo png webp tif tiff bmp gif heic heif hif avif jp2 ppm pgm pbm pnm"
_VIDEOS = "mp4 m4v mov 3gp mkv webm avi mpg mpeg ts mts m2ts wmv flv ogv"
_PHOTO_SUFFIXES, _VIDEO_SUFFIXES = ({f".{name}" for name in names.split()} for names in (_PHOTOS, _VIDEOS))
_NOT_THE_USERS = (".", "__MACOSX", "lost+found", "$RECYCLE.BIN", "System Volume Information", "@eaDir")

log = logging.getLogger(__name__)


def is_photo(path: Path) -> bool:
    return path.suffix.lower() in _PHOTO_SUFFIXES


def is_video(path: Path) -> bool:
    return path.suffix.lower() in _VIDEO_SUFFIXES


def note_on_other_files(files: list[Path]) -> str:
    """Returns a sentence that counts the files without a photo's extension. It is empty if there are none."""
    kinds = collections.Counter(file.suffix.lower()[:12] for file in files if not is_photo(file))
    counts = wording.some_of([f"{count:,} {suffix!r}" for suffix, count in kinds.most_common()])
    return f"Skipped {wording.count_of(kinds.total(), 'file')} without a photo's extension: {counts}." if kinds else ""


def files_under(folder: Path) -> tuple[list[Path], list[OSError]]:
    """Returns the files at any depth that are not hidden, and an error for each folder that cannot be listed."""
    found, visited, errors = [], set(), list[OSError]()
    for parent, folders, names in os.walk(folder, onerror=errors.append, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:  # A link back to a folder that is listed already.
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(_NOT_THE_USERS))
        found += [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
    return found, errors


def photos_at(path: str | os.PathLike[str]) -> list[str]:
    """Returns the photos in a folder, or the path itself if it is not a folder.

    A folder that is empty or cannot be listed is returned too, so that it is reported like any unreadable file.
    """
    if not os.path.isdir(path):
        return [os.fspath(path)]
    found, errors = files_under(Path(path))
    if others := note_on_other_files(found):
        videos = " To read a video, give its own path." * any(map(is_video, found))
        log.warning("In %r: %s%s", os.fspath(path), others, videos)
    return [str(file) for file in found if is_photo(file)] + [error.filename for error in errors] or [os.fspath(path)]


def name_key(name: str) -> str:
    """Returns a key that is equal for names which Windows or macOS treats as the same."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", name).casefold())


def matching_paths(path: Path, entries: Callable[[Path], dict[str, list[Path]]]) -> list[Path]:
    """Finds a path on the disk, even in another letter case or Unicode form. `entries` is a cached `by_name_key`."""
    if os.path.lexists(path):
        return [path]
    folders = matching_paths(path.parent, entries) if path.parent != path else []
    return [match for folder in folders for match in entries(folder).get(name_key(path.name), [])]


def by_name_key(folder: Path) -> dict[str, list[Path]]:
    entries = collections.defaultdict(list)
    with contextlib.suppress(OSError):
        for name in ["..", *sorted(os.listdir(folder))]:
            entries[name_key(name)].append(folder / name)
    return entries
