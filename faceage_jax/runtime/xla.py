"""Sets how JAX compiles and dispatches our programs. Importing this changes nothing, and does not import JAX."""

import contextlib
import os
from collections.abc import Iterator

COMPILATION_CACHE = "~/.cache/faceage/compiled"
_MEMORY_FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


def compiler_options(platform: str) -> dict[str, str | bool]:
    """Returns the options for compiling all our programs, both in real runs and in `faceage plan`."""
    if platform == "gpu":
        return {
            # Triton's matrix products can fail to compile for our shapes, and take long to tune. cuBLAS does neither.
            "xla_gpu_enable_triton_gemm": False,
            # This pass copies all gradients into one buffer and out again. NCCL can reduce them where they are.
            "xla_disable_hlo_passes": "all-reduce-contiguous",
        }
    if platform == "cpu":
        return {
            # Convolutions go to Eigen, which runs ours two to three times as fast as YNNPACK.
            "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE",
            # This pass drops barriers early, after which XLA undoes `jax.checkpoint` and stores everything.
            "xla_disable_hlo_passes": "cse_barrier_expander",
        }
    return {}


def dispatch_in_turn() -> None:
    """Turns off asynchronous dispatch on the CPU. Call it before the first computation of the process.

    A CPU's worker thread frees a step's scratch memory only after the results are out, and so the next step
    may take a second block of that size.
    """
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)


def take_memory_as_needed() -> None:
    """Stops JAX from reserving 75% of a GPU, unless the user sets a share. Call it before JAX finds its devices."""
    if not any(map(os.environ.get, _MEMORY_FRACTIONS)):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@contextlib.contextmanager
def compilation_cache(folder: str = COMPILATION_CACHE) -> Iterator[None]:
    """Keeps compiled programs in `folder` meanwhile, unless JAX has a cache of the user's own.

    Several GPU hosts get no cache at all. Only host 0 writes one, and if it alone finds a program there,
    the others wait a day for its share of the autotuning.
    """
    import jax
    from jax.experimental.compilation_cache.compilation_cache import reset_cache

    def apply(settings: dict[str, object]) -> None:
        for name, value in settings.items():
            jax.config.update(name, value)
        reset_cache()

    # JAX only warns if it cannot write its cache. XLA's own cache of autotuning results would end the run.
    ours: dict[str, object] = {"jax_persistent_cache_enable_xla_caches": "none"}
    if jax.distributed.is_initialized() and jax.process_count() > 1 and jax.default_backend() == "gpu":
        ours["jax_enable_compilation_cache"] = False
    elif folder and not jax.config.values["jax_compilation_cache_dir"]:
        ours["jax_compilation_cache_dir"] = os.path.expanduser(folder)
        ours["jax_persistent_cache_min_compile_time_secs"] = 0
    before = {name: jax.config.values[name] for name in ours}
    apply(ours)
    try:
        yield
    finally:
        apply(before)
