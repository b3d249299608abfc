"""The commands' process-wide settings, each tried in a process of its own."""

import json
import mmap
import platform
import subprocess
import sys
import types

import pytest

from faceage_jax.runtime import allocator

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The settings are glibc's.")

SCRIPT = """
import json, re
from faceage_jax.runtime import allocator, xla
allocator.keep_freed_memory()
xla.dispatch_in_turn()
import jax, jax.numpy as jnp, numpy as np

def megabytes():
    return int(re.findall(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())[0]) / 1000

step = jax.jit(lambda x: jnp.tanh(x @ x.T) @ x)  # Its scratch is 144 MB.
x = jnp.ones((6000, 8))
allocator._SPARE_BYTES = 0  # glibc strands a block now and then. The next test covers what may stay.
freed = allocator.FreedMemory()

def run(steps):
    sizes = []
    for _ in range(steps):
        assert step(x).is_ready()
        freed.release_surplus()
        sizes.append(megabytes())
    return sizes

sizes = {"start": run(2)}
np.ones(60_000_000)  # 480 MB, freed at once.
sizes |= {"stranded": megabytes(), "after": run(2), "later": run(30)}
print(json.dumps(sizes))
"""


def test_a_cpu_keeps_one_scratch_block_between_steps_and_hands_back_the_rest(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    sizes = json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT]))
    released, one_block = sizes["start"]
    assert one_block - released > 100
    assert max(sizes["later"]) == pytest.approx(one_block, abs=70)
    assert sizes["stranded"] > one_block + 200
    assert sizes["after"] == pytest.approx([released, one_block], abs=70)


def test_blocks_that_keep_coming_back_stay_up_to_a_limit(monkeypatch):
    gigabytes, released = iter([3, 3, *[3.5, 3] * 4, 4.9, 5.1]), []
    monkeypatch.setattr("pathlib.Path.read_text", lambda _: f"0 {int(next(gigabytes) * 1e9 / mmap.PAGESIZE)}")
    freed = allocator.FreedMemory()
    monkeypatch.setattr("ctypes.CDLL", lambda _: types.SimpleNamespace(malloc_trim=lambda _: released.append(step)))
    for step in range(12):  # noqa: B007
        freed.release_surplus()
    assert released == [0, 2, 4, 11]
