"""`faceage calibrate`."""

import numpy as np
import pytest
from support import CA_XTREE, demo_with_labels, snapshot, write_photo_table

import faceage_jax
from faceage_jax import distribution
from faceage_jax.ages import AgeScale
from faceage_jax.stored import model_folder


def test_a_bias_is_removed_in_a_new_folder_and_the_test_part_stays_unseen(demo_run, faceage, tmp_path):
    table = write_photo_table(tmp_path, people=120, first=1000, name="older", split=lambda p: ("train", "test")[p % 2])
    header, *lines = (line.split(",") for line in table.read_text().splitlines())
    table.write_text(
        "\n".join(map(",".join, [header, *([path, str(int(age) + 15), *rest] for path, age, *rest in lines)]))
    )
    faceage_jax.prepare("csv", table, align="none")
    source, out = demo_run(CA_XTREE), tmp_path / "calibrated"
    untouched = snapshot(source)
    status, printed, _ = faceage("calibrate", f"--model={source}", "--dataset=older", f"--out={out}")
    assert (status, "Calibrated on 180 photos" in printed, snapshot(source)) == (0, True, untouched)

    before, after = (
        faceage_jax.evaluate(model=model, dataset="older", workdir=tmp_path / f"score{n}").metrics["test"]
        for n, model in enumerate((source, out))
    )
    assert before["count"] == after["count"] == 180
    assert before["bias"] < -10 and abs(after["bias"]) < 2
    assert before["coverage"] < 0.6 and after["coverage"] == pytest.approx(0.9, abs=0.07)
    assert (out / "model.safetensors").read_bytes() == (source / "model/model.safetensors").read_bytes()
    assert {file.name for file in out.iterdir()} == {file.name for file in (source / "model").iterdir()}  # No paths.
    assert model_folder.load(out).digest != model_folder.load(source).digest
    assert "exists already" in faceage("calibrate", f"--model={source}", "--dataset=older", f"--out={out}")[2]


def test_ranges_cannot_calibrate(demo_run, faceage, tmp_path):
    name = demo_with_labels("decades", lambda age: (age // 10 * 10, age // 10 * 10 + 9))
    status, _, err = faceage("calibrate", f"--model={demo_run(CA_XTREE)}", f"--dataset={name}", f"--out={tmp_path}/out")
    assert (status, "exact ages of 10 people" in err, list(tmp_path.iterdir())) == (2, True, [])


def test_a_shift_moves_the_distribution_with_the_age():
    estimate = distribution.Estimate(np.array([1.0, 4.0]), np.eye(5)[[1, 4]])
    age, probabilities = distribution.shifted(estimate, 1.25, AgeScale(0, 4))
    assert (age.tolist(), probabilities.tolist()) == ([2.25, 4], [[0, 0, 0.75, 0.25, 0], [0, 0, 0, 0, 1]])
