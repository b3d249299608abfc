import csv
import dataclasses
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import StandardScaler
from support import FROZEN, normal, write_photo_table

import faceage_jax
from faceage_jax import UserError
from faceage_jax.data import dataset, demo
from faceage_jax.scoring import suspicion


def made_up(count=400, noise=0.3):
    """Features that show the root of a person's age, and exact labels."""
    ages = np.random.default_rng(0).integers(2, 81, count).astype(np.float32)
    looks = np.sqrt(ages + 5)[:, None] + noise * normal(1, count, 1)
    return looks * normal(2, 1, 40) + normal(3, count, 40), np.stack([ages, ages], 1)


def checked(features, labels):
    return suspicion.out_of_fold(features, labels, np.arange(len(labels)), np.ones(len(labels), bool))


@pytest.mark.parametrize("count", [30, 200])  # With fewer rows than features, and with more.
def test_the_first_round_is_scikit_learns_ridge(count):
    features, labels = made_up(count + 10)
    targets, scaler = np.sqrt(labels[10:, 0]), StandardScaler().fit(features[10:])
    reference = RidgeCV(40 * suspicion._PENALTIES).fit(scaler.transform(features[10:].astype(float)), targets)
    with mock.patch.object(suspicion, "_ROUNDS", 1):
        estimates, _ = suspicion._robust_ridge(features[10:], targets, features[:10])
    np.testing.assert_allclose(estimates, reference.predict(scaler.transform(features[:10])), atol=1e-3)


@pytest.mark.parametrize("width", [0, 9])
def test_wrong_labels_come_first_and_hardly_move_the_estimates(width):
    features, labels = made_up()
    labels = labels // (width + 1) * (width + 1) + np.array([[0, width]])
    changed = labels.copy()
    changed[:40] = (labels[:40] + 40) % 90
    clean, (ages, scores) = checked(features, labels), checked(features, changed)
    assert np.isin(np.arange(40), np.argsort(-scores)[:45]).all()
    assert np.abs(ages - clean.age).mean() < 1
    assert ((scores == 0) == ((changed[:, 0] <= ages) & (ages <= changed[:, 1]))).all()


def test_ten_years_count_more_for_a_child():
    features, labels = made_up(noise=0)
    child, elder = labels[:, 0].argmin(), labels[:, 0].argmax()
    labels[[child, elder]] += 10
    scores = checked(features, labels).score
    assert scores[child] > 1.5 * scores[elder]


def test_equal_labels_and_equal_features_raise_no_suspicion():
    ages, scores = checked(np.ones((30, 4), np.float32), np.full((30, 2), 20.0))
    np.testing.assert_allclose([ages - 20, scores], 0, atol=1e-3)


def test_the_command_finds_changed_labels_and_keeps_the_faces_private(demo_run, faceage, tmp_path):
    model, source, folder = demo_run(FROZEN), demo.open_or_draw("demo", dataset.data_root()), tmp_path / "audit"
    rows = list(source.rows)
    young, old = (next(at for at, row in enumerate(rows) if row.age == age) for age in (3, 78))
    rows[young] = dataclasses.replace(rows[young], age=70.0, age_to=79.0, path="=<b>.jpg")
    rows[old], rows[-1] = dataclasses.replace(rows[old], age=2.0), dataclasses.replace(rows[-1], age=None)
    with mock.patch.object(demo, "open_or_draw", lambda *_: dataclasses.replace(source, rows=rows)):
        status, out, _ = faceage("audit", "--dataset=demo", f"--model={model}", f"--workdir={folder}", "--faces=12")
    assert status == 0
    with (folder / "audit.csv").open(newline="") as file:
        table = list(csv.DictReader(file))
    first = {int(row["dataset_row"]): (row["path"], row["age"]) for row in table[:12]}
    assert (first[young], first[old]) == (("'=<b>.jpg", "70-79"), (rows[old].path, "2.0"))
    assert sorted(int(row["dataset_row"]) for row in table) == list(range(1199))
    assert (np.diff([float(row["suspicion"]) for row in table]) <= 0).all()
    assert f"Test photos among them: {sum(row['tested'] == '1' for row in table)}." in out
    assert "The model trained on the people in" in out
    page = (folder / "audit.html").read_text()
    assert page.count("data:image/jpeg;base64,/9j/") == 12
    assert "=&lt;b&gt;.jpg" in page
    assert "Label 70-79, estimated" in page
    assert {path.name: path.stat().st_mode & 0o777 for path in folder.iterdir()} == {
        "audit.csv": 0o600,
        "audit.html": 0o600,
    }


def test_from_python(demo_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    faceage_jax.prepare("csv", write_photo_table(tmp_path, people=20, each=1, name="twenty", first=900), align="none")
    result = faceage_jax.audit("twenty", model=demo_run(FROZEN), faces=0)
    assert result.workdir == Path("runs", *os.listdir("runs")).resolve()
    assert sorted(result.table["subject"]) == [f"p{person}" for person in range(900, 920)]
    assert "<img" not in (result.workdir / "audit.html").read_text()
    assert not [line for line in result.summary if "trained on" in line]

    faceage_jax.prepare("csv", write_photo_table(tmp_path, people=5, each=1, name="five"), align="none")
    with pytest.raises(UserError, match=r"5 people.*at least 20"):
        faceage_jax.audit("five")
    (tmp_path / "audit.csv").write_text("my labels")
    with pytest.raises(UserError, match="not an earlier audit"):
        faceage_jax.audit("twenty", model=demo_run(FROZEN), workdir=tmp_path)
    assert faceage_jax.audit("twenty", model=demo_run(FROZEN), faces=0) == result
    with pytest.raises(UserError, match="0 or more"):
        faceage_jax.audit("twenty", faces=-1)
