"""How often detection and the skip checks are right. No model is needed.

    python benchmarks/detection.py TABLE.csv [--split=test] [--photos=200] [--edited=100]

The table has the columns `path` and `split`, and each photo shows one clear face.
"""

import argparse
import collections
import csv
import time
from pathlib import Path

import cv2
import numpy as np

from faceage_jax.faces.align import Alignment
from faceage_jax.faces.decode import Rgb, read_photo
from faceage_jax.faces.detect import Detector
from faceage_jax.faces.quality import Quality, skip_reason
from faceage_jax.faces.yunet import Detection

ANSWERED = "gets an age"


def verdict(photo: Rgb, faces: list[Detection]) -> str:
    """What `predict` does with the photo."""
    qualities = [Quality.of(Alignment().cut(photo, face.landmarks), face.box.size) for face in faces]
    reasons = [skip_reason(photo, face, quality) or ANSWERED for face, quality in zip(faces, qualities, strict=True)]
    return ANSWERED if ANSWERED in reasons else reasons[0] if reasons else "not detected"


def is_found_sideways(detector: Detector, photo: Rgb, neighbour: Rgb, quarters: int) -> bool:
    canvas = np.full((400, 1000, 3), 120, np.uint8)
    canvas[50:350, :260] = cv2.resize(neighbour, (260, 300))
    canvas[50:310, 300:600] = np.rot90(cv2.resize(photo, (260, 300)), quarters)
    faces = [face for face in detector.all_faces(canvas) if face.human and face.box.centre[0] > 300]
    return any(abs(face.tilt - 90 * (quarters - 2)) < 30 for face in faces)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--photos", type=int, default=200)
    parser.add_argument("--edited", type=int, default=100, help="how many of the photos are also cut and rotated")
    args = parser.parse_args()
    with args.table.open() as file:
        paths = [row["path"] for row in csv.DictReader(file) if row["split"] == args.split]
    photos = [
        read_photo(args.table.parent / path) for path in np.random.default_rng(0).permutation(paths)[: args.photos]
    ]
    cv2.setNumThreads(1)
    detector, start = Detector(), time.process_time()
    found = [detector.all_faces(photo) for photo in photos]
    print(f"Detection takes {1000 * (time.process_time() - start) / len(photos):.1f} ms of CPU time for each photo.")
    print("As they are:", dict(collections.Counter(map(verdict, photos, found))))

    clear = [(photo, faces[0].landmarks[:2]) for photo, faces in zip(photos, found, strict=True) if faces][
        : args.edited
    ]
    for kind, parts in {
        "Cut just under the eyes": [photo[round(eyes[:, 1].max()) + 3 :] for photo, eyes in clear],
        "Cut through one eye": [photo[:, round(eyes[:, 0].min()) :] for photo, eyes in clear],
    }.items():
        print(f"{kind}:", dict(collections.Counter(verdict(part, detector.all_faces(part)) for part in parts)))
    hits = [is_found_sideways(detector, clear[at][0], clear[at - 1][0], 1 + at % 2 * 2) for at in range(len(clear))]
    print(f"Sideways beside an upright face: {sum(hits)} of {len(hits)} are found.")


if __name__ == "__main__":
    main()
