"""Ages from the dates of birth and of capture."""

import contextlib
import datetime
import functools
import re
from collections.abc import Iterable

from faceage_jax.data_prep.labels import parse_age
from faceage_jax.data_prep.source import BadLabel

_ORDERS = ("%d %m %Y", "%m %d %Y")
_UNMISTAKABLE = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
_TIME = re.compile(r",?[ T][0-9]{1,2}:[0-9]{2}.*")


class AmbiguousDates(Exception):
    """The age depends on whether day or month comes first. The message gives both ages."""


class Calendar:
    """Reads one table's dates. One such as 25/03/2020 settles for all of them whether day or month comes first."""

    def __init__(self, cells: Iterable[str]) -> None:
        self._readings = functools.cache(_readings)
        proven = {order for cell in cells if len(readings := self._readings(cell)) == 1 for order in readings}
        self._orders = tuple(proven) if len(proven) == 1 else _ORDERS

    def age(self, born: str, taken: str) -> float:
        """In completed years."""
        births, captures = self._readings(born), self._readings(taken)
        if not births or not captures:
            raise BadLabel(f"not a whole date ({taken if births else born!r}; write it as 2024-03-25)")
        ages = {
            capture.year - birth.year - ((capture.month, capture.day) < (birth.month, birth.day))
            for birth in {births[order] for order in self._orders if order in births}
            for capture in {captures[order] for order in self._orders if order in captures}
        }
        if len(ages) > 1:
            raise AmbiguousDates(f"born {born} and taken {taken} is {min(ages)} or {max(ages)} years")
        if min(ages) < 0:
            raise BadLabel(f"taken before birth (born {born}, taken {taken})")
        return parse_age(str(min(ages)))


def _readings(cell: str) -> dict[str, datetime.date]:
    """The date under each order of day and month that gives one."""
    day = re.sub(r"^([0-9]{4})([0-9]{2})([0-9]{2})$", r"\1 \2 \3", _TIME.sub("", cell))
    day = re.sub(r"(?<=[0-9])(st|nd|rd|th)\b|[-/.:,]", " ", day).strip()
    readings = {}
    for form in (*_UNMISTAKABLE, *_ORDERS):
        with contextlib.suppress(ValueError):
            readings[form] = datetime.datetime.strptime(day, form).date()
            if form in _UNMISTAKABLE:
                return dict.fromkeys(_ORDERS, readings[form])
    return readings
