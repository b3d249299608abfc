"""Every command against a stand-in bucket. test_bucket.py runs this file, where only loopback exists."""

import asyncio
import json
import math
import os
import re
import shutil
import stat
import subprocess
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import gcsfs.retry
import numpy as np
import pytest
from stand_in_bucket import Bucket
from support import save_face, write_photo_table

from faceage_jax.data import dataset, demo, shards, storage
from faceage_jax.errors import UserError
from faceage_jax.io import buckets, files
from faceage_jax.runtime.library_call import library_call
from faceage_jax.training import events
from faceage_jax.training.checkpoints import Checkpoint, Checkpoints

DATA = "--data_dir=gs://bucket/data"
CONFIG = "siglip:dataset=photos,size=nano,res=32,init=random,epochs=3,batch=24"  # Two steps an epoch.
FACES = r"read data/photos/.*array_record"


@pytest.fixture(scope="module")
def server():
    assert not Path("/proc/net/route").read_text().splitlines()[1:], "Run test_bucket.py instead."
    return Bucket(urlsplit(os.environ["STORAGE_EMULATOR_HOST"]).port)


@pytest.fixture(autouse=True)
def bucket(server, monkeypatch, tmp_path):
    """The server, with no faults and an empty cache. In this process, gcsfs retries without a pause."""
    monkeypatch.setattr(gcsfs.retry, "asyncio", types.SimpleNamespace(sleep=lambda _: asyncio.sleep(0)))
    monkeypatch.setenv("FACEAGE_BUCKET_CACHE", str(tmp_path / "cache"))
    for record in (server.faults, server.log, server.refused):
        record.clear()
    return server


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_photo_table(tmp_path_factory.mktemp("photos"), people=30, each=3, fold=lambda person: person % 3)


def prepare(table, name="photos"):
    return "prepare", "csv", table, "--align=none", f"--name={name}", DATA


def opened(name):
    return storage.open_dataset(name, dataset.data_root("gs://bucket/data"))


def requests(bucket, pattern):
    return [entry for entry in bucket.log if re.match(pattern, entry)]


def fail_briefly(bucket, *patterns):
    for pattern in patterns:
        for status in (429, 503):
            bucket.fail(pattern, status)


def test_prepare_train_kill_resume_evaluate_and_predict(bucket, faceage, table, tmp_path):
    fail_briefly(bucket, "write .*array_record", "write .*dataset.json")
    status, _, err = faceage(*prepare(table))
    assert status == 0, err
    assert requests(bucket, "write")[-1] == "write data/photos/dataset.json"

    # Killed while the checkpoint of step 4 is on its way.
    train = "train", f"--config={CONFIG}", DATA, "--config.runtime.checkpoint_steps=2", "--config.cross_fit=0"
    bucket.fail(FACES, 503)
    stuck = bucket.fail("write run/checkpoints/4/state/manifest", None)
    with subprocess.Popen([sys.executable, "-m", "faceage_jax", *train, "--workdir=gs://bucket/run"]) as process:
        while not stuck.hit.wait(0.1) and process.poll() is None:
            pass
        process.kill()
    stuck.release.set()
    assert bucket.names("run/checkpoints/4/")
    assert "run/checkpoints/4/commit_success.txt" not in bucket.objects
    assert len(requests(bucket, FACES)) == 2  # The one shard, refused and then sent, for two epochs.

    fail_briefly(
        bucket, "read run/checkpoints/2/", "list run/checkpoints", "write run/checkpoints/6/", "write run/model"
    )
    status, _, err = faceage(*train, "--workdir=gs://bucket/run")
    assert status == 0, err
    assert "Removing the unfinished checkpoint of step 4" in err
    assert "damaged" not in err
    assert json.loads(bucket.objects["run/metrics.json"])["resumed_from_step"] == 2
    assert {name.split("/")[2] for name in bucket.names("run/checkpoints/")} == {"4", "6"}
    assert b"epoch/validation_error" in bucket.objects[bucket.names("run/events.out.tfevents.")[-1]]
    assert not list(buckets.cache().glob("staging-*"))  # Not even the killed run's.

    fail_briefly(bucket, "read folds/fold_00/metrics.json", "write folds/report.html")
    bucket.fail("write folds/fold_01/events", 403, math.inf)
    status, out, err = faceage("evaluate", *train[1:], "--folds=0,1", "--workdir=gs://bucket/folds")
    assert status == 0, err
    assert "2 of 3 folds" in out
    assert "events could not be uploaded" in err
    # Fold 0 is the same run, left alone.
    for name in ("model/model.safetensors", "predictions.csv"):
        assert bucket.objects[f"run/{name}"] == bucket.objects[f"folds/fold_00/{name}"]
    assert len(requests(bucket, FACES)) == 2

    fail_briefly(bucket, "read run/model/model.safetensors")
    photo = save_face(tmp_path / "photo.jpg")
    status, out, err = faceage("predict", "--model=gs://bucket/run", "--format=csv", photo)
    assert status == 0, err
    assert len(out.splitlines()) == 2
    assert not [fault for fault in bucket.faults if 0 < fault.times < math.inf]
    assert min(bucket.refused[status] for status in (429, 503)) >= 9


