"""Failures that end a command with one message and a documented exit status."""


class UserError(Exception):
    """Something the user can mend. The message names the cause and the remedy."""

    exit_status = 2

    @staticmethod
    def of_storage(error: OSError) -> "UserError":
        return UserError(f"{error}. Check the path, its permissions and the free space.")


class Diverged(UserError):
    """Training reached numbers that are not finite. Running it again would do the same."""

    exit_status = 65


class Preempted(UserError):
    """The run was told to stop, and saved first. The same command resumes it."""

    exit_status = 75
