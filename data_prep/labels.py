"""Parses ages and ranges of ages, as people write them."""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterable

from faceage_jax.ages import OLDEST, range_name
from faceage_jax.data_prep.source import BadLabel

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
    """The distinct labels among `texts`. Whatever is no label is ignored."""
    found = set()
    for text in set(texts):
        with contextlib.suppress(BadLabel):
            found.add(parse_label(text))
    return found


def age_groups(labels: Iterable[tuple[float | None, float | None]]) -> tuple[str, ...]:
    """The names of the labels if they are a few ranges that do not overlap, and otherwise none."""
    distinct = set(labels)
    ranges = sorted((low, high) for low, high in distinct if low is not None and high is not None)
    apart = all(younger[1] < older[0] for younger, older in itertools.pairwise(ranges))
    are_groups = apart and 2 <= len(ranges) == len(distinct) <= _MAX_GROUPS
    return tuple(range_name(*ends) for ends in ranges) if are_groups else ()
