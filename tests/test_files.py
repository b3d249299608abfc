"""Listing and writing files, and every command's paths, under any name."""

import json
import os
import random
import shutil
from pathlib import Path

import hypothesis
import pytest
from etils import epath
from hypothesis import strategies as st
from support import CA_XTREE, save_face, snapshot, write_photo_table

from faceage_jax import UserError, cli
from faceage_jax.io import buckets, files

odd_names = st.text("ab1[]*?!~ #%{}é\\", min_size=1, max_size=5)


@hypothesis.given(folders=st.sets(odd_names, min_size=2, max_size=4), entries=st.sets(odd_names, max_size=3))
@hypothesis.example(folders={"a[1]", "a1", "a?", "*", "**"}, entries={"b~"})
def test_a_listing_holds_the_entries_of_that_folder_and_no_other(tmp_path_factory, folders, entries):
    root = epath.Path(tmp_path_factory.mktemp("listing"))
    for folder in folders:
        for name in ("other", *(f"shards-{entry}" for entry in entries)):
            os.makedirs(root / folder / name)
    for folder in folders:
        assert files.children(root / folder, "shards-*") == [
            root / folder / f"shards-{name}" for name in sorted(entries)
        ]
        assert files.children(root / folder / "missing") == []


def test_a_file_is_synced_before_its_rename_and_its_folder_afterwards(tmp_path, monkeypatch):
    path, synced = epath.Path(tmp_path / "new/file"), []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file), path.exists())))
    files.write_atomically(path, "content")
    order = [(os.stat(each).st_ino, renamed) for each, renamed in ((path, False), (path.parent, True))]
    assert [(stat.st_ino, renamed) for stat, renamed in synced] == order
    assert synced[0][0].st_size == len("content")


def test_a_filled_folder_is_synced(tmp_path, monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda file: synced.add(os.fstat(file).st_ino))
    with files.filling(epath.Path(tmp_path / "shards")) as folder:
        (folder / "inner").mkdir()
        (folder / "inner/file").write_text("content")
    assert synced == {path.stat().st_ino for path in (tmp_path, *tmp_path.rglob("*"))}


def test_the_longest_name_can_be_written(tmp_path):
    files.write_atomically(path := epath.Path(tmp_path / ("a" * 255)), "content")
    assert path.read_text() == "content"


def test_a_local_folder_is_never_taken_for_a_bucket():
    with pytest.raises(UserError, match="would be mistaken for the bucket s3://photos"):
        buckets.path("/s3/photos")


def every_command(name):
    """Commands in which every path contains `name`, both as a folder and as a file name."""
    write_photo_table(Path(name), people=12, each=2, name=name)
    write_photo_table(Path(name), people=12, each=1, name="others", first=100)
    shutil.copy(f"{name}/img/0.jpg", f"{name}/{name}.jpg")
    for file, code in (("config", "from faceage_jax.configs.siglip import get_config"), ("parts", "")):
        Path(f"{name}/{file}{name}.py").write_text(code)
    data, model, cache = f"--data_dir=data/{name}", f"--model=run/{name}", f"cache/{name}"
    config = f"--config={name}/config{name}.py:dataset={name},size=nano,res=32,epochs=1,batch=8"
    rest = data, "--config.cross_fit=0", f"--config.runtime.feature_cache={cache}", f"--parts={name}/parts{name}.py"
    return [
        ("prepare", "csv", f"{name}/{name}.csv", f"--name={name}", "--align=none", data),
        ("prepare", "csv", f"{name}/others.csv", "--align=none", data),
        ("train", f"{config},init=random", f"--workdir=run/{name}", *rest),
        ("train", f"{config},init=run/{name},seed=0-1", f"--workdir=seeds/{name}", *rest),
        ("plan", f"{config},init=random,teacher=run/{name}", *rest),
        ("evaluate", f"{config},init=random,protocol=kfold", "--folds=0", f"--workdir=folds/{name}", *rest),
        ("evaluate", model, "--dataset=others", f"--workdir=score/{name}", data),
        ("calibrate", model, "--dataset=others", f"--out=calibrated/{name}", data),
        ("predict", model, f"{name}/{name}.jpg", f"--draw=drawn/{name}"),
        ("export", model, "--format=stablehlo", f"--out=exports/{name}"),
        ("cache", f"--folder={cache}", "--clear"),
    ]


@pytest.fixture(scope="module")
def neighbour(tmp_path_factory):
    """A folder that holds what every command writes under the name `try1`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("names"))
        for command in every_command("try1")[:-1]:
            assert cli.run(command) == 0, command
    return folder


@pytest.mark.skipif(not os.environ.get("FACEAGE_DETECTOR"), reason="FACEAGE_DETECTOR names no YuNet file")
def test_the_detectors_path_is_taken_literally(faceage, tmp_path):
    shutil.copy(os.environ["FACEAGE_DETECTOR"], tmp_path / "try1.onnx")
    command = "prepare", "csv", write_photo_table(tmp_path, people=1, each=1), f"--detector={tmp_path}/try[1].onnx"
    status, _, err = faceage(*command, f"--data_dir={tmp_path}/data")
    assert status == 2, err
    assert "try[1].onnx" in err

    (tmp_path / "try1.onnx").rename(tmp_path / "try[1].onnx")
    status, _, err = faceage(*command, f"--data_dir={tmp_path}/data")
    assert status == 0, err


def test_the_folder_for_explanations_is_taken_literally(demo_run, faceage, tmp_path):
    (tmp_path / "try1").mkdir()
    model, photo = demo_run(CA_XTREE), save_face(tmp_path / "photo.jpg")
    status, _, err = faceage("predict", f"--model={model}", photo, f"--explain={tmp_path}/try[1]")
    assert status == 0, err
    assert os.listdir(tmp_path / "try[1]")
    assert not os.listdir(tmp_path / "try1")


def odd_name(seed):
    """A name that would match `try1` as a pattern or, for an odd seed, one with other special characters."""
    chance = random.Random(seed)
    if seed % 2:
        return (
            "try" + "".join(chance.sample(["*", "**", "[", "]", " ", "#", "%20", "{a}", "é", "'", "$x", "&"], 8)) + "~"
        )
    return "".join(chance.choice([f"[{letter}]", "?", "*", "[!x]"]) for letter in "try1")


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 10))])
def test_every_command_takes_its_paths_literally(neighbour, faceage, monkeypatch, seed):
    monkeypatch.chdir(neighbour)
    name, before = odd_name(seed), snapshot(neighbour)
    commands = every_command(name)
    for command in commands:
        status, _, err = faceage(*command)
        assert status == 0, err
    assert os.listdir(f"drawn/{name}")
    assert not os.listdir(f"cache/{name}")

    os.remove(f"run/{name}/metrics.json")
    status, _, err = faceage(*commands[2])
    assert status == 0, err
    assert "Resuming from step" in err
    status, out, err = faceage("compare", f"seeds/{name}", "--format=json")
    assert status == 0, err
    (group,) = json.loads(out)["groups"]
    assert [run["workdir"] for run in group["runs"]] == [f"seeds/{name}/seed_{seed}" for seed in (0, 1)]
    assert before.items() <= snapshot(neighbour).items()
