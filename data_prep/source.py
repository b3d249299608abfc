"""Defines what every reader returns: the labelled photos, and the rows that it cannot use."""

import contextlib
import dataclasses
from collections.abc import Iterator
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

    def left_out(self, reason: str) -> "Problem":
        return Problem(self.where, self.row.path, reason, tested=self.row.part == "test" or self.row.fold is not None)


@dataclasses.dataclass(frozen=True, slots=True)
class Problem:
    """A photo that is left out."""

    where: str
    path: str
    reason: str  # The summary counts problems by the text before the first opening bracket.
    expected: bool = False  # The data set's own protocol drops it, so it is no sign of a fault.
    tested: bool = False  # The source puts it in its test part or in a fold, so scores will lack it.


@dataclasses.dataclass
class Source:
    description: Description
    photos: list[Photo] = dataclasses.field(default_factory=list)
    problems: list[Problem] = dataclasses.field(default_factory=list)
    columns: dict[str, str] = dataclasses.field(default_factory=dict)  # The role of each column.
    notes: list[str] = dataclasses.field(default_factory=list)

    @contextlib.contextmanager
    def leaving_out_if_bad(self, where: str, path: str, tested: bool = False) -> Iterator[None]:
        """Records a `BadLabel` that the block raises as a problem."""
        try:
            yield
        except BadLabel as error:
            self.problems.append(Problem(where, path, str(error), tested=tested))


class BadLabel(ValueError):
    """One row's label is unusable. The message gives the reason."""


def printable(text: str) -> str:
    """Escapes the bytes of a file name that are not UTF-8."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def files_under(folder: Path) -> list[Path]:
    """Lists every file in a folder. A missing folder has none."""
    files, errors = listing.files_under(folder) if folder.is_dir() else ([], [])
    for error in errors:  # Skipping the folder would silently lose its photos.
        raise UserError(
            f"{error.filename} cannot be listed ({error.strerror}). Make it readable, or move it out of {folder}."
        )
    return files
