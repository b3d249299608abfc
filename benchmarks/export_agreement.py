"""Compares the answers of an .onnx file with those of its model in float32.

    python benchmarks/export_agreement.py MODEL FILE.onnx PATH...

It fails if any face, skip, doubt or age check differs, or an age or an interval by more than 0.05 years.
"""

import argparse
import collections
import os
import sys
from typing import Any

import numpy as np

from faceage_jax import AgeEstimator, Face
from faceage_jax.inference.answers import Answers


def decisions(faces: Answers[Face]) -> Any:
    return [(face.box, face.doubt, face.calibrated) for face in faces], faces.skipped, faces.age_check


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("file")
    parser.add_argument("paths", nargs="+", metavar="PATH")
    args = parser.parse_args()
    os.environ["FACEAGE_PRECISION"] = "float32"
    expected, got = (
        [result.faces for result in AgeEstimator.load(model).predict_many(args.paths, age_check=18)]
        for model in (args.model, args.file)
    )
    doubts = collections.Counter(face.doubt for faces in expected for face in faces)
    skips = collections.Counter(skipped.reason for faces in expected for skipped in faces.skipped)
    print(f"{len(expected)} photos, {doubts.total()} faces. Doubts: {dict(doubts)}. Skips: {dict(skips)}.")
    if different := sum(decisions(one) != decisions(other) for one, other in zip(expected, got, strict=True)):
        sys.exit(f"{different} photos differ in a face, a skip, a doubt or the age check.")
    years: Any = [[(face.age, face.low, face.high) for faces in side for face in faces] for side in (expected, got)]
    age, *ends = np.abs(np.subtract(*years)).max(0)
    print(f"All decisions agree. Ages differ by up to {age:.2g} years, and intervals by up to {max(ends):.2g}.")
    if max(age, *ends) > 0.05:
        sys.exit("That is too much.")


if __name__ == "__main__":
    main()
