"""A row for each scored image: what predictions.csv holds, and all that the metrics need."""

import csv
import dataclasses
import io
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from etils import epath

from faceage_jax import files, spreadsheet
from faceage_jax.ages import AgeScale
from faceage_jax.data.dataset import Dataset, subject_key
from faceage_jax.data.protocols import Indices
from faceage_jax.inference.calibration import Calibration

CHECK_AGES = (13, 18, 21, 25)
_TYPES: dict[str, type] = {
    "path": str,
    "age": float,
    "predicted_age": float,
    "fold": int,
    "subject": str,
    "low": float,
    "high": float,
    "calibrated": int,
    **{f"p_at_least_{age}": float for age in CHECK_AGES},
    "face_found": int,
    "dataset_row": int,
}
_LABELS = ("age", "predicted_age")
_CLASH = "group:"  # Goes before a group column whose name is taken.


@dataclasses.dataclass(frozen=True)
class Predictions:
    scale: AgeScale
    columns: dict[str, np.ndarray]  # The names of `_TYPES`; age groups have no intervals.
    groups: dict[str, np.ndarray]

    @classmethod
    def of(
        cls, dataset: Dataset, indices: Indices, estimate: Any, calibration: Calibration, scale: AgeScale, fold: int
    ) -> Self:
        rows = [dataset.rows[index] for index in indices]
        values: dict[str, Any] = {
            **{name: [getattr(row, name) for row in rows] for name in ("path", "age", "subject", "face_found")},
            "predicted_age": estimate.age,
            "fold": [fold] * len(rows),
            "dataset_row": indices,
        }
        if not scale.groups:
            values["low"], values["high"] = calibration.interval(estimate.age, estimate.probabilities, scale)
            values["calibrated"] = [calibration.calibrated] * len(rows)
            for age in CHECK_AGES:
                values[f"p_at_least_{age}"] = calibration.at_least(age, estimate.age, estimate.probabilities, scale)
        columns: dict[str, np.ndarray] = {
            name: np.array(values[name], kind) for name, kind in _TYPES.items() if name in values
        }
        # Rounded before any metric is taken, so that the file reproduces the metrics exactly.
        columns |= {name: column.round(5) for name, column in columns.items() if _TYPES[name] is float}
        return cls(scale, columns, {name: np.array([row.groups[name] for row in rows]) for name in rows[0].groups})

    @classmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        columns = {name: np.concatenate([part.columns[name] for part in parts]) for name in parts[0].columns}
        groups = {name: np.concatenate([part.groups[name] for part in parts]) for name in parts[0].groups}
        return cls(parts[0].scale, columns, groups)

    @classmethod
    def read(cls, path: epath.Path, scale: AgeScale) -> Self:
        header, *rows = csv.reader(io.StringIO(path.read_bytes().decode(), newline=""))
        columns, groups = {}, {}
        for name, *cells in (map(spreadsheet.from_text, column) for column in zip(header, *rows, strict=True)):
            if name in _LABELS and scale.groups:
                columns[name] = np.array([scale.groups.index(cell) for cell in cells], float)
            elif name in _TYPES:
                columns[name] = np.array(list(map(_TYPES[name], cells)))
            else:
                groups[name.removeprefix(_CLASH)] = np.array(cells)
        return cls(scale, columns, groups)

    def write(self, path: epath.Path) -> None:
        table = {name: column.tolist() for name, column in self.columns.items()}
        if self.scale.groups:
            table |= {name: [self.scale.groups[int(index)] for index in table[name]] for name in _LABELS}
        for name, column in self.groups.items():
            table[_CLASH + name if name in _TYPES or name.startswith(_CLASH) else name] = column.tolist()
        text = io.StringIO()
        csv.writer(text).writerows(
            [spreadsheet.as_text(cell) if isinstance(cell, str) else cell for cell in row]
            for row in (table, *zip(*table.values(), strict=True))
        )
        files.write_atomically(path, text.getvalue())

    def __len__(self) -> int:
        return len(self["age"])

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]

    def where(self, mask: np.ndarray) -> "Predictions":
        return Predictions(self.scale, {name: column[mask] for name, column in self.columns.items()}, {})

    @property
    def errors(self) -> np.ndarray:
        """Predicted minus true."""
        return (self["predicted_age"] - self["age"]).round(5)

    @property
    def has_subjects(self) -> bool:
        return bool((self["subject"] != "").all())

    def person_numbers(self) -> np.ndarray:
        """0, 1, ... for each distinct person; without subjects, for each photo."""
        if not self.has_subjects:
            return np.arange(len(self))
        return np.unique([subject_key(subject) for subject in self["subject"]], return_inverse=True)[1]
