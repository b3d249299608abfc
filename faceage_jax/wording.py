"""Builds small pieces of the sentences that commands print."""

from collections.abc import Sequence


def count_of(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def people(count: int) -> str:
    return count_of(count, "person", "people")


def people_or_photos(people_count: int, photos: int) -> str:
    """Counts people, or photos if each photo counts as a person because there are no subject ids."""
    return count_of(photos, "photo") if people_count == photos else people(people_count)


def span(values: Sequence[int]) -> str:
    return " to ".join(f"{value:,}" for value in sorted({min(values), max(values)}))


def some_of(names: Sequence[object], limit: int = 5) -> str:
    shown = ", ".join(map(str, names[:limit]))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def one_line(text: str, limit: int = 160) -> str:
    """Makes input safe to quote, although it may be very long and hold line breaks or terminal escapes."""
    short = text if len(text) <= limit else f"{text[: limit // 4]}...{text[-limit // 4 :]}"
    return short if short.isprintable() else ascii(short)
