"""Settings for the allocator and for XLA. Importing the library applies none of them."""

import ctypes
import importlib.util
import os
import platform
from pathlib import Path

COMPILATION_CACHE = "~/.cache/faceage/compiled"
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_TOLERATED_GROWTH = 1.15


def keep_freed_memory() -> None:
    """Has glibc reuse large blocks, where JAX can only run on the CPU.

    XLA allocates a step's scratch memory anew on every call. By default glibc hands it back to the kernel
    each time, and faulting it in again takes about a quarter of a training step. Call this before any
    thread starts: a thread's own arena cannot hold a block that large.
    """
    plugins = any(importlib.util.find_spec(name) for name in ("jax_plugins", "libtpu"))
    if platform.libc_ver()[0] == "glibc" and (not plugins or os.environ.get("JAX_PLATFORMS") == "cpu"):
        for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(option, value)


class FreedMemory:
    """Hands glibc's free blocks back when there are more of them than a step has any use for.

    Compiling leaves such blocks. So can a step: glibc asks for a little extra to align the scratch block,
    and so the last step's block is too small whenever the bytes beside it are taken.
    """

    def __init__(self) -> None:
        self._on_glibc = platform.libc_ver()[0] == "glibc"
        self._needed_pages: int | None = 0  # None after a release: the next step shows what it needs.

    def release_surplus(self) -> None:
        """Call it after every step."""
        if not self._on_glibc:
            return
        resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
        if self._needed_pages is None:
            self._needed_pages = resident_pages
        elif resident_pages > _TOLERATED_GROWTH * self._needed_pages:
            ctypes.CDLL(None).malloc_trim(0)
            self._needed_pages = None


def compiler_options() -> dict[str, str]:
    """For `jax.jit`. On a CPU, convolutions go to Eigen, which runs ours two to three times as fast as YNNPACK."""
    import jax

    kept_for_ynnpack = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    return {"xla_cpu_experimental_ynn_fusion_type": kept_for_ynnpack} if jax.default_backend() == "cpu" else {}


def configure_jax(compilation_cache: str = COMPILATION_CACHE) -> None:
    """Call it before JAX's first computation. JAX's own JAX_COMPILATION_CACHE_DIR comes first."""
    import jax

    # A CPU's worker thread frees a step's scratch memory only after the results are out, and so the next
    # step may take a second block of that size.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if compilation_cache and not os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        jax.config.update("jax_compilation_cache_dir", os.path.expanduser(compilation_cache))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
