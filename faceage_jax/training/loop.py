"""The training loop: steps, the head's periodic update, validation and checkpoints."""

import collections
import contextlib
import dataclasses
import logging
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from faceage_jax import runtime
from faceage_jax.errors import Diverged, Preempted, UserError
from faceage_jax.models.weights import Weights, blank_model, weights_of
from faceage_jax.training import hosts, mesh
from faceage_jax.training.checkpoints import Checkpoint, Checkpoints
from faceage_jax.training.monitor import Monitor
from faceage_jax.training.plan import Plan
from faceage_jax.training.requests import Request, Requests
from faceage_jax.training.step import RunConstants, TrainState, compiled
from faceage_jax.training.sweep import sweep

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Progress:
    """The part of a checkpoint that is not arrays."""

    step: int = 0
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)  # A record for each epoch.
    sums: dict[str, float] = dataclasses.field(default_factory=dict)  # Of this epoch's logs so far.

    @property
    def best(self) -> dict[str, float]:
        return min(self.history, key=lambda record: record["validation_error"])


class Fitted(NamedTuple):
    weights: Weights  # Of the epoch with the lowest validation error, on the host.
    progress: Progress
    resumed_from_step: int
    speed: dict[str, float]


def fit(plan: Plan, workdir: epath.Path) -> Fitted:
    """Trains to the end, from the newest checkpoint if there is one. The test set is not touched."""
    with contextlib.closing(Checkpoints(workdir / "checkpoints")) as checkpoints:
        loop = _Loop(plan, workdir, checkpoints)
        with contextlib.closing(loop.monitor):
            try:
                return loop.run()
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                raise UserError(
                    f"A batch of {plan.config.batch} does not fit in memory. Add --config.runtime.remat=true, "
                    f"or --config.runtime.accumulate={2 * plan.steps.accumulate}."
                ) from error


def steps_ahead() -> int:
    """Reading results a step late keeps accelerators busy. A CPU would only hold two steps' scratch memory."""
    return int(jax.default_backend() != "cpu")


