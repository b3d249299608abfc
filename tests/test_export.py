import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import cv2
import jax
import numpy as np
import pytest
from etils import epath
from support import ABC_SWIN, CA_XTREE, FROZEN, normal, predictions_of, save_face

from faceage_jax import AgeEstimator, UserError
from faceage_jax.ages import AgeScale
from faceage_jax.data import dataset, demo, shards
from faceage_jax.data.leakage.seen import Seen
from faceage_jax.faces.align import Alignment, model_input
from faceage_jax.faces.quality import Quality
from faceage_jax.faces.yunet import YuNet
from faceage_jax.inference import export
from faceage_jax.inference.jax_backend import JaxBackend
from faceage_jax.models.backbones.siglip import SiglipSpec
from faceage_jax.models.heads.prior import PriorSpec
from faceage_jax.models.heads.softmax import SoftmaxSpec
from faceage_jax.models.model import Architecture
from faceage_jax.models.weights import blank_model, expected_shapes
from faceage_jax.runtime import ort
from faceage_jax.scoring.calibration import Calibration
from faceage_jax.scoring.correction import Correction
from faceage_jax.scoring.old_prints import PrintCorrection
from faceage_jax.scoring.out_of_distribution import OodRecord
from faceage_jax.stored import model_folder, onnx_file

ANYTHING = OodRecord(poor=Quality(0, 0))
EXAMPLE = Path(__file__).parent.parent / "examples/predict_onnx.py"


def open_stablehlo(path):
    content = path.read_bytes()
    return jax.export.deserialize(bytearray(content)).call, json.loads(content.rsplit(b"\n", 2)[1])


def open_onnx(path):
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    about = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert [output.name for output in session.get_outputs()] == about["outputs"]
    return lambda images: session.run(None, {"images": images}), about


OPENERS = {"stablehlo": open_stablehlo, "onnx": open_onnx}


@pytest.fixture(params=OPENERS)
def kind(request):
    if request.param == "onnx":
        pytest.importorskip("jax2onnx")
    return request.param


def untrained(scale, folder, head=SoftmaxSpec, **fields):
    """An uncalibrated model without a card."""
    architecture = Architecture(SiglipSpec("nano"), head(), 32, scale)
    arrays = {name: normal(0, *shape) / 4 for name, shape in expected_shapes(architecture).items()}
    folder = epath.Path(folder) / "untrained"
    model = model_folder.SavedModel(Alignment(), Calibration(), scale.groups, architecture=architecture, arrays=arrays)
    model_folder.save(
        folder, dataclasses.replace(model, **fields), Seen(), {"run": {"dataset": "demo", "init": "random"}}, "card"
    )
    (folder / "README.md").unlink()
    return model_folder.load(folder)


@pytest.mark.parametrize("config", [FROZEN, CA_XTREE, pytest.param(ABC_SWIN, marks=pytest.mark.long)])
def test_an_export_gives_the_runs_own_answers_and_describes_itself(kind, demo_run, faceage, tmp_path, config):
    status, _, err = faceage("export", f"--model={demo_run(config)}", f"--format={kind}", f"--out={tmp_path}/model")
    assert status == 0, err
    assert list(tmp_path.iterdir()) == [tmp_path / "model"]
    weights = (demo_run(config) / "model/model.safetensors").stat().st_size
    assert (tmp_path / "model").stat().st_size < 1.2 * weights + 200_000  # Each platform's form shares them.
    run, about = OPENERS[kind](tmp_path / "model")
    rows = predictions_of(demo_run(config))[:7]
    faces = shards.FaceSource(demo.open_or_draw("demo", dataset.data_root()).shards)
    images = np.stack([model_input(faces[row["dataset_row"]], about["res"]) for row in rows])
    age, probabilities, low, high, chances, *_ = run(images)
    first, last = about["ages"]
    for name, got in {"predicted_age": age, "low": low, "high": high, "p_at_least_18": chances[:, 18 - first]}.items():
        np.testing.assert_allclose(got, [float(row[name]) for row in rows], atol=0.01, err_msg=name)
    np.testing.assert_allclose(probabilities.sum(-1), 1, atol=1e-4)
    assert chances.shape == probabilities.shape == (7, last - first + 1)
    assert about["alignment"] == json.loads((demo_run(config) / "model/model.json").read_text())["alignment"]
    assert about["terms"] == (demo_run(config) / "model/README.md").read_text()
    assert about["calibrated"] is True
    assert about["groups"] == []
    assert about.get("jax_version") == (jax.__version__ if kind == "stablehlo" else None)


def test_an_export_corrects_old_prints(kind, tmp_path):
    plain = untrained(AgeScale(), tmp_path)
    correction = PrintCorrection((0.0,) * blank_model(plain.architecture).backbone.width, threshold=-30.0)
    export.export(untrained(AgeScale(), tmp_path, old_prints=correction), kind, epath.Path(tmp_path / "model"))
    images = export._probe_images(32)
    apparent = JaxBackend(plain).predict(images).estimate.probabilities
    probabilities = OPENERS[kind](tmp_path / "model")[0](images)[1]
    np.testing.assert_allclose(probabilities, apparent @ correction.effect.true_ages(AgeScale()), atol=1e-3)


