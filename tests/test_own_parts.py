"""Backbones and heads from outside the package."""

import dataclasses
import inspect
import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import save_face, write_photo_table

import faceage_jax
from faceage_jax import AgeScale, HeadSpec, UserError, register
from faceage_jax.experiments.setup.load_config import load_config
from faceage_jax.experiments.setup.plan import steps_of
from faceage_jax.models.code_digest import code_digest
from faceage_jax.models.weights import blank_model

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    faceage_jax.prepare("csv", write_photo_table(folder, people=150, name="own"), align="none")
    return folder


@pytest.mark.parametrize("example", [pytest.param("laplace_head.py", marks=pytest.mark.long), "patch_backbone.py"])
def test_an_example_trains_and_predicts_in_another_process(example, photos, tmp_path):
    file = shutil.copy(EXAMPLES / example, tmp_path)
    run = faceage_jax.train(f"{file}:dataset=own,size=nano,res=28,epochs=15", workdir=tmp_path / "run")
    assert run.metrics["test"]["mae"] < 0.5 * run.metrics["test"]["constant_guess_mae"]
    _, first, *_ = (run.workdir / "predictions.csv").read_text().splitlines()
    path, _, age, *_ = first.split(",")

    def predict(*flags):
        command = [sys.executable, "-m", "faceage_jax", "predict", "--model=run", "--format=jsonl", photos / path]
        return subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True, text=True)

    shutil.copy(file, run.workdir / "model")
    refused = predict()
    assert refused.returncode == 2, refused.stderr
    assert "--parts=FILE.py" in refused.stderr
    assert "damaged" not in refused.stderr
    served = predict(f"--parts={example}")
    assert json.loads(served.stdout)["faces"][0]["age"] == pytest.approx(float(age), abs=0.5)
    assert "other code" not in served.stderr


def test_editing_a_part_makes_another_run_and_editing_a_comment_does_not(faceage, tmp_path):
    file, text = tmp_path / "mine.py", (EXAMPLES / "laplace_head.py").read_text()
    assert len(text.splitlines()) <= 60

    def train(text):
        file.write_text(text)
        return faceage("train", f"--config={file}:res=28,epochs=1,train_blocks=0", f"--workdir={tmp_path}/run")

    assert train(text)[0] == 0
    assert faceage("predict", f"--model={tmp_path}/run", save_face(tmp_path / "a.jpg"))[0] == 0
    assert "finished already" in train(text.replace("class LaplaceHead", "# A note.\nclass LaplaceHead"))[2]
    status, _, err = train(text.replace("+ jnp.log(spread)", "+ 2 * jnp.log(spread)"))
    assert status == 2, err
    assert "holds another run" in err
    assert "code.head" in err


CELL = """
import functools
import numpy as np
WEIGHT, TABLE = 1.0, np.arange(3)
def helper(x, power=2): return WEIGHT * x ** power + TABLE
class Base:
    gain = 3
class Part(Base):
    def loss(self, x): return [functools.partial(helper, y) for y in x]
class Spec:
    def build(self): return Part()
def unrelated(): return 5
"""


@pytest.mark.parametrize(
    ("old", "new"), [("1.0", "1.5"), ("(3)", "(4)"), ("=2", "=3"), ("**", "*"), ("= 3", "= 4"), ("5", "6")]
)
def test_the_fingerprint_of_a_notebooks_cell_follows_all_that_its_part_uses(old, new):
    def digest(cell):
        exec(cell, names := {"__name__": "notebook"})
        return code_digest(names["Spec"])

    assert (digest(CELL) == digest(CELL.replace(old, new))) == (old == "5")


@pytest.mark.parametrize("example", ["laplace_head.py", "patch_backbone.py"])
def test_the_fingerprint_ignores_line_numbers_module_names_and_read_annotations(example, tmp_path):
    def digest(module, start="", read=False):
        (file := tmp_path / f"{module}.py").write_text(start + (EXAMPLES / example).read_text())
        classes = [item for item in runpy.run_path(file, run_name=module).values() if isinstance(item, type)]
        for own in classes * read:
            inspect.get_annotations(own)  # Python computes them now, and keeps them in the class.
        (spec,) = (own for own in classes if own.__module__ == module and dataclasses.is_dataclass(own))
        return code_digest(spec)

    assert len({digest("one"), digest("two"), digest("three", "# A note.\n"), digest("four", read=True)}) == 1


def test_rerunning_only_the_heads_cell_trains_the_new_code():
    text = (EXAMPLES / "laplace_head.py").read_text()
    exec(text, names := {"__name__": "__main__"})
    config = "siglip:head=laplace,epochs=1"
    before = steps_of(load_config(config), AgeScale())
    exec(text[text.index("class LaplaceHead") :].replace("+ jnp.log", "- jnp.log"), names)
    after = steps_of(load_config(config), AgeScale())
    assert before != after
    assert type(blank_model(after.architecture).head) is names["LaplaceHead"]


def test_a_users_fields_are_settings_of_any_sign_or_shape():
    @register("fields")
    @dataclasses.dataclass(frozen=True)
    class Spec(HeadSpec):
        shift: float = 0.0
        widths: tuple[int, ...] = (8,)

    config = load_config("abc_swin:head=fields", {"model.fields.shift": "-1", "model.fields.widths": (2, 3)})
    assert config.model.head == "fields"
    assert config.model.fields.to_dict() == {"shift": -1, "widths": (2, 3)}
    with pytest.raises(UserError, match="free name"):
        register("softmax")(Spec)
    with pytest.raises(UserError, match="frozen=True"):
        register("plain")(type("Plain", (HeadSpec,), {}))
