"""Checkpoints through Orbax: atomic, written beside the steps, and independent of the number of hosts and devices.

Every device holds the whole state, so the lead host saves plain arrays and every host reads them all. Orbax only ever
sees a disk. A bucket's files are copied, which keeps a failure to reach them apart from a fault in their content.
"""

import contextlib
import copy
import json
import logging
import re
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from faceage_jax import buckets, errors, files, parallel
from faceage_jax.distributed import hosts
from faceage_jax.errors import Diverged, Unavailable, UserError
from faceage_jax.stored import migrations

FORMAT_VERSION = 2
KEEP = 2  # The older one stands in if the newest is damaged.
_ITEM = "state"
# Orbax's marks. On a disk a checkpoint is renamed once it is whole, and in a bucket it gets this file last.
_UNFINISHED, _COMMIT = ".orbax-checkpoint-tmp", "commit_success.txt"
_FILE_BYTES = 128 << 20  # Several such files travel at once.

log = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    arrays: dict[str, np.ndarray]
    progress: dict[str, Any]


class Checkpoints:
    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self._newest: int | None = None
        self._saving: int | None = None
        self._writer = ThreadPoolExecutor(1)
        self._written: Future[bool] | None = None  # The lead host's alone.
        self._copies: dict[str, np.ndarray] = {}
        self._made_room: Future[None] | None = None
        host = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(
            primary_host=host, active_processes={host}, barrier_sync_key_prefix=f"host{host}"
        )
        handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=alone)
        self._orbax = ocp.Checkpointer(handler, multiprocessing_options=alone)

    def make_room(self, arrays: dict[str, Any]) -> None:
        """Has the memory for copies of these made ready meanwhile, which would hold up the first save."""
        if hosts.is_lead():
            self._copies = {name: np.empty(array.shape, array.dtype) for name, array in arrays.items()}
            for blank in self._copies.values():
                self._made_room = self._writer.submit(blank.fill, 0)  # One thread, so the last is done last.

    def save(self, step: int, checkpoint: Checkpoint) -> None:
        """Every host calls it. It only copies the arrays, and the next `save` or `wait` tells how the write went."""
        self.wait()
        if hosts.is_lead():
            self._written = self._writer.submit(self._write_if_finite, step, self._copied(checkpoint))
        self._saving = step

    def wait(self) -> None:
        """Every host calls it."""
        step, self._saving = self._saving, None
        if step is not None:
            if not hosts.on_lead(lambda: self._written and self._written.result()):
                raise self.diverged("A weight", step)
            self._newest = step

    def diverged(self, what: str, step: int) -> Diverged:
        """Every host calls it."""
        self.wait()
        kept = f"The checkpoint of step {self._newest} is kept" if self._newest else "None was saved yet"
        return Diverged(
            f"{what} is not finite at step {step}, so training stopped without another "
            f"checkpoint. {kept}. Try a lower --config.optimizer.learning_rate, in a new workdir."
        )

    def close(self) -> None:
        """Lets a write in flight end, whatever else has gone wrong. Involves no other host."""
        self._writer.shutdown()
        if self._saving is not None and self._written and (error := self._written.exception()):
            log.error("%s", error)

    def restore_newest(self) -> Checkpoint | None:
        step, checkpoint = hosts.together(lambda: self._newest_sound() if hosts.is_lead() else (None, None))
        self._newest = step = hosts.gather(step)[0]
        return None if step is None else hosts.together(lambda: checkpoint or self._read(step))

    def _copied(self, checkpoint: Checkpoint) -> Checkpoint:
        """On the host, where the next step cannot donate it. A copy on the device might leave that step no memory."""
        for array in checkpoint.arrays.values():
            if isinstance(array, jax.Array):
                array.copy_to_host_async()
        if self._made_room:
            self._made_room.result()

        def copied(name: str) -> np.ndarray:
            array, last = np.asarray(checkpoint.arrays[name]), self._copies.get(name)
            if last is None or (last.shape, last.dtype) != (array.shape, array.dtype):
                return array.copy()
            np.copyto(last, array)  # New memory takes several times as long to fill.
            return last

        self._copies = dict(zip(checkpoint.arrays, parallel.map_in_threads(copied, checkpoint.arrays), strict=True))
        return Checkpoint(self._copies, copy.deepcopy(checkpoint.progress))

    def _write_if_finite(self, step: int, checkpoint: Checkpoint) -> bool:
        # Scalars and the validation's records may hold infinity: it stands for no result yet.
        weights = (array for name, array in checkpoint.arrays.items() if ":" in name and array.ndim)
        if not all(np.isfinite(array).all() for array in weights):
            return False
        try:
            self._write(step, checkpoint)
        except Exception as error:  # TensorStore has no error type of its own.
            raise self._unsaved(step, error) from error
        try:
            for old in self._steps()[:-KEEP]:
                self._remove(old)
        except OSError as error:
            log.warning("An old checkpoint stays until the next save (%s).", error)
        return True

    def _write(self, step: int, checkpoint: Checkpoint) -> None:
        record = {"format_version": FORMAT_VERSION, "progress": checkpoint.progress, "crc32": _crc(checkpoint)}
        tree = {"arrays": checkpoint.arrays, "record": np.frombuffer(json.dumps(record).encode(), np.uint8)}
        final = self._folder / str(step)
        target = final if files.is_bucket(final) else final.with_suffix(_UNFINISHED)
        with files.filling(target) as local:
            self._orbax.save(local / _ITEM, args=ocp.args.PyTreeSave(tree, ocdbt_target_data_file_size=_FILE_BYTES))
        (target / _COMMIT).write_bytes(b"")
        if target != final:
            target.rename(final)

    def _unsaved(self, step: int, error: Exception) -> UserError:
        if not files.is_bucket(self._folder):  # It may be what fills the disk.
            with contextlib.suppress(OSError):
                (self._folder / f"{step}{_UNFINISHED}").rmtree()
        kept = f"The one of step {self._newest} is kept" if self._newest else "There is no older one"
        failure = f"The checkpoint of step {step} could not be written to {self._folder} ({_cause(error)}). {kept}."
        if errors.may_pass(error):
            return Unavailable(f"{failure} That may pass: run the same command again.")
        return UserError(f"{failure} Free some space or mend the cause, then run the same command.")

    def _remove(self, step: int) -> None:
        (self._folder / str(step) / _COMMIT).unlink(missing_ok=True)
        (self._folder / str(step)).rmtree()

    def _newest_sound(self) -> tuple[int | None, Checkpoint | None]:
        for name in self._names():
            if re.match(f"[0-9]+{_UNFINISHED}", name):
                (self._folder / name).rmtree()
        damaged = []
        for step in reversed(self._steps()):
            try:
                checkpoint = self._read(step)
            except _Damaged as error:
                if files.is_bucket(self._folder) and not (self._folder / str(step) / _COMMIT).exists():
                    log.info("Removing the unfinished checkpoint of step %d.", step)
                    self._remove(step)
                else:
                    log.warning("%s", error)
                    damaged.append(step)
                continue
            for bad in damaged:
                aside = self._folder / f"damaged-{bad}"
                aside.rmtree(missing_ok=True)
                (self._folder / str(bad)).rename(aside)
                log.warning("Moved it to %s, and going on from step %d.", aside, step)
            return step, checkpoint
        if damaged:
            raise UserError(f"No checkpoint in {self._folder} is sound. Move that folder away to start again.")
        return None, None

    def _read(self, step: int) -> Checkpoint:
        """Only wrong content is damage. Files that cannot be read raise OSError, and are left where they are."""
        path = self._folder / str(step)
        if files.is_bucket(path):
            with buckets.staging() as local:
                buckets.copy_folder(path, local)
                return self._parse(local, path)
        with contextlib.suppress(_Damaged, OSError):
            return self._parse(path, path)
        for name in buckets.files_in(path):  # Orbax's errors do not tell the two apart.
            (path / name).read_bytes()
        return self._parse(path, path)

    def _parse(self, local: epath.Path, path: epath.Path) -> Checkpoint:
        try:
            stored = self._orbax.restore(migrations.checkpoint_tree(local, _ITEM), args=ocp.args.PyTreeRestore())
            record = json.loads(stored["record"].tobytes())
            checkpoint = Checkpoint(stored["arrays"], record["progress"])
        except MemoryError:
            raise
        except Exception as error:
            if errors.may_pass(error):
                raise ConnectionError(f"The checkpoint {path} could not be read ({_cause(error)})") from error
            raise _Damaged(f"The checkpoint {path} is damaged ({_cause(error)}).") from error
        files.check_format(record, FORMAT_VERSION, path)
        if _crc(checkpoint) != record.get("crc32"):
            raise _Damaged(f"The checkpoint {path} is damaged (its checksum is wrong).")
        return checkpoint

    def _steps(self) -> list[int]:
        return sorted(int(name) for name in self._names() if re.fullmatch("[1-9][0-9]*|0", name))

    def _names(self) -> list[str]:
        try:
            return [path.name for path in self._folder.iterdir()]
        except FileNotFoundError:
            return []


class _Damaged(UserError):
    pass


def _crc(checkpoint: Checkpoint) -> int:
    crc = zlib.crc32(json.dumps(checkpoint.progress, sort_keys=True).encode())
    for name in sorted(checkpoint.arrays):
        crc = zlib.crc32(np.ascontiguousarray(checkpoint.arrays[name]).data, crc)
    return crc


def _cause(error: BaseException) -> str:
    while error.__cause__ and not isinstance(error, OSError):
        error = error.__cause__
    return errors.first_line(error)
