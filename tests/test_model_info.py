"""A model's metadata, which needs neither its weights nor JAX."""

import shutil
import subprocess
import sys

import pytest

from faceage_jax import UserError
from faceage_jax.stored import model_info

PROGRAM = """
import sys
import numpy as np
from faceage_jax.distribution import Estimate
from faceage_jax.scoring.out_of_distribution import OodFeatures
from faceage_jax.stored import model_info

info = model_info.load("builtin")
estimate = info.correction(Estimate(np.array([30.0]), np.eye(len(info.scale))[[30]]), info.scale)
low, high = info.calibration.interval(estimate, info.scale)
assert info.res == 224 and low < 30 < high and info.terms
assert info.ood.is_outlier(OodFeatures(*(gaussian.mean[None] + 1e3 for gaussian in info.ood.gaussians)))
assert not {"jax", "flax"} & sys.modules.keys()
"""


def test_metadata_calibration_and_the_out_of_distribution_check_import_no_jax():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_a_folders_name_is_not_a_pattern(tmp_path):
    shutil.copytree(model_info.SHIPPED["builtin"], tmp_path / "try1/fold_00/model")
    (tmp_path / "try[1]").mkdir()
    with pytest.raises(UserError, match="holds no finished model"):
        model_info.load(tmp_path / "try[1]")
    shutil.copytree(model_info.SHIPPED["large"], tmp_path / "try[1]/fold_03/model")
    with pytest.raises(UserError, match=r"try\[1\]/fold_03"):
        model_info.load(tmp_path / "try[1]")
    assert model_info.load(tmp_path / "try[1]/fold_03").record["run"]["name"] == "large"
