"""Chooses the precision for the machine."""

import functools
import os
from pathlib import Path

import jax

from faceage_jax.errors import UserError
from faceage_jax.models.interface import Compute


def compute_named(name: str, platform: str = "cpu", remat: bool = False) -> Compute:
    if name not in ("auto", "float32", "mixed", "bfloat16"):
        raise UserError(f"runtime.dtype is {name!r}. Choose auto, float32, mixed or bfloat16.")
    if name == "auto":
        name = served().name if platform == "cpu" else "bfloat16"
    return Compute(name.replace("mixed", "float32"), remat, name == "mixed")


def served() -> Compute:
    """Returns the precision of validation, calibration, scoring and prediction, whatever was used in training."""
    if (name := os.environ.get("FACEAGE_PRECISION") or "auto") not in ("auto", "float32", "mixed"):
        raise UserError(f"FACEAGE_PRECISION is {name!r}. Set it to auto, float32 or mixed.")
    return Compute(bfloat16_products=_cpu_multiplies_bfloat16() if name == "auto" else name == "mixed")


@functools.cache
def _cpu_multiplies_bfloat16() -> bool:
    """Tells whether the CPU has bfloat16 instructions. Without them, bfloat16 is slower than float32."""
    about = Path("/proc/cpuinfo")
    return jax.default_backend() == "cpu" and about.exists() and "avx512_bf16" in about.read_text()
