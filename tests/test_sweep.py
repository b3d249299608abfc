import json
import re
import shutil

import pytest
from support import metrics_of, parts_of, snapshot, write_photo_table

import faceage_jax
from faceage_jax import UserError
from faceage_jax.configs import siglip
from faceage_jax.data import dataset, storage
from faceage_jax.errors import Diverged
from faceage_jax.experiments import sweep
from faceage_jax.experiments.running import one_run
from faceage_jax.experiments.setup import load_config
from faceage_jax.experiments.setup import workdir as workdirs
from faceage_jax.inference.frozen import FrozenFeatures

SMALL = "siglip:dataset=tuning,size=nano,res=32,head=softmax,epochs=2,batch=16"
COMMAND = "train", f"--config={SMALL}", "--config.cross_fit=0"


@pytest.fixture(scope="module", autouse=True)
def tuning(tmp_path_factory):
    faceage_jax.prepare("csv", write_photo_table(tmp_path_factory.mktemp("tuning"), 20, name="tuning"), align="none")


def test_jobs_share_a_sweep_and_the_winner_is_tested_afterwards(faceage, tmp_path):
    command = *COMMAND, "--sweep=epochs=3,1", f"--workdir={tmp_path}"
    status, out, err = faceage(*command, "--trials=1")
    assert status == 0, err
    assert "These trials have not finished: 0." in out
    status, _, err = faceage(*command, "--config.optimizer.learning_rate=0.01", "--trials=0")
    assert (status, "holds another run" in err, (tmp_path / "epochs=3").exists()) == (2, True, False)
    with workdirs.exclusive(workdirs.resolved(tmp_path / "epochs=3")):
        assert "Trial 0 is being run by another job" in faceage(*command)[2]

    status, table, err = faceage(*command)
    assert (status, err.count("finished already")) == (0, 1)
    rows = re.findall(r"^(epochs=.) +1 +([0-9.]+) ", table, re.MULTILINE)
    assert rows == [(own, f"{metrics_of(tmp_path / own)['validation']['mae']:.2f}") for own in ("epochs=3", "epochs=1")]
    assert "Validation on tuning: 3 people, 9 images" in table
    assert "partial" not in table
    result = json.loads(faceage("compare", tmp_path, "--format=json")[1])
    assert (result["part"], [group["name"] for group in result["groups"]]) == ("val", ["epochs=1", "epochs=3"])
    assert "holds a sweep" in faceage(*COMMAND, f"--workdir={tmp_path}")[2]

    assert "Test on tuning" in faceage(*COMMAND, "--config.epochs=3", f"--workdir={tmp_path}/epochs=3")[1]
    before = snapshot(tmp_path)
    assert faceage(*command)[1] == table
    assert snapshot(tmp_path) == before


def with_fields(config, fields):
    config.update(fields)
    return config


def test_a_sweep_with_seeds_and_cross_fitting_computes_nothing_for_a_test_photo(tmp_path, monkeypatch):
    rows, trials, fill = set(), set(), FrozenFeatures.fill

    def watched(self, own, *args):
        rows.update(own.tolist())
        fill(self, own, *args)

    monkeypatch.setattr(FrozenFeatures, "fill", watched)
    monkeypatch.chdir(tmp_path)
    tracked = {"runtime": {"callback": lambda _, scalars: trials.add(scalars["trial"])}}
    monkeypatch.setitem(
        load_config.BUILT_IN, "tracked", lambda options: with_fields(siglip.get_config(options), tracked)
    )
    run = faceage_jax.train(
        f"{SMALL},seed=0-1".replace("siglip", "tracked"), overrides={"cross_fit": 2}, sweep={"epochs": [1]}
    )
    assert [own.workdir for own in run.runs] == [run.workdir / f"epochs=1/seed_{seed}" for seed in (0, 1)]
    assert trials == {0, 1}
    assert [len(group["runs"]) for group in run.metrics["groups"]] == [2]
    photos, parts = storage.open_dataset("tuning", dataset.data_root()).rows, parts_of(run.runs[0].workdir)
    assert {parts[photos[row].path] for row in rows} == {"train"}
    assert "test" in parts.values()
    assert not [own for own in run.runs if "test" in own.metrics]
    assert not list(run.workdir.rglob("predictions.csv"))


def test_a_trial_that_diverges_does_not_end_the_sweep(faceage, tmp_path, monkeypatch):
    def train(plan, *args, train=one_run.train):
        if plan.config.epochs == 1:
            raise Diverged("The loss is not finite.")
        return train(plan, *args)

    monkeypatch.setattr(one_run, "train", train)
    command = *COMMAND, "--sweep=epochs=1,2", f"--workdir={tmp_path}"
    assert faceage(*command, "--trials=0")[0] == Diverged.exit_status
    status, out, err = faceage(*command)
    assert status == 0
    assert "Trial 0 is left out. The loss is not finite." in err
    assert "These trials have not finished: 0." in out
    (tmp_path / "epochs=1").mkdir()
    shutil.copy(tmp_path / "epochs=2/config.json", tmp_path / "epochs=1")  # A real divergence leaves this behind.
    status, out, err = faceage("compare", tmp_path)
    assert (status, "epochs=1" in out, "epochs=1" in err) == (0, False, True)


def test_the_order_of_the_fields_changes_the_numbers_but_not_the_folders(tmp_path):
    def folders(**grid):
        return [folder.name for folder in sweep.trials_of(SMALL, None, grid, dataset.data_root(), tmp_path)[1]]

    assert folders(epochs="1,2", also=",../a")[:2] == ["also=__epochs=1", "also=..-a__epochs=1"]
    assert folders(also=",../a", epochs="1,2")[:2] == ["also=__epochs=1", "also=__epochs=2"]


def test_only_added_values_share_a_default_workdir():
    def home(choices="", **grid):
        return sweep.trials_of(SMALL + choices, None, grid, dataset.data_root(), None)[0]

    assert home(views="1") == home(views="1,2")
    assert home(",seed=0-1", views="1") == home(views="1", seed="0,1,2")
    others = home(",seed=1", views="1"), home(",seed=0-1", views="1"), home(also=""), home(views="1", also="")
    assert len({home(views="1"), *others}) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sweep": {"epoch": [1, 2]}}, "Valid keys"),
        ({"sweep": {"epochs": "1,x"}}, "epochs is 'x'"),
        ({"sweep": {"epochs": 3}}, "no list of values"),
        ({"sweep": {"head": "softmax,typo"}}, "model.head is 'typo'"),
        ({"sweep": {"teacher_weight": "0.5,0.2"}}, "no effect"),
        ({"sweep": {"optimizer.learning_rate": "1e-3,0.001"}}, "same run"),
        ({"sweep": {"fold": "0,1"}}, "changes the validation photos"),
        ({"sweep": {"runtime.score_test": "true,false"}}, "does not change the result"),
        ({"sweep": {"epochs": "1,2"}, "overrides": {"runtime": {"score_test": True}}}, "never scores the test"),
        ({"sweep": {"epochs": "1,2"}, "overrides": {"validation_share": 0}}, "this run has none"),
        ({"sweep": {"epochs": range(1, 99), "seed": range(99)}}, "9,702 trials"),
        ({"sweep": {"epochs": "1,2"}, "trials": [2]}, "no trial 2"),
        ({"trials": [0]}, "Add --sweep"),
    ],
)
def test_a_mistake_is_refused_before_any_training(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        faceage_jax.train(SMALL, workdir=tmp_path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("flags", [["--sweep=epochs"], ["--sweep=epochs=1,2", "--sweep=epochs=3"]])
def test_a_malformed_flag_is_refused(faceage, flags, capsys):
    with pytest.raises(SystemExit):
        faceage(*COMMAND, *flags)
    assert "--sweep=FIELD=A,B,C, once" in capsys.readouterr().err
