"""Adience: five label files, one for each fold, and the photos of either download. Labels are eight age groups."""

import re
from pathlib import Path

from faceage_jax.data.dataset import Description, Row
from faceage_jax.data_prep.labels import parse_label
from faceage_jax.data_prep.source import Photo, Problem, Source, files_under, wrong_folder
from faceage_jax.data_prep.table import read_table

GROUPS = ("0-2", "4-6", "8-12", "15-20", "25-32", "38-43", "48-53", "60-100")
_TABLES = [f"fold_{fold}_data.txt" for fold in range(5)]
_FOLDERS = {"landmark_aligned_face": "aligned", "coarse_tilt_aligned_face": "faces"}  # The first is preferred.
_EXPECTED = f"{_TABLES[0]} to {_TABLES[-1]}, and the photos in aligned/ or faces/"


def read(folder: Path) -> Source:
    found = sorted(files_under(folder, _EXPECTED), key=lambda file: len(file.parts))  # The shallowest copy counts.
    labels = next((file.parent for file in found if file.name == _TABLES[0]), None)
    sample = next((file for prefix in _FOLDERS for file in found if file.name.startswith(f"{prefix}.")), None)
    if labels is None or sample is None or not all((labels / name).exists() for name in _TABLES):
        raise wrong_folder(folder, _EXPECTED)
    prefix, photos = sample.name.partition(".")[0], sample.parent.parent

    source = Source(Description("adience", "official", groups=GROUPS))
    listed = set()
    for fold, table in enumerate(_TABLES):
        for line, cells, fault in read_table(labels / table, ("user_id", "original_image", "face_id", "age")):
            name = f"{cells['user_id']}/{prefix}.{cells['face_id']}.{cells['original_image']}"
            where, path = f"{table} {line}", f"{_FOLDERS[prefix]}/{name}"
            group = "-".join(re.findall("[0-9]+", cells["age"]))
            if fault:
                source.problems.append(Problem(where, path, fault))
            elif group not in GROUPS:
                source.problems.append(Problem(where, path, "age is not one of the eight groups", expected=True))
            elif name in listed:  # The older release repeats rows.
                source.problems.append(Problem(where, path, "listed twice", expected=True))
            else:
                listed.add(name)
                gender = cells.get("gender", "") if cells.get("gender") in ("f", "m") else "unknown"
                age, age_to = parse_label(group)
                row = Row(path, age, cells["face_id"], fold=fold, groups={"gender": gender}, age_to=age_to)
                source.photos.append(Photo(photos / name, row, where))
    return source
