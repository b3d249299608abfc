"""What every public function promises its caller."""

import contextlib
import logging
from collections.abc import Iterator

from faceage_jax.errors import UserError


@contextlib.contextmanager
def library_call() -> Iterator[None]:
    """A failure of storage is a `UserError`, and the caller's logging ends as it began."""
    with contextlib.ExitStack() as undo:
        for noisy in map(logging.getLogger, ("absl", "asyncio")):  # TFDS and Orbax log here what they also raise.
            undo.callback(noisy.setLevel, noisy.level)
            noisy.setLevel(logging.CRITICAL)
        if not logging.root.handlers and logging.lastResort:  # Or absl would configure the root logger.
            undo.callback(logging.root.removeHandler, logging.lastResort)
            logging.root.addHandler(logging.lastResort)
        try:
            yield
        except OSError as error:
            raise UserError.of_storage(error) from error
