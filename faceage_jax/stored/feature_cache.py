"""A disk cache of a frozen backbone's features. It has a folder for each backbone, and a file for each image.

Each entry has a checksum. One that a kill, a full disk or a second writer has damaged is computed again.
"""

import contextlib
import logging
import os
import re
import shutil
import zlib
from pathlib import Path
from typing import NamedTuple

_ABOUT = "about.txt"
_LEAVE_FREE = 2 << 30  # Bytes of disk space that are left for checkpoints.

log = logging.getLogger(__name__)


def default_folder() -> str:
    return os.environ.get("FACEAGE_FEATURE_CACHE", "~/.cache/faceage/features")


class FeatureCache:
    """One backbone's entries. An empty `root` turns the cache off."""

    def __init__(self, root: str, fingerprint: str, about: str) -> None:
        self._folder = Path(root, fingerprint).expanduser() if root else None
        self._about, self._writable = about, True

    def get(self, key: str) -> bytes | None:
        try:
            entry = (self._folder / key[:2] / key).read_bytes() if self._folder else b""
        except OSError:
            return None
        return entry[4:] if entry[:4] == _checksum(key, entry[4:]) else None

    def put(self, key: str, content: bytes) -> None:
        if not (self._folder and self._writable):
            return
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)  # Features can identify a person.
            if shutil.disk_usage(self._folder).free < _LEAVE_FREE:
                raise OSError("the disk is nearly full")
            if not (self._folder / key[:2]).exists():
                (self._folder / _ABOUT).write_text(self._about)
                (self._folder / key[:2]).mkdir(exist_ok=True)
            (self._folder / key[:2] / key).write_bytes(_checksum(key, content) + content)
        except OSError as error:
            log.warning("Features can no longer be cached in %s (%s). Later runs will be slower.", self._folder, error)
            self._writable = False


class Holding(NamedTuple):
    folder: Path
    about: str
    pictures: int
    size: int


def holdings(root: str) -> list[Holding]:
    """Lists the folders that the cache has created, so that clearing it removes nothing else."""
    found = []
    for about in sorted(Path(root).expanduser().glob(f"*/{_ABOUT}")) if root else ():
        if re.fullmatch("[0-9a-f]{16}", about.parent.name):
            with contextlib.suppress(FileNotFoundError):  # Another job may be clearing it.
                sizes = [entry.stat().st_size for entry in about.parent.glob("??/*")]
                found.append(Holding(about.parent, about.read_text(), len(sizes), sum(sizes)))
    return found


def _checksum(key: str, content: bytes) -> bytes:
    return zlib.crc32(content, zlib.crc32(key.encode())).to_bytes(4)
