"""A guard against using JAX in a forked process, where it would hang because its threads are gone."""

import os

from faceage_jax.errors import UserError

_started_in: set[int] = set()


def note_jax_started() -> None:
    _started_in.add(os.getpid())


def refuse_after_fork() -> None:
    if _started_in - {os.getpid()}:
        raise UserError(
            "This process was forked after a model was loaded, and JAX does not work after a fork. Load the model in "
            "each worker instead: run gunicorn without --preload, or use multiprocessing's spawn or forkserver."
        )
