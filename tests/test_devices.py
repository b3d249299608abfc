"""What a process makes of its accelerators and its fellow hosts. Neither is here, so JAX's answers are stood in for."""

import os
import socket
import subprocess
import sys

import jax
import pytest

from faceage_jax.distributed import hosts
from faceage_jax.errors import UserError
from faceage_jax.runtime import xla


@pytest.mark.parametrize("platforms", ["cuda", "absent,cpu"])
def test_an_accelerator_that_was_asked_for_must_be_there(platforms):
    environment = os.environ | {"JAX_PLATFORMS": platforms, "CUDA_VISIBLE_DEVICES": ""}
    program = "from faceage_jax.distributed import hosts; hosts.require_accelerator()"
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert f"UserError: JAX_PLATFORMS asks for {platforms.split(',')[0]}," in done.stderr.splitlines()[-1]


def test_training_does_not_fall_back_on_the_cpu(faceage, tmp_path):
    jax.devices()
    jax.config.update("jax_platforms", "cuda,cpu")
    try:
        status, _, errors = faceage("train", "--config=abc_swin", f"--workdir={tmp_path}/run")
    finally:
        jax.config.update("jax_platforms", "cpu")
    assert status == 2, errors
    assert len(errors.splitlines()) == 1
    assert "asks for cuda" in errors
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(("backend", "count", "kept"), [("gpu", 2, False), ("gpu", 1, True), ("tpu", 2, True)])
def test_several_gpu_hosts_all_compile(monkeypatch, tmp_path, backend, count, kept):
    with monkeypatch.context() as patch:
        patch.setattr(jax.distributed, "is_initialized", lambda: True)
        patch.setattr(jax, "process_count", lambda: count)
        patch.setattr(jax, "default_backend", lambda: backend)
        before = jax.config.values["jax_compilation_cache_dir"]
        jax.config.update("jax_compilation_cache_dir", None)
        try:
            with xla.compilation_cache(str(tmp_path)):
                jax.jit(lambda number: number + count)(1.0)
        finally:
            jax.config.update("jax_compilation_cache_dir", before)
    assert bool(os.listdir(tmp_path)) == kept
    assert jax.config.values["jax_enable_compilation_cache"]


@pytest.mark.parametrize(
    ("own", "preallocate"),
    [({}, "false"), ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, "true"), ({"XLA_CLIENT_MEM_FRACTION": ".5"}, None)],
)
def test_the_users_memory_settings_come_first(monkeypatch, own, preallocate):
    monkeypatch.setattr(os, "environ", dict(own))
    xla.take_memory_as_needed()
    assert os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") == preallocate


def test_a_cache_that_cannot_be_written_gives_only_a_warning(tmp_path):
    (tmp_path / "file").touch()
    before = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", None)
    try:
        with xla.compilation_cache(str(tmp_path / "file/cache")), pytest.warns(UserWarning, match="compilation cache"):
            assert jax.config.values["jax_persistent_cache_enable_xla_caches"] == "none"
            assert jax.jit(lambda number: number + 41)(1) == 42
    finally:
        jax.config.update("jax_compilation_cache_dir", before)


def test_hosts_join_although_a_proxy_is_set():
    with socket.create_server(("127.0.0.1", 0)) as proxy, socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
        free.close()
        environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        environment |= {"https_proxy": f"http://127.0.0.1:{proxy.getsockname()[1]}", "FACEAGE_JOIN_SECONDS": "20"}
        program = f"from faceage_jax.distributed import hosts; hosts.join(None, {coordinator!r}, 1, 0)"
        done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "proxy" not in done.stderr


def test_a_tpu_cluster_that_is_not_there_is_named(monkeypatch):
    monkeypatch.setenv("grpc_proxy", "")

    def initialize(*_, **__):
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    with pytest.raises(UserError, match="found no TPU"):
        hosts.join("tpu", None, None, None)
