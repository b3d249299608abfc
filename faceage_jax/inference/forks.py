"""JAX's threads do not survive a fork, so a child that used them would hang."""

import os

from faceage_jax.errors import UserError

_started_in: list[int] = []


def refuse_after_fork() -> None:
    """Call it before anything that needs JAX, the first time too."""
    _started_in[:] = _started_in or [os.getpid()]
    if _started_in != [os.getpid()]:
        raise UserError(
            "This process was forked from one that had loaded a model, and JAX does not survive that. Load it in each "
            "worker instead: run gunicorn without --preload, or use multiprocessing's spawn or forkserver."
        )
