"""Parses labels as people write them: ages, ranges of ages, and the dates from which an age follows."""

import contextlib
import datetime
import functools
import itertools
import re
from collections.abc import Collection, Iterable

from faceage_jax.ages import OLDEST, range_name
from faceage_jax.data_prep.source import BadLabel
from faceage_jax.errors import UserError

Label = tuple[float, float | None]  # An age or a range's start, and a range's inclusive end.

_MAX_GROUPS = 20
_UNIT = re.compile(r"^age[sd]? ?|(?<![a-z])(years?|yrs?|y/?o|y)\b\.?( old)?")
# Each form of range, and its ends from the numbers in it. Ages are completed years, so "under 13" ends at 12.
_RANGES = (
    (r"([0-9]+) ?(?:[-\u2010-\u2015\u2212~]|to) ?([0-9]+)", lambda low, high: (low, high)),
    (r"([0-9]+) ?(?:\+|plus|(?:and|or|&) (?:over|older|above|up|more))", lambda low: (low, OLDEST)),
    (r"(?:>=|≥|at least) ?([0-9]+)", lambda low: (low, OLDEST)),
    (r"(?:<|under|below|less than|younger than) ?([0-9]+)", lambda limit: (0, limit - 1)),
    (r"(?:<=|≤|up to) ?([0-9]+)", lambda high: (0, high)),
    (r"([0-9]+) (?:and|or|&) (?:under|younger|below|less)", lambda high: (0, high)),
    (r"([1-9]0)s", lambda decade: (decade, decade + 9)),
)
_OVER = re.compile(r"(>|over|above|more than|older than) ?([0-9]+)")
_DATE = re.compile(r".*\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)\b.*|[0-9]+([-/.][0-9]+){2}( .*)?")
_ORDERS = ("%d %m %Y", "%m %d %Y")
_UNMISTAKABLE = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_TIME = re.compile(r",?[ T][0-9]{1,2}:[0-9]{2}.*")
# What databases, spreadsheets and cameras write for a date that they do not know.
_PLACEHOLDERS = ("0001-01-01", "1753-01-01", "1899-12-30", "1899-12-31", "1900-01-01", "1904-01-01", "9999-12-31")
_CLOCK_STARTS = {"born": ("1970-01-01",), "taken": ("1970-01-01", "1980-01-01", "2000-01-01")}


def parse_age(text: str) -> float:
    # float() alone would take "nan" and "1_0". No age has thousands, so a comma is a decimal mark.
    if not re.fullmatch(r"[+-]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][+-]?[0-9]+)?", text):
        raise BadLabel(f"age is not a number ({text!r})")
    age = float(text.replace(",", "."))
    if not 0 <= age <= OLDEST:
        raise BadLabel(f"age is outside 0-{OLDEST} ({text})")
    return age


def parse_label(text: str, others: Collection[Label] = ()) -> Label:
    """Reads an age or a range. `others` are the labels beside it, which show whether "over 17" starts at 17 or 18."""
    words = " ".join(_UNIT.sub("", text.casefold()).split())
    if over := _OVER.fullmatch(words):
        limit = parse_age(over[2])
        taken = any(limit == (low if high is None else high) for low, high in others)
        strict = over[1] == ">" and not any(high == limit - 1 for _, high in others)
        words = f"{limit + (taken or strict):g}+"
    for form, ends in _RANGES:
        if numbers := re.fullmatch(form, words):
            low, high = map(float, ends(*map(parse_age, numbers.groups())))
            if high < low:
                raise BadLabel(f"age range ends before it starts ({text!r})")
            return low, None if high == low else high
    if _DATE.fullmatch(words):
        raise BadLabel(f"age is a date ({text!r}; spreadsheets do that to ranges, so format the column as text)")
    return parse_age(words), None


def readable(texts: Iterable[str]) -> set[Label]:
    """Returns the distinct labels among `texts`. Any other text is ignored."""
    found = set()
    for text in set(texts):
        with contextlib.suppress(BadLabel):
            found.add(parse_label(text))
    return found


def age_groups(labels: Iterable[tuple[float | None, float | None]]) -> tuple[str, ...]:
    """Returns the names of the labels if they are a few ranges that do not overlap, and otherwise none."""
    distinct = set(labels)
    ranges = sorted((low, high) for low, high in distinct if low is not None and high is not None)
    apart = all(younger[1] < older[0] for younger, older in itertools.pairwise(ranges))
    are_groups = apart and 2 <= len(ranges) == len(distinct) <= _MAX_GROUPS
    return tuple(range_name(*ends) for ends in ranges) if are_groups else ()


class Calendar:
    """Reads one table's dates. A date such as 25/03/2020 shows for all of them whether day or month comes first."""

    def __init__(self, cells: Iterable[str]) -> None:
        self._readings = functools.cache(_readings)
        table = [self._readings(cell) for cell in set(cells)]
        proven = {order for readings in table if len(readings) == 1 for order in readings}
        new_years = {day.year for readings in table for day in readings.values() if (day.month, day.day) == (1, 1)}
        # Where only years are known, people write 1 January, and then 1970-01-01 is a date like any other.
        self._writes_years = len(new_years) >= max(5, len(table) / 100)
        self._orders = tuple(proven) if len(proven) == 1 else _ORDERS

    def age(self, born: str, taken: str, where: str = "the table") -> float:
        """Returns the completed years between two dates."""
        births, captures = self._readings(born), self._readings(taken)
        if not births or not captures:
            raise BadLabel(f"not a whole date ({taken if births else born!r}; write it as 2024-03-25)")
        for role, readings in (("born", births), ("taken", captures)):
            day = min(readings.values()).isoformat()
            if day in _PLACEHOLDERS or (day in _CLOCK_STARTS[role] and not self._writes_years):
                raise BadLabel(f"a placeholder for an unknown date ({role} {day}; if it is real, use a column of ages)")
        ages = {
            capture.year - birth.year - ((capture.month, capture.day) < (birth.month, birth.day))
            for birth in {births[order] for order in self._orders if order in births}
            for capture in {captures[order] for order in self._orders if order in captures}
        }
        if len(ages) > 1:
            raise UserError(
                f"Nothing shows whether day or month comes first: in {where}, born {born} and taken {taken} is "
                f"{min(ages)} or {max(ages)} years. Write the dates as 2024-03-25, or as date cells in an .xlsx file."
            )
        if min(ages) < 0:
            raise BadLabel(f"taken before birth (born {born}, taken {taken})")
        return parse_age(str(min(ages)))


def _readings(cell: str) -> dict[str, datetime.date]:
    """Returns the date that `cell` means in each order of day and month. An order that gives no date is missing."""
    day = re.sub(r"^([0-9]{4})([0-9]{2})([0-9]{2})$", r"\1 \2 \3", _TIME.sub("", cell))
    day = re.sub(r"(?<=[0-9])(st|nd|rd|th)\b|[-/.:,]", " ", day).strip()
    readings = {}
    for form in (*_UNMISTAKABLE, *_ORDERS):
        with contextlib.suppress(ValueError):
            readings[form] = datetime.datetime.strptime(day, form).date()
            if form in _UNMISTAKABLE:
                return dict.fromkeys(_ORDERS, readings[form])
    return readings
