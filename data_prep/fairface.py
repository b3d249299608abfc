"""FairFace: a table and a folder of photos for each of `train` and `val`. Labels are nine age groups."""

from pathlib import Path

from faceage_jax.ages import OLDEST, range_name
from faceage_jax.data.dataset import Description, Row
from faceage_jax.data_prep.labels import parse_label
from faceage_jax.data_prep.source import BadLabel, Photo, Source, files_under, wrong_folder
from faceage_jax.data_prep.table import read_table
from faceage_jax.faces.listing import is_photo

GROUPS = ("0-2", "3-9", "10-19", "20-29", "30-39", "40-49", "50-59", "60-69", f"70-{OLDEST}")
_TABLES = {"train": "fairface_label_train.csv", "test": "fairface_label_val.csv"}  # It has no test part.
_EXPECTED = f"{' and '.join(_TABLES.values())}, train/1.jpg and val/1.jpg"


def read(folder: Path) -> Source:
    found = files_under(folder, _EXPECTED)
    tables = {part: file for part, name in _TABLES.items() for file in found if file.name == name}
    roots = sorted({file.parent.parent for file in found if is_photo(file) and file.parent.name in ("train", "val")})
    if not tables or not roots:
        raise wrong_folder(folder, _EXPECTED)
    is_split = len(tables) == len(_TABLES)
    source = Source(Description("fairface", "official" if is_split else "holdout", groups=GROUPS))
    if not is_split:
        source.notes.append(f"the given split needs both {' and '.join(_TABLES.values())}, and one is missing")
    if len(roots) > 1:  # Of the two published crops, the wider sorts last.
        source.notes.append(f"several copies of the photos; took {roots[-1].relative_to(folder)}")
    for part, table in tables.items():
        for line, cells, fault in read_table(table, ("file", "age", "gender", "race")):
            where, path = f"{table.name} {line}", cells["file"]
            with source.leaving_out_if_bad(where, path):
                if fault:
                    raise BadLabel(fault)
                age, age_to = parse_label(cells["age"])
                if range_name(age, age_to or age) not in GROUPS:
                    raise BadLabel(f"age is not one of the nine groups ({cells['age']!r})")
                groups = {"gender": cells["gender"], "race": cells["race"]}
                row = Row(path, age, part=part if is_split else "", groups=groups, age_to=age_to)
                source.photos.append(Photo(roots[-1] / path, row, where))
    return source
