"""Provides paths in a bucket, which raise the same errors as paths on a disk, and local folders for transfers."""

import contextlib
import errno
import os
import re
import shutil
import socket
import tempfile
from collections.abc import Iterator
from typing import Any, Self

import filelock
import fsspec
from etils import epath
from etils.epath import gpath

from faceage_jax import errors
from faceage_jax.errors import UserError
from faceage_jax.runtime import parallel

PathLike = str | os.PathLike[str]

_CLIENTS = {"gs": "gcsfs", "s3": "s3fs", "az": "adlfs", "hf": "huggingface_hub"}


class BucketPath(gpath.PosixGPath):
    """A path in a bucket. Unlike epath's own, it sees what other jobs write, and never expands a pattern."""

    def exists(self) -> bool:
        return self._ask("exists")

    def is_dir(self) -> bool:
        return self.exists() and self._ask("info")["type"] == "directory"

    def iterdir(self) -> Iterator[Self]:
        return (self / name for name in self._names("ls"))

    def read_bytes(self) -> bytes:
        return self._ask("cat_file")

    def write_bytes(self, data: bytes) -> int:
        """Writes an object, which appears complete or not at all."""
        self._ask("pipe_file", data)
        return len(data)

    def mkdir(self, *_: Any, **__: Any) -> None:
        """Does nothing, because a folder is only a prefix of object names."""

    def rename(self, target: epath.PathLike) -> Self:
        """Moves a folder, one object at a time. The `mv` of s3fs fails on nested folders."""
        copy_folder(self, moved := type(self)(target))
        self.rmtree()
        return moved

    def unlink(self, missing_ok: bool = False) -> None:
        with contextlib.suppress(FileNotFoundError):  # An earlier attempt may have removed it and lost the reply.
            self._ask("rm_file")

    def rmtree(self, missing_ok: bool = False) -> None:
        list(parallel.map_in_threads(lambda name: (self / name).unlink(), files_in(self)))

    def _names(self, method: str) -> list[str]:
        """Lists the entries below this folder with the client's `ls` or `find`, by their relative paths."""
        prefix = str(self).partition("://")[2] + "/"
        return [name[len(prefix) :] for name in self._ask(method, detail=False) if name[len(prefix) :]]

    def _ask(self, method: str, *args: Any, **options: Any) -> Any:
        """Calls the client, which retries by itself. A transient failure is a ConnectionError, any other an OSError."""
        scheme = str(self).partition("://")[0]
        try:
            return getattr(fsspec.filesystem(scheme, use_listings_cache=False), method)(str(self), *args, **options)
        except ImportError as error:
            raise UserError(f"{self} needs another package. Run `pip install {_CLIENTS[scheme]}`.") from error
        except FileNotFoundError as error:
            raise FileNotFoundError(f"{self}, or its bucket, does not exist") from error
        except (TypeError, AttributeError, LookupError, NameError, AssertionError):  # These are bugs.
            raise
        except Exception as error:  # The clients' errors have no common base class.
            reason = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
            raise (OSError if _is_permanent(error) else ConnectionError)(f"{self}: {reason}") from error


def _is_permanent(error: Exception) -> bool:
    if isinstance(status := getattr(error, "code", None), int):
        return not errors.is_transient_reply(status)
    if re.search("Credentials|Refresh", type(error).__name__):  # By name, because botocore may not be installed.
        return not error.__cause__  # With a cause, the token service could not be reached.
    if type(error) is OSError:  # gcsfs reports a 403 without an errno, and s3fs a bad request as EINVAL.
        return error.errno in (None, errno.EINVAL)
    return isinstance(error, PermissionError | ValueError)


def path(named: PathLike) -> epath.Path:
    """Turns what a user typed into a path on a disk or in a bucket."""
    scheme, is_url, rest = os.fspath(named).partition("://")
    if is_url:
        if scheme not in _CLIENTS or not rest.partition("/")[0]:
            raise UserError(f"{named} cannot name a folder. Give a path, gs://BUCKET/... or s3://BUCKET/....")
        return BucketPath(os.fspath(named))
    local = os.path.expanduser(named)
    if "://" in (misread := str(epath.Path(os.path.abspath(local)))):  # epath reads /s3/x as s3://x.
        raise UserError(f"{named} would be mistaken for the bucket {misread}. Use a link to it from another folder.")
    return epath.Path(local)


def files_in(folder: epath.Path) -> list[str]:
    """Lists the files at any depth, by their paths relative to `folder`."""
    if isinstance(folder, BucketPath):
        return sorted(name for name in folder._names("find") if not name.endswith("/"))
    names = []
    for name in sorted(os.listdir(folder)):  # Unlike os.walk, this raises an error for a folder that it cannot list.
        names += [f"{name}/{inner}" for inner in files_in(folder / name)] if (folder / name).is_dir() else [name]
    return names


def copy_folder(source: epath.Path, target: epath.Path) -> None:
    def copy(name: str) -> None:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).write_bytes((source / name).read_bytes())

    list(parallel.map_in_threads(copy, filter(is_inside, files_in(source))))


def is_inside(name: str) -> bool:
    """Tells whether an object's name stays inside its folder when it is used as a local path."""
    return not {"", ".."} & set(name.split("/"))


def cache() -> epath.Path:
    """Returns this user's local folder for transfers. It holds faces, so no other user may read it."""
    root = os.path.expanduser(os.environ.get("FACEAGE_BUCKET_CACHE") or "~/.cache/faceage/buckets")
    folder = os.path.join(os.path.abspath(root), f"user-{os.getuid()}")
    os.makedirs(folder, 0o700, exist_ok=True)
    if os.lstat(folder).st_uid != os.getuid():
        raise UserError(f"{folder} belongs to another user. Point FACEAGE_BUCKET_CACHE at a folder of your own.")
    os.chmod(folder, 0o700)
    return epath.Path(folder)


@contextlib.contextmanager
def staging() -> Iterator[epath.Path]:
    """Yields an empty local folder and removes it afterwards. It also removes those of processes that were killed."""
    root, prefix = cache(), f"staging-{socket.gethostname()}@"  # Not every shared disk shows one host's locks to all.
    with contextlib.ExitStack() as held:
        with filelock.FileLock(root / ".staging.lock"):
            for old in (path for path in root.iterdir() if path.name.startswith(prefix)):
                with contextlib.suppress(OSError), filelock.FileLock(old / ".lock", blocking=False):
                    shutil.rmtree(old)
            own = epath.Path(tempfile.mkdtemp(prefix=prefix, dir=root))
            held.callback(shutil.rmtree, own, ignore_errors=True)
            held.enter_context(filelock.FileLock(own / ".lock"))
        (own / "files").mkdir()
        yield own / "files"
