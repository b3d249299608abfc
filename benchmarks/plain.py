"""The peer of `predict` and `serve`: Pillow, the same detector and a network of timm's. Run it to start it as a server.

It shows YuNet each photo once, at up to 640 px, so it misses small and turned faces, and judges none.
"""

import argparse
import asyncio
import functools
import io
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import IO

from faceage_jax.runtime import allocator

allocator.keep_freed_memory()

import cv2
import numpy as np
import timm
import torch
from aiohttp import web
from PIL import Image, ImageOps
from timm_backbones import MODELS

from faceage_jax.faces.align import TEMPLATE, similarity
from faceage_jax.runtime import parallel


def age_finder(name: str, res: int, bfloat16: bool = False) -> Callable[[str | IO[bytes]], list[float]]:
    """Returns a function from a photo to its ages. The weights are random, which does not change the time."""
    sized = {"img_size": res} if name.startswith("swin") else {}
    dtype = torch.bfloat16 if bfloat16 else torch.float32
    network = timm.create_model(MODELS[name], num_classes=123, **sized).eval()
    network = network.to(dtype=dtype, memory_format=torch.channels_last)

    @functools.cache
    def detector_of(_thread: int) -> cv2.FaceDetectorYN:
        return cv2.FaceDetectorYN.create(os.environ["FACEAGE_DETECTOR"], "", (640, 640), 0.75)

    @torch.inference_mode()
    def ages_in(file: str | IO[bytes]) -> list[float]:
        photo = np.asarray(ImageOps.exif_transpose(Image.open(file)).convert("RGB"))
        shrink = min(1, 640 / max(photo.shape))
        small = cv2.resize(photo, None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA)
        (detector := detector_of(threading.get_ident())).setInputSize(small.shape[1::-1])
        _, rows = detector.detect(cv2.cvtColor(small, cv2.COLOR_RGB2BGR))
        ages = []
        for row in () if rows is None else rows:
            warp = similarity(row[4:14].reshape(5, 2) / shrink, np.array(TEMPLATE) * res / 256)
            face = torch.from_numpy(cv2.warpAffine(photo, warp, (res, res)))[None].permute(0, 3, 1, 2)
            ages.append(float(network(face.to(dtype) / 255)[0].float().softmax(-1) @ torch.arange(123.0)))
        return ages

    return ages_in


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--threads", type=int, default=1, help="requests at once, which share the cores")
    parser.add_argument("--bfloat16", type=int, default=0)
    args = parser.parse_args()
    cv2.setNumThreads(cores_each := parallel.core_count() // args.threads)
    pool = ThreadPoolExecutor(args.threads, initializer=torch.set_num_threads, initargs=(cores_each,))
    ages_in = age_finder("resnext50", 112, args.bfloat16)

    async def predict(request: web.Request) -> web.Response:
        ages = await asyncio.get_running_loop().run_in_executor(pool, ages_in, io.BytesIO(await request.read()))
        return web.json_response({"faces": ages})

    app = web.Application()
    app.router.add_post("/v1/predict", predict)
    web.run_app(app, host="127.0.0.1", port=args.port, access_log=None, print=None)


if __name__ == "__main__":
    main()
