import base64
import csv
import io
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import scipy.stats
from PIL import Image
from support import ABC_SWIN, CA_XTREE, metrics_of, predictions_of, save_face, snapshot, write_photo_table

from faceage_jax import AgeEstimator, UserError, cli
from faceage_jax.faces.align import Alignment
from faceage_jax.faces.decode import read_photo
from faceage_jax.io import hub
from faceage_jax.stored import model_folder


@pytest.fixture(scope="module")
def cropped(tmp_path_factory):
    """Photos, and a model of them that needs no detector."""
    folder = tmp_path_factory.mktemp("cropped")
    assert cli.run(["prepare", "csv", str(write_photo_table(folder, people=70, name="cropped")), "--align=none"]) == 0
    assert cli.run(["train", f"--config={CA_XTREE},dataset=cropped,size=nano", f"--workdir={folder}/run"]) == 0
    return folder


def test_predict_repeats_the_runs_own_ages_and_intervals(cropped):
    rows = predictions_of(cropped / "run")
    results = AgeEstimator.load(cropped / "run").predict_many([cropped / row["path"] for row in rows], at_least=18)
    faces = [face for _, (face,), _ in results]
    for row, face in zip(rows, faces, strict=True):
        expected = [float(row[name]) for name in ("predicted_age", "low", "high", "p_at_least_18")]
        assert [face.age, face.low, face.high, face.p_at_least] == pytest.approx(expected, rel=0.05, abs=0.1)
    assert np.mean([face.calibrated for face in faces]) > 0.85


def test_sources_that_their_owner_refills_or_closes(cropped):
    estimator, paths = AgeEstimator.load(cropped / "run"), [cropped / f"img/{number}.jpg" for number in range(16)]
    buffer = np.empty((64, 64, 3), np.uint8)

    def in_turn(opener):
        for path in paths:
            with opener(path) as opened:
                yield opened

    def ages(photos):
        return [faces[0].age for _, faces, _ in estimator.predict_many(photos)]

    refilled = (np.add(read_photo(path), 0, out=buffer) for path in paths)
    assert ages(paths) == ages(refilled) == ages(in_turn(Image.open)) == ages(in_turn(lambda path: path.open("rb")))
    assert len(set(ages(paths))) == 16
    assert len(ages(paths[0].read_bytes())) == 1


def test_several_thresholds_and_the_embedding(cropped, faceage):
    estimator, photo = AgeEstimator.load(cropped / "run"), cropped / "img/3.jpg"
    (face,) = estimator.predict(photo, at_least=[18, 30], embedding=True)
    assert face.p_at_least == {age: estimator.predict(photo, at_least=age)[0].p_at_least for age in (18, 30)}
    flags = "--at_least=18", "--at_least=30", "--embedding", "--format=jsonl"
    (line,) = json.loads(faceage("predict", f"--model={cropped}/run", photo, *flags)[1])["faces"]
    assert [line["p_at_least_18"], line["p_at_least_30"]] == pytest.approx([*face.p_at_least.values()], abs=1e-4)
    assert line["embedding"] == pytest.approx(face.embedding, abs=1e-4)
    assert face.embedding.std() > 0


def test_an_error_quotes_one_line_at_most(cropped, faceage):
    text = base64.encodebytes((cropped / "img/0.jpg").read_bytes() * 9).decode()
    with pytest.raises(UserError, match="b64decode") as raised:
        AgeEstimator.load(cropped / "run").predict(text)
    _, out, err = faceage("predict", f"--model={cropped}/run", text)
    assert max(map(len, [str(raised.value), *out.splitlines(), *err.splitlines()])) < 240


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_fails_at_once(cropped):
    estimator = AgeEstimator.load(cropped / "run")
    for call in (lambda: estimator.predict(cropped / "img/0.jpg"), lambda: AgeEstimator.load(cropped / "run")):
        if not (child := os.fork()):
            signal.alarm(20)
            try:
                call()
            except UserError as error:
                os._exit(7 * ("--preload" in str(error)))
            finally:
                os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_any_number_of_faces_compiles_three_shapes(cropped):
    estimator, photo = AgeEstimator.load(cropped / "run/model"), read_photo(cropped / "img/0.jpg")
    (alone,) = estimator.predict(photo)
    for count in range(1, 20):
        ages = [result.faces[0].age for result in estimator.predict_many([photo] * count)]
        assert ages == pytest.approx([alone.age] * count, abs=1e-3)
    assert estimator._backend._predict_batch._cache_size() == 3


def test_bad_input_from_python(cropped):
    estimator = AgeEstimator.load(cropped / "run")
    for photo, message in [
        (np.zeros((9, 9, 3)), "not uint8 RGB"),
        ("gone.jpg", "missing"),
        (cropped, "folder"),
        (3, "int"),
    ]:
        with pytest.raises(UserError, match=message):
            estimator.predict(photo)
    with pytest.raises(UserError, match="from 1 to 122"):
        estimator.predict(cropped / "img/0.jpg", at_least=200)


def test_one_bad_file_does_not_stop_the_rest(cropped, faceage, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.JPG").write_text("no")
    save_face(tmp_path / '=cmd,"x".jpg')
    command = "predict", f"--model={cropped}/run", "bad.JPG", '=cmd,"x".jpg'
    status, out, err = faceage(*command, "--format=jsonl")
    bad, good = map(json.loads, out.splitlines())
    assert status == 3, err
    assert set(bad) == {"path", "error"}
    assert "bad.JPG: not a JPEG" in err
    assert good["faces"][0]["box"] == [0, 0, 64, 64]
    bad, row = csv.DictReader(io.StringIO(faceage(*command, "--format=csv")[1]))
    assert row["path"] == '\'=cmd,"x".jpg'
    assert float(row["age"]) == good["faces"][0]["age"]
    assert bad["age"] == ""
    (tmp_path / "empty").mkdir()
    _, out, err = faceage(*command, "empty")
    assert f"{good['faces'][0]['age']:.1f}" in out
    assert "empty: a folder, and no photo" in err


def test_pictures_never_overwrite_anything(cropped, faceage, tmp_path):
    for name in ("a.jpg", "sub/a.jpg"):
        save_face(tmp_path / name)
    before = snapshot(tmp_path)
    assert faceage("predict", f"--model={cropped}/run", tmp_path, f"--draw={tmp_path}", f"--explain={tmp_path}")[0] == 0
    after = snapshot(tmp_path)
    assert before.items() <= after.items()
    assert sorted(path.name for path in after.keys() - before.keys()) == [
        "a-2.jpg",
        "a-3.jpg",
        "a.face1-2.png",
        "a.face1.png",
    ]


@pytest.mark.parametrize(
    ("name", "decoy"), [("a[1]", "a1"), ("a*", "ab"), ("a?", "ab"), ("{a,b}", "a"), ("a%d~", "a1~")]
)
def test_paths_are_never_patterns(cropped, faceage, tmp_path, monkeypatch, name, decoy):
    monkeypatch.chdir(tmp_path)
    for photo in (f"{name}/{name}.jpg", f"{name}/in{name}/1.jpg", f"{name}.jpg", f"{decoy}/2.jpg", f"{decoy}.jpg"):
        save_face(tmp_path / photo)
    flags = f"--model={cropped}/run", "--format=jsonl", f"--draw=drawn/{name}", f"--explain=explained/{name}"
    status, out, err = faceage("predict", name, f"{name}.jpg", *flags)
    assert status == 0, err
    paths = [json.loads(line)["path"] for line in out.splitlines()]
    assert paths == [f"{name}/{name}.jpg", f"{name}/in{name}/1.jpg", f"{name}.jpg"]
    assert set(os.listdir(f"drawn/{name}")) == {f"{name}.jpg", "1.jpg", f"{name}-2.jpg"}
    assert len(os.listdir(f"explained/{name}")) == 3


WITHOUT_JAX = """
import dataclasses, sys
import numpy as np
from faceage_jax import AgeEstimator, cli
from faceage_jax.commands import flags, predict
from faceage_jax.distribution import Estimate, ModelOutput
from faceage_jax.faces.align import Alignment
from faceage_jax.scoring.correction import Correction
from faceage_jax.stored import model_info

model = dataclasses.replace(model_info.load("builtin"), alignment=Alignment("none"), correction=Correction())

class BrightnessAsAge:
    def predict(self, faces):
        ages = faces.mean((1, 2, 3))
        bells = np.exp(-np.square(model.scale.bins - ages[:, None]) / 50)
        return ModelOutput(Estimate(ages, bells / bells.sum(1, keepdims=True)), np.zeros((len(faces), 1536)))

estimator = AgeEstimator(model, backend=BrightnessAsAge())
photos = [np.full((300, 300, 3), level, np.uint8) for level in range(20, 60)]
faces = [face for _, (face,), _ in estimator.predict_many(photos, at_least=40)]
assert [face.age for face in faces] == list(range(20, 60))
assert all(face.low < face.age < face.high for face in faces)
assert faces[0].p_at_least < 0.5 < faces[-1].p_at_least
assert [track.age for track in estimator.predict_video(photos[:1], fps=5)] == [20]

assert cli.run(["predict", "--model=./missing", sys.argv[1]]) == 2
assert cli.run(["predict", "--at_least=200", sys.argv[1]]) == 2
assert predict.predict_files(estimator, flags.parse(["predict", sys.argv[1], "--format=jsonl"])) == 0
assert not {"jax", "flax"} & set(sys.modules)
"""


def test_the_estimator_and_the_command_need_no_jax_without_a_jax_model(tmp_path):
    Image.new("RGB", (64, 64), (33, 33, 33)).save(photo := tmp_path / "grey.png")
    done = subprocess.run([sys.executable, "-c", WITHOUT_JAX, photo], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["faces"][0]["age"] == 33


def test_paths_lead_to_the_leaves_that_make_the_estimate(cropped, monkeypatch):
    monkeypatch.setattr("faceage_jax.inference.jax_backend.PATHS_PER_TREE", 64)
    estimator = AgeEstimator.load(cropped / "run")
    (face,) = estimator.predict(cropped / "img/0.jpg")
    paths = estimator.explain(face).paths
    below = [path.probability * scipy.stats.norm.cdf(face.age, path.leaf_age, path.leaf_spread) for path in paths]
    assert sum(below) / 5 == pytest.approx(0.5, abs=0.005)
    leaves = estimator.model.arrays["head.leaf_mean"]
    assert {p.leaf_age for p in paths if (p.tree, p.turns) == (1, "LLLLRL")} == {float(leaves[1, 2] * np.float32(100))}


def test_prediction_imports_no_training_code(cropped):
    code = (
        "import sys; from faceage_jax import cli; assert cli.run(sys.argv[1:]) == 0; "
        "assert not {'tensorflow_datasets', 'grain', 'orbax.checkpoint', 'torch'} & set(sys.modules); "
        "import os; assert os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'] == 'false'"
    )
    command = [sys.executable, "-c", code, "predict", f"--model={cropped}/run", cropped / "img/0.jpg"]
    assert subprocess.run(command).returncode == 0


def test_a_model_loads_from_the_hub_by_its_id(cropped, monkeypatch):
    monkeypatch.setattr(
        hub, "download", lambda repo, name, remedy: {"someone/ages": cropped / "run/model"}[repo] / name
    )
    assert model_folder.load("someone/ages").digest == model_folder.load(cropped / "run").digest


def test_a_newer_or_damaged_model_is_refused(cropped, tmp_path):
    folder = shutil.copytree(cropped / "run/model", tmp_path / "model")
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-4] + b"1234")
    with pytest.raises(UserError, match="damaged"):
        AgeEstimator.load(folder)
    (folder / "model.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="Upgrade faceage-jax"):
        AgeEstimator.load(folder)


@pytest.mark.parametrize("content", ["[]", "{}", '{"format_version": 2}', "null", '{"trained": 3'])
@pytest.mark.parametrize("name", ["model.json", "seen.json"])
def test_a_file_of_the_wrong_shape_is_named(cropped, faceage, tmp_path, name, content):
    folder = shutil.copytree(cropped / "run/model", tmp_path / "model")
    (folder / name).write_text(content)
    status, _, err = faceage("evaluate", f"--model={folder}", "--dataset=cropped", f"--workdir={tmp_path}/score")
    assert status == 2, err
    assert name in err
    assert "damaged" in err


def test_the_model_card(demo_run):
    card = (demo_run(ABC_SWIN) / "model/README.md").read_text()
    for fact in (
        "synthetic",
        "holdout",
        "ages 0-122",
        f"MAE {metrics_of(demo_run(ABC_SWIN))['test']['mae']:.2f}",
    ):
        assert fact in card


def test_a_zoomed_model_scores_and_predicts_as_it_trained(real_data, faceage, tmp_path):
    photos = sorted((real_data / "FGNET/images").iterdir())[::16]
    parts = itertools.cycle(["train", "val", "test"])
    lines = [f"{photo},{photo.name[4:6]},{part}" for photo, part in zip(photos, parts, strict=False)]
    (tmp_path / "zoomed.csv").write_text("\n".join(["path,age,split", *lines]))
    assert faceage("prepare", "csv", tmp_path / "zoomed.csv")[0] == 0
    config = f"--config={ABC_SWIN},size=nano,dataset=zoomed"
    assert faceage("train", config, "--config.face_zoom=1.6", f"--workdir={tmp_path}/run")[0] == 0
    assert faceage("evaluate", f"--model={tmp_path}/run", "--dataset=zoomed", f"--workdir={tmp_path}/score")[0] == 0
    trained, scored = (predictions_of(tmp_path / name) for name in ("run", "score"))
    ages = [float(row["predicted_age"]) for row in trained]
    assert [float(row["predicted_age"]) for row in scored] == pytest.approx(ages, abs=1e-3)
    estimator = AgeEstimator.load(tmp_path / "run")
    assert estimator.model.alignment == Alignment(hide_neighbours=True).zoomed(1.6)
    assert [estimator.predict(row["path"], cropped=True)[0].age for row in trained] == pytest.approx(ages, abs=0.1)


def test_real_photos_with_two_faces_and_with_none(demo_run, real_data, faceage, tmp_path):
    estimator, portrait = (
        AgeEstimator.load(demo_run(ABC_SWIN)),
        read_photo(real_data / "FGNET/images/001A22.JPG"),
    )
    left, right = sorted(estimator.predict(np.hstack([portrait, portrait])), key=lambda face: face.box[0])
    assert right.box[0] - left.box[0] == pytest.approx(portrait.shape[1], abs=20)
    assert left.low <= left.age <= left.high
    assert estimator.explain(left).head_maps.shape == (4, 7, 7)

    Image.new("RGB", (640, 480), "green").save(blank := tmp_path / "blank.png")
    status, out, _ = faceage("predict", f"--model={demo_run(ABC_SWIN)}", blank, "--format=jsonl")
    assert status == 0
    assert json.loads(out) == {"path": str(blank), "faces": [], "skipped": []}
    assert len(estimator.predict(blank, cropped=True)) == 1
