"""Connects several hosts, and makes them fail together when one of them cannot continue."""

import json
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from faceage_jax.errors import Diverged, Preempted, Unavailable, UserError

HEARTBEAT_SECONDS = 60  # A host that is silent for this long ends the others.
_LOOPBACK = ("localhost:", "127.", "[::1]:")


def join(cluster: str | None, coordinator: str | None, count: int | None, index: int | None) -> None:
    """Connects to the other hosts. A cluster is detected only on request, because that can query a metadata server."""
    manual = [value is not None for value in (coordinator, count, index)]
    if not cluster and not any(manual):
        return
    if not cluster and not all(manual):
        raise UserError("Give --coordinator, --num_processes and --process_id together, or use --cluster=tpu.")
    if count is not None and index is not None and not 0 <= index < count:
        raise UserError(f"--process_id is {index}. With {count} processes it runs from 0 to {count - 1}.")
    if not (seconds := os.environ.get("FACEAGE_JOIN_SECONDS", "300")).isdecimal():
        raise UserError(f"FACEAGE_JOIN_SECONDS is {seconds!r}. Set it to a whole number.")
    # The trainer handles SIGTERM itself, in the same way on one host and on many.
    jax.config.update("jax_enable_preemption_service", False)
    # gRPC would send the hosts' own traffic through `https_proxy`, unless this says otherwise. Downloads ignore it.
    os.environ.setdefault("grpc_proxy", "")
    jax.config.update("jax_check_proxy_envs", False)
    try:
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            cluster_detection_method=None if cluster else "deactivate",
            # By default, the coordinator listens on every interface.
            coordinator_bind_address=coordinator if coordinator and coordinator.startswith(_LOOPBACK) else None,
            initialization_timeout=int(seconds),
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
        )
    except ValueError as error:  # Detection found nothing.
        if not cluster:
            raise
        raise UserError('--cluster=tpu found no TPU. Run it on a TPU VM, after pip install ".[tpu]".') from error


def require_accelerator() -> None:
    """Raises if JAX_PLATFORMS names an accelerator first, and it is missing. Call it after `join`.

    JAX itself silently skips `cuda` on a host with no NVIDIA device.
    """
    wanted = (jax.config.values["jax_platforms"] or "cpu").split(",")[0]
    try:
        if wanted == "cpu" or jax.default_backend() != "cpu":
            return
        reason = ""
    except (RuntimeError, AssertionError) as error:  # JAX raises the second if it skipped every platform.
        reason = str(error).partition(" (set JAX_PLATFORMS")[0]
    raise UserError(
        f"JAX_PLATFORMS asks for {wanted}, which JAX cannot use on this host ({reason or 'it sees no such device'}). "
        'Check that the job has the device and its driver, and that ".[cuda]" or ".[tpu]" is installed.'
    )


def is_lead() -> bool:
    """Tells whether this is host 0, which writes logs, checkpoints and results."""
    return jax.process_index() == 0


def gather(value: Any) -> list[Any]:
    """Returns the values of all hosts, on every host. They must be JSON-serialisable."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    padded = np.frombuffer(text.ljust(1 << max(longest, 1024).bit_length()), np.uint8)  # Few shapes to compile.
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def together[Result](action: Callable[[], Result]) -> Result:
    """Runs `action` on every host. If it fails on one, it fails on all, so that none is left waiting."""
    if jax.process_count() == 1:
        return action()
    result: Any = None
    failure = None
    try:
        result = action()
    except (UserError, OSError) as error:
        own = error if isinstance(error, UserError) else UserError.of_storage(error)
        failure = own.exit_status, f"On host {jax.process_index()}: {own}"
    if failures := list(filter(None, gather(failure))):
        status, message = min(failures)  # A permanent failure takes priority over a transient one.
        raise {kind.exit_status: kind for kind in (UserError, Diverged, Unavailable, Preempted)}[status](message)
    return result


def on_lead[Result](action: Callable[[], Result]) -> Result:
    """Runs `action` on the lead host, and gives every host its result or its failure."""
    return gather(together(lambda: action() if is_lead() else None))[0]
