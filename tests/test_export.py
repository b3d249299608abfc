import jax
import numpy as np
import pytest
from support import ABC_SWIN, CA_XTREE, predictions_of

from faceage_jax.data import dataset, shards
from faceage_jax.experiments.load_config import load_config
from faceage_jax.faces.align import model_input
from faceage_jax.inference import export


def run_stablehlo(path, images):
    return jax.export.deserialize(bytearray(path.read_bytes())).call(images)


def run_onnx(path, images):
    session = pytest.importorskip("onnxruntime").InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(["age", "probabilities"], {"images": images})


@pytest.mark.parametrize("config", [ABC_SWIN, CA_XTREE, "siglip:res=32,head=prior,epochs=2,protocol=kfold"])
@pytest.mark.parametrize(("kind", "run"), [("stablehlo", run_stablehlo), ("onnx", run_onnx)])
def test_an_export_gives_the_runs_own_ages(demo_run, faceage, tmp_path, config, kind, run):
    if kind == "onnx":
        pytest.importorskip("jax2onnx")
    status, _, err = faceage("export", f"--model={demo_run(config)}", f"--format={kind}", f"--out={tmp_path}/model")
    assert status == 0, err
    rows = predictions_of(demo_run(config))[:7]
    faces = shards.FaceSource(dataset.open_dataset("demo", dataset.data_root()).shards)
    ages, probabilities = run(
        tmp_path / "model", np.stack([model_input(faces[row["dataset_row"]], load_config(config).res) for row in rows])
    )
    np.testing.assert_allclose(ages, [float(row["predicted_age"]) for row in rows], atol=0.01)
    np.testing.assert_allclose(probabilities.sum(-1), 1, atol=1e-4)


def test_an_export_that_disagrees_is_not_written(demo_run, faceage, tmp_path, monkeypatch):
    def wrong(function, res):
        return b"model", jax.jit(lambda images: (function(images)[0] + 0.02, function(images)[1]))

    monkeypatch.setitem(export._WRITERS, "stablehlo", wrong)
    status, _, err = faceage("export", f"--model={demo_run(CA_XTREE)}", "--format=stablehlo", f"--out={tmp_path}/m")
    assert (status, "differs from JAX by 0.02 years" in err, list(tmp_path.iterdir())) == (2, True, [])
