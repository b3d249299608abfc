"""What one training step costs on each device, read from the compiled program."""

import dataclasses
import logging
from collections.abc import Mapping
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

    def kernels(self) -> list[hlo.Kernel]:
        return hlo.kernels(self.program.as_text() or "") if self.program else []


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


def flops(plan: Plan, machine: Machine) -> float:
    """The arithmetic that a step needs on each device, without padding and without recomputation."""
    steps = dataclasses.replace(plan.steps, accumulate=1, compute=dataclasses.replace(plan.steps.compute, remat=False))
    on_one_cpu = compiled(steps, mesh.over(jax.local_devices(backend="cpu")[:1]))
    inputs = on_one_cpu.train_inputs(plan.config.batch // machine.devices, _example(plan), plan.teacher is not None)
    costs: Any = jax.jit(target.traced_for(steps.train, "portable")).lower(*inputs).cost_analysis()
    return costs["flops"]


def warn_of_days(plan: Plan, workdirs: Mapping[int, epath.Path]) -> None:
    """Tells a CPU's user if the unfinished folds would take more than a day. `workdirs` has one for each fold."""
    if jax.default_backend() != "cpu" or jax.process_count() > 1:
        return
    folds = [fold for fold, workdir in workdirs.items() if not (workdir / results.METRICS).exists()]
    if plan.architecture.train_blocks == 0 or len(plan.sets.labels) * len(folds) * plan.config.epochs < _MANY_IMAGES:
        return
    machine, images = Machine.here(), len(plan.split(folds[0])["train"]) * len(folds) * plan.config.epochs
    days = images / plan.config.batch * flops(plan, machine) / machine.flops_per_second(plan.steps.compute) / 86_400
    if days >= 1:
        log.warning(
            "On this CPU, training takes at least %.1f days. Use an accelerator, res=112, a smaller size or fewer "
            "epochs. `faceage plan` gives the time for other settings.",
            days,
        )


def _example(plan: Plan) -> np.ndarray:
    res = plan.config.res
    return np.zeros(plan.frozen.shape, np.float32) if plan.frozen else np.zeros((res, res, 3), np.uint8)
