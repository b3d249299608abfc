"""The training loop takes steps, updates the head periodically, validates, and saves checkpoints."""

import collections
import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath
from jaxtyping import Float
from ml_collections import ConfigDict

from faceage_jax import distribution
from faceage_jax.ages import Ranges, years_outside
from faceage_jax.data.leakage.graph import Codes
from faceage_jax.data.pipeline import Pipeline, SoftTargets
from faceage_jax.data.protocols import Indices
from faceage_jax.distributed import hosts, mesh
from faceage_jax.distributed.interrupts import Request, Requests
from faceage_jax.distribution import Estimate
from faceage_jax.errors import Preempted, UserError
from faceage_jax.inference.batched import over_rows, predict_rows
from faceage_jax.models.weights import Arrays, Weights, blank_model
from faceage_jax.runtime import allocator
from faceage_jax.training.checkpoints import Checkpoint, Checkpoints
from faceage_jax.training.monitor import Callback, Monitor
from faceage_jax.training.selection import CrossSelected
from faceage_jax.training.step import RunConstants, Steps, TrainState, compiled

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Job:
    """Holds everything that the training loop needs. It names no test photo."""

    config: ConfigDict
    steps: Steps
    pipeline: Pipeline
    train: Indices
    val: Indices
    people: Codes
    targets: Ranges  # Each row's label, on the model's scale.
    first_weights: Callable[[], Weights]  # Not called for a run that resumes.
    soft_targets: SoftTargets | None = None

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.train) / self.config.batch)

    @property
    def error_name(self) -> str:
        exact = not np.ptp(self.targets[self.val], axis=1).any()
        return "error rate" if self.steps.architecture.scale.groups else "MAE" if exact else "years outside the label"

    def validation_misses(self, estimate: Estimate) -> Float[np.ndarray, " val"]:
        misses = np.abs(years_outside(estimate.age, self.targets[self.val]))
        return np.sign(misses) if self.steps.architecture.scale.groups else misses


@dataclasses.dataclass
class Progress:
    """Holds the part of a checkpoint that is not arrays."""

    step: int = 0
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)  # A record for each epoch.
    sums: dict[str, float] = dataclasses.field(default_factory=dict)  # The sums of this epoch's logs.

    @property
    def best(self) -> dict[str, float]:
        """The epoch with the lowest validation error, or the last one if there is no validation."""
        return min(self.history, key=lambda record: record.get("validation_error", -record["epoch"]))


class Fitted(NamedTuple):
    weights: Weights  # The best epoch's, on the host.
    selected: CrossSelected
    progress: Progress
    resumed_from_step: int
    speed: dict[str, float]


def fit(job: Job, workdir: epath.Path, callback: Callback | None) -> Fitted:
    """Trains to the end, from the newest checkpoint if there is one. The test set is not touched."""
    with contextlib.closing(Checkpoints(workdir / "checkpoints")) as checkpoints:
        loop = _Loop(job, workdir, checkpoints, callback)
        with contextlib.closing(loop.monitor):
            return loop.run()


def steps_ahead() -> int:
    """Returns how many steps late the results are read. That keeps an accelerator busy, but costs a CPU memory."""
    return int(jax.default_backend() != "cpu")


