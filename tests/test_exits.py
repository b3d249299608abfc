"""How commands end: Ctrl-C, a Hub or disk that fails, and a Python without the libraries for training."""

import errno
import functools
import http.server
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
import types
from pathlib import Path
from unittest import mock

import huggingface_hub
import jax
import pytest
from forked import finish, signal_at_step_3
from support import CA_XTREE, FROZEN, save_face, snapshot, write_photo_table

from faceage_jax import cli
from faceage_jax.commands import cache, train
from faceage_jax.data_prep import summary
from faceage_jax.distributed import hosts
from faceage_jax.errors import UserError
from faceage_jax.io import hub
from faceage_jax.runtime.library_call import library_call

# A command that meets Ctrl-C at a bad moment, and has something to tidy up that takes a while.
INTERRUPTED = """
import ctypes, gc, signal, sys, time
from faceage_jax import cli
from faceage_jax.commands import cache

def press(*_):
    gc.callbacks.clear()
    signal.raise_signal(signal.SIGINT)

def plainly():
    press()

def in_a_garbage_collection_hook():
    gc.callbacks.append(press)
    gc.collect()

def during_an_import():
    sys.meta_path.insert(0, type("Finder", (), {"find_spec": press})())
    import some_extension

def turned_into_another_error():
    try:
        press()
    except BaseException as error:
        raise ImportError from error

def stuck_outside_python():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    ctypes.CDLL(None).write(1, bytes(10**7), 10**7)  # More than the pipe holds.

def run(_):
    try:
        globals()[sys.argv[1]]()
        for _ in range(6000):
            time.sleep(0.01)
    finally:
        time.sleep(0.3)
        print("tidied")

cache.run = run
cli.main(["cache"])
"""


def start(*arguments, **options):
    """With SIGINT as a terminal leaves it, even where the tests themselves run in the background."""
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], preexec_fn=heed, **pipes, **options)


@pytest.mark.parametrize(
    ("moment", "out"),
    [
        ("plainly", "tidied\n"),
        ("turned_into_another_error", "tidied\n"),
        ("in_a_garbage_collection_hook", ""),
        ("during_an_import", ""),
    ],
)
def test_ctrl_c_always_ends_with_130(moment, out):
    process = start("-c", INTERRUPTED, moment)
    assert process.communicate(timeout=50) == (out, "faceage: interrupted.\n")
    assert process.returncode == 130


def test_ctrl_c_on_one_host_saves_a_checkpoint_and_ends_all_with_130(fork, tmp_path):
    press = functools.partial(signal_at_step_3, signal.SIGINT)
    log = "".join(finish(fork(["train", f"--config={FROZEN}", f"--workdir={tmp_path}"], 2, setup=press), 130))
    assert "Step 4 is saved" in log
    assert "Traceback" not in log
    assert os.listdir(tmp_path / "checkpoints") == ["4"]


def test_a_second_ctrl_c_ends_a_process_that_is_stuck_outside_python():
    process = start("-c", INTERRUPTED, "stuck_outside_python")
    process.stdout.read(1)
    while process.poll() is None:
        process.send_signal(signal.SIGINT)
        time.sleep(0.2)
    assert process.communicate()[1] == "faceage: interrupted.\n"
    assert process.returncode == 130


def press_ctrl_c_in_the_summary():
    summary.summarise = lambda *_: signal.raise_signal(signal.SIGINT)


def test_ctrl_c_in_prepare_leaves_no_shards(fork, tmp_path):
    command = "prepare", "csv", write_photo_table(tmp_path, people=1), "--align=none", f"--data_dir={tmp_path}/data"
    finish(fork(command, setup=press_ctrl_c_in_the_summary), 130)
    assert snapshot(tmp_path / "data") == {}


def test_the_main_module_is_the_train_command():
    process = start("-m", "faceage_jax.main", "--help")
    assert "faceage train" in process.communicate()[0]
    assert process.returncode == 0


@pytest.mark.long
@pytest.mark.parametrize("seed", range(10))
def test_ctrl_c_at_any_moment_of_a_cold_start(tmp_path, seed):
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "compiled")}
    process = start("-m", "faceage_jax.main", "--config=abc_swin", f"--workdir={tmp_path}/run", env=environment)
    time.sleep(random.Random(seed).uniform(1, 20))
    process.send_signal(signal.SIGINT)
    _, err = process.communicate(timeout=120)
    assert process.returncode == 130, err
    assert err.splitlines()[-1] == "faceage: interrupted."
    assert "Traceback" not in err


def fail_on_host_1(failure):
    def fail():
        if not hosts.is_lead():
            if failure == "dies":
                os._exit(9)
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    def run(args):
        hosts.join(None, args.coordinator, args.num_processes, args.process_id)
        hosts.gather("here")
        hosts.together(fail)

    cli._LEAD_LEAVES_LAST_SECONDS = 0 if failure == "dies" else 3
    train.run = run


@pytest.mark.parametrize(
    ("failure", "statuses", "message"),
    [("dies", [69, 9], "Another host has stopped"), ("loses its disk", [69, 69], "On host 1")],
)
def test_a_transient_failure_is_69_on_the_other_host_too(fork, failure, statuses, message):
    lead, other = fork(["train", f"--config={FROZEN}"], 2, setup=functools.partial(fail_on_host_1, failure))
    (log,) = finish([lead], statuses[0])
    finish([other], statuses[1])
    assert log.splitlines()[-1].startswith(f"faceage: {message}")
    assert "Traceback" not in log


