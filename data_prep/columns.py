"""Decides which column of a user's table has which role."""

import re
from collections.abc import Mapping, Sequence

from faceage_jax import wording
from faceage_jax.data.subjects import names_nobody, subject_key
from faceage_jax.data_prep import labels
from faceage_jax.errors import UserError

Roles = dict[str, str]  # The column of each role. From a user, "" means that no column has the role.

PARTS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
CORNERS, SIZED = ("x1", "y1", "x2", "y2"), ("x1", "y1", "width", "height")

_PHOTO = "(file|image|img|photo|picture)"
_BOX = "(face)?(b?box)?"
_AGE_GROUP = "age(group|range|band|bracket)"
# Names without their case, spaces and punctuation.
_USUAL_NAMES = {
    "path": f"(rel|relative|full)?{_PHOTO}?(file)?path|{_PHOTO}(file)?(name)?",
    "age": f"(real|true|actual)?age(in)?(y|yrs?|years?)?|{_AGE_GROUP}|years",
    "born": "born|dob|birth(date|day)?|dateofbirth",
    "taken": f"taken(on|at)?|captured(on|at)?|({_PHOTO}|capture)?date(taken|ofcapture|ofphoto)?|datetimeoriginal",
    "subject": "(subject|subj|person|identity|individual|participant|patient)(id|name|no|nr|number|code)?",
    "split": "(data)?(split|set|subset|partition)|fold",
    "fold": "(cv|k)?fold(id|no|number|index)?",
    "x1": f"{_BOX}(x1?|xmin|minx|left)",
    "y1": f"{_BOX}(y1?|ymin|miny|top)",
    "x2": f"{_BOX}(x2|xmax|maxx|right)",
    "y2": f"{_BOX}(y2|ymax|maxy|bottom)",
    "width": f"{_BOX}(w|width)",
    "height": f"{_BOX}(h|height)",
}
_UNKNOWN_BOX = "(face)?(b?box|boundingbox|rect)|facelocation|[xy]0"
# Words in a column's name.
_PERSON_WORDS = re.compile(
    r"(id|uid|uuid|pid|sid|name|who|folder|user|customer|client|employee|member|student|child|actor|model|celeb\w*"
    r"|speaker|volunteer|worker|visitor|guest|donor|talent|owner|account|subject|person|identity|participant|patient"
    r"|code|key|alias|pseudonym|case)(id|name|code)?"
)
_OTHER_WORDS = re.compile(
    "gender|sex|race|ethnicity|skin|country|region|site|camera|device|source|pose|expression|emotion|glasses|lighting"
    "|quality|score|yaw|pitch|roll|width|height|size|count|age|year|date|notes?|comments?"
)
_MEASURE = re.compile(r"[-+]?[0-9]*[.,][0-9]*[1-9][0-9]*(e[-+]?[0-9]+)?")
_SERIAL = re.compile(r"\D+[0-9]+")  # Such as p17.
_FEW_VALUES, _MANY_VALUES = 5, 20


def checked(columns: Mapping[str, str | None] | None) -> Roles:
    if not isinstance(columns, Mapping | None) or not all(isinstance(n, str | None) for n in (columns or {}).values()):
        raise UserError(f"columns is {columns!r}. Map roles to column names, as in {{'path': 'filename'}}.")
    given = {role: (name or "").strip().casefold() for role, name in (columns or {}).items()}
    if unknown := [role for role in given if role not in _USUAL_NAMES]:
        raise UserError(f"There is no role {unknown[0]!r}. In --columns=ROLE=NAME, use {', '.join(_USUAL_NAMES)}.")
    return given


def could_be(name: str, role: str, given: Roles) -> bool:
    if role in given:
        return bool(name) and _plain(name) == _plain(given[role])
    return bool(re.fullmatch(_USUAL_NAMES[role], _plain(name)))