def test_an_uncalibrated_export_without_its_card_says_so(kind, tmp_path):
    export.export(untrained(AgeScale(16, 77), tmp_path, PriorSpec), kind, epath.Path(tmp_path / "model"))
    run, about = OPENERS[kind](tmp_path / "model")
    _, probabilities, _, _, chances, *_ = run(export._probe_images(32))
    np.testing.assert_allclose(chances, probabilities @ np.tri(62), atol=1e-5)
    assert about["calibrated"] is False
    assert about["ages"] == [16, 77]
    assert "inherits the terms of its data (demo)" in about["terms"]


def test_an_export_of_age_groups_has_no_years(kind, tmp_path):
    groups = ["0-12", "13-17", "18-122"]
    export.export(untrained(AgeScale.of_groups(tuple(groups)), tmp_path), kind, epath.Path(tmp_path / "model"))
    run, about = OPENERS[kind](tmp_path / "model")
    index, probabilities, *_ = run(export._probe_images(32))
    np.testing.assert_array_equal(index, probabilities.argmax(-1))
    assert about["ages"] is None
    assert about["groups"] == groups


def test_an_export_that_disagrees_in_any_output_is_not_written(tmp_path, monkeypatch):
    model, out = untrained(AgeScale(16, 77), tmp_path), epath.Path(tmp_path / "model")
    right = []

    def wrong(function, model):
        right[:] = right or jax.device_get(jax.jit(function)(export._probe_images(32)))
        off = [part + error * (at == output) for at, part in enumerate(right)]
        return b"model", lambda images: [part[:1] if len(images) == 1 else part[1:] for part in off]

    monkeypatch.setitem(export._WRITERS, "stablehlo", wrong)
    for output, error in enumerate([0.02, 0.002, 0.02, np.nan, 0.002]):  # noqa: B007
        with pytest.raises(UserError, match="differs from JAX"):
            export.export(model, "stablehlo", out)
        assert not out.exists()
    error = 0
    assert export.export(model, "stablehlo", out) < 1e-3


def test_an_export_replaces_only_an_earlier_export_or_an_empty_file(kind, tmp_path):
    model, earlier = untrained(AgeScale.of_groups(("0-17", "18-122")), tmp_path), epath.Path(tmp_path / "age.csv")
    earlier.touch()
    export.export(model, kind, earlier)
    export.export(dataclasses.replace(model, alignment=Alignment("none")), kind, earlier)
    about = OPENERS[kind](tmp_path / "age.csv")[1]
    assert about["alignment"]["method"] == "none"

    others = {"labels.csv": b"path,age\n", "other.onnx": b"\x08\x08\0", "about": f"\n{json.dumps(about)}\n".encode()}
    for name, content in others.items():
        (tmp_path / name).write_bytes(content)
    for name in (*others, "."):
        with pytest.raises(UserError, match="is not an earlier export"):
            export.export(model, kind, epath.Path(tmp_path / name))
    assert {name: (tmp_path / name).read_bytes() for name in others} == others


def rewrite_metadata(source, target, **changes):
    import onnx

    model = onnx.load(source)
    entries = {entry.key: entry.value for entry in model.metadata_props} | changes
    onnx.helper.set_model_props(model, {key: value for key, value in entries.items() if value is not None})
    onnx.save(model, target)


@pytest.fixture(scope="module")
def exported(demo_run, tmp_path_factory):
    """The folder of a CA-XTree with a correction, and its .onnx file."""
    pytest.importorskip("jax2onnx")
    folder = epath.Path(tmp_path_factory.mktemp("exported"))
    model = dataclasses.replace(model_folder.load(demo_run(CA_XTREE)), correction=Correction((10, 50), (4, -3)))
    model_folder.save(folder / "model", model, model.seen(), model.record, model.card())
    export.export(model_folder.load(folder), "onnx", folder / "age.onnx")
    return folder / "model", folder / "age.onnx"


def test_an_onnx_file_has_a_plain_graph_with_folded_batch_norm(exported):
    import onnx

    model = onnx.load(exported[1])
    onnx.checker.check_model(model, full_check=True)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 18)]
    assert model.ir_version == 8
    nodes, weights = model.graph.node, {array.name for array in model.graph.initializer}
    convolutions = [node for node in nodes if node.op_type == "Conv"]
    assert sum(len(node.input) == 3 for node in convolutions) == 13  # Each has taken in its BatchNorm as a bias.
    convolved = {node.output[0] for node in convolutions}
    after = [node for node in nodes if node.op_type in ("Mul", "Add") and convolved.intersection(node.input)]
    assert not any(weights.intersection(node.input) for node in after)
    assert sum(node.op_type == "Shape" for node in nodes) < 6
    assert [part.f for node in nodes for part in node.attribute if part.name == "beta"] == [1, 1]  # Quantisers need it.


