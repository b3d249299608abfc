import gc
import logging
import os
import shutil
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Most programs here run for less time than LLVM takes to optimise them.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import filelock
import forked
import hypothesis
import jax
import pytest
from matplotlib.figure import Figure

from faceage_jax import cli
from faceage_jax.io import files

# Two devices, so that every run in the tests is sharded.
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")
gc.set_threshold(50_000)  # Tracing makes so many objects that the default threshold slows it down.

# These run first, so that the workers end on short files and finish together.
SLOW_FILES = {f"test_{name}" for name in ("bucket", "cluster", "evaluate", "formats", "step", "training", "video")}


def pytest_configure(config):
    config.addinivalue_line("markers", "charts: renders the report's charts")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in SLOW_FILES)
    if not os.environ.get("FACEAGE_LONG_TESTS"):
        for item in items:
            if item.get_closest_marker("long"):
                item.add_marker(pytest.mark.skip("a long test: set FACEAGE_LONG_TESTS=1"))


@pytest.fixture(scope="session")
def shared_by_workers(tmp_path_factory):
    """A temporary folder that is the same in all of xdist's workers."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session", autouse=True)
def scratch_folders(tmp_path_factory, shared_by_workers):
    """Keeps the tests, and the processes they start, out of the user's data and cache folders."""
    cache = os.environ.get("FACEAGE_TEST_CACHE") or str(shared_by_workers / "compiled")
    os.environ["FACEAGE_DATA_DIR"] = str(tmp_path_factory.mktemp("data"))
    os.environ["FACEAGE_FEATURE_CACHE"] = str(tmp_path_factory.mktemp("features"))
    os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(autouse=True)
def plain_logging():
    """A command's log handler would outlive the captured stream that it writes to."""
    yield
    logging.getLogger("faceage_jax").handlers.clear()


@pytest.fixture(autouse=True)
def unrendered_charts(request, monkeypatch):
    """Rendering its charts is most of a small run's time. Unless a test is marked `charts`, they are only plotted."""
    if not request.node.get_closest_marker("charts"):
        monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)


@pytest.fixture(scope="module")
def fork(tmp_path_factory):
    """`forked.start`. It ends any process that a failing test leaves behind."""
    started, logs = [], tmp_path_factory.mktemp("logs")

    def fork(*arguments, **options):
        started.extend(processes := forked.start(*arguments, **options, logs=logs))
        return processes

    yield fork
    forked.kill(started)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("FACEAGE_TEST_DATA"):
        pytest.skip("FACEAGE_TEST_DATA names no folder of real photos")
    return Path(os.environ["FACEAGE_TEST_DATA"])


@pytest.fixture
def faceage(capsys):
    """Runs a command in this process, and returns its status, standard output and standard error."""

    def run(*argv):
        capsys.readouterr()
        status = cli.run(list(map(str, argv)))
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def demo_run(tmp_path_factory, shared_by_workers):
    """Returns the workdir of a finished demo run. Each distinct run is trained once, for all workers.

    Other tests get the same folder, so copy it before you change it.
    """
    copies = {}

    def get(config, *flags):
        if (name := files.fingerprint([config, *flags])) not in copies:
            workdir = shared_by_workers / f"run-{name}"
            with filelock.FileLock(f"{workdir}.lock"):
                if not (workdir / "metrics.json").exists():
                    assert cli.run(["train", f"--config={config}", f"--workdir={workdir}", *flags]) == 0
            # Each worker has a copy, since repeating a finished run takes the workdir's lock.
            copies[name] = shutil.copytree(workdir, tmp_path_factory.mktemp("run"), dirs_exist_ok=True)
        return copies[name]

    return get