@pytest.mark.parametrize(("reply", "expected"), [(403, 2), (401, 2), (429, 69), (503, 69), (None, 69)])
def test_a_permanent_failure_is_one_message_and_publishes_nothing(bucket, faceage, tmp_path, reply, expected):
    bucket.fail("write .*array_record", reply, math.inf).release.set()
    status, _, err = faceage(*prepare(write_photo_table(tmp_path, people=1), "failed"))
    assert status == expected, err
    assert err.splitlines()[-1].startswith("faceage: gs://bucket/data/failed/")
    assert "Traceback" not in err
    assert not bucket.names("data/failed")


@pytest.mark.parametrize(
    ("root", "message"),
    [("gs://typo/data", "its bucket, does not exist"), ("ftp://a/b", "cannot name"), ("gs://", "cannot name")],
)
def test_a_wrong_address_is_a_mistake(faceage, tmp_path, root, message):
    status, _, err = faceage(*prepare(write_photo_table(tmp_path, people=1)), f"--data_dir={root}")
    assert status == 2, err
    assert message in err


def test_the_demo_is_drawn_into_a_bucket(monkeypatch):
    monkeypatch.setattr(demo, "_PEOPLE", 2)
    drawn = demo.open_or_draw("demo", dataset.data_root("gs://bucket/data"))
    assert np.abs(shards.FaceSource(drawn.shards)[7] - demo.draw_face(drawn.rows[7].age, 1, 7).astype(int)).mean() < 2


def test_the_cache_is_filled_once_checked_repaired_and_private(bucket, faceage, tmp_path):
    table = write_photo_table(tmp_path, people=2)
    faceage(*prepare(table, "few"))
    with ThreadPoolExecutor(2) as jobs:
        first, second = (job.shards for job in jobs.map(opened, ["few"] * 2))
    (shard,), fetches = first.glob("*/*/*array_record*"), "read data/few/.*array_record"
    assert first == second
    assert len(requests(bucket, fetches)) == 1
    assert stat.S_IMODE(os.stat(first.parent.parent).st_mode) == 0o700

    sound = shard.read_bytes()
    shard.write_bytes(sound[::-1])
    opened("few")
    assert shard.read_bytes() == sound
    assert len(requests(bucket, fetches)) == 2

    (name,) = (name for name in bucket.names("data/few") if "array_record" in name)
    bucket.objects[name] = sound[::-1]
    shard.unlink()
    with pytest.raises(UserError, match=f"gs://bucket/{name} is damaged"):
        opened("few")
    assert faceage(*prepare(table, "few"))[0] == 0
    assert [opened("few").shards] == list(first.parent.glob("shards-*")) != [first]


