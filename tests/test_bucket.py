"""Runs in_bucket.py in a network of its own, where nothing can reach a real service or a metadata server."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import stand_in_bucket

ISOLATED = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def test_everything_in_a_bucket(tmp_path):
    if subprocess.run(["sh", "-c", '"$@" true', "sh", *ISOLATED], capture_output=True).returncode:
        pytest.skip("`unshare -rn` and `ip` cannot make a network with only loopback here")
    own = {"FACEAGE_BUCKET_CACHE": str(tmp_path / "cache"), "JAX_NUM_CPU_DEVICES": "2"}
    own["FACEAGE_TEST_CACHE"] = os.environ["JAX_COMPILATION_CACHE_DIR"]
    tests = [Path(__file__).with_name("in_bucket.py"), f"--basetemp={tmp_path}/inner", "--tb=short"]
    result = subprocess.run(
        [*ISOLATED, sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *tests],
        env=os.environ | stand_in_bucket.environment(port=4443) | own,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
