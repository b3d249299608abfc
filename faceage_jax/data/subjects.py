"""Normalises subject ids, which people and spreadsheets spell in many ways."""

import decimal
import functools
import re
import unicodedata

# What spreadsheets, R, pandas and people write for a missing value. "Na" and "Nan" are names.
_NOBODY_AS_SPELT = frozenset({"NA", "na", "nan", "NaN", "NAN"})
_NOBODY = re.compile(
    r"[-?._ ]*|-(1|9+)([.,]0+)?|#?n/a|n\.a\.|<na>|\\n|#[a-z/0]+[!?]|\(?(null|none|blank|missing|anonymous)\)?"
    r"|unk|un(known|identified|defined)|not (known|available)"
)
_APOSTROPHES = str.maketrans(dict.fromkeys("\u2018\u2019\u201b\u02bb\u02bc\u2032\u00b4`", "'"))
# Dashes, and the letters whose accent Unicode does not take off.
_PLAIN = str.maketrans("\u2010\u2012\u2013\u2014\u2212\u00f8\u0142\u0111\u0131", "-----oldi")
# Only the accents of Latin, Greek and Cyrillic: in other scripts a mark makes another letter.
_ACCENTS = re.compile("[\u0300-\u036f]")
_WHOLE_NUMBER = re.compile(r"\+?([0-9]+|[1-9][0-9]{0,2}(?:[, ][0-9]{3})+)(?:\.0+|,00?)?")
_SCIENTIFIC = re.compile(r"[0-9](?:[.,]([0-9]+))?[eE]\+([0-9]{1,3})")


@functools.lru_cache(maxsize=1 << 16)
def subject_key(subject: str) -> str:
    """Returns one key for the spellings of one person: `José` and `jose`, or `007`, `7` and `7.00`."""
    letters = unicodedata.normalize("NFKD", unicodedata.normalize("NFKC", subject.translate(_APOSTROPHES)).casefold())
    visible = "".join(letter for letter in _ACCENTS.sub("", letters) if unicodedata.category(letter) != "Cf")
    key = " ".join(unicodedata.normalize("NFC", visible).translate(_PLAIN).split())
    if _SCIENTIFIC.fullmatch(key):
        key = f"{decimal.Decimal(key.replace(',', '.')):f}"
    number = _WHOLE_NUMBER.fullmatch(key)
    return re.sub("[, ]", "", number[1]).lstrip("0") or "0" if number else key


def is_a_name(subject: str) -> bool:
    """Tells whether the id has a letter. Two data sets do not share such an id by chance, as they do numbers."""
    return any(map(str.isalpha, subject_key(subject)))


def names_nobody(subject: str) -> bool:
    return subject in _NOBODY_AS_SPELT or bool(_NOBODY.fullmatch(subject_key(subject)))


def is_rounded(subject: str) -> bool:
    """Tells whether a spreadsheet has cut the last digits off a long number, as in `1.23457E+12`."""
    number = _SCIENTIFIC.fullmatch(subject)
    return number is not None and len(number[1] or "") < int(number[2])
