"""Runs `faceage prepare`."""

import argparse
import re

from faceage_jax.data_prep import summary
from faceage_jax.data_prep.prepare import prepare
from faceage_jax.errors import UserError


def run(args: argparse.Namespace) -> int:
    prepared = prepare(
        args.kind,
        args.source,
        name=args.name,
        data_dir=args.data_dir,
        align=args.align,
        detector=args.detector,
        max_bad_percent=args.max_bad_percent,
        columns=_parse_columns(args.columns or []),
        unlabelled=args.unlabelled,
    )
    print(f"Prepared {prepared.name} in {prepared.folder}\n{summary.describe(prepared.summary)}")
    return 0


def _parse_columns(flags: list[str]) -> dict[str, str]:
    columns: dict[str, str] = {}
    # A comma that no role follows is part of a column's name.
    for pair in (pair for flag in flags for pair in re.split(r",(?=\s*\w+\s*=)", flag)):
        role, equals, name = (text.strip() for text in pair.partition("="))
        if not equals or role in columns:
            raise UserError(f"--columns has {pair!r}. Give each role once, as in --columns=path=filename,subject=who.")
        columns[role] = name
    return columns
