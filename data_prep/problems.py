"""Reports the photos that are left out, and refuses a source with too many of them."""

import collections
import logging

from faceage_jax.data_prep.source import Problem, printable
from faceage_jax.data_prep.summary import list_counts, short_reason
from faceage_jax.errors import UserError

_SHOWN_OF_A_KIND = 5
_LONGEST_LINE = 400

log = logging.getLogger(__name__)


class Problems:
    def __init__(self, total: int, max_bad_percent: float) -> None:
        self.found: list[Problem] = []
        self._faults: collections.Counter[str] = collections.Counter()
        self._total, self._max_bad_percent = total, max_bad_percent

    def add(self, problem: Problem) -> None:
        self.found.append(problem)
        if problem.expected:
            return
        kind = short_reason(problem)
        self._faults[kind] += 1
        if self._faults[kind] <= _SHOWN_OF_A_KIND:
            line = ": ".join(filter(None, (problem.where, problem.path, problem.reason)))
            log.warning("Left out %s", printable(line)[:_LONGEST_LINE])
        elif self._faults[kind] == _SHOWN_OF_A_KIND + 1:
            log.warning("More photos are left out as %r. They are counted, but not listed here.", kind)

    def refuse_if_too_many(self) -> None:
        bad = self._faults.total()
        wanted = self._total - len(self.found) + bad
        if not wanted:
            raise UserError("The source lists no photo with a label. Nothing was stored.")
        if bad == wanted or 100 * bad > self._max_bad_percent * wanted:
            first = next(problem for problem in self.found if not problem.expected)
            raise UserError(
                f"{bad:,} of {wanted:,} photos are unusable ({list_counts(self._faults)}); the limit is "
                f"{self._max_bad_percent:g}%. Nothing was stored. Fix them, starting with "
                f"{printable(first.where or first.path)}, or raise --max_bad_percent to continue without them."
            )
