"""The two models inside the package. The tests on real photos download SigLIP."""

import csv
import json
import shutil
import types

import numpy as np
import pytest
from support import parts_of

import faceage_jax
from faceage_jax import AgeEstimator
from faceage_jax.stored import model_info


def test_they_are_small_and_state_their_terms():
    assert sum(file.stat().st_size for folder in model_info.SHIPPED.values() for file in folder.iterdir()) < 3e6
    (terms,) = json.loads((model_info.SHIPPED["builtin"] / "model.json").read_text())["run"]["terms"]
    assert "NON-COMMERCIAL" in terms
    assert terms in (model_info.SHIPPED["builtin"] / "README.md").read_text()
    seen = json.loads((model_info.SHIPPED["zero-shot"] / "seen.json").read_text())
    assert not seen["trained"]["photos"]
    assert not seen["validated"]["likenesses"]


def test_without_a_network_one_message_says_what_to_fetch(faceage, monkeypatch):
    def offline(*_, **__):
        raise FileNotFoundError

    monkeypatch.delenv("FACEAGE_WEIGHTS", raising=False)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    monkeypatch.setattr("faceage_jax.faces.detect.YuNet", lambda *_: types.SimpleNamespace(sha256=""))
    status, out, err = faceage("predict", "photo.jpg")
    (message,) = err.splitlines()
    assert status == 2
    assert out == ""
    assert "google/siglip-base-patch16-224/resolve/" in message
    assert "FACEAGE_WEIGHTS" in message


def test_a_folder_of_such_a_name_needs_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model_info.SHIPPED["zero-shot"], "builtin")
    assert model_info.load("./builtin").record["run"]["name"] == "zero-shot"


@pytest.mark.parametrize("name", ["builtin", pytest.param("zero-shot", marks=pytest.mark.long)])
def test_they_tell_the_ages_of_real_faces(real_data, name):
    with (real_data / "aaf.csv").open() as file:
        rows = sorted((row for row in csv.DictReader(file) if row["split"] == "val"), key=lambda row: int(row["age"]))[
            ::50
        ]
    results = AgeEstimator.load(name).predict_many([real_data / row["path"] for row in rows])
    ages, true = np.array([faces[0].age for _, faces, _ in results]), np.array([int(row["age"]) for row in rows])
    assert np.abs(ages - true).mean() < 0.7 * np.abs(true - np.median(true)).mean()


@pytest.mark.long
def test_builtin_is_not_scored_on_what_it_trained_on(real_data, tmp_path):
    # It trained on every photo of so rare an age.
    lines = [
        line
        for line in (real_data / "utkface_holdout.csv").read_text().splitlines()
        if ",99," in line or ",100," in line
    ]
    parts = {f"{real_data}/{line.split(',')[0]}": line.split(",")[-1] for line in lines}
    (tmp_path / "oldest.csv").write_text("\n".join(["path,age", *(f"{path},99" for path in parts)]))
    faceage_jax.prepare("csv", tmp_path / "oldest.csv", max_bad_percent=50)
    scored = parts_of(faceage_jax.evaluate(dataset="oldest", workdir=tmp_path / "score").workdir)
    assert {parts[path] for path, part in scored.items() if part == "test"} == {"test"}
    assert "seen by the source model" in scored.values()
