"""The models inside the package. The tests on real photos download SigLIP 2, and only long ones its large size."""

import csv
import json
import shutil
import types

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from support import parts_of

import faceage_jax
from faceage_jax import AgeEstimator
from faceage_jax.configs import ca_xtree
from faceage_jax.models.heads.prior import check_prior
from faceage_jax.models.model import Architecture
from faceage_jax.stored import migrations, model_info

ON_SIGLIP = "builtin", "large"


def test_they_are_small():
    assert sum(file.stat().st_size for name in ON_SIGLIP for file in model_info.SHIPPED[name].iterdir()) <= 8e6
    assert (model_info.SHIPPED["fast"] / model_info.WEIGHTS).stat().st_size <= 32e6


@pytest.mark.parametrize(("name", "size"), [("builtin", "v2_base"), ("large", "v2_large")])
def test_they_use_no_captions_and_state_their_terms(name, size):
    model = model_info.load(name)
    arrays = model_info.checked_arrays(model.locate(model_info.WEIGHTS), model.record["weights_sha256"])
    architecture = Architecture.from_json(migrations.architecture(model.record["architecture"]))
    assert architecture.backbone.size == size
    assert "head.captions" not in arrays
    check_prior(architecture.head, arrays)
    assert model.alignment.hide_neighbours
    assert "FairFace" in " ".join(model.terms)
    assert [part for part in (*model.terms, "CC BY 4.0", "Apache-2.0", "research") if part not in model.card()] == []


@pytest.mark.parametrize("name", ON_SIGLIP)
def test_the_correction_of_old_prints_never_turns_an_adult_into_a_child(name):
    model = model_info.load(name)
    moves = model_info.checked_arrays(model.locate(model_info.WEIGHTS), model.record["weights_sha256"])
    ages = np.arange(123)
    shifts = ages - moves["head.prior.print_ages"] @ ages
    assert shifts[5:].min() > 0
    assert shifts[:100].max() < 9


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
    assert "google/siglip2-base-patch16-224/resolve/" in message
    assert "FACEAGE_WEIGHTS" in message


def test_fast_answers_without_the_hub(faceage, real_data, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    status, out, err = faceage("predict", "--model=fast", real_data / "FGNET/images/001A08.JPG", "--format=jsonl")
    assert status == 0, err
    (face,) = json.loads(out)["faces"]
    assert face["low"] < face["age"] < min(face["high"], 21)  # The photo shows a child.
    assert "group" not in face


def test_fast_doubts_old_prints_and_few_other_photos(real_data):
    prints = sorted((real_data / "FGNET/images").glob("0?[02468]A*"))[::32]  # People that the probe has not seen.
    with (real_data / "aaf.csv").open() as file:
        modern = [real_data / row["path"] for row in csv.DictReader(file) if row["split"] == "train"][::75]
    estimator = AgeEstimator.load("fast")
    old, new = (
        np.mean([faces[0].calibrated for _, faces, _ in estimator.predict_many(photos) if faces])
        for photos in (prints, modern)
    )
    assert old < 0.3
    assert new > 0.7


def test_fast_corrects_old_prints(real_data):
    prints = sorted((real_data / "FGNET/images").glob("0?[02468]A*"))[::16]
    results = AgeEstimator.load("fast").predict_many(prints)
    errors = [faces[0].age - int(path.name[4:6]) for path, (_, faces, _) in zip(prints, results, strict=True) if faces]
    assert abs(np.mean(errors)) < 2.5


def test_fast_states_its_terms_and_sizes_a_run_that_starts_from_it():
    model, config = model_info.load("fast"), ca_xtree.get_config("init=fast")
    assert [part for part in (*model.terms, "CC BY 4.0", "ImageNet", "research") if part not in model.card()] == []
    assert model.alignment.hide_neighbours
    assert (config.size, config.res) == ("base", 112)


def test_a_folder_of_such_a_name_needs_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model_info.SHIPPED["large"], "builtin")
    assert model_info.load("./builtin").record["run"]["name"] == "large"


@pytest.mark.parametrize("name", ["builtin", "fast", pytest.param("large", marks=pytest.mark.long)])
def test_they_tell_the_ages_of_real_faces(real_data, name):
    with (real_data / "aaf.csv").open() as file:
        rows = sorted((row for row in csv.DictReader(file) if row["split"] == "val"), key=lambda row: int(row["age"]))[
            ::50
        ]
    results = AgeEstimator.load(name).predict_many([real_data / row["path"] for row in rows])
    ages, true = np.array([faces[0].age for _, faces, _ in results]), np.array([int(row["age"]) for row in rows])
    assert np.abs(ages - true).mean() < 0.7 * np.abs(true - np.median(true)).mean()


def test_a_number_in_the_picture_does_not_set_the_age(real_data):
    """The earlier `builtin` added about 10 years for such a number."""
    with (real_data / "aaf_teens.csv").open() as file:
        paths = [real_data / row["path"] for row in csv.DictReader(file) if row["split"] == "val"][:5]
    estimator, shifts = AgeEstimator.load(), []
    for path in paths:
        x, y, width, height = estimator.predict(path)[0].box
        ages = []
        for text in ("GO", "45"):
            draw = ImageDraw.Draw(picture := Image.open(path).convert("RGB"))
            draw.rectangle((x, y - height / 4, x + width, y + height / 5), "navy")
            draw.text((x + width / 2, y + height / 15), text, "white", ImageFont.load_default(width / 4), "mm")
            ages.append(estimator.predict(picture)[0].age)
        shifts.append(ages[1] - ages[0])
    assert np.abs(shifts).mean() < 2


@pytest.mark.long
def test_builtin_is_not_scored_on_what_it_was_calibrated_on(real_data, tmp_path):
    with (real_data / "aaf.csv").open() as file:
        rows = list(csv.DictReader(file))
    parts = {str(real_data / row["path"]): row["split"] for row in rows[::80] if row["split"] != "train"}
    (tmp_path / "some.csv").write_text("\n".join(["path,age", *(f"{path},30" for path in parts)]))
    faceage_jax.prepare("csv", tmp_path / "some.csv", max_bad_percent=50)
    scored = parts_of(faceage_jax.evaluate(dataset="some", workdir=tmp_path / "score").workdir)
    assert {parts[path] for path, part in scored.items() if part == "test"} == {"test"}
    assert "seen by the source model" in scored.values()