def assign(source: object, table: Mapping[str, Sequence[str]], given: Roles, unlabelled: bool) -> Roles:
    """Finds the column for each role. Where a wrong guess would spoil a result, it asks the user."""
    for role, wanted in given.items():
        if wanted and not any(could_be(name, role, given) for name in table):
            raise UserError(f"{source} has no column {wanted!r} for {role}. It has {wording.some_of(list(table), 20)}.")
    spoken_for = {_plain(name) for name in given.values()}

    def column(role: str) -> str:
        names = [name for name in table if could_be(name, role, given)]
        if role not in given:
            names = [name for name in names if _plain(name) not in spoken_for and _suits(role, name, table[name])]
        if role in given or role not in SIZED:  # A bare width may well be the photo's.
            names = [name for name in names if name == given.get(role, role)] or names
        if len(names) > 1:
            raise UserError(
                f"In {source}, {' and '.join(map(repr, names))} could each be the {role}. "
                f"Choose one, as in --columns='{role}={names[0]}'."
            )
        return names[0] if names else ""

    def columns(*roles: str) -> Roles:
        return {role: name for role in roles if (name := column(role))}

    roles = columns("path", "subject")
    if not unlabelled:
        by_dates = (given.get("born") and not given.get("age")) or not column("age")
        roles |= columns("born", "taken") if by_dates else columns("age")
        if "age" not in roles and not {"born", "taken"} <= roles.keys():
            coded = [name for name in table if could_be(name, "age", given)]
            lack = f"numbers in {coded[0]!r} that may be codes for groups" if coded else "no ages"
            raise UserError(
                f"{source} has {lack}, and it lacks a date of birth or a date taken. Name a column of ages or ranges "
                "with --columns=age=NAME, name the dates with --columns=born=NAME,taken=NAME, or pass --unlabelled."
            )
    roles |= columns(*([role for role in ("split", "fold") if given.get(role)] or ("split", "fold")))
    if {"split", "fold"} <= roles.keys():
        raise UserError(
            f"{source} gives both a split and folds. Choose with --columns='split={roles['split']}' "
            f"or --columns='fold={roles['fold']}'."
        )
    if given.get("x1") != "":
        box = columns(*CORNERS)
        if given.get("width") or box.keys() == {"x1", "y1"}:
            box = columns(*SIZED)
        roles |= _whole_box(source, box, [name for name in table if _plain(name) not in spoken_for], given)
    if "subject" not in roles and "subject" not in given and not unlabelled:
        _refuse_possible_subjects(source, {name: table[name] for name in table if name not in roles.values()})
    return roles


def _whole_box(source: object, box: Roles, names: list[str], given: Roles) -> Roles:
    unknown = [name for name in names if re.fullmatch(_UNKNOWN_BOX, _plain(name))]
    # After an x0, x1 is the right edge.
    if tuple(box) in (CORNERS, SIZED) and "x0" not in unknown:
        return box
    if unknown or len(box) > 1 or any(map(given.get, CORNERS)):
        raise UserError(
            f"{source} seems to give face boxes ({', '.join([*unknown, *box.values()])}), but not as four known "
            "columns. Name them with --columns=x1=NAME,y1=NAME,x2=NAME,y2=NAME, or ignore them with --columns=x1=."
        )
    return {}


def _suits(role: str, name: str, cells: Sequence[str]) -> bool:
    """Tells whether a column's cells fit the role that its name suggests."""
    if role in ("split", "fold") and name != "split":
        has_parts = any(cell.casefold() in PARTS for cell in cells)
        if role == "fold":
            return any(cells) and not has_parts
        return has_parts or (name != "fold" and any(cell.isdigit() for cell in cells))
    if role == "age" and re.fullmatch(_AGE_GROUP, _plain(name)):  # Single numbers there are codes, not ages.
        return any(high is not None for _, high in labels.readable(cells))
    return role in ("path", "age") or not all(map(names_nobody, cells))


def _refuse_possible_subjects(source: object, table: Mapping[str, Sequence[str]]) -> None:
    if names := [name for name, cells in table.items() if _may_name_people(name, cells)]:
        shown = " or ".join(f"{name!r} (such as {next(filter(None, table[name]))[:40]!r})" for name in names)
        raise UserError(
            f"In {source}, {shown} could say who is in each photo, and one person must not be "
            f"on two sides of a split. If it does, pass --columns='subject={names[0]}'. If no column does, pass "
            "--columns=subject= with nothing after it."
        )


def _may_name_people(name: str, cells: Sequence[str]) -> bool:
    ids = [subject_key(cell) for cell in cells if not names_nobody(cell)]
    distinct, words = set(ids), re.findall(r"[^\W\d_]+", name)
    if len(distinct) in (1, len(ids)):  # If ids never repeat, a split by photo is a split by person.
        return False
    personal = [word for word in words if _PERSON_WORDS.fullmatch(word)]
    if any(map(_OTHER_WORDS.fullmatch, words)):  # camera_id is a group, unless it has many values.
        ends_in_a_person = words[-1] in personal and words[-1] not in ("id", "name", "code", "key")
        return ends_in_a_person or (bool(personal) and len(distinct) > _MANY_VALUES)
    if personal:
        return True
    enough = len(distinct) >= (3 if all(map(_SERIAL.fullmatch, distinct)) else _FEW_VALUES)
    return enough and not any(map(_MEASURE.fullmatch, distinct))


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name) or name
