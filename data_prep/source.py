"""What every reader returns."""

import dataclasses
from pathlib import Path

from faceage_jax.data.dataset import Description, Row
from faceage_jax.errors import UserError
from faceage_jax.faces import listing
from faceage_jax.faces.align import Landmarks
from faceage_jax.faces.choose import Box


@dataclasses.dataclass(frozen=True, slots=True)
class Photo:
    file: Path
    row: Row
    where: str = ""  # Its place in the label file, such as "row 12".
    landmarks: Landmarks | None = None
    box: Box | None = None


@dataclasses.dataclass(frozen=True, slots=True)
class Problem:
    """A photo that is left out."""

    where: str
    path: str
    reason: str  # What follows an opening bracket is detail; the rest is counted in the summary.
    expected: bool = False  # The data set's own protocol drops it, so it is no sign of a fault.


@dataclasses.dataclass
class Source:
    description: Description
    photos: list[Photo] = dataclasses.field(default_factory=list)
    problems: list[Problem] = dataclasses.field(default_factory=list)
    columns: dict[str, str] = dataclasses.field(default_factory=dict)  # The role that each was given.
    notes: list[str] = dataclasses.field(default_factory=list)


class BadLabel(ValueError):
    """One row's label is unusable; the message is the reason."""


def printable(text: str) -> str:
    """A name from the disk, with any bytes that are not UTF-8 spelt out."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def files_under(folder: Path, expected: str) -> list[Path]:
    if not folder.is_dir():
        raise wrong_folder(folder, expected)
    try:
        return listing.files_under(folder)
    except OSError as error:  # Going on would quietly lose its photos.
        raise UserError(
            f"{error.filename} cannot be listed ({error.strerror}). Make it readable, or move it out of {folder}."
        ) from error


def wrong_folder(folder: Path, expected: str) -> UserError:
    state = "does not hold this data set" if folder.is_dir() else "is not a folder"
    return UserError(f"{folder} {state}. Name the folder as it unpacks, with {expected}.")