class _Loop:
    def __init__(self, plan: Plan, workdir: epath.Path, checkpoints: Checkpoints) -> None:
        self.plan, self.checkpoints, self.config = plan, checkpoints, plan.config
        self.compiled = compiled(plan.steps)
        self.head = blank_model(plan.architecture).head
        self.state, self.best, self.progress = self._start()
        self.saved_step = self.progress.step
        self.steps = range(self.progress.step, self.config.epochs * plan.steps_per_epoch)
        settings = self.config.runtime
        self.requests = Requests(settings.checkpoint_minutes)
        self.monitor = Monitor(workdir, self.steps, self.config.batch, settings.log_steps, settings.profile_steps)
        self.in_flight: collections.deque[Any] = collections.deque()
        self.freed_memory = runtime.FreedMemory()

    def run(self) -> Fitted:
        plan, config = self.plan, self.config
        constants = mesh.replicate(RunConstants(np.uint32(config.seed), np.int32(self.steps.stop)))
        with plan.pipeline.training(plan.split.train, self.steps, config.seed, plan.augment) as batches:
            for step, batch in self.monitor.timed_input(batches):
                requests = np.full(len(batch.ages), self.requests.current(), np.uint8)
                self.state, *report = self.compiled.train(self.state, *mesh.shard((batch, requests)), constants)
                self.in_flight.append(report)
                self._after_step(step + 1)
        self.checkpoints.wait()
        return Fitted(self.best, self.progress, self.steps.start, self.monitor.speed())

    def _after_step(self, done: int) -> None:
        def every(steps: int) -> bool:
            return steps > 0 and done % steps == 0

        validates = every(self.plan.steps_per_epoch)
        refits = every(self.head.refit_every) or (
            self.head.refit_every and validates and self.config.refit_before_validation
        )
        saves = every(self.config.runtime.checkpoint_steps) or done == self.steps.stop
        first = done == self.steps.start + 1
        request = self._read_results(leave=0 if first else steps_ahead())
        self.freed_memory.release_surplus()
        if validates or refits or saves or request:
            request = max(request, self._read_results(leave=0))
        if refits:
            with self.monitor.timing("refit"):
                self._refit()
        if validates:
            self._validate()
        if saves or request:
            with self.monitor.timing("checkpoint"):
                self._save()
        if request == Request.STOP:
            self.checkpoints.wait()
            raise Preempted(f"Stopped by SIGTERM, with step {done} saved. The same command resumes from it.")

    def _read_results(self, leave: int) -> int:
        highest = 0
        while len(self.in_flight) > leave:
            arrays, request = mesh.to_host(self.in_flight.popleft())
            logs = {name: float(value) for name, value in arrays.items()}
            self.progress.step += 1
            for name in ("loss", "gradient_norm"):
                self._require_finite(f"The {name.replace('_', ' ')}", logs[name])
            self.progress.sums = {name: self.progress.sums.get(name, 0) + value for name, value in logs.items()}
            self.monitor.step_done(self.progress.step, logs)
            highest = max(highest, int(request))
        return highest

    def _refit(self) -> None:
        wanted, train = self.head.refit_samples, self.plan.split.train
        rows = np.random.default_rng([self.config.seed, self.progress.step, 1]).permutation(train)[:wanted]
        outputs = sweep(self.compiled.outputs, self.state.weights, self.plan.pipeline, rows)
        # Padded to one length, so that a small fold compiles nothing new.
        padded = np.arange(wanted) % len(rows)
        samples = outputs[padded], self.plan.dataset.ages[rows][padded], np.arange(wanted) < len(rows)
        state = self.compiled.refit(self.state.weights, *mesh.replicate(samples))
        self.state = self.state._replace(weights=self.state.weights._replace(state=state))

    def _validate(self) -> None:
        plan, progress = self.plan, self.progress
        with self.monitor.timing("validation"):
            estimate = sweep(self.compiled.estimate, self.state.weights, plan.pipeline, plan.split.val)
            self._require_finite("A validation estimate", estimate.probabilities)
            misses = np.abs(estimate.age - plan.dataset.ages[plan.split.val])
            in_groups = bool(plan.architecture.scale.groups)
            error = float(np.mean(misses > 0 if in_groups else misses))
            record = {name: total / plan.steps_per_epoch for name, total in progress.sums.items()}
            record |= {"epoch": len(progress.history) + 1, "step": progress.step, "validation_error": error}
            progress.history.append(record)
            progress.sums = {}
            if progress.best is record:
                self.best = mesh.to_host(self.state.weights)
            plateau = self.compiled.after_validation(self.state.plateau, mesh.replicate(np.float32(error)))
            self.state = self.state._replace(plateau=plateau)
        self.monitor.epoch_done(record, self.config.epochs, "error rate" if in_groups else "MAE")

    def _save(self) -> None:
        arrays = _by_path({"latest": mesh.to_host(self.state), "best": self.best})
        for array in arrays.values():
            # The plateau's best value starts at infinity, and is the one scalar that may be.
            if array.ndim:
                self._require_finite("A weight", array)
        self.checkpoints.save(self.progress.step, Checkpoint(arrays, dataclasses.asdict(self.progress)))
        self.saved_step = self.progress.step
        self.requests.saved()

    def _start(self) -> tuple[TrainState, Weights, Progress]:
        plan = self.plan
        checkpoint = self.checkpoints.restore_newest()
        if checkpoint is None:
            ages = plan.dataset.ages[plan.split.train]
            weights = mesh.to_host(hosts.together(lambda: plan.origin.weights(self.config.seed, ages)))
            return self.compiled.begin(mesh.replicate(weights)), weights, Progress()

        blank = weights_of(blank_model(plan.architecture))
        layout = {"latest": jax.eval_shape(plan.steps.begin, blank), "best": blank}
        if missing := _by_path(layout).keys() - checkpoint.arrays.keys():
            raise UserError(f"The checkpoint lacks {min(missing)}. Resume with the versions in config.json.")
        leaves = [np.asarray(checkpoint.arrays[path], leaf.dtype) for path, leaf in _by_path(layout).items()]
        restored = jax.tree.unflatten(jax.tree.structure(layout), leaves)
        progress = Progress(**checkpoint.progress)
        log.info("Resuming from step %d.", progress.step)
        return mesh.replicate(restored["latest"]), restored["best"], progress

    def _require_finite(self, what: str, value: Any) -> None:
        if not np.isfinite(value).all():
            kept = f"The checkpoint of step {self.saved_step} is kept" if self.saved_step else "None was saved yet"
            raise Diverged(
                f"{what} is not finite at step {self.progress.step}, so training stopped without another "
                f"checkpoint. {kept}. Try a lower --config.optimizer.learning_rate, in a new workdir."
            )


def _by_path(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator=":"): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }
