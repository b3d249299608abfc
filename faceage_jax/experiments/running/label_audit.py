"""Ranks a data set's labels by how likely they are to be wrong, and writes them as a table and a page of faces."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath

from faceage_jax import wording
from faceage_jax.ages import range_name
from faceage_jax.data import demo, protocols
from faceage_jax.data.dataset import Dataset
from faceage_jax.data.leakage.graph import PhotoGraph
from faceage_jax.data.protocols import Indices, Mask
from faceage_jax.errors import UserError
from faceage_jax.experiments.setup import workdir as workdirs
from faceage_jax.inference.batched import RowPredictor
from faceage_jax.io import files, spreadsheet
from faceage_jax.io.buckets import PathLike
from faceage_jax.scoring import pages, suspicion
from faceage_jax.stored import model_folder
from faceage_jax.stored.model_folder import SavedModel

TABLE, PAGE = "audit.csv", "audit.html"
_LEAST_PEOPLE = 20


@dataclasses.dataclass(frozen=True)
class Audit:
    """The result of `audit`."""

    workdir: Path | epath.Path
    table: dict[str, list[Any]] = dataclasses.field(repr=False)  # The columns of audit.csv.
    summary: list[str]


def audit(name: str, root: epath.Path, named_model: PathLike, named: PathLike | None, faces: int) -> Audit:
    if faces < 0:
        raise UserError(f"--faces is {faces}. Set it to 0 or more.")
    dataset = demo.open_or_draw(name, root)
    graph = PhotoGraph.of_dataset(dataset)
    rows, tested, fitted = choose_rows(dataset, graph)
    model = model_folder.load(named_model)
    workdir = workdirs.choose(named, "audit", dataset.name, {"model": model.digest, "data": dataset.fingerprint})
    if (workdir / TABLE).exists() and not (workdir / PAGE).exists():
        raise UserError(f"{workdir / TABLE} is not an earlier audit, as it has no {PAGE}. Choose another --workdir.")
    notes = _notes_on_model(model, dataset, graph)
    features = RowPredictor(model, dataset)(rows).embedding
    ages, scores = suspicion.out_of_fold(features, dataset.labels[rows], graph.person[rows], fitted)

    order = np.argsort(-scores, kind="stable")
    ranked = [dataset.rows[row] for row in rows[order]]
    table = {
        "path": [row.path for row in ranked],
        "age": [row.age if row.label[0] == row.label[1] else range_name(*row.label) for row in ranked],
        "predicted_age": ages[order].round(1).tolist(),
        "suspicion": scores[order].round(2).tolist(),
        "subject": [row.subject for row in ranked],
        "tested": tested[order].astype(int).tolist(),
        "dataset_row": rows[order].tolist(),
    }
    summary = [
        f"Checked {len(rows):,} labels of {dataset.name}. {(scores >= 3).sum():,} have a suspicion of 3 or more.",
        "A high suspicion is not proof: some people do not look their age. Check each label against its source.",
        *notes,
    ]
    if tested.any():
        summary.append(
            f"Test photos among them: {tested.sum():,}. Removing those that a model gets wrong flatters its score. "
            "Change a test label only if its source shows an error, and say so with your scores."
        )
    shown = [pages.thumbnail(dataset, row, 168) for row in table["dataset_row"][:faces]]
    page = pages.render(PAGE, name=dataset.name, summary=summary, table=table, faces=shown)
    files.write_atomically(workdir / PAGE, page, private=True)  # First, because it marks the table as an audit's.
    spreadsheet.write(workdir / TABLE, table, private=True)
    return Audit(workdir if files.is_bucket(workdir) else Path(workdir), table, summary)


def choose_rows(dataset: Dataset, graph: PhotoGraph) -> tuple[Indices, Mask, Mask]:
    """Returns the rows to check, which of those the data set's protocol tests, and which may be fitted.

    Test labels are not fitted, so they cannot steer which training labels get changed. That is not possible in a
    cross-validation, or with few other people.
    """
    description = dataset.description
    rows = np.flatnonzero(protocols.unusable(dataset.rows, None, description.public) == "")
    people, found = graph.person[rows], np.array([row.face_found for row in dataset.rows])[rows]
    if (count := len(set(people[found]))) < _LEAST_PEOPLE:
        raise UserError(
            f"{dataset.name} has labelled faces of {wording.people(count)}, and an audit learns from at least "
            f"{_LEAST_PEOPLE}. Add photos with ages, or compare the labels with `faceage predict`."
        )
    protocol = protocols.Protocol(description.protocol, dataset.rows, graph, description.public)
    fitted = found & ~graph.people_of(protocol.test_rows)[rows]
    if len(protocol) > 1 or len(set(people[fitted])) < _LEAST_PEOPLE:
        fitted = found
    return rows, np.isin(rows, protocol.test_rows), fitted


def _notes_on_model(model: SavedModel, dataset: Dataset, graph: PhotoGraph) -> list[str]:
    """Returns a note if the backbone may have learned some of these labels. A published one has not."""
    published = model.base and model.base.names >= {name for name in model.arrays if name.startswith("backbone.")}
    if published or not (known := int(model.seen().recognises(dataset, graph).trained.sum())):
        return []
    photos = wording.count_of(known, "photo")
    return [f"The model trained on the people in {photos}, so it may miss their wrong labels. Leave out --model."]
