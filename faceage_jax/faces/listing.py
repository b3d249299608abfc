"""Finding the photos in a folder."""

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


def passed_over(files: list[Path]) -> str:
    """A phrase that counts the files without a photo's extension. It is empty if there are none."""
    kinds = collections.Counter(file.suffix.lower()[:12] for file in files if not is_photo(file))
    counts = wording.some_of([f"{count:,} {suffix!r}" for suffix, count in kinds.most_common()])
    return f"passed over {wording.count_of(kinds.total(), 'file')} not named as photos: {counts}" if kinds else ""


def files_under(folder: Path, on_error: Callable[[OSError], None] | None = None) -> list[Path]:
    """Every file at any depth, in order, without the hidden ones that archives and systems leave."""
    found, visited = [], set()
    for parent, folders, names in os.walk(folder, onerror=on_error or _raise, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:  # A link back to a folder that is listed already.
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(_NOT_THE_USERS))
        found += [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
    return found


def photos_at(path: str | os.PathLike[str]) -> list[str]:
    """The photos in a folder, or the path itself if it is not a folder.

    A folder that is empty or cannot be listed is returned too, so that it is reported like any unreadable file.
    """
    if not os.path.isdir(path):
        return [os.fspath(path)]
    closed: list[str] = []
    found = files_under(Path(path), lambda error: closed.append(os.fspath(error.filename)))
    if others := passed_over(found):
        videos = " To read a video, give its own path." * any(map(is_video, found))
        log.warning("In %r, %s.%s", os.fspath(path), others, videos)
    return [str(file) for file in found if is_photo(file)] + closed or [os.fspath(path)]


def name_key(name: str) -> str:
    """A key that is equal for names which Windows or macOS treats as the same."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", name).casefold())


class Finder:
    """Finds paths that differ from the disk in letter case or Unicode form. It lists each folder once."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, list[Path]]] = {}

    def matches(self, path: Path) -> list[Path]:
        if os.path.lexists(path):
            return [path]
        folders = self.matches(path.parent) if path.parent != path else []
        return [match for folder in folders for match in self._listing(folder).get(name_key(path.name), [])]

    def _listing(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._listings:
            self._listings[folder] = listing = collections.defaultdict(list, {"..": [folder / ".."]})
            with contextlib.suppress(OSError):
                for entry in sorted(os.listdir(folder)):
                    listing[name_key(entry)].append(folder / entry)
        return self._listings[folder]


def _raise(error: OSError) -> None:
    raise error
