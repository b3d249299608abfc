"""Files from the Hugging Face Hub."""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from faceage_jax.errors import UserError

WEIGHTS = "model.safetensors"


class Published(NamedTuple):
    """A repo's `model.safetensors`."""

    repo: str
    sha256: str = ""  # Tells a local copy from other weights in the same layout.
    revision: str | None = None


def download(repo: str, filename: str, *, remedy: str, revision: str | None = None) -> Path:
    # Imported here: most commands never go near the Hub.
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(repo, filename, revision=revision))
    except (OSError, ValueError) as error:
        raise UserError(
            f"Could not get {filename} from the Hugging Face repo {repo} ({type(error).__name__}). {remedy}"
        ) from error


def checked_weights(published: Published) -> Path:
    """The file that FACEAGE_WEIGHTS names if it is this one, and else the Hub's, which is downloaded once."""
    url = f"https://huggingface.co/{published.repo}/resolve/{published.revision or 'main'}/{WEIGHTS}"
    remedy = f"Fetch {url}, and set FACEAGE_WEIGHTS to its path."
    if named := os.path.expanduser(os.environ.get("FACEAGE_WEIGHTS", "")):
        with contextlib.suppress(OSError):
            if sha256_of(Path(named)) == published.sha256:
                return Path(named)
        remedy += f" It now names {named}, which is missing or has another SHA-256."
    path = download(published.repo, WEIGHTS, remedy=remedy, revision=published.revision)
    if sha256_of(path) != published.sha256:
        raise UserError(f"{path.resolve()} does not have the SHA-256 {published.sha256}. Remove it. {remedy}")
    return path


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
