"""Writes TensorBoard events in the caller's thread.

The usual writer of tensorboardX has its own thread. If that thread dies on a full disk, the run hangs.
An object in a bucket cannot be appended to, so the file is written locally and uploaded at intervals.
"""

import contextlib
import logging
import threading
import time

from etils import epath
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto import event_pb2

from faceage_jax.io import buckets, files

_SECONDS_BETWEEN_UPLOADS = 30

log = logging.getLogger(__name__)


class Events:
    def __init__(self, workdir: epath.Path, first_step: int) -> None:
        self._open = contextlib.ExitStack()
        folder = workdir
        if files.is_bucket(workdir):
            folder, done = self._open.enter_context(buckets.staging()), threading.Event()
            uploader = threading.Thread(target=_upload_until, args=(done, folder, workdir), daemon=True)
            uploader.start()
            self._open.callback(uploader.join)
            self._open.callback(done.set)
        folder.mkdir(parents=True, exist_ok=True)
        self._writer: EventsWriter | None = EventsWriter(str(folder / "events"))
        # This tells TensorBoard to drop what an earlier attempt logged after the checkpoint.
        self._write(first_step, session_log={"status": "START"})

    def scalars(self, step: int, values: dict[str, float]) -> None:
        entries = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._write(step, summary={"value": entries})

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            with contextlib.suppress(OSError):
                writer.close()
        self._open.close()

    def _write(self, step: int, **content: object) -> None:
        if self._writer:
            try:
                self._writer.write_event(event_pb2.Event(wall_time=time.time(), step=step, **content))
                self._writer.flush()
            except OSError as error:
                log.warning("TensorBoard events can no longer be written (%s). Training continues.", error)
                self.close()


def _upload_until(done: threading.Event, local: epath.Path, workdir: epath.Path) -> None:
    """Uploads the files in `local` at intervals, and once more when `done` is set."""
    last = False
    while not last:
        last = done.wait(_SECONDS_BETWEEN_UPLOADS)
        try:
            buckets.copy_folder(local, workdir)
        except OSError as error:
            log.warning("TensorBoard events could not be uploaded (%s). Training continues.", error)