def test_an_onnx_file_carries_all_of_the_models_metadata(exported):
    stored, carried = model_folder.load(exported[0]), onnx_file.load(exported[1])
    for name in ("record", "alignment", "calibration", "correction", "groups", "digest"):
        assert getattr(carried, name) == getattr(stored, name), name
    assert carried.card() == stored.card()
    assert stored.ood.gaussians
    np.testing.assert_equal(carried.ood.to_stored(), stored.ood.to_stored())
    assert not carried.locate("seen.json").exists()


def test_an_onnx_file_predicts_as_its_model_does_without_jax(exported, faceage, tmp_path, monkeypatch):
    monkeypatch.setenv("FACEAGE_PRECISION", "float32")
    for number in range(20):  # More than one batch.
        save_face(tmp_path / f"{number}.jpg", 5 + 3 * number, number, side=256)
    flags = ["predict", tmp_path, "--cropped", "--format=jsonl", "--at_least=18", "--age_check=18", "--embedding"]
    alone = "import sys; sys.modules.update(jax=None, jax2onnx=None, onnx=None); import faceage_jax.cli as c; c.main()"
    got = subprocess.check_output([sys.executable, "-c", alone, *flags, f"--model={exported[1]}"], text=True)
    expected = faceage(*flags, f"--model={exported[0]}")[1]

    def leaves(output):
        return dict(jax.tree.leaves_with_path([json.loads(line) for line in output.splitlines()]))

    assert leaves(got) == pytest.approx(leaves(expected), abs=0.02)
    assert len({json.loads(line)["faces"][0]["doubt"] for line in got.splitlines()}) > 2


def test_onnx_files_that_cannot_predict_are_explained(exported, faceage, tmp_path):
    rewrite_metadata(exported[1], tmp_path / "older.onnx", model_folder=None)
    rewrite_metadata(exported[1], tmp_path / "foreign.onnx", model_folder=None, outputs=None)
    rewrite_metadata(exported[1], tmp_path / "damaged.onnx", model_folder='"UEsD"')
    (tmp_path / "cut.onnx").write_bytes(exported[1].read_bytes()[:5000])
    causes = dict(
        older="older export.*Export the model again",
        foreign="not a faceage-jax model",
        damaged="damaged.*Export the model again",
        cut="cannot load.*Export the model again",
        missing="does not exist",
    )
    for name, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            AgeEstimator.load(tmp_path / f"{name}.onnx")
    photo, model = save_face(tmp_path / "face.jpg"), f"--model={exported[1]}"
    assert "cannot explain" in faceage("predict", photo, model, f"--explain={tmp_path}/why")[2]
    assert "can only predict" in faceage("evaluate", model, "--dataset=demo", f"--workdir={tmp_path}/run")[2]


def test_onnx_runtime_starts_without_telemetry_and_its_absence_is_explained(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UserError, match="pip install onnxruntime"):
        ort.session(b"")
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_the_onnx_example_answers_as_predict_does(demo_run, real_data, tmp_path):
    pytest.importorskip("jax2onnx")
    alignment = Alignment(hide_neighbours=True).zoomed(1.3)
    model = dataclasses.replace(model_folder.load(demo_run(CA_XTREE)), alignment=alignment)
    export.export(model, "onnx", epath.Path(tmp_path / "age.onnx"))
    rewrite_metadata(tmp_path / "age.onnx", tmp_path / "age.onnx", **{"onnx.infer": "onnxruntime.quant"})
    portrait = cv2.imread(real_data / "FGNET/images/001A22.JPG")
    pair = cv2.copyMakeBorder(cv2.resize(portrait, (400, 500)), 0, 0, 0, 200, cv2.BORDER_REPLICATE)
    pair[180:380, 290:450] = cv2.resize(portrait, (160, 200))
    photos = {
        "portrait.jpg": portrait,
        "pair.jpg": pair,
        "large.jpg": cv2.resize(portrait, None, fx=5, fy=5),
        "distant.jpg": cv2.copyMakeBorder(portrait, 300, 600, 500, 200, cv2.BORDER_REPLICATE),
    }
    # Importing any of these would fail.
    alone = "import runpy, sys; sys.modules.update(jax=None, faceage_jax=None, PIL=None); del sys.argv[0]; "
    command = [sys.executable, "-c", alone + "runpy.run_path(sys.argv[0], run_name='__main__')", EXAMPLE]
    estimator, yunet = AgeEstimator(dataclasses.replace(model, ood=ANYTHING)), YuNet()._path
    for name, photo in photos.items():
        cv2.imwrite(tmp_path / name, photo)
        output = subprocess.check_output([*command, tmp_path / "age.onnx", yunet, tmp_path / name, "30"])
        face = estimator.predict(tmp_path / name, at_least=30)[0]
        expected = dict(age=face.age, low=face.low, high=face.high, p_at_least_30=face.p_at_least, calibrated=True)
        assert json.loads(output) == pytest.approx(expected, abs=0.02), name
