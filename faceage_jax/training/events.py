"""Writes TensorBoard events in the caller's thread.

The usual writer of tensorboardX has its own thread. If that thread dies on a full disk, the run hangs.
An object in a bucket cannot be appended to, so the file is written locally and uploaded at intervals.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

from etils import epath
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto import event_pb2, summary_pb2

from faceage_jax.io import buckets, files

_SECONDS_BETWEEN_UPLOADS = 30

log = logging.getLogger(__name__)


class Events:
    def __init__(self, workdir: epath.Path, first_step: int) -> None:
        self._open = contextlib.ExitStack()
        folder = self._open.enter_context(_mirrored(workdir)) if files.is_bucket(workdir) else workdir
        folder.mkdir(parents=True, exist_ok=True)
        self._writer: EventsWriter | None = EventsWriter(str(folder / "events"))
        # This tells TensorBoard to drop what an earlier attempt logged after the checkpoint.
        self._write(first_step, session_log={"status": "START"})

    def scalars(self, step: int, values: dict[str, float]) -> None:
        entries = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._write(step, summary=summary_pb2.Summary(value=entries))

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


@contextlib.contextmanager
def _mirrored(workdir: epath.Path) -> Iterator[epath.Path]:
    """Yields a local folder. A background thread uploads its files at intervals and at the end."""
    done = threading.Event()

    def upload_until_done(local: epath.Path) -> None:
        last = False
        while not last:
            last = done.wait(_SECONDS_BETWEEN_UPLOADS)
            try:
                buckets.copy_folder(local, workdir)
            except OSError as error:
                log.warning("TensorBoard events could not be uploaded (%s). Training continues.", error)

    with buckets.staging() as local:
        uploader = threading.Thread(target=upload_until_done, args=[local], daemon=True)
        uploader.start()
        try:
            yield local
        finally:
            done.set()
            uploader.join()
