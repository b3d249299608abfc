"""Paths in a bucket, which fail as paths on a disk do, and the local folders that stand in for them."""

import contextlib
import errno
import os
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from typing import Any, Self

import filelock
import fsspec
from etils import epath
from etils.epath import gpath

from faceage_jax import errors, parallel
from faceage_jax.errors import UserError

_CLIENTS = {"gs": "gcsfs", "s3": "s3fs", "az": "adlfs", "hf": "huggingface_hub"}
_PAUSES = (0.5, 1, 2, 4)  # Seconds between tries.
_PATIENCE_SECONDS = 15  # A try that took longer has had the client's own retries.


class BucketPath(gpath.PosixGPath):
    """epath's own keeps listings for ever, and so misses what other jobs write. It also gives up at one refusal."""

    def exists(self) -> bool:
        return self._ask("exists")

    def is_dir(self) -> bool:
        return self.exists() and self._ask("info")["type"] == "directory"

    def iterdir(self) -> Iterator[Self]:
        return (path for path in self._paths(self._ask("ls", detail=False)) if path != self)

    def glob(self, pattern: str) -> Iterator[Self]:
        return self._paths((self / pattern)._ask("glob"))

    def read_bytes(self) -> bytes:
        return self._ask("cat_file")

    def write_bytes(self, data: bytes) -> int:
        """An object appears whole or not at all."""
        self._ask("pipe_file", data)
        return len(data)

    def mkdir(self, *_: Any, **__: Any) -> None:
        """A folder is only the start of its objects' names."""

    def rename(self, target: epath.PathLike) -> Self:
        """Of a folder, and not atomic. s3fs's own fails on a folder within the folder."""
        copy_folder(self, moved := type(self)(target))
        self.rmtree()
        return moved

    def unlink(self, missing_ok: bool = False) -> None:
        with contextlib.suppress(FileNotFoundError):  # Perhaps by a try whose reply was lost.
            self._ask("rm_file")

    def rmtree(self, missing_ok: bool = False) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._ask("rm", recursive=True)

    def _paths(self, names: list[str]) -> Iterator[Self]:
        scheme = str(self).partition("://")[0]
        return (type(self)(f"{scheme}://{name}") for name in names)

    def _ask(self, method: str, *args: Any, **options: Any) -> Any:
        """Raises ConnectionError for a failure that may pass, and another OSError for one that will not."""
        scheme, started, pauses = str(self).partition("://")[0], time.monotonic(), list(_PAUSES)
        while True:
            try:
                client = fsspec.filesystem(scheme, use_listings_cache=False)
                return getattr(client, method)(str(self), *args, **options)
            except ImportError as error:
                raise UserError(f"{self} needs another package. Run `pip install {_CLIENTS[scheme]}`.") from error
            except FileNotFoundError as error:
                raise FileNotFoundError(f"{self}, or its bucket, does not exist") from error
            except Exception as error:  # Each client has error types of its own.
                # A refusal is tried again too: a new token or permission takes a moment to be known everywhere.
                if not pauses or time.monotonic() - started > _PATIENCE_SECONDS:
                    reason = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
                    raise (OSError if _lasts(error) else ConnectionError)(f"{self}: {reason}") from error
            time.sleep(pauses.pop(0))


def _lasts(error: Exception) -> bool:
    if isinstance(status := getattr(error, "code", None), int):
        return not errors.reply_may_pass(status)
    if re.search("Credentials|Refresh", type(error).__name__):
        return not error.__cause__  # With one, whoever issues tokens was out of reach.
    refused = isinstance(error, PermissionError) or str(error).startswith("Forbidden")
    return refused or isinstance(error, ValueError) or getattr(error, "errno", None) == errno.EINVAL


def path(named: str | os.PathLike[str]) -> epath.Path:
    """A path that a user gave, on a disk or in a bucket."""
    scheme, is_url, rest = os.fspath(named).partition("://")
    if not is_url:
        return epath.Path(os.path.expanduser(named))
    if scheme not in _CLIENTS or not re.fullmatch(r"[^/*?\[][^*?\[]*", rest):  # The clients would expand a pattern.
        raise UserError(f"{named} cannot name a folder. Give a path, or gs://BUCKET/... or s3://... without *, ? or [.")
    return BucketPath(os.fspath(named))


def files_in(folder: epath.Path) -> list[str]:
    """At any depth, by their paths from `folder`."""
    if isinstance(folder, BucketPath):
        found = folder._paths([name for name in folder._ask("find") if not name.endswith("/")])
        return sorted(str(file).removeprefix(f"{folder}/") for file in found)
    names = []
    for path in sorted(folder.iterdir()):  # Unlike a walk or a glob, this does not pass over what it cannot list.
        names += [f"{path.name}/{name}" for name in files_in(path)] if path.is_dir() else [path.name]
    return names


def copy_folder(source: epath.Path, target: epath.Path) -> None:
    def copy(name: str) -> None:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).write_bytes((source / name).read_bytes())

    list(parallel.map_in_threads(copy, filter(is_inside, files_in(source))))


def is_inside(name: str) -> bool:
    """An object's name may hold anything, and must not lead a copy out of its folder."""
    return not {"", ".."} & set(name.split("/"))


def cache() -> epath.Path:
    """This user's folder for what is on its way from or to a bucket. It holds faces, so nobody else may look in."""
    root = os.path.expanduser(os.environ.get("FACEAGE_BUCKET_CACHE") or "~/.cache/faceage/buckets")
    folder = os.path.join(os.path.abspath(root), f"user-{os.getuid()}")
    os.makedirs(folder, 0o700, exist_ok=True)
    if os.lstat(folder).st_uid != os.getuid():
        raise UserError(f"{folder} belongs to another user. Point FACEAGE_BUCKET_CACHE at a folder of your own.")
    os.chmod(folder, 0o700)
    return epath.Path(folder)


@contextlib.contextmanager
def staging() -> Iterator[epath.Path]:
    """An empty local folder. It is removed afterwards or, if the process is killed, when the next one is made."""
    root, prefix = cache(), f"staging-{socket.gethostname()}@"  # Not every shared disk shows one host's locks to all.
    with contextlib.ExitStack() as held:
        with filelock.FileLock(root / ".staging.lock"):
            for old in root.glob(f"{prefix}*"):
                with contextlib.suppress(OSError), filelock.FileLock(old / ".lock", blocking=False):
                    shutil.rmtree(old)
            own = epath.Path(tempfile.mkdtemp(prefix=prefix, dir=root))
            held.callback(shutil.rmtree, own, ignore_errors=True)
            held.enter_context(filelock.FileLock(own / ".lock"))
        (own / "files").mkdir()
        yield own / "files"
