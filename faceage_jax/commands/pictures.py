"""Creates the output files of `--draw` and `--explain`, and draws the pictures of `--explain`."""

import collections
import contextlib
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from faceage_jax.ages import AgeScale
from faceage_jax.inference.answers import Age, Explanation, Face

_PATHS_SHOWN = 15


class PictureFolder:
    """A folder in which files are only created, so that nothing is overwritten. A taken name gets a number."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._numbers: dict[str, Iterator[int]] = collections.defaultdict(lambda: itertools.count(1))

    @contextlib.contextmanager
    def new(self, stem: str, suffix: str) -> Iterator[IO[bytes]]:
        stem = stem.encode(errors="replace")[:200].decode(errors="ignore")  # Leaves room for the suffix.
        while True:
            number = next(self._numbers[stem + suffix])
            path = self._folder / f"{stem}{f'-{number}' if number > 1 else ''}{suffix}"
            with contextlib.suppress(FileExistsError):
                file = path.open("xb")
                break
        try:
            with file:
                yield file
        except BaseException:
            path.unlink()
            raise


def caption(face: Age) -> str:
    said = str(face.group) if face.age is None else f"{face.age:.0f} ({face.low:.0f}-{face.high:.0f})"
    return said + "?" * bool(face.doubt)


def explanation_png(face: Face, explanation: Explanation, scale: AgeScale) -> bytes:
    from matplotlib.figure import Figure  # Slow to import, and only this needs it.

    maps = [] if explanation.head_maps is None else list(explanation.head_maps)
    count = 2 + len(maps) + bool(explanation.paths)
    figure, png = Figure((2.8 * count, 3), layout="constrained"), io.BytesIO()
    first, distribution, *rest = figure.subplots(1, count)
    first.imshow(face.aligned)
    first.set_title(caption(face))
    distribution.bar(scale.groups or range(scale.first, scale.last + 1), face.probabilities, width=1)
    distribution.tick_params("x", rotation=45 if scale.groups else 0)
    distribution.set(title="distribution over ages", yticks=[])
    for number, (axes, energy) in enumerate(zip(rest, maps, strict=False), start=1):
        axes.imshow(face.aligned.mean(-1), cmap="gray", extent=(0, 1, 0, 1))
        axes.imshow(energy, cmap="inferno", alpha=0.6, vmin=0, extent=(0, 1, 0, 1), interpolation="bilinear")
        axes.set_title(f"ABC head {number}")
    if explanation.paths:
        lines = [
            f"{path.tree} {path.turns} {path.probability:4.0%} {path.leaf_age:5.1f} ±{path.leaf_spread:.1f}"
            for path in sorted(explanation.paths, key=lambda path: -path.probability)[:_PATHS_SHOWN]
        ]
        rest[-1].text(0, 1, "\n".join(lines), family="monospace", size=9, va="top")
        rest[-1].set_title("tree, path, probability, leaf age", size=10)
    for axes in (first, *rest):
        axes.set_axis_off()
    figure.savefig(png, format="png")
    return png.getvalue()
