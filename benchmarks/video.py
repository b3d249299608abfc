"""Follows portraits that drift over a 1080p clip, beside the answers for the stills.

python benchmarks/video.py PORTRAIT [PORTRAIT] [--model=MODEL] [--seconds=20] [--keep=clip.mp4]
"""

import argparse
import io
import time
from pathlib import Path

import av
import cv2
import numpy as np

from faceage_jax import AgeEstimator
from faceage_jax.faces.decode import Rgb, read_photo
from faceage_jax.runtime import allocator, xla

FPS, WIDTH, HEIGHT = 30, 1920, 1080


def clip_of(portraits: list[Rgb], seconds: int) -> bytes:
    """Each keeps to a lane of its own, and sways, nods and comes closer."""
    backdrop = cv2.resize(np.random.default_rng(0).integers(60, 200, (27, 48, 3), np.uint8), (WIDTH, HEIGHT))
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("h264", FPS, {"preset": "superfast"}, width=WIDTH, height=HEIGHT)
        assert isinstance(stream, av.VideoStream)
        for second in np.arange(seconds * FPS) / FPS:
            canvas: Rgb = backdrop.copy()
            for lane, photo in enumerate(portraits):
                middle, wave = np.array(photo.shape[1::-1]) / 2, np.sin(second * np.array([1.1, 0.7, 1.9, 0.5]) + lane)
                warp = cv2.getRotationMatrix2D(middle.tolist(), 4 * wave[2], (560 + 40 * wave[3]) / len(photo))
                warp[:, 2] += ((lane + 0.5) * WIDTH / len(portraits), HEIGHT / 2) + 150 * wave[:2] - middle
                cv2.warpAffine(photo, warp, (WIDTH, HEIGHT), canvas, borderMode=cv2.BORDER_TRANSPARENT)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(canvas, "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("portraits", nargs="+")
    parser.add_argument("--model", default="builtin")
    parser.add_argument("--seconds", type=int, default=20)
    parser.add_argument("--keep", type=Path)
    args = parser.parse_args()
    estimator, portraits = AgeEstimator.load(args.model), list(map(read_photo, args.portraits))
    clip = clip_of(portraits, args.seconds)
    if args.keep:
        args.keep.write_bytes(clip)
    print("Stills:", *(f"{estimator.predict(photo)[0].age:.1f}" for photo in portraits))
    start = time.perf_counter()
    tracks = estimator.predict_video(clip)
    took = time.perf_counter() - start
    print("Tracks:", *(f"{track.age:.1f} at {track.first_second:.1f}-{track.last_second:.1f} s;" for track in tracks))
    print(f"{args.seconds} s of video took {took:.1f} s")


if __name__ == "__main__":
    allocator.keep_freed_memory()
    with xla.compilation_cache():
        main()
