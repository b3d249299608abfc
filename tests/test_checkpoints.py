import threading

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from etils import epath

from faceage_jax.errors import Diverged
from faceage_jax.training import checkpoints
from faceage_jax.training.checkpoints import Checkpoint, Checkpoints


def saved(folder, *steps):
    store = Checkpoints(epath.Path(folder))
    for step in steps:
        store.save(step, Checkpoint({"weights:a": np.full(3, step)}, {"step": step}))
    store.wait()
    return store


def names(folder):
    return {path.name for path in folder.iterdir()}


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
        assert donated.is_deleted() and str(step) not in names(tmp_path)
        may_write.release(2)
        store.wait()
        arrays, progress = store.restore_newest()
        assert ({*arrays["latest:a"], *arrays["best:a"]}, progress) == ({step - 1}, {"history": history[:-1]})


@pytest.mark.parametrize("notices", [Checkpoints.wait, lambda store: store.diverged("The loss", 3)])
def test_a_state_that_is_not_finite_is_never_saved(tmp_path, notices):
    store = saved(tmp_path, 1)
    store.save(2, Checkpoint({"weights:a": jnp.array([1, np.inf])}, {}))
    with pytest.raises(Diverged, match=r"A weight is not finite at step 2.*step 1 is kept"):
        notices(store)
    assert names(tmp_path) == {"1"}


def test_the_two_newest_are_kept_and_unfinished_ones_removed(tmp_path):
    store = saved(tmp_path, 9, 10, 11)
    (tmp_path / "12.orbax-checkpoint-tmp/state").mkdir(parents=True)
    assert (store.restore_newest().progress, names(tmp_path)) == ({"step": 11}, {"10", "11"})


def test_a_file_that_cannot_be_read_is_not_damage(tmp_path, monkeypatch):
    store, restore = saved(tmp_path, 1, 2), ocp.Checkpointer.restore

    def fails_once(*_, **__):
        monkeypatch.setattr(ocp.Checkpointer, "restore", restore)
        raise ValueError("UNAVAILABLE: Stale file handle")

    monkeypatch.setattr(ocp.Checkpointer, "restore", fails_once)
    assert store.restore_newest().progress == {"step": 2}

    (file := tmp_path / "2/state/manifest.ocdbt").unlink()
    file.symlink_to(file)  # Unlike a missing permission, this stops root too.
    with pytest.raises(OSError, match="symbolic links"):
        store.restore_newest()
    assert names(tmp_path) == {"1", "2"}
