"""The commands' process-wide settings, each tried in a process of its own."""

import json
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The settings are glibc's.")

SCRIPT = """
import json, re
from faceage_jax import runtime
runtime.keep_freed_memory()
runtime.configure_jax(compilation_cache="")
import jax, jax.numpy as jnp

def megabytes():
    return int(re.findall(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())[0]) / 1000

step = jax.jit(lambda x: jnp.tanh(x @ x.T) @ x)  # Its scratch is 144 MB.
x = jnp.ones((6000, 8))
step(x).block_until_ready()
first = megabytes()
ready = [step(x).is_ready() for _ in range(5)]
later = megabytes()
runtime.release_freed_memory()
print(json.dumps({"ready": ready, "grown": later - first, "released": later - megabytes()}))
"""


def test_steps_on_a_cpu_share_one_scratch_block_which_can_be_handed_back(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    measured = json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT]))
    assert measured["ready"] == [True] * 5
    assert measured["grown"] < 70
    assert measured["released"] > 100
