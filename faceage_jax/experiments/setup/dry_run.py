"""`faceage plan`: what a run needs, found by compiling its training step. Nothing is trained or written."""

import dataclasses
import logging
import math
from typing import Any

from faceage_jax.distributed import hlo
from faceage_jax.experiments.setup import step_cost
from faceage_jax.experiments.setup.machine import Machine
from faceage_jax.experiments.setup.plan import Plan

log = logging.getLogger(__name__)


def summary(plan: Plan, machine: Machine) -> dict[str, Any]:
    """Bytes and FLOPs are for one device and one step. Steps and seconds are for the whole of one fold."""
    config, split = plan.config, plan.split(plan.config.fold)
    log.info("Compiling the training step for %s. A large model takes a few minutes.", machine)
    step, flops = step_cost.compile_step(plan, machine), step_cost.flops(plan, machine)
    kernels = step.kernels()
    collectives, traffic = _collectives(kernels), sum(kernel.traffic_bytes for kernel in kernels)
    seconds = {"arithmetic": flops / machine.flops_per_second(plan.steps.compute)}
    if machine.described:
        seconds["memory traffic"] = traffic / machine.described.bytes_per_second
    steps = config.epochs * math.ceil(len(split["train"]) / config.batch)
    return {
        "model": str(plan.architecture),
        "dataset": plan.dataset.name,
        "protocol": plan.protocol.name,
        "fold": config.fold,
        "folds": len(plan.protocol),
        "split": {part: len(split[part]) for part in ("train", "val", "test")},
        "devices": str(machine),
        "dtype": plan.steps.compute.name,
        "batch": config.batch,
        "learning_rate": config.optimizer.learning_rate,
        "epochs": config.epochs,
        "steps": steps,
        "fits": step.fits,
        "memory_bytes": step.state_bytes + step.scratch_bytes if step.program else None,
        "memory_limit_bytes": machine.memory_bytes,
        "settings_that_fit": None if step.fits else _settings_that_fit(plan, machine),
        "collectives": collectives,
        "collective_bytes": sum(kind["bytes"] for kind in collectives.values()),
        "memory_traffic_bytes": traffic,
        "flops": flops,
        "bound_by": max(seconds, key=seconds.__getitem__),
        "least_seconds": steps * max(seconds.values()),
        "notes": plan.notes(),
    }


def _collectives(kernels: list[hlo.Kernel]) -> dict[str, dict[str, int]]:
    kinds: dict[str, dict[str, int]] = {}
    for kernel in kernels:
        if kernel.is_collective:
            kind = kinds.setdefault(kernel.opcode, {"count": 0, "bytes": 0})
            kind["count"] += kernel.repeats
            kind["bytes"] += kernel.repeats * sum(buffer.bytes for buffer in kernel.payload)
    return kinds


def _settings_that_fit(plan: Plan, machine: Machine) -> dict[str, Any] | None:
    """Tries `remat` first, since it changes no result, and then more micro-batches. Each try is compiled."""
    per_device, accumulate = plan.config.batch // machine.devices, plan.steps.accumulate
    with_remat = dataclasses.replace(plan.steps, compute=dataclasses.replace(plan.steps.compute, remat=True))
    while True:
        log.info("That does not fit. Trying runtime.remat=true and runtime.accumulate=%d.", accumulate)
        step = step_cost.compile_step(plan, machine, dataclasses.replace(with_remat, accumulate=accumulate))
        if step.fits:
            return {"runtime.remat": True, "runtime.accumulate": accumulate}
        if (room := machine.memory_bytes - step.state_bytes) <= 0 or accumulate == per_device:
            return None
        least = min(per_device, max(accumulate + 1, math.ceil(accumulate * step.scratch_bytes / room)))
        accumulate = next(count for count in range(least, per_device + 1) if per_device % count == 0)
