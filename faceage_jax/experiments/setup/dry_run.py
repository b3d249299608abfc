"""Finds the memory and time that a run needs, by compiling its training step. Nothing is trained or written."""

import dataclasses
import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from faceage_jax.distributed import hlo, mesh
from faceage_jax.experiments.setup.machine import Machine
from faceage_jax.experiments.setup.plan import Plan
from faceage_jax.models import target
from faceage_jax.stored import results
from faceage_jax.training.step import Steps, compiled

_MANY_IMAGES = 20_000  # None of our models takes a day for fewer, so their time is not estimated.

log = logging.getLogger(__name__)


class CompiledStep(NamedTuple):
    fits: bool
    state_bytes: int = 0  # Weights, optimiser state and input.
    scratch_bytes: int = 0  # Activations and gradients.
    program: jax.stages.Compiled | None = None


def compile_step(plan: Plan, machine: Machine, steps: Steps | None = None) -> CompiledStep:
    """Compiles the plan's training step, or a variant of it. A run on this machine then reuses the program."""
    functions = compiled(steps or plan.steps, machine.mesh)
    try:
        program = functions.prepare(plan.config.batch, _example(plan), plan.teacher is not None)
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):  # XLA has no exception type for it.
            raise
        return CompiledStep(fits=False)  # A TPU's compiler, or a GPU's autotuner, found that out itself.
    memory: Any = program.memory_analysis()
    state = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    scratch = memory.temp_size_in_bytes
    return CompiledStep(state + scratch <= machine.memory_bytes, state, scratch, program)


def count_flops(plan: Plan, machine: Machine) -> float:
    """Counts the arithmetic that a step needs on each device, without padding and without recomputation."""
    steps = dataclasses.replace(plan.steps, accumulate=1, compute=dataclasses.replace(plan.steps.compute, remat=False))
    on_one_cpu = compiled(steps, mesh.over(jax.local_devices(backend="cpu")[:1]))
    inputs = on_one_cpu.train_inputs(plan.config.batch // machine.devices, _example(plan), plan.teacher is not None)
    costs: Any = jax.jit(target.traced_for(steps.train, "portable")).lower(*inputs).cost_analysis()
    return costs["flops"]


def warn_of_days(plan: Plan, workdirs: Mapping[int, epath.Path]) -> None:
    """Warns if the unfinished folds would take more than a day on a CPU. `workdirs` has an entry for each fold."""
    if jax.default_backend() != "cpu" or jax.process_count() > 1:
        return
    folds = [fold for fold, workdir in workdirs.items() if not (workdir / results.METRICS).exists()]
    if plan.architecture.train_blocks == 0 or len(plan.sets.labels) * len(folds) * plan.config.epochs < _MANY_IMAGES:
        return
    machine, images = Machine.here(), len(plan.split(folds[0])["train"]) * len(folds) * plan.config.epochs
    step_seconds = count_flops(plan, machine) / machine.flops_per_second(plan.steps.compute)
    days = images / plan.config.batch * step_seconds / 86_400
    if days >= 1:
        log.warning(
            "On this CPU, training takes at least %.1f days. Use an accelerator, res=112, a smaller size or fewer "
            "epochs. `faceage plan` gives the time for other settings.",
            days,
        )


def summary(plan: Plan, machine: Machine) -> dict[str, Any]:
    """Returns what `faceage plan` prints. Bytes and FLOPs are for one device and step, and seconds for one fold."""
    config, split = plan.config, plan.split(plan.config.fold)
    log.info("Compiling the training step for %s. A large model takes a few minutes.", machine)
    step, flops = compile_step(plan, machine), count_flops(plan, machine)
    kernels = hlo.kernels(step.program.as_text() or "") if step.program else []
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
        "notes": [*plan.notes(), *_not_counted(plan)],
    }


def _not_counted(plan: Plan) -> Iterator[str]:
    if plan.frozen or plan.teacher:
        yield (
            "Memory and time do not include frozen blocks or a teacher. These run once for each photo before "
            "training, and may need most of both."
        )
    if plan.cross_fits:
        yield f"There is no validation set. {plan.config.cross_fit} more models are trained to calibrate the intervals."


def _collectives(kernels: list[hlo.Kernel]) -> dict[str, dict[str, int]]:
    kinds: dict[str, dict[str, int]] = {}
    for kernel in (kernel for kernel in kernels if kernel.is_collective):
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
        step = compile_step(plan, machine, dataclasses.replace(with_remat, accumulate=accumulate))
        if step.fits:
            return {"runtime.remat": True, "runtime.accumulate": accumulate}
        if (room := machine.memory_bytes - step.state_bytes) <= 0 or accumulate == per_device:
            return None
        least = min(per_device, max(accumulate + 1, math.ceil(accumulate * step.scratch_bytes / room)))
        accumulate = next(count for count in range(least, per_device + 1) if per_device % count == 0)


def _example(plan: Plan) -> np.ndarray:
    res = plan.config.res
    return np.zeros(plan.frozen.shape, np.float32) if plan.frozen else np.zeros((res, res, 3), np.uint8)
