"""AgeDB: the labels are in the file names, `<number>_<Name>_<age>_<m or f>.jpg`."""

import re
from pathlib import Path

from faceage_jax.data.dataset import Description, Row
from faceage_jax.data_prep.labels import parse_age
from faceage_jax.data_prep.source import BadLabel, Photo, Problem, Source, files_under, printable, wrong_folder
from faceage_jax.faces.listing import is_photo

_EXPECTED = "files named like 0_FirstLast_35_f.jpg"
_NAME = re.compile(r"[0-9]+_(.+)_([0-9]+)_([mf])", re.IGNORECASE)


def read(folder: Path) -> Source:
    source = Source(Description("agedb", "holdout"))
    for file in filter(is_photo, files_under(folder, _EXPECTED)):
        path = file.relative_to(folder).as_posix()
        try:
            if not (name := _NAME.fullmatch(file.stem)):
                raise BadLabel("name gives no subject and age")
            row = Row(path, parse_age(name[2]), printable(name[1]).strip(), groups={"gender": name[3].lower()})
            source.photos.append(Photo(file, row))
        except BadLabel as error:
            source.problems.append(Problem("", path, str(error)))
    if not source.photos:
        raise wrong_folder(folder, _EXPECTED)
    return source