class _Loop:
    def __init__(self, job: Job, workdir: epath.Path, checkpoints: Checkpoints, callback: Callback | None) -> None:
        self.job, self.checkpoints, self.config = job, checkpoints, job.config
        self.compiled = compiled(job.steps)
        self.head = blank_model(job.steps.architecture).head
        self.selected = CrossSelected.empty(len(job.val))
        self.state, self.best, self.progress = self._start()
        checkpoints.make_room(self._weights())
        self.steps = range(self.progress.step, self.config.epochs * job.steps_per_epoch)
        self.requests = Requests(self.config.runtime.checkpoint_minutes)
        self.monitor = Monitor(workdir, self.steps, self.config, callback)
        self.in_flight: collections.deque[Any] = collections.deque()
        # The newest batches' features for the head. They are merged only when needed, which saves a gather a step.
        self.unmerged = collections.deque[Any](maxlen=math.ceil(self.head.refit_samples / self.config.batch))
        self.freed_memory = allocator.FreedMemory()

    def run(self) -> Fitted:
        job, config = self.job, self.config
        constants = mesh.replicate(RunConstants(np.uint32(config.seed), np.int32(self.steps.stop)))
        share = config.batch // jax.process_count()
        requests = {request: mesh.shard(np.full(share, request, np.uint8)) for request in Request}
        with (
            job.pipeline.training(job.train, job.targets, self.steps, config.seed, job.soft_targets) as batches,
            contextlib.closing(mesh.sent_ahead(batches, 2 * steps_ahead())) as sent,
            contextlib.ExitStack() as after_first_step,
        ):
            for step, batch in self.monitor.timed_input(sent):
                self.state, logs, request, *newest = self.compiled.train(
                    self.state, batch, requests[self.requests.current()], constants
                )
                self.in_flight.append((logs, request))
                self.unmerged.extend(newest)
                if step == self.steps.start:  # Until now there was nothing to save.
                    after_first_step.enter_context(self.requests.deferring_ctrl_c())
                self._after_step(step + 1)
            self.checkpoints.wait()
        return Fitted(self.best, self.selected, self.progress, self.steps.start, self.monitor.speed())

    def _after_step(self, done: int) -> None:
        def every(steps: int) -> bool:
            return steps > 0 and done % steps == 0

        validates = every(self.job.steps_per_epoch)
        refits = every(self.head.refit_every) or (
            self.head.refit_every and validates and self.config.refit_before_validation
        )
        saves = every(self.config.runtime.checkpoint_steps) or done == self.steps.stop
        per_epoch, optimizer = self.job.steps_per_epoch, self.config.optimizer
        checks = (
            optimizer.schedule == "plateau" and done * optimizer.plateau_checks % per_epoch < optimizer.plateau_checks
        )
        first = done == self.steps.start + 1
        request = self._read_results(leave=0 if first else steps_ahead())
        self.freed_memory.release_surplus()
        if validates or checks or refits or saves or request:
            request = max(request, self._read_results(leave=0))
        if refits:
            with self.monitor.timing("refit"):
                self._refit()
        if validates:
            self._end_epoch()
        elif checks:
            self._validate()
        if saves or request:
            with self.monitor.timing("checkpoint"):
                self._save()
        if request >= Request.STOP:
            self.checkpoints.wait()
            saved = f"Step {done} is saved. Run the same command to resume from it."
            if request == Request.STOP:
                raise Preempted(f"Stopped by SIGTERM. {saved}")
            log.warning("%s", saved)
            raise KeyboardInterrupt

    def _read_results(self, leave: int) -> int:
        """Reads the logs of all steps but the last `leave`, and returns the highest request that any host made."""
        highest = 0
        while len(self.in_flight) > leave:
            arrays, request = mesh.to_host(self.in_flight.popleft())
            logs = {name: float(value) for name, value in arrays.items()}
            self.progress.step += 1
            self._require_finite("The loss", logs["loss"])
            self._require_finite("The gradient norm", logs["gradient_norm"])
            self.progress.sums = {name: self.progress.sums.get(name, 0) + value for name, value in logs.items()}
            self.monitor.step_done(self.progress.step, logs)
            highest = max(highest, int(request))
        return highest

    def _merge_recent(self) -> None:
        while self.unmerged:
            self.state = self.state._replace(recent=self.compiled.remember(self.state.recent, self.unmerged.popleft()))

    def _refit(self) -> None:
        self._merge_recent()
        weights, recent = self.state.weights, self.state.recent
        if recent and self.progress.step < self.steps.stop:
            state = self.compiled.refit_on_recent(weights, recent)
        else:  # The last update always uses images without augmentation, which give a better fit.
            state = self._refit_on_a_draw()
        self.state = self.state._replace(weights=weights._replace(state=jax.block_until_ready(state)))

    def _refit_on_a_draw(self) -> Arrays:
        wanted, train = self.head.refit_samples, self.job.train
        rows = np.random.default_rng([self.config.seed, self.progress.step, 1]).permutation(train)[:wanted]
        outputs = over_rows(functools.partial(self.compiled.outputs, self.state.weights), self.job.pipeline, rows)
        # Padded to one length, so that a small fold compiles nothing new.
        padded = np.arange(wanted) % len(rows)
        samples = outputs[padded], self.job.targets[rows][padded], np.arange(wanted) < len(rows)
        return self.compiled.refit(self.state.weights, *mesh.replicate(samples))

    def _validate(self) -> Estimate:
        job = self.job
        with self.monitor.timing("validation"):
            estimate = predict_rows(job.steps.architecture, self.state.weights.merged(), job.pipeline, job.val).estimate
            self._require_finite("A validation estimate", estimate.probabilities)
            error = job.validation_misses(estimate).mean()
            plateau = self.compiled.after_validation(self.state.plateau, mesh.replicate(np.float32(error)))
            self.state = self.state._replace(plateau=plateau)
        return estimate

    def _end_epoch(self) -> None:
        job, progress = self.job, self.progress
        record = {name: total / job.steps_per_epoch for name, total in progress.sums.items()}
        record |= {"epoch": len(progress.history) + 1, "step": progress.step}
        if len(job.val):
            misses = job.validation_misses(estimate := self._validate())
            spread = distribution.spread(estimate, job.steps.architecture.scale)
            self.selected = self.selected.after_epoch(spread, misses, job.people[job.val])
            record["validation_error"] = float(misses.mean())
        progress.history.append(record)
        progress.sums = {}
        if progress.best is record:
            self.best = mesh.to_host(self.state.weights)
        self.monitor.epoch_done(record, job.error_name)

    def _weights(self) -> dict[str, Any]:
        return _by_path({"latest": self.state, "best": self.best})

    def _save(self) -> None:
        self._merge_recent()
        arrays = self._weights() | (self.selected._asdict() if len(self.job.val) else {})
        self.checkpoints.save(self.progress.step, Checkpoint(arrays, dataclasses.asdict(self.progress)))
        self.requests.saved()

    def _start(self) -> tuple[TrainState, Weights, Progress]:
        job, blank = self.job, self.compiled.blank_state
        checkpoint = self.checkpoints.restore_newest()
        if checkpoint is None:
            with ThreadPoolExecutor(1) as beside:  # Drawing and converting weights takes about as long as this.
                example = job.pipeline.example(job.train[0])
                beside.submit(self.compiled.prepare, self.config.batch, example, job.soft_targets is not None)
                weights = mesh.to_host(hosts.together(job.first_weights))
                return self.compiled.begin(mesh.replicate(weights)), weights, Progress()

        layout = {"latest": blank, "best": blank.weights}
        if missing := _by_path(layout).keys() - checkpoint.arrays.keys():
            raise UserError(f"The checkpoint lacks {min(missing)}. Resume with the package versions in config.json.")
        leaves = [np.asarray(checkpoint.arrays[path], leaf.dtype) for path, leaf in _by_path(layout).items()]
        restored = jax.tree.unflatten(jax.tree.structure(layout), leaves)
        progress = Progress(**checkpoint.progress)
        self.selected = self.selected._replace(
            **{name: checkpoint.arrays[name] for name in checkpoint.arrays.keys() & CrossSelected._fields}
        )
        log.info("Resuming from step %d.", progress.step)
        return mesh.replicate(restored["latest"]), restored["best"], progress

    def _require_finite(self, what: str, value: Any) -> None:
        if not np.isfinite(value).all():
            raise self.checkpoints.diverged(what, self.progress.step)


def _by_path(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator=":"): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }
