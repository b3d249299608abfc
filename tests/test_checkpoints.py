import os
import random
import shutil
import threading
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath

from faceage_jax.errors import Diverged, UserError
from faceage_jax.runtime.library_call import library_call
from faceage_jax.training import checkpoints
from faceage_jax.training.checkpoints import Checkpoint, Checkpoints


def saved(folder, *steps):
    store = Checkpoints(epath.Path(folder))
    for step in steps:
        store.save(step, Checkpoint({"weights:a": np.full(3000, step)}, {"step": step}))
    store.wait()
    return store


def names(folder):
    return set(os.listdir(folder))


def test_a_save_returns_before_the_write_and_later_steps_do_not_reach_it(tmp_path, monkeypatch):
    may_write, crc = threading.Semaphore(0), checkpoints._crc
    monkeypatch.setattr(checkpoints, "_crc", lambda checkpoint: may_write.acquire(timeout=60) and crc(checkpoint))
    train = jax.jit(lambda array: array + 1, donate_argnums=0)
    store, device, host, history = Checkpoints(epath.Path(tmp_path)), jnp.zeros(1000), np.zeros(3), []
    store.make_room({"latest:a": device})
    for step in (1, 2):  # The second copies into the memory of the first.
        store.save(step, Checkpoint({"latest:a": device, "best:a": host}, {"history": history}))
        donated, device = device, train(device).block_until_ready()
        host += 1
        history.append(step)
        assert donated.is_deleted()
        assert str(step) not in names(tmp_path)
        may_write.release(2)
        store.wait()
        arrays, progress = store.restore_newest()
        assert {*arrays["latest:a"], *arrays["best:a"]} == {step - 1}
        assert progress == {"history": history[:-1]}


@pytest.mark.parametrize("notices", [Checkpoints.wait, lambda store: store.diverged("The loss", 3)])
def test_a_state_that_is_not_finite_is_never_saved(tmp_path, notices):
    store = saved(tmp_path, 1)
    store.save(2, Checkpoint({"weights:a": np.array([1, np.inf])}, {}))
    with pytest.raises(Diverged, match=r"A weight is not finite at step 2.*step 1 is kept"):
        notices(store)
    assert names(tmp_path) == {"1"}


@pytest.mark.parametrize("name", ["run[1]", "r?n*", "a**b", "run #1%20{x}~", os.fsdecode(b"run\xff")])
def test_the_two_newest_are_kept_and_unfinished_ones_removed_under_any_name(tmp_path, name):
    saved(tmp_path / "run1", 50)
    saved(tmp_path / name, 9, 10)
    (tmp_path / name / "12.orbax-checkpoint-tmp/state").mkdir(parents=True)
    assert Checkpoints(epath.Path(tmp_path / name)).restore_newest().progress == {"step": 10}
    assert saved(tmp_path / name, 11).restore_newest().progress == {"step": 11}
    assert names(tmp_path / name) == {"10", "11"}
    assert names(tmp_path / "run1") == {"50"}


def test_a_checkpoint_is_synced_before_and_after_it_gets_its_name(tmp_path, monkeypatch):
    before, after = set(), set()
    monkeypatch.setattr(
        os, "fsync", lambda file: (after if (tmp_path / "1").exists() else before).add(os.fstat(file).st_ino)
    )
    saved(tmp_path, 1)
    content = [path for path in (tmp_path / "1/state").rglob("*") if path.name != "commit_success.txt"]
    assert len(content) > 3
    assert [path for path in content if path.stat().st_ino not in before] == []
    assert tmp_path.stat().st_ino in after


def flip(content):
    return bytes(byte ^ 1 for byte in content)


DAMAGE = {
    "remove": lambda file, _: file.unlink(),
    "empty": lambda file, _: file.write_bytes(b""),
    "truncate": lambda file, at: file.write_bytes(file.read_bytes()[:at]),
    "flip": lambda file, at: file.write_bytes((old := file.read_bytes())[:at] + flip(old[at : at + 1]) + old[at + 1 :]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_file_gives_either_the_right_state_or_the_older_one(tmp_path, damage):
    saved(tmp_path / "intact", 1, 2)
    chance, restored = random.Random(0), set()
    for number, file in enumerate(sorted(filter(Path.is_file, (tmp_path / "intact/2").rglob("*")))):
        folder = shutil.copytree(tmp_path / "intact", tmp_path / str(number))
        DAMAGE[damage](folder / file.relative_to(tmp_path / "intact"), chance.randint(0, file.stat().st_size))
        with library_call():
            arrays, progress = Checkpoints(epath.Path(folder)).restore_newest()
            assert set(arrays["weights:a"]) == {progress["step"]}
            assert names(folder) == {"1", "2" if progress["step"] == 2 else "damaged-2"}
            saved(folder, 3)
        restored.add(progress["step"])
    assert 1 in restored


def test_a_file_that_cannot_be_read_is_not_damage(tmp_path):
    store = saved(tmp_path, 1, 2)
    stale = ValueError("UNAVAILABLE: Stale file handle")
    with mock.patch.object(ocp.PyTreeCheckpointHandler, "restore", side_effect=stale), pytest.raises(ConnectionError):
        store.restore_newest()

    (file := tmp_path / "2/state/manifest.ocdbt").unlink()
    file.symlink_to(file)  # Unlike a missing permission, this stops root too.
    with pytest.raises(OSError, match="symbolic links"):
        store.restore_newest()
    assert names(tmp_path) == {"1", "2"}


def test_a_failed_save_names_its_cause_and_keeps_the_older_checkpoint(tmp_path):
    store = saved(tmp_path, 1)
    failure = ValueError(
        f"RESOURCE_EXHAUSTED: Error writing {'path/' * 99}: No space left on device [os_error_code='28']"
    )
    with mock.patch.object(ocp.PyTreeCheckpointHandler, "finalize", side_effect=failure):
        store.save(2, Checkpoint({"weights:a": np.ones(3)}, {}))
        with pytest.raises(UserError, match=r"\(No space left on device\). The checkpoint of step 1 is kept"):
            store.wait()
    assert store.restore_newest().progress == {"step": 1}


def test_a_programming_error_is_neither_damage_nor_a_full_disk(tmp_path):
    store = saved(tmp_path, 1)
    with mock.patch.object(ocp.PyTreeCheckpointHandler, "restore", side_effect=TypeError), pytest.raises(TypeError):
        store.restore_newest()
    with mock.patch.object(ocp.CheckpointManager, "save", side_effect=TypeError), pytest.raises(TypeError):
        saved(tmp_path, 2)


def test_a_checkpoint_of_a_newer_format_is_not_taken_for_damage(tmp_path):
    with mock.patch.object(checkpoints, "FORMAT_VERSION", 99):
        store = saved(tmp_path, 1)
    with pytest.raises(UserError, match="Upgrade"):
        store.restore_newest()
