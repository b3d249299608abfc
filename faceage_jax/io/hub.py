"""Downloads files from the Hugging Face Hub, and checks published weights against their SHA-256."""

import contextlib
import errno
import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from faceage_jax import errors
from faceage_jax.errors import Unavailable, UserError
from faceage_jax.runtime.library_call import unlogged

WEIGHTS = "model.safetensors"
_LONGEST_TIMEOUT = 86_400  # Seconds. Some mirrors advise a timeout of decades, which overflows in the HTTP client.


class Published(NamedTuple):
    """Names one version of a file of weights in a Hub repo."""

    repo: str
    sha256: str = ""  # Tells a local copy from other weights in the same layout.
    revision: str | None = None


def download(repo: str, filename: str, *, remedy: str, revision: str | None = None) -> Path:
    """Returns the path of a repo's file in the client's cache. `remedy` ends the message if the download fails."""
    from huggingface_hub import constants, hf_hub_download  # Imported here, because most commands never use the Hub.

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_TIMEOUT)
    try:
        with unlogged("huggingface_hub"):  # The client retries most failures, with a warning for each.
            return Path(hf_hub_download(repo, filename, revision=revision))
    except (TypeError, AttributeError, NameError):
        raise
    except Exception as error:  # The client passes on whatever its HTTP and Xet libraries raise.
        # Without a network the client uses its cached copy, but behind a proxy that refuses it does not.
        if not _status(error) and (cached := _cached(repo, filename, revision)):
            return cached
        cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
        reason = f"HTTP {status}" if (status := _status(cause)) else getattr(cause, "strerror", None)
        failure = f"Could not get {filename} from the Hugging Face repo {repo} ({reason or type(cause).__name__})."
        if _is_transient(cause):
            raise Unavailable(
                f"{failure} This may be temporary, so run the same command again. If it still fails: {remedy}"
            ) from error
        raise UserError(f"{failure} {remedy}") from error


def _cached(repo: str, filename: str, revision: str | None) -> Path | None:
    from huggingface_hub import hf_hub_download

    with contextlib.suppress(OSError, ValueError):
        return Path(hf_hub_download(repo, filename, revision=revision, local_files_only=True))
    return None


def _status(error: BaseException) -> int:
    return getattr(getattr(error, "response", None), "status_code", 0)


def _is_transient(error: BaseException) -> bool:
    from huggingface_hub.errors import OfflineModeIsEnabled

    if status := _status(error):
        return errors.is_transient_reply(status)
    if isinstance(error, OfflineModeIsEnabled | ValueError):
        return False
    if isinstance(error, OSError):  # The client's error for an incomplete file has no errno.
        return errors.is_transient(error) or (type(error) is OSError and error.errno is None)
    return os.strerror(errno.ENOSPC) not in str(error)


def checked_weights(published: Published) -> Path:
    """Returns the published weights. The file that FACEAGE_WEIGHTS names is used if its checksum matches."""
    url = f"https://huggingface.co/{published.repo}/resolve/{published.revision or 'main'}/{WEIGHTS}"
    remedy = f"Fetch {url}, and set FACEAGE_WEIGHTS to its path."
    if named := os.path.expanduser(os.environ.get("FACEAGE_WEIGHTS", "")):
        with contextlib.suppress(OSError):
            if sha256_of(Path(named)) == published.sha256:
                return Path(named)
        remedy += f" It now names {named}, which is missing or has another SHA-256."
    return checked_file(published, WEIGHTS, remedy)


def checked_file(published: Published, filename: str, remedy: str) -> Path:
    """Returns the file with the published checksum. No request is made if any cached revision of the repo has it."""
    from huggingface_hub import constants

    snapshots = Path(constants.HF_HUB_CACHE, "--".join(["models", *published.repo.split("/")]), "snapshots")
    for snapshot in snapshots.glob("*"):
        if (cached := _cached(published.repo, filename, snapshot.name)) and sha256_of(cached) == published.sha256:
            return cached
    path = download(published.repo, filename, remedy=remedy, revision=published.revision)
    if sha256_of(path) != published.sha256:
        raise UserError(f"{path.resolve()} does not have the SHA-256 {published.sha256}. Remove it. {remedy}")
    return path


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
