"""`faceage calibrate`."""

import json
import shutil

import jax
import numpy as np
import pytest
from support import CA_XTREE, demo_with_labels, predictions_of, save_face, snapshot

import faceage_jax
from faceage_jax import AgeEstimator
from faceage_jax.stored import model_info

LICENCE = "    Licensed to members of the club only."


@pytest.fixture(scope="module")
def base(demo_run, tmp_path_factory):
    source = demo_run(CA_XTREE) / "model"
    card = shutil.copytree(source, tmp_path_factory.mktemp("base") / "model") / "README.md"
    card.write_text(card.read_text().replace("\n## Use", f"{LICENCE}\n\n## Use"))
    record = card.with_name("model.json")  # Drawn faces are aligned already, so `predict` must take them whole.
    record.write_text(record.read_text().replace('"method": "auto"', '"method": "none"'))
    return card.parent


def prepared(folder, name, ages, first, bias=0, tested=lambda _: False):
    """Drawn faces of these ages, whose labels are `bias` years higher."""
    lines = [
        f"{save_face(folder / f'{number}.jpg', age, number)},{age + bias},{'test' if tested(number) else 'train'}"
        for number, age in enumerate(ages, first)
    ]
    (folder / f"{name}.csv").write_text("\n".join(["path,age,split", *lines]))
    faceage_jax.prepare("csv", folder / f"{name}.csv", align="none")
    return name


def test_a_bias_is_removed_in_a_new_folder_and_the_test_part_stays_unseen(base, faceage, tmp_path):
    prepared(tmp_path, "older", 5 + np.arange(360) * 11 % 70, 3000, bias=15, tested=lambda number: number // 70 % 2)
    untouched, out = snapshot(base), tmp_path / "calibrated"
    status, printed, err = faceage("calibrate", f"--model={base}", "--dataset=older", f"--out={out}")
    assert status == 0, err
    assert snapshot(base) == untouched

    before, after = (
        faceage_jax.evaluate(model=model, dataset="older", workdir=tmp_path / f"score{n}").metrics["test"]
        for n, model in enumerate((base, out))
    )
    assert before["count"] == after["count"]
    assert f"Calibrated on {360 - after['count']} photos" in printed
    assert before["bias"] < -10
    assert abs(after["bias"]) < 2
    assert before["coverage"] < 0.6
    assert after["coverage"] == pytest.approx(0.9, abs=0.07)
    assert (out / "model.safetensors").read_bytes() == (base / "model.safetensors").read_bytes()
    assert {file.name for file in out.iterdir()} == {file.name for file in base.iterdir()}  # None of them has paths.
    assert model_info.load(out).digest != model_info.load(base).digest
    assert "exists already" in faceage("calibrate", f"--model={base}", "--dataset=older", f"--out={out}")[2]


@pytest.mark.parametrize("count", [15, 30])  # 30 photos are enough for an out-of-distribution record of their own.
def test_children_change_nothing_for_adults_and_the_card_is_kept(base, faceage, tmp_path, count):
    name, out = prepared(tmp_path, f"children{count}", 6 + np.arange(count) % 4, 4000, bias=-5), tmp_path / "out"
    faceage_jax.calibrate(base, name, out=out)
    assert set((base / "README.md").read_text().splitlines()) | {LICENCE} < set(
        (out / "README.md").read_text().split("\n")
    )
    records = [model_info.load(model).ood for model in (base, out)]
    assert records[0].gaussians
    np.testing.assert_equal(vars(records[1].at(50)), vars(records[0]))
    assert (records[1].at(3).usual != records[0].usual) == (count == 30)

    photos = [save_face(tmp_path / f"new{age}.jpg", age, 5000 + age) for age in (7, 55, 65, 75)]
    before, after = (
        [faces[0] for _, faces, _ in AgeEstimator.load(model).predict_many(photos, at_least=60)]
        for model in (base, out)
    )
    assert after[0].age < before[0].age - 2
    for field in ("age", "low", "high", "p_at_least", "calibrated", "doubt"):
        assert [getattr(face, field) for face in after[1:]] == [getattr(face, field) for face in before[1:]], field

    if count == 15:
        return
    status, _, err = faceage("export", f"--model={out}", "--format=stablehlo", f"--out={tmp_path}/exported")
    assert status == 0, err
    exported = jax.export.deserialize(bytearray((tmp_path / "exported").read_bytes()))
    ages, *_ = exported.call(np.stack([face.aligned for face in after]))
    np.testing.assert_allclose(ages, [face.age for face in after], atol=0.2)


def test_a_model_that_was_stored_with_a_shift_keeps_it(base, tmp_path):
    record = json.loads((path := shutil.copytree(base, tmp_path / "shifted") / "model.json").read_text())
    del record["correction"], record["calibration"]["ages"], record["calibration"]["elsewhere"]
    record["architecture"]["shift"], record["run"]["calibrated_on"], record["format_version"] = 2.5, "mine", 2
    path.write_text(json.dumps(record))
    name = prepared(tmp_path, "few", (10, 30, 60), 6000, tested=lambda number: number > 6000)
    plain, shifted = (
        predictions_of(faceage_jax.evaluate(model=model, dataset=name, workdir=tmp_path / f"score{n}").workdir)
        for n, model in enumerate((base, path.parent))
    )
    moves = [float(new["predicted_age"]) - float(old["predicted_age"]) for old, new in zip(plain, shifted, strict=True)]
    assert moves == pytest.approx([2.5, 2.5], abs=1e-3)


def test_ranges_cannot_calibrate(base, faceage, tmp_path):
    name = demo_with_labels("decades", lambda age: (age // 10 * 10, age // 10 * 10 + 9))
    status, _, err = faceage("calibrate", f"--model={base}", f"--dataset={name}", f"--out={tmp_path}/out")
    assert status == 2, err
    assert "exact ages of 10 people" in err
    assert not list(tmp_path.iterdir())
