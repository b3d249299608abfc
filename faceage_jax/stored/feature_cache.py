"""Caches a frozen backbone's features or a teacher's soft targets. Each model has a folder, and each image a file.

Each entry has a checksum. One that a kill, a full disk or a second writer has damaged is computed again.
"""

import logging
import os
import shutil
import zlib
from pathlib import Path

ABOUT = "about.txt"
_LEAVE_FREE = 2 << 30  # Bytes of disk space that are left for checkpoints.

log = logging.getLogger(__name__)


def default_folder() -> str:
    return os.environ.get("FACEAGE_FEATURE_CACHE", "~/.cache/faceage/features")


class FeatureCache:
    """Holds one model's entries on the disk, and up to `memory` bytes of them in memory. An empty `root` is no disk."""

    def __init__(self, root: str, fingerprint: str, about: str, memory: float) -> None:
        self._folder = Path(root, fingerprint).expanduser() if root else None
        self._about, self._writable, self._memory = about, True, memory
        self._held: dict[str, bytes] = {}

    def get(self, key: str) -> bytes | None:
        if key in self._held or not self._folder:
            return self._held.get(key)
        try:
            entry = (self._folder / key[:2] / key).read_bytes()
        except OSError:
            return None
        return self._hold(key, entry[4:]) if entry[:4] == _checksum(key, entry[4:]) else None

    def put(self, key: str, content: bytes) -> None:
        self._hold(key, content)
        if not (self._folder and self._writable):
            return
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)  # Features can identify a person.
            if shutil.disk_usage(self._folder).free < _LEAVE_FREE:
                raise OSError("the disk is nearly full")
            if not (self._folder / key[:2]).exists():
                (self._folder / ABOUT).write_text(self._about)
                (self._folder / key[:2]).mkdir(exist_ok=True)
            (self._folder / key[:2] / key).write_bytes(_checksum(key, content) + content)
        except OSError as error:
            log.warning("Features can no longer be cached in %s (%s). Later runs will be slower.", self._folder, error)
            self._writable = False

    def _hold(self, key: str, content: bytes) -> bytes:
        if len(self._held) * len(content) < self._memory:
            self._held[key] = content
        return content


def folders_in(root: str) -> list[Path]:
    """Lists the folders that the cache has created, so that clearing it removes nothing else."""
    return sorted(about.parent for about in Path(root).expanduser().glob(f"{'[0-9a-f]' * 16}/{ABOUT}")) if root else []


def _checksum(key: str, content: bytes) -> bytes:
    return zlib.crc32(content, zlib.crc32(key.encode())).to_bytes(4)
