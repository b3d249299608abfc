"""Finding the photos in a folder."""

import collections
import contextlib
import os
import unicodedata
from collections.abc import Callable
from pathlib import Path

_SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".heic", ".heif"})
_NOT_THE_USERS = (".", "__MACOSX", "lost+found", "$RECYCLE.BIN", "System Volume Information", "@eaDir")


def is_photo(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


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
    """A folder's photos, or the one file, whatever it is named.

    A folder that is empty or can't be listed stands for itself, to be reported like any unreadable file.
    """
    if not os.path.isdir(path):
        return [os.fspath(path)]
    closed: list[str] = []
    found = files_under(Path(path), lambda error: closed.append(os.fspath(error.filename)))
    return [str(file) for file in found if is_photo(file)] + closed or [os.fspath(path)]


def name_key(name: str) -> str:
    """The same for names that Windows or macOS takes for one."""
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
