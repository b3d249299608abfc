"""Saves checkpoints with a checksum, and falls back on the older one if the newest is damaged.

Every device holds the whole state, so the lead host saves plain arrays, and any number of hosts can restore them.
Orbax only ever sees a local disk. Files are copied to and from a bucket, so that a failed request is not taken for
a damaged checkpoint.
"""

import contextlib
import copy
import json
import logging
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from faceage_jax import errors
from faceage_jax.distributed import hosts
from faceage_jax.errors import Diverged, Unavailable, UserError
from faceage_jax.io import buckets, files
from faceage_jax.runtime import parallel
from faceage_jax.stored import run_migrations

FORMAT_VERSION = 2
KEEP = 2
_ITEM = "state"
_UPLOADED = "commit_success.txt"  # A bucket cannot rename a folder, so this file is uploaded last.
_FILE_BYTES = 128 << 20  # Several files of this size are transferred at once.

log = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    arrays: dict[str, np.ndarray]
    progress: dict[str, Any]


class Checkpoints:
    """Manages the checkpoints of one run. Every host calls each method."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self._newest: int | None = None
        self._saving: int | None = None
        # Orbax's asynchronous mode would hold up training during the checksum, the finiteness check and its own copy.
        self._background = ThreadPoolExecutor(1)
        self._task: Future[Any] = self._background.submit(lambda: None)  # The latest task for that thread.
        self._buffers: dict[str, np.ndarray] = {}

    def make_room(self, arrays: dict[str, Any]) -> None:
        """Prepares host memory for these arrays in the background, because new memory is slow to fill."""
        if hosts.is_lead():
            self._buffers = {name: np.empty(array.shape, array.dtype) for name, array in arrays.items()}
            for buffer in self._buffers.values():
                self._task = self._background.submit(buffer.fill, 0)

    def save(self, step: int, checkpoint: Checkpoint) -> None:
        """Copies the arrays and starts to write them. The next `save` or `wait` reports a failure."""

        def to_host(name: str) -> np.ndarray:
            if name not in self._buffers:
                return np.array(checkpoint.arrays[name])
            np.copyto(self._buffers[name], checkpoint.arrays[name])
            return self._buffers[name]

        self.wait()
        if hosts.is_lead():
            self._task.result()
            arrays = dict(zip(checkpoint.arrays, parallel.map_in_threads(to_host, checkpoint.arrays), strict=True))
            copied = Checkpoint(arrays, copy.deepcopy(checkpoint.progress))
            self._task = self._background.submit(self._write_if_finite, step, copied)
        self._saving = step

    def wait(self) -> None:
        step, self._saving = self._saving, None
        if step is not None:
            if not hosts.on_lead(self._task.result):
                raise self.diverged("A weight", step)
            self._newest = step

    def diverged(self, what: str, step: int) -> Diverged:
        self.wait()
        return Diverged(
            f"{what} is not finite at step {step}, so training has stopped. {self._what_is_kept()} "
            "Try a lower --config.optimizer.learning_rate, in a new workdir."
        )

    def close(self) -> None:
        """Lets a running write finish. It involves no other host, so it is safe after a failure."""
        self._background.shutdown()
        if self._saving is not None and (error := self._task.exception()):
            log.error("%s", error)

    def restore_newest(self) -> Checkpoint | None:
        step, checkpoint = hosts.together(lambda: self._newest_intact() if hosts.is_lead() else (None, None))
        self._newest = step = hosts.gather(step)[0]
        return None if step is None else hosts.together(lambda: checkpoint or _read(self._folder / str(step)))

    def _what_is_kept(self) -> str:
        return f"The checkpoint of step {self._newest} is kept." if self._newest else "There is no earlier checkpoint."

    def _write_if_finite(self, step: int, checkpoint: Checkpoint) -> bool:
        # Scalars and the validation records use infinity for "no result yet".
        weights = (array for name, array in checkpoint.arrays.items() if ":" in name and array.ndim)
        if not all(np.isfinite(array).all() for array in weights):
            return False
        try:
            _write(self._folder, step, checkpoint)
        except (OSError, ValueError) as error:  # TensorStore raises ValueError for every failure.
            failure = f"Saving step {step} to {self._folder} failed ({_cause(error)}). {self._what_is_kept()}"
            if errors.is_transient(error):
                raise Unavailable(f"{failure} This may be temporary, so run the same command again.") from error
            raise UserError(f"{failure} Check the free space and permissions, then run the same command.") from error
        return True

    def _newest_intact(self) -> tuple[int | None, Checkpoint | None]:
        damaged = []
        for path in reversed(saved_in(self._folder)):
            try:
                checkpoint = _read(path)
            except _Damaged as error:
                if files.is_bucket(path) and not (path / _UPLOADED).exists():
                    log.info("Removing the unfinished checkpoint of step %s.", path.name)
                    path.rmtree()
                else:
                    log.warning("%s", error)
                    damaged.append(path)
                continue
            for bad in damaged:
                aside = bad.with_name(f"damaged-{bad.name}")
                aside.rmtree(missing_ok=True)
                log.warning("It was moved to %s. Training resumes from step %s.", bad.rename(aside), path.name)
            return int(path.name), checkpoint
        if damaged:
            raise UserError(f"Every checkpoint in {self._folder} is damaged. Move that folder away to start again.")
        return None, None


def saved_in(folder: epath.Path) -> list[epath.Path]:
    """Lists the checkpoints in a folder, oldest first."""
    return sorted((path for path in files.children(folder) if path.name.isdecimal()), key=lambda path: int(path.name))


class _Damaged(UserError):
    """The content of a checkpoint is wrong or missing."""


class _Handler(ocp.PyTreeCheckpointHandler):
    """Runs Orbax's handler on this host alone. It syncs the files before the manager renames their folder."""

    def __init__(self) -> None:
        host = jax.process_index()
        self.hosts = ocp.options.MultiprocessingOptions(
            primary_host=host, active_processes={host}, barrier_sync_key_prefix=f"host{host}"
        )
        super().__init__(use_compression=False, multiprocessing_options=self.hosts)

    def finalize(self, directory: epath.Path) -> None:
        super().finalize(directory)
        files.sync(directory, recursive=True)


