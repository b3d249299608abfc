"""Defines the failures that end a command with one message and a documented exit status."""

import errno
import os

# A network disk, or a mounted bucket, reports these while it cannot be reached.
_UNREACHABLE = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN, errno.EHOSTUNREACH)


class UserError(Exception):
    """A problem that the user can fix. The message names the cause and the remedy."""

    exit_status = 2

    @staticmethod
    def of_storage(error: OSError) -> "UserError":
        if is_transient(error):
            return Unavailable(f"{error}. This may be temporary, so run the same command again.")
        return UserError(f"{error}. Check the path, its permissions and the free space.")


class Diverged(UserError):
    """Training reached numbers that are not finite. Running it again would do the same."""

    exit_status = 65


class Unavailable(UserError):
    """A transient failure of storage, the Hub or another host. The same command may succeed later."""

    exit_status = 69


class Preempted(UserError):
    """The run was told to stop, and saved first. The same command resumes it."""

    exit_status = 75


def is_transient(error: BaseException) -> bool:
    """Tells whether a storage failure is transient."""
    if isinstance(error, OSError):
        return isinstance(error, ConnectionError | TimeoutError) or error.errno in _UNREACHABLE
    return any(os.strerror(code) in str(error) for code in _UNREACHABLE)  # ArrayRecord and TensorStore give only text.


def is_transient_reply(http_status: int) -> bool:
    return http_status in (408, 429) or http_status >= 500


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
