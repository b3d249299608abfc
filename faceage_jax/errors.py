"""Failures that end a command with one message and a documented exit status."""

import contextlib
import errno
import logging
import os
from collections.abc import Iterator

# What a network disk, or a bucket that is mounted as one, reports while it is out of reach.
_OUT_OF_REACH = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH)


class UserError(Exception):
    """Something the user can mend. The message names the cause and the remedy."""

    exit_status = 2

    @staticmethod
    def of_storage(error: OSError) -> "UserError":
        if may_pass(error):
            return Unavailable(f"{error}. That may pass: run the same command again.")
        return UserError(f"{error}. Check the path, its permissions and the free space.")


class Diverged(UserError):
    """Training reached numbers that are not finite. Running it again would do the same."""

    exit_status = 65


class Unavailable(UserError):
    """Storage, the Hub or another host failed in a way that may pass. The same command is worth another try."""

    exit_status = 69


class Preempted(UserError):
    """The run was told to stop, and saved first. The same command resumes it."""

    exit_status = 75


def with_status(status: int, message: str) -> UserError:
    """Another host's failure."""
    return {kind.exit_status: kind for kind in (Diverged, Unavailable, Preempted)}.get(status, UserError)(message)


def may_pass(error: BaseException) -> bool:
    """Of a failure of storage. ArrayRecord and TensorStore give the system's words for it, and no number."""
    out_of_reach = any(os.strerror(code) in str(error) for code in _OUT_OF_REACH)
    return out_of_reach or isinstance(error, ConnectionError | TimeoutError)


def reply_may_pass(http_status: int) -> bool:
    return http_status in (408, 429) or http_status >= 500


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


@contextlib.contextmanager
def unlogged(*names: str) -> Iterator[None]:
    """For libraries that log what they also raise."""
    with contextlib.ExitStack() as undo:
        for logger in map(logging.getLogger, names):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield
