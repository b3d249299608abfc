"""MORPH Album II: a table of labels, and the photos that its `photo` column names."""

from pathlib import Path

from faceage_jax.ages import AgeScale
from faceage_jax.data.dataset import Description, Row
from faceage_jax.data_prep.labels import parse_age
from faceage_jax.data_prep.source import BadLabel, Photo, Source, files_under, wrong_folder
from faceage_jax.data_prep.table import read_table
from faceage_jax.faces.listing import is_photo

_TABLE = "morph_2008_nonCommercial.csv"
_EXPECTED = f"{_TABLE} and the photos it lists"


def read(folder: Path) -> Source:
    found = files_under(folder, _EXPECTED)
    table = next((file for file in found if file.name.casefold() == _TABLE.casefold()), None)
    if table is None:
        raise wrong_folder(folder, _EXPECTED)
    # Copies differ in the name of the photos' folder and in letter case, but file names are unique.
    by_name = {file.name.casefold(): file for file in found if is_photo(file)}
    source = Source(Description("morph2", "holdout", AgeScale(16, 77)))
    for where, cells, fault in read_table(table, ("id_num", "age", "photo")):
        path = cells["photo"].replace("\\", "/")
        with source.leaving_out_if_bad(where, path):
            if fault or not cells["id_num"]:
                raise BadLabel(fault or "no id_num")
            groups: dict[str, str] = {name: cells[name].upper() for name in ("gender", "race") if name in cells}
            row = Row(path, parse_age(cells["age"]), subject=cells["id_num"], groups=groups)
            file = table.parent / path
            source.photos.append(Photo(file if file.is_file() else by_name.get(file.name.casefold(), file), row, where))
    return source
