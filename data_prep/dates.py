"""Computes ages from the date of birth and the date on which a photo was taken."""

import contextlib
import datetime
import functools
import re
from collections.abc import Iterable

from faceage_jax.data_prep.labels import parse_age
from faceage_jax.data_prep.source import BadLabel
from faceage_jax.errors import UserError

_ORDERS = ("%d %m %Y", "%m %d %Y")
_UNMISTAKABLE = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_TIME = re.compile(r",?[ T][0-9]{1,2}:[0-9]{2}.*")
# What databases, spreadsheets and cameras write for a date that they do not know.
_PLACEHOLDERS = ("0001-01-01", "1753-01-01", "1899-12-30", "1899-12-31", "1900-01-01", "1904-01-01", "9999-12-31")
_CLOCK_STARTS = {"born": ("1970-01-01",), "taken": ("1970-01-01", "1980-01-01", "2000-01-01")}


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
        """The completed years between two dates."""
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
    """The date that `cell` means in each order of day and month. An order that gives no date is missing."""
    day = re.sub(r"^([0-9]{4})([0-9]{2})([0-9]{2})$", r"\1 \2 \3", _TIME.sub("", cell))
    day = re.sub(r"(?<=[0-9])(st|nd|rd|th)\b|[-/.:,]", " ", day).strip()
    readings = {}
    for form in (*_UNMISTAKABLE, *_ORDERS):
        with contextlib.suppress(ValueError):
            readings[form] = datetime.datetime.strptime(day, form).date()
            if form in _UNMISTAKABLE:
                return dict.fromkeys(_ORDERS, readings[form])
    return readings
