"""`predict` beside the plain loop of `plain.py`, on portraits and on phone-size photos.

    python benchmarks/predict.py FOLDER --model=MODEL [--portraits=1000] [--phone=100]

MODEL is an ABC-Swin tiny, and the loop runs the plain Swin-T at its resolution. Loading and compiling are left out.
Some phone-size photos get small faces too, about 50 px wide, which the loop does not search for.
"""

import argparse
import functools
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import plain  # First, as it sets up the allocator.
from PIL import Image

from faceage_jax import AgeEstimator
from faceage_jax.faces import listing
from faceage_jax.runtime import xla

PHONE, SMALL = (3024, 4032), (100, 112)


def ours(estimator: AgeEstimator, paths: list[str]) -> int:
    return sum(len(faces) for _, faces, _ in estimator.predict_many(paths))


def phone_photos(folder: Path, portraits: list[str], close_up: bool, small_faces: int) -> list[str]:
    folder.mkdir()
    for number, path in enumerate(portraits):
        photo = Image.open(path).resize(PHONE) if close_up else Image.new("RGB", PHONE, "grey")
        for at in range(small_faces):
            photo.paste(Image.open(portraits[(number - at - 1) % len(portraits)]).resize(SMALL), (100 + 700 * at, 3800))
        photo.save(folder / f"{number}.jpg", quality=92)
    return listing.photos_at(str(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--model", required=True)
    parser.add_argument("--portraits", type=int, default=1000)
    parser.add_argument("--phone", type=int, default=100)
    args = parser.parse_args()
    estimator, portraits = AgeEstimator.load(args.model), listing.photos_at(args.folder)[-args.portraits :]
    ages_in = plain.age_finder("swin_t", estimator.model.res)
    sides: dict[str, Callable[[list[str]], int]] = {
        "ours": functools.partial(ours, estimator),
        "plain loop": lambda paths: sum(len(ages_in(path)) for path in paths),
    }
    for run in sides.values():
        run(portraits[:21])
    with tempfile.TemporaryDirectory() as folder:
        many, few = portraits[: args.phone], portraits[: args.phone // 5]
        kinds = {
            "portraits": portraits,
            "phone-size close-ups": phone_photos(Path(folder, "close"), many, True, 0),
            "phone-size close-ups with one small face": phone_photos(Path(folder, "both"), few, True, 1),
            "phone-size photos of four small faces": phone_photos(Path(folder, "far"), few, False, 4),
        }
        for kind, paths in kinds.items():
            for name, run in sides.items():
                start, cpu, faces = time.perf_counter(), time.process_time(), run(paths)
                rate, cost = len(paths) / (time.perf_counter() - start), (time.process_time() - cpu) / len(paths)
                figures = f"{rate:.1f} photos/s, {1000 * cost:.0f} ms of CPU time each, {faces:,} faces"
                print(f"{len(paths):,} {kind}, {name}: {figures}", flush=True)


if __name__ == "__main__":
    xla.dispatch_in_turn()
    with xla.compilation_cache():
        main()
