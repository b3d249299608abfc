"""Fits the probe with which `fast` recognises scans of old prints, to correct and to doubt its estimates for them."""

import dataclasses

import numpy as np
from etils import epath
from shipped_fit import PRINT_GAIN

from faceage_jax.data.leakage.graph import FOLDS, person_folds
from faceage_jax.data.storage import open_dataset
from faceage_jax.inference.batched import RowPredictor
from faceage_jax.scoring.old_prints import PrintCorrection
from faceage_jax.scoring.out_of_distribution import Points, Probe
from faceage_jax.scoring.uncertainty import People
from faceage_jax.stored.model_folder import SavedModel

_FALSE_ALARMS = 0.02
_PENALTY = 100.0  # Of the ridge regression, on standardised features.


def with_probe(model: SavedModel, calibration: Points, root: epath.Path) -> SavedModel:
    """Separates FG-NET's odd-numbered people from the calibration faces. It reads none of FG-NET's ages."""
    fgnet, fairface = open_dataset("fgnet", root), open_dataset("fairface_40k", root)
    subjects = np.array([int(row.subject) for row in fgnet.rows])
    odd = np.flatnonzero((subjects % 2 == 1) & [row.face_found for row in fgnet.rows])
    # Few calibration faces are children. Without FairFace, the probe flags half of the children in other photos.
    more = RowPredictor(model, fairface)(np.flatnonzero([row.part == "val" for row in fairface.rows]))
    others = np.r_[calibration, more.embedding]
    probe = separating(RowPredictor(model, fgnet)(odd).embedding, subjects[odd], others)
    ood = dataclasses.replace(model.ood, probe=probe)
    return dataclasses.replace(model, ood=ood, old_prints=correction_by(probe, others))


def correction_by(probe: Probe, others: Points) -> PrintCorrection:
    """Scales the probe's score to a logit, as for the other built-in models."""
    gain = PRINT_GAIN / (others @ probe.weights).std()
    return PrintCorrection(tuple((gain * probe.weights).round(6).tolist()), round(float(gain * probe.threshold[0]), 6))


def separating(prints: Points, people: People, others: Points) -> Probe:
    """Fits a ridge classifier, and sets its threshold by cross-validation."""
    deviation = others.std(0) + 0.1 * others.std(0).mean()
    points, is_print = np.r_[prints, others].astype(float), np.arange(len(prints) + len(others)) < len(prints)
    folds = np.r_[person_folds(people), np.arange(len(others)) % FOLDS]

    def fitted(rows: np.ndarray) -> np.ndarray:
        standard = (points[rows] - points[rows].mean(0)) / deviation
        gram = standard.T @ standard + _PENALTY * np.eye(len(deviation))
        return np.linalg.solve(gram, standard.T @ is_print[rows]) / deviation

    centre, weights = others.mean(0), fitted(np.full(len(points), True))
    held_out = [(points[(folds == fold) & ~is_print] - centre) @ fitted(folds != fold) for fold in range(FOLDS)]
    return Probe(weights, centre @ weights + np.quantile(np.concatenate(held_out), [1 - _FALSE_ALARMS]))