def test_a_set_of_format_1_is_read_from_a_bucket(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "format_1.tar.xz", tmp_path, filter="data")
    buckets.copy_folder(buckets.path(tmp_path / "data/old"), buckets.path("gs://bucket/data/old"))
    here, there = storage.open_dataset("old", buckets.path(tmp_path / "data")), opened("old")
    assert there.rows == here.rows
    assert there.fingerprint == here.fingerprint
    assert (shards.FaceSource(there.shards)[3] == shards.FaceSource(here.shards)[3]).all()


def test_what_another_job_writes_is_seen(bucket):
    folder = buckets.path("gs://bucket/shared")
    bucket.objects["shared/first"] = b""
    assert [path.name for path in folder.iterdir()] == ["first"]
    bucket.objects["shared/second"] = b""
    assert (folder / "second").exists()


def saved(name, *steps):
    checkpoints = Checkpoints(buckets.path(f"gs://bucket/{name}"))
    for step in steps:
        checkpoints.save(step, Checkpoint({"weights:a": np.full(3, step)}, {"step": step}))
    checkpoints.wait()
    return checkpoints


@pytest.mark.parametrize(("reply", "expected"), [(403, 2), (503, 69)])
def test_an_unreachable_checkpoint_is_not_damaged(bucket, reply, expected):
    checkpoints, before = saved(f"reach{reply}", 1, 2), dict(bucket.objects)
    fault = bucket.fail(f"read reach{reply}/2/", reply, math.inf)
    with pytest.raises(UserError) as raised, library_call():
        checkpoints.restore_newest()
    assert raised.value.exit_status == expected
    assert bucket.objects == before
    fault.times = 0
    assert checkpoints.restore_newest().progress == {"step": 2}

    bucket.fail(f"write reach{reply}/3/", reply, math.inf)
    checkpoints.save(3, Checkpoint({"weights:a": np.ones(3)}, {}))
    with pytest.raises(UserError, match="The checkpoint of step 2 is kept") as raised:
        checkpoints.wait()
    assert raised.value.exit_status == expected


@pytest.mark.parametrize("name", ["odd[1]", "odd?", "odd*", "odd #1%20"])
def test_an_address_is_never_a_pattern(bucket, name):
    saved("odd1", 1)
    neighbour = bucket.names("odd1/")
    assert saved(name, 1, 2, 3).restore_newest().progress == {"step": 3}
    folder = buckets.path(f"gs://bucket/{name}")
    assert [path.name for path in files.children(folder)] == ["2", "3"]
    folder.rmtree()
    assert bucket.names("odd") == neighbour
    buckets.path("gs://bucket/odd1").rmtree()


def test_a_programming_error_in_the_client_is_not_a_storage_failure(monkeypatch):
    monkeypatch.setattr(gcsfs.GCSFileSystem, "_call", None)
    with pytest.raises(TypeError), library_call():
        buckets.path("gs://bucket/file").read_bytes()


def test_wrong_content_is_damage_and_a_missing_commit_file_is_not(bucket):
    checkpoints = saved("wrong", 1, 2)
    bucket.objects["wrong/2/state/manifest.ocdbt"] = b"other"
    del bucket.objects["wrong/1/commit_success.txt"]
    assert checkpoints.restore_newest().progress == {"step": 1}
    assert {name.split("/")[1] for name in bucket.names("wrong/")} == {"1", "damaged-2"}


def test_events_appear_while_the_run_goes_on_and_no_step_waits_for_them(bucket, monkeypatch):
    monkeypatch.setattr(events, "_SECONDS_BETWEEN_UPLOADS", 0.01)
    stuck = bucket.fail("write live/events", None)
    live = events.Events(buckets.path("gs://bucket/live"), 1)
    assert stuck.hit.wait(60)
    live.scalars(1, {"train/loss": 1.0})
    stuck.release.set()
    deadline = time.monotonic() + 60
    while not any(b"train/loss" in bucket.objects[name] for name in bucket.names("live/")):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    live.close()
