"""Holds the table of scored photos, from which predictions.csv and all metrics are made."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from etils import epath

from faceage_jax import distribution
from faceage_jax.ages import AgeScale, Ranges, range_name, years_outside
from faceage_jax.data.dataset import Dataset
from faceage_jax.data.leakage.graph import codes
from faceage_jax.data.protocols import Indices
from faceage_jax.distribution import Estimate
from faceage_jax.io import files, spreadsheet
from faceage_jax.scoring.calibration import Calibration

CHECK_AGES = (13, 18, 21, 25)
_WRITTEN = (
    *("path", "age", "predicted_age", "fold", "subject", "low", "high", "calibrated"),
    *(f"p_at_least_{age}" for age in CHECK_AGES),
    *("face_found", "dataset_row", "predicted_group"),
)
_CLASH = "group:"  # Goes before a group column whose name is taken.


@dataclasses.dataclass(frozen=True)
class Predictions:
    age_groups: tuple[str, ...]  # The data set's, if its labels are groups.
    columns: dict[str, np.ndarray]  # A model of age groups has none in years.
    groups: dict[str, np.ndarray]  # The user's columns to report by.

    @classmethod
    def of(
        cls,
        dataset: Dataset,
        indices: Indices,
        estimate: Estimate,
        calibration: Calibration,
        scale: AgeScale,
        fold: int,
    ) -> Self:
        rows, age_groups = [dataset.rows[index] for index in indices], dataset.description.groups
        years: dict[str, Any] = {"label": [row.label for row in rows]}
        columns: dict[str, Any] = {
            # Strings are kept as objects, because NumPy would pad them all to the longest.
            **{
                name: np.array([getattr(row, name) for row in rows], object)
                for name in ("path", "subject", "person", "digest")
            },
            "face_found": np.array([row.face_found for row in rows], int),
            "fold": np.full(len(rows), fold),
            "dataset_row": indices,
        }
        if age_groups:
            columns["true_group"] = AgeScale.of_groups(age_groups).targets(dataset.labels[indices])[:, 0].astype(int)
            columns["predicted_group"] = distribution.likeliest_group(estimate.probabilities, scale, age_groups)
        if not scale.groups:
            years["predicted_age"] = estimate.age
            years["low"], years["high"] = calibration.interval(estimate, scale)
            years |= {f"p_at_least_{age}": calibration.at_least(age, estimate, scale) for age in CHECK_AGES}
            columns["calibrated"] = np.array([calibration.at(age).calibrated for age in estimate.age], int)
        # Values are rounded before any metric is computed, so that the file reproduces the metrics exactly.
        columns |= {name: np.array(column, float).round(5) for name, column in years.items()}
        return cls(
            age_groups, columns, {name: np.array([row.groups[name] for row in rows], object) for name in rows[0].groups}
        )

    @classmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        columns = {name: np.concatenate([part.columns[name] for part in parts]) for name in parts[0].columns}
        groups = {name: np.concatenate([part.groups[name] for part in parts]) for name in parts[0].groups}
        return cls(parts[0].age_groups, columns, groups)

    def write(self, path: epath.Path) -> None:
        table = {name: column.tolist() for name, column in self.columns.items()}
        table["age"] = [low if low == high else range_name(low, high) for low, high in table["label"]]
        if self.age_groups:
            table["predicted_group"] = [self.age_groups[index] for index in table["predicted_group"]]
            table.setdefault("predicted_age", table["predicted_group"])
        table = {name: table[name] for name in _WRITTEN if name in table}
        for name, column in self.groups.items():
            table[_CLASH + name if name in _WRITTEN or name.startswith(_CLASH) else name] = column.tolist()
        spreadsheet.write(path, table)

    def __len__(self) -> int:
        return len(self["fold"])

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]

    def where(self, mask: np.ndarray) -> "Predictions":
        return Predictions(self.age_groups, {name: column[mask] for name, column in self.columns.items()}, {})

    @property
    def fingerprint(self) -> str:
        """Returns a hash of the photos and their labels, in the data set's order."""
        order = np.argsort(self["dataset_row"])
        return files.fingerprint([self["digest"][order].tolist(), self.labels[order].tolist()])

    @property
    def in_years(self) -> bool:
        return "predicted_age" in self.columns

    @property
    def labels(self) -> Ranges:
        return self["label"]

    @property
    def has_exact_age(self) -> np.ndarray:
        return self.labels[:, 0] == self.labels[:, 1]

    @property
    def errors(self) -> np.ndarray:
        """Returns predicted minus true age in years, which is 0 inside a range."""
        if not self.in_years:  # A model of age groups errs by a number of groups.
            return self["predicted_group"] - self["true_group"]
        return years_outside(self["predicted_age"], self.labels).round(5)

    def scores(self, figure: str) -> np.ndarray:
        """Returns each photo's score under `mae`, `exact` or `inside`, or NaN if that metric does not cover it."""
        if figure == "exact":
            return (self["true_group"] == self["predicted_group"]).astype(float)
        if figure == "mae":
            return np.where(self.has_exact_age, np.abs(self.errors), np.nan)
        return np.where(self.has_exact_age, np.nan, self.errors == 0)

    @property
    def has_subjects(self) -> bool:
        return bool((self["subject"] != "").all())

    def person_numbers(self) -> np.ndarray:
        """Numbers the people from 0. Without subject ids, each photo counts as a person."""
        return codes(self["person"].tolist())[1] if self.has_subjects else np.arange(len(self))
