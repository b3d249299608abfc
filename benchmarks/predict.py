"""`predict` beside a plain loop of Pillow, the same detector and timm, on portraits and on phone-size photos.

    python benchmarks/predict.py FOLDER --model=MODEL [--portraits=1000] [--phone=100]

MODEL is an ABC-Swin tiny, and the loop runs the plain Swin-T at its resolution. Loading and compiling are left out.
The loop shows YuNet each photo once, at up to 640 px, so it misses small and turned faces, and judges none.
"""

import argparse
import functools
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from faceage_jax.runtime import allocator

allocator.keep_freed_memory()

import cv2
import numpy as np
import timm
import torch
from PIL import Image, ImageOps

from faceage_jax import AgeEstimator
from faceage_jax.faces import listing
from faceage_jax.faces.align import TEMPLATE, similarity
from faceage_jax.runtime import xla

PHONE = 3024, 4032


def plain_loop(res: int) -> Callable[[list[str]], int]:
    network = timm.create_model("swin_tiny_patch4_window7_224", img_size=res, num_classes=123).eval()
    detector = cv2.FaceDetectorYN.create(os.environ["FACEAGE_DETECTOR"], "", (640, 640), 0.75)

    @torch.inference_mode()
    def count_faces(paths: list[str]) -> int:
        count = 0
        for path in paths:
            photo = np.asarray(ImageOps.exif_transpose(Image.open(path)).convert("RGB"))
            shrink = min(1, 640 / max(photo.shape))
            small = cv2.resize(photo, None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA)
            detector.setInputSize(small.shape[1::-1])
            _, rows = detector.detect(cv2.cvtColor(small, cv2.COLOR_RGB2BGR))
            for row in () if rows is None else rows:
                warp = similarity(row[4:14].reshape(5, 2) / shrink, np.array(TEMPLATE) * res / 256)
                face = torch.from_numpy(cv2.warpAffine(photo, warp, (res, res)))
                count += len(network(face.permute(2, 0, 1)[None] / 255).softmax(-1))
        return count

    return count_faces


def ours(estimator: AgeEstimator, paths: list[str]) -> int:
    return sum(len(faces) for _, faces, _ in estimator.predict_many(paths))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--model", required=True)
    parser.add_argument("--portraits", type=int, default=1000)
    parser.add_argument("--phone", type=int, default=100)
    args = parser.parse_args()
    estimator, portraits = AgeEstimator.load(args.model), listing.photos_at(args.folder)[-args.portraits :]
    sides: dict[str, Callable[[list[str]], int]] = {
        "ours": functools.partial(ours, estimator),
        "plain loop": plain_loop(estimator.model.res),
    }
    for run in sides.values():
        run(portraits[:21])
    with tempfile.TemporaryDirectory() as folder:
        for number, path in enumerate(portraits[: args.phone]):
            with Image.open(path) as portrait:
                portrait.resize(PHONE).save(Path(folder, f"{number}.jpg"), quality=92)
        for kind, paths in (("portraits", portraits), ("phone-size photos", listing.photos_at(folder))):
            for name, run in sides.items():
                start, faces = time.perf_counter(), run(paths)
                rate = len(paths) / (time.perf_counter() - start)
                print(f"{len(paths):,} {kind}, {name}: {rate:.1f} photos/s, {faces:,} faces", flush=True)


if __name__ == "__main__":
    xla.dispatch_in_turn()
    with xla.compilation_cache():
        main()