class Hub(http.server.BaseHTTPRequestHandler):
    """Has every file, and fails to send it in the ways that `server.faults` lists."""

    def do_HEAD(self, status=200):
        self.send_response(status)
        for header in (("X-Repo-Commit", "a" * 40), ("ETag", '"b"'), ("Content-Length", 4 * (status == 200))):
            self.send_header(*header)
        self.end_headers()

    def do_GET(self):
        fault = self.server.faults.pop() if self.server.faults else None
        self.do_HEAD(fault if isinstance(fault, int) else 200)
        self.wfile.write({None: b"data", "drop": b"da", "stall": b"da"}.get(fault, b""))
        if fault == "stall":
            self.rfile.read()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub_faults(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.faults, address = [], f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    ours = functools.partial(huggingface_hub.hf_hub_download, cache_dir=tmp_path, token=False)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", ours)
    monkeypatch.setenv("no_proxy", "*")
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in (("ENDPOINT", address), ("HUGGINGFACE_CO_URL_TEMPLATE", template), ("HF_HUB_OFFLINE", False)):
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    assert huggingface_hub.hf_hub_url("maker/ages", "file").startswith(address)
    for module in ("huggingface_hub.file_download",):
        monkeypatch.setattr(f"{module}.time", types.SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    yield server.faults
    server.shutdown()


@pytest.mark.parametrize(("fault", "expected"), [("drop", 69), ("stall", 69), (503, 69), (403, 2)])
def test_a_download_that_keeps_failing_is_one_message(faceage, hub_faults, monkeypatch, fault, expected):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.1 if fault == "stall" else 60)
    hub_faults += [fault] * 99
    status, _, err = faceage("predict", "--model=maker/ages", "photo.jpg")
    (message,) = [line for line in err.splitlines() if line and "B/s" not in line]  # Progress bars aside.
    assert status == expected, err
    assert message.startswith("faceage: Could not get model.json")
    assert len(hub_faults) < 99


@pytest.mark.parametrize("kind", [TypeError, ValueError, KeyError, AttributeError, RuntimeError, ModuleNotFoundError])
def test_a_programming_error_is_not_reported_as_bad_input(faceage, monkeypatch, kind):
    monkeypatch.setattr(cache, "run", mock.Mock(side_effect=kind("a bug")))
    with pytest.raises(kind):
        faceage("cache")


def test_a_download_survives_a_transient_failure(hub_faults):
    hub_faults += ["drop", "drop"]
    assert hub.download("maker/ages", "file", remedy="").read_bytes() == b"data"


@pytest.mark.parametrize(
    ("code", "expected"), [(errno.ESTALE, 69), (errno.EIO, 69), (errno.ENOSPC, 2), (errno.EACCES, 2)]
)
def test_an_unreachable_disk_is_transient_and_a_full_one_is_not(faceage, monkeypatch, code, expected):
    def fail(_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(cache, "run", fail)
    status, _, err = faceage("cache")
    assert status == expected, err
    assert len(err.splitlines()) == 1


def test_prediction_needs_none_of_what_windows_lacks(tmp_path):
    code = (
        "import json, sys; sys.modules |= dict.fromkeys(['fcntl', 'array_record', 'grain', 'tensorflow_datasets']);"
        "from faceage_jax import cli; print([cli.run(command) for command in json.loads(sys.argv[1])])"
    )
    shutil.unpack_archive(Path(__file__).parent / "format_1.tar.xz", tmp_path, filter="data")
    model = f"--model={tmp_path}/finished"
    commands = [
        ["predict", model, str(save_face(tmp_path / "a.jpg"))],
        ["export", model, "--format=stablehlo", f"--out={tmp_path}/age.bin"],
        ["prepare", "csv", "photos.csv"],
        ["train", f"--config={CA_XTREE}"],
    ]
    out, err = start("-c", code, json.dumps(commands)).communicate()
    assert out.splitlines()[-1] == "[0, 0, 2, 2]", err
    assert all("under WSL on Windows" in line for line in err.splitlines()[-2:])


@pytest.mark.parametrize("kind", [ValueError, jax.errors.JaxRuntimeError])
@pytest.mark.parametrize(
    "text",
    [
        "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 17179869184 bytes.",
        "RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory space hbm.",
        "INTERNAL: Error dispatching computation: Out of memory allocating 4000000000000 bytes.",
    ],
)
def test_running_out_of_memory_is_one_message_in_any_command(faceage, monkeypatch, kind, text):
    monkeypatch.setattr(cache, "run", mock.Mock(side_effect=kind(text)))
    status, _, err = faceage("cache")
    assert status == 2, err
    assert err.startswith("faceage: The device ran out of memory")
    assert "`faceage plan`" in err


def test_an_array_that_xla_cannot_allocate_is_reported_as_out_of_memory():
    with pytest.raises(UserError, match="ran out of memory"), library_call():
        jax.numpy.zeros(2**50, "uint8").block_until_ready()
