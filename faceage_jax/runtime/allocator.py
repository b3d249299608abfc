"""Tunes glibc's memory allocator for running on a CPU. Only the commands change its settings."""

import ctypes
import importlib.util
import mmap
import os
import platform
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8
_TOLERATED_GROWTH = 1.15
_RELEASES_BEFORE_SPARING, _SPARE_BYTES = 3, 2e9


def keep_freed_memory() -> None:
    """Makes glibc reuse large blocks, if JAX can only run on the CPU.

    XLA allocates a step's scratch memory anew on every call. By default glibc hands it back to the kernel
    each time, and faulting it in again takes about a quarter of a training step. Call this before any
    thread starts: a thread's own arena cannot hold a block that large.
    """
    plugins = any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
    if platform.libc_ver()[0] == "glibc" and (not plugins or os.environ.get("JAX_PLATFORMS") == "cpu"):
        for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(option, value)


def return_large_blocks() -> None:
    """Undoes `keep_freed_memory` for blocks of over 32 MiB, so that one large request does not enlarge a server.

    Opening a WebP file asks for zeroed memory for all its pixels. That is free only if the block is new.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_M_MMAP_MAX, 65536), (_M_MMAP_THRESHOLD, 32 << 20)):
            ctypes.CDLL(None).mallopt(option, value)


class FreedMemory:
    """Returns glibc's free blocks to the system when there are more of them than a step needs.

    Compiling leaves such blocks. So can a step: glibc asks for a little extra to align the scratch block,
    and so the last step's block is too small whenever the bytes beside it are taken. Where that keeps
    happening, steps take turns in a few blocks, and faulting them in again would cost a fifth of the time. Those stay.
    """

    def __init__(self) -> None:
        self._on_glibc = platform.libc_ver()[0] == "glibc"
        self._needed_pages: int | None = 0  # None after a release: the next step shows what it needs.
        self._releases = 0

    def release_surplus(self) -> None:
        """Releases free memory if the process has grown too much. Call it after every step."""
        if not self._on_glibc:
            return
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        spare_pages = _SPARE_BYTES / mmap.PAGESIZE if self._releases >= _RELEASES_BEFORE_SPARING else 0
        if self._needed_pages is None:
            self._needed_pages = resident_pages
        elif resident_pages > max(_TOLERATED_GROWTH * self._needed_pages, self._needed_pages + spare_pages):
            ctypes.CDLL(None).malloc_trim(0)
            self._needed_pages, self._releases = None, self._releases + 1
