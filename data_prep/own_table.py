"""A user's own photos, listed in a table."""

from pathlib import Path

from faceage_jax.data_prep import columns, own_photos
from faceage_jax.data_prep.source import Source
from faceage_jax.data_prep.table import read_table
from faceage_jax.errors import UserError

_REMEDY = "Name the columns, as in --columns=path=filename,age=years, or pass --unlabelled if there are no ages."


def read(table: Path, given: columns.Roles | None = None, unlabelled: bool = False) -> Source:
    if table.is_dir():
        raise UserError(f"{table} is a folder. Pass the path of the table, or use `faceage prepare folders`.")
    given = given or {}
    required = {given.get(role) or role: role for role in (("path",) if unlabelled else ("path", "age"))}

    def serves_as(name: str, wanted: str) -> bool:
        role = required[wanted]
        return columns.could_be(name, role, given) or (role == "age" and columns.could_be(name, "born", given))

    lines = list(read_table(table, tuple(required), serves_as, _REMEDY))
    return own_photos.read("csv", table, table.parent, lines, given, unlabelled)
