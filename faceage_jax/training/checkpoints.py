"""Checkpoints through Orbax: asynchronous, atomic, and independent of the number of hosts and devices.

Every device holds the whole state, so the lead host saves plain arrays and every host reads them all.
"""

import functools
import json
import logging
import zlib
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from faceage_jax import files
from faceage_jax.distributed import hosts, mesh
from faceage_jax.errors import Diverged, UserError
from faceage_jax.stored import migrations

FORMAT_VERSION = 2
KEEP = 2  # The older one stands in if the newest is damaged.
_ITEM = "state"

log = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    arrays: dict[str, np.ndarray]
    progress: dict[str, Any]


class Checkpoints:
    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self._saving: int | None = None
        self._newest: int | None = None
        host = jax.process_index()
        self._alone = ocp.options.MultiprocessingOptions(
            primary_host=host, active_processes={host}, barrier_sync_key_prefix=f"host{host}"
        )
        self._handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=self._alone)

    @functools.cached_property
    def _manager(self) -> ocp.CheckpointManager:
        """The lead host's alone."""
        self._folder.mkdir(parents=True, exist_ok=True)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(KEEP),
            save_decision_policy=ocp.checkpoint_managers.FixedIntervalPolicy(1),
            create=False,
            cleanup_tmp_directories=True,
            save_root_metadata=False,
            multiprocessing_options=self._alone,
        )
        return ocp.CheckpointManager(self._folder, options=options, item_handlers={_ITEM: self._handler})

    def save(self, step: int, checkpoint: Checkpoint) -> None:
        """Returns while the write goes on. Every host calls it."""
        self.wait()
        checkpoint = checkpoint._replace(arrays=mesh.to_host(checkpoint.arrays))
        # Scalars and the validation's records may hold infinity: it stands for no result yet.
        weights = (array for name, array in checkpoint.arrays.items() if ":" in name and array.ndim)
        if not all(np.isfinite(array).all() for array in weights):
            raise self.diverged("A weight", step)
        hosts.on_lead(lambda: self._start_saving(step, checkpoint))
        self._newest = step

    def diverged(self, what: str, step: int) -> Diverged:
        kept = f"The checkpoint of step {self._newest} is kept" if self._newest else "None was saved yet"
        return Diverged(
            f"{what} is not finite at step {step}, so training stopped without another "
            f"checkpoint. {kept}. Try a lower --config.optimizer.learning_rate, in a new workdir."
        )

    def wait(self) -> None:
        hosts.on_lead(self._finish_saving)

    def close(self) -> None:
        """Lets a write in flight end, whatever else has gone wrong. Involves no other host."""
        try:
            self._finish_saving()
        except UserError as error:
            log.error("%s", error)

    def restore_newest(self) -> Checkpoint | None:
        step, checkpoint = hosts.together(lambda: self._newest_sound() if hosts.is_lead() else (None, None))
        self._newest = step = hosts.gather(step)[0]
        return None if step is None else hosts.together(lambda: checkpoint or self._read(step))

    def _start_saving(self, step: int, checkpoint: Checkpoint) -> None:
        record = {"format_version": FORMAT_VERSION, "progress": checkpoint.progress, "crc32": _crc(checkpoint)}
        tree = {"arrays": checkpoint.arrays, "record": np.frombuffer(json.dumps(record).encode(), np.uint8)}
        try:
            self._manager.save(step, args=ocp.args.Composite(**{_ITEM: ocp.args.PyTreeSave(tree)}), force=True)
        except Exception as error:  # TensorStore has no error type of its own.
            raise self._unsaved(step, error) from error
        self._saving = step

    def _finish_saving(self) -> None:
        step, self._saving = self._saving, None
        if step is None:
            return
        try:
            self._manager.wait_until_finished()
        except Exception as error:
            raise self._unsaved(step, error) from error

    def _unsaved(self, step: int, error: Exception) -> UserError:
        del self._manager  # The next one lists what is really there, and removes what this one left unfinished.
        kept = f"The one of step {steps[-1]} is kept" if (steps := self._steps()) else "There is no older one"
        return UserError(
            f"The checkpoint of step {step} could not be written to {self._folder} ({_first_line(error)}). "
            f"{kept}. Free some space or mend the cause, then run the same command."
        )

    def _newest_sound(self) -> tuple[int | None, Checkpoint | None]:
        damaged = []
        for step in reversed(self._steps()):
            try:
                checkpoint = self._read(step)
            except _Damaged as error:
                log.warning("%s", error)
                damaged.append(step)
                continue
            for bad in damaged:
                aside = self._folder / f"damaged-{bad}"
                aside.rmtree(missing_ok=True)
                (self._folder / str(bad)).rename(aside)
                log.warning("Moved it to %s, and going on from step %d.", aside, step)
                self._manager.reload()
            return step, checkpoint
        if damaged:
            raise UserError(f"No checkpoint in {self._folder} is sound. Move that folder away to start again.")
        return None, None

    def _read(self, step: int) -> Checkpoint:
        path = self._folder / str(step)
        try:
            reader = ocp.Checkpointer(self._handler, multiprocessing_options=self._alone)
            stored = reader.restore(migrations.checkpoint_tree(path, _ITEM), args=ocp.args.PyTreeRestore())
            record = json.loads(stored["record"].tobytes())
            checkpoint = Checkpoint(stored["arrays"], record["progress"])
        except Exception as error:
            raise _Damaged(f"The checkpoint {path} is damaged ({_first_line(error)}).") from error
        files.check_format(record, FORMAT_VERSION, path)
        if _crc(checkpoint) != record.get("crc32"):
            raise _Damaged(f"The checkpoint {path} is damaged (its checksum is wrong).")
        return checkpoint

    def _steps(self) -> list[int]:
        return sorted(self._manager.all_steps())


class _Damaged(UserError):
    pass


def _crc(checkpoint: Checkpoint) -> int:
    crc = zlib.crc32(json.dumps(checkpoint.progress, sort_keys=True).encode())
    for name in sorted(checkpoint.arrays):
        crc = zlib.crc32(np.ascontiguousarray(checkpoint.arrays[name]).data, crc)
    return crc


def _first_line(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error).partition("\n")[0][:300] or type(error).__name__
