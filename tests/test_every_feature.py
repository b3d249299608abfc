"""One use of each feature, on small inputs. `.ci/check-wheel` runs it with the newest versions of the dependencies."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image
from support import metrics_of, predictions_of, write_photo_table
from test_csv import write_workbook
from test_serve import FORM, Served, as_file, form
from test_video import write_video

import faceage_jax
from faceage_jax import cli
from faceage_jax.faces import video

pytestmark = [pytest.mark.long, pytest.mark.charts]

FOREST = "ca_xtree:dataset=mine,size=nano,res=28,epochs=2,batch=16"
FROZEN = "siglip:dataset=mine,size=nano,res=32,epochs=2,batch=16,init=random"


@pytest.fixture(scope="module", autouse=True)
def trained(tmp_path_factory):
    """Changes to a folder that has a data set from a workbook, and a finished `run`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("features"))
        patch.setenv("FACEAGE_DATA_DIR", str(folder / "data"))
        rows = [line.split(",") for line in write_photo_table(folder, people=40).read_text().splitlines()]
        pillow_heif.from_pillow(Image.open("img/0.jpg")).save("img/0.heic")
        rows[1][0] = "img/0.heic"
        write_workbook(folder / "mine.xlsx", rows)
        assert cli.run(["prepare", "csv", "mine.xlsx", "--align=none"]) == 0
        assert cli.run(["train", f"--config={FOREST}", "--workdir=run", "--config.runtime.checkpoint_steps=5"]) == 0
        yield


@pytest.fixture
def output(faceage):
    def run(*argv):
        status, out, err = faceage(*argv)
        assert status == 0, err
        return out

    return run


def test_plan(output):
    assert json.loads(output("plan", f"--config={FOREST}", "--format=json"))["fits"]


def test_resume_with_an_input_process(output):
    workdir = shutil.copytree("run", Path("resumed"))
    shutil.rmtree(max((workdir / "checkpoints").iterdir(), key=lambda path: int(path.name)))
    (workdir / "metrics.json").unlink()
    output("train", f"--config={FOREST}", "--workdir=resumed", "--config.runtime.input_processes=1")
    assert metrics_of(workdir)["resumed_from_step"] > 0
    assert predictions_of(workdir) == predictions_of(Path("run"))


def test_a_teacher_and_the_other_papers_model(output):
    output(
        "train", "--config=abc_swin:dataset=mine,size=nano,res=28,epochs=1,batch=16,teacher=run", "--workdir=student"
    )
    assert "teacher" in metrics_of(Path("student"))["run"]
    output("predict", "--model=student", "img/1.jpg", "--explain=attention")
    assert os.listdir("attention") == ["1.face1.png"]


def test_folds_seeds_compare_and_the_feature_cache(output):
    output("evaluate", f"--config={FROZEN},protocol=kfold,seed=0-1", "--folds=0,1", "--workdir=folds")
    assert Path("folds/seed_1/report.html").exists()
    assert "MAE" in output("compare", "folds", "--format=markdown")
    assert "siglip" in output("cache").lower()


def test_photos_and_a_video_with_pictures(output):
    frame = np.asarray(Image.open("img/1.jpg"))
    paths = "img/0.heic", "img/1.jpg", write_video(Path("clip.mp4"), [frame] * 10)
    options = "--format=jsonl", "--at_least=18", "--draw=drawn", "--explain=explained"
    heic, jpeg, clip = map(json.loads, output("predict", "--model=run", *paths, *options).splitlines())
    assert [len(heic["faces"]), len(jpeg["faces"]), len(clip["tracks"])] == [1, 1, 1]
    assert len(list(video.frames_of(Path("drawn/clip.mp4")))) == 10
    assert len(os.listdir("drawn")) == 3
    assert len(os.listdir("explained")) == 2


def test_serve_gives_the_line_of_predict(output):
    line = output("predict", "--model=run", "img/0.heic", "--format=jsonl", "--at_least=21", "--age_check=18")
    body = form(as_file(Path("img/0.heic").read_bytes(), "img/0.heic"))
    with Served("--model=run") as server:
        assert server.request(body, "/v1/predict?at_least=21&age_check=18", FORM) == (200, json.loads(line))


def test_export(output):
    assert "agrees with JAX" in output("export", "--model=run", "--format=stablehlo", "--out=age.stablehlo")


def test_the_python_functions():
    faceage_jax.prepare("csv", write_photo_table(Path("others"), people=40, first=100), name="others", align="none")
    run = faceage_jax.train(FROZEN, workdir="frozen")
    calibrated = faceage_jax.calibrate(run.workdir, "others", out="calibrated")
    score = faceage_jax.evaluate(model=run.workdir, dataset="others", workdir="score")
    assert faceage_jax.compare([score.workdir])["groups"][0]["mean"] == pytest.approx(score.metrics["test"]["mae"])
    assert len(faceage_jax.audit("others", model=run.workdir).table["path"]) > 100
    (face,) = faceage_jax.AgeEstimator.load(calibrated.workdir).predict("img/1.jpg")
    assert face.low <= face.age <= face.high


def test_the_detector_and_the_built_in_model(output, real_data):
    answer = json.loads(output("predict", real_data / "FGNET/images/001A22.JPG", "--format=jsonl"))
    (face,) = answer["faces"]
    assert face["face_found"]
    assert face["age"] == pytest.approx(35.7, abs=1)  # What it gives with the versions in constraints.txt.
