"""What every reader returns, and the steps that the readers share."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path

from faceage_jax.data.dataset import Description, Row
from faceage_jax.errors import UserError
from faceage_jax.faces import listing
from faceage_jax.faces.align import Landmarks
from faceage_jax.faces.box import Box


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
    reason: str  # The summary counts problems by the text before the first opening bracket.
    expected: bool = False  # The data set's own protocol drops it, so it is no sign of a fault.


@dataclasses.dataclass
class Source:
    description: Description
    photos: list[Photo] = dataclasses.field(default_factory=list)
    problems: list[Problem] = dataclasses.field(default_factory=list)
    columns: dict[str, str] = dataclasses.field(default_factory=dict)  # The role of each column.
    notes: list[str] = dataclasses.field(default_factory=list)

    @contextlib.contextmanager
    def leaving_out_if_bad(self, where: str, path: str) -> Iterator[None]:
        """Records a `BadLabel` that the block raises as a problem."""
        try:
            yield
        except BadLabel as error:
            self.problems.append(Problem(where, path, str(error)))


class BadLabel(ValueError):
    """One row's label is unusable. The message gives the reason."""


def from_file_names(folder: Path, expected: str, description: Description, row_of: Callable[[Path], Row]) -> Source:
    """Reads a data set whose labels are in the names of its photos. `row_of` gets each path, relative to `folder`."""
    source = Source(description)
    for file in filter(listing.is_photo, files_under(folder, expected)):
        path = file.relative_to(folder)
        with source.leaving_out_if_bad("", path.as_posix()):
            source.photos.append(Photo(file, row_of(path)))
    if not source.photos:
        raise wrong_folder(folder, expected)
    return source


def printable(text: str) -> str:
    """Escapes the bytes of a file name that are not UTF-8."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def files_under(folder: Path, expected: str) -> list[Path]:
    if not folder.is_dir():
        raise wrong_folder(folder, expected)
    try:
        return listing.files_under(folder)
    except OSError as error:  # Skipping the folder would silently lose its photos.
        raise UserError(
            f"{error.filename} cannot be listed ({error.strerror}). Make it readable, or move it out of {folder}."
        ) from error


def wrong_folder(folder: Path, expected: str) -> UserError:
    state = "does not hold this data set" if folder.is_dir() else "is not a folder"
    return UserError(f"{folder} {state}. Name the folder as it unpacks, with {expected}.")
