"""Photos a second through `predict_many`, from the file to the answer, for a teacher and then for each student.

    python benchmarks/against_teacher.py FOLDER TEACHER STUDENT... [--photos=200]

Loading and compiling are left out.
"""

import argparse
import time

from faceage_jax.runtime import allocator

allocator.keep_freed_memory()

from faceage_jax import AgeEstimator
from faceage_jax.faces import listing
from faceage_jax.runtime import xla


def photos_a_second(model: str, paths: list[str]) -> float:
    estimator = AgeEstimator.load(model)
    list(estimator.predict_many(paths[:21]))
    start = time.perf_counter()
    list(estimator.predict_many(paths))
    return len(paths) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("teacher")
    parser.add_argument("students", nargs="+")
    parser.add_argument("--photos", type=int, default=200)
    args = parser.parse_args()
    paths = listing.photos_at(args.folder)[-args.photos :]
    print(f"{args.teacher}: {(base := photos_a_second(args.teacher, paths)):.1f} photos/s", flush=True)
    for student in args.students:
        print(
            f"{student}: {(rate := photos_a_second(student, paths)):.1f} photos/s, {rate / base:.1f} times", flush=True
        )


if __name__ == "__main__":
    xla.dispatch_in_turn()
    with xla.compilation_cache():
        main()