class _Manager(ocp.CheckpointManager):
    def reached_preemption(self, step: int) -> bool:
        """The trainer handles SIGTERM itself. Orbax 0.11 would ask JAX's preemption service, which is switched off."""
        return False


def _write(folder: epath.Path, step: int, checkpoint: Checkpoint) -> None:
    record = {"format_version": FORMAT_VERSION, "progress": checkpoint.progress, "crc32": _crc(checkpoint)}
    tree = {"arrays": checkpoint.arrays, "record": np.frombuffer(json.dumps(record).encode(), np.uint8)}
    handler, registry = _Handler(), ocp.handlers.DefaultCheckpointHandlerRegistry()
    registry.add(_ITEM, ocp.args.PyTreeSave, handler)
    options = ocp.CheckpointManagerOptions(
        max_to_keep=KEEP,
        cleanup_tmp_directories=True,
        enable_async_checkpointing=False,
        create=False,
        multiprocessing_options=handler.hosts,
    )
    args = ocp.args.Composite(**{_ITEM: ocp.args.PyTreeSave(tree, ocdbt_target_data_file_size=_FILE_BYTES)})
    with files.filling(folder) as local:
        with _Manager(local, options=options, handler_registry=registry) as manager:
            manager.save(step, args=args, force=True)
        if files.is_bucket(folder):  # Orbax writes a file of this name too, which must not be uploaded early.
            (local / str(step) / _UPLOADED).unlink(missing_ok=True)
    if files.is_bucket(folder):
        (folder / str(step) / _UPLOADED).write_bytes(b"")
        for old in saved_in(folder)[:-KEEP]:
            (old / _UPLOADED).unlink()
            old.rmtree()


def _read(path: epath.Path) -> Checkpoint:
    """Restores one checkpoint. Wrong content raises `_Damaged`, and a file that cannot be read raises OSError."""
    with contextlib.ExitStack() as temporary:
        local = temporary.enter_context(buckets.staging()) if files.is_bucket(path) else path
        if local is not path:
            buckets.copy_folder(path, local)
        alias, handler = temporary.enter_context(files.plain_alias(local)), _Handler()
        try:
            stored = handler.restore(run_migrations.checkpoint_tree(alias, _ITEM), args=ocp.args.PyTreeRestore())
            record = json.loads(stored["record"].tobytes())
            checkpoint = Checkpoint(stored["arrays"], record["progress"])
        except (OSError, ValueError, KeyError) as error:
            if errors.is_transient(error):
                raise ConnectionError(f"The checkpoint {path} could not be read ({_cause(error)})") from error
            for name in buckets.files_in(local):  # Orbax's error does not say whether a file was unreadable.
                (local / name).read_bytes()
            raise _Damaged(f"The checkpoint {path} is damaged ({_cause(error)}).") from error
    files.check_format(record, FORMAT_VERSION, path)
    if _crc(checkpoint) != record.get("crc32"):
        raise _Damaged(f"The checkpoint {path} is damaged (its checksum is wrong).")
    return checkpoint


def _crc(checkpoint: Checkpoint) -> int:
    crc = zlib.crc32(json.dumps(checkpoint.progress, sort_keys=True).encode())
    for name in sorted(checkpoint.arrays):
        crc = zlib.crc32(np.ascontiguousarray(checkpoint.arrays[name]).data, crc)
    return crc


def _cause(error: Exception) -> str:
    """Returns the end of a message. TensorStore starts with long temporary paths, and puts details in brackets."""
    return getattr(error, "strerror", None) or str(error).partition("\n")[0].rpartition(": ")[2].partition(" [")[0]
