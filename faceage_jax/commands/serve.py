"""`faceage serve` answers HTTP requests for ages. A photo is only ever held in memory."""

import argparse
import asyncio
import dataclasses
import functools
import io
import logging
import signal
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cv2
import msgspec
import numpy as np
from aiohttp import BodyPartReader, http, web

from faceage_jax.commands import formats, loading
from faceage_jax.errors import UserError
from faceage_jax.faces import decode
from faceage_jax.faces.yunet import TooManyFaces
from faceage_jax.inference.estimator import AgeEstimator, read_model
from faceage_jax.runtime import allocator, parallel
from faceage_jax.runtime.library_call import unlogged
from faceage_jax.scoring.challenge import FALSE_ACCEPTS

_WARM_UP_FACES = 21  # 16 + 4 + 1, so that JAX compiles each of its batch sizes.
_CHUNK_BYTES = 1 << 16

log = logging.getLogger(__name__)


class Query(msgspec.Struct, forbid_unknown_fields=True):
    """The options of a request. A misspelt one is refused, because it could leave out an age check."""

    at_least: list[int]
    age_check: int | None = None
    false_accepts: float = FALSE_ACCEPTS


def run(args: argparse.Namespace) -> int:
    allocator.return_large_blocks()
    args.threads = args.threads or parallel.core_count()
    cv2.setNumThreads(cores_each := max(1, parallel.core_count() // args.threads))
    loading.warn_of_limits(model := read_model(args.model, cores_each))
    # aiohttp would log the bytes of a malformed request, which can be part of a photo.
    with loading.estimator(model, args.detector, max_faces=args.max_faces) as estimator, unlogged("aiohttp.server"):
        estimator.predict(np.zeros((64, 64, 3), np.uint8), boxes=[(0, 0, 64, 64)] * _WARM_UP_FACES)
        asyncio.run(Server(estimator, args).run_until_stopped())
    return 0


class Server:
    def __init__(self, estimator: AgeEstimator, args: argparse.Namespace) -> None:
        self._estimator, self._args = estimator, args
        self._pool, self._places, self._taken = ThreadPoolExecutor(args.threads), args.threads + args.max_waiting, 0
        self._stopping = asyncio.Event()
        self.app = web.Application(client_max_size=round(args.max_megabytes * 1e6))
        self.app.router.add_post("/v1/predict", self._predict)
        self.app.router.add_get("/v1/model", self._model)
        self.app.router.add_get("/health", self._health)

    async def run_until_stopped(self) -> None:
        loop, port = asyncio.get_running_loop(), self._args.port
        host = self._args.host or "127.0.0.1"  # aiohttp takes an empty one as every address.
        signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(self._stopping.set))
        runner = web.AppRunner(self.app, access_log=None, auto_decompress=False, handler_cancellation=True)
        await runner.setup()
        try:
            await (site := web.TCPSite(runner, host, port)).start()
        except (OSError, OverflowError) as error:
            raise UserError(f"Cannot listen on {host}:{port} ({error}). Choose another --host or --port.") from error
        log.info("Listening on %s", site.name)
        await self._stopping.wait()
        while self._taken:  # aiohttp's own shutdown would stop reading the uploads that have begun.
            await asyncio.sleep(0.05)
        await runner.cleanup()

    async def _health(self, _: web.Request) -> web.Response:
        return _error(503, "The server is stopping.") if self._stopping.is_set() else web.json_response({"ready": True})

    async def _model(self, _: web.Request) -> web.Response:
        model = self._estimator.model
        calibration = dataclasses.asdict(
            model.calibration, dict_factory=lambda items: {k: v for k, v in items if k != "estimates_by_age"}
        )
        name = model.label(self._args.model)
        return web.json_response(
            {"name": name, "digest": model.digest, "terms": model.terms, "calibration": calibration}
        )

    async def _predict(self, request: web.Request) -> web.Response:
        if self._stopping.is_set() or self._taken >= self._places:
            return _error(503, "The server is busy or stopping. Try again.", {"Retry-After": "1"})
        self._taken += 1
        try:
            return web.json_response(await self._answer(request))
        except web.HTTPRequestEntityTooLarge:
            return _error(413, f"The request is larger than the limit of {self._args.max_megabytes:g} MB.")
        except (TooManyFaces, decode.TooManyPixels) as error:
            return _error(413, str(error))
        except decode.UnreadablePhoto as error:
            return _error(422, str(error))
        except msgspec.ValidationError as error:
            return _error(400, f"{error}. The query can have {', '.join(Query.__struct_fields__)}.")
        except UserError as error:
            return _error(400, str(error))
        except TimeoutError:
            return _error(408, f"The upload took longer than the limit of {self._args.max_upload_seconds:g} s.")
        except Exception:
            log.exception("A request failed.")
            return _error(500, "The server failed. Its log has the cause.")
        finally:
            self._taken -= 1

    async def _answer(self, request: web.Request) -> dict[str, Any]:
        if any(len(request.query.getall(name, ())) > 1 for name in ("age_check", "false_accepts")):
            raise UserError("Give age_check and false_accepts only once each.")  # A proxy may add its own value.
        query = msgspec.convert(
            {**request.query, "at_least": request.query.getall("at_least", [])}, Query, strict=False
        )
        try:
            async with asyncio.timeout(self._args.max_upload_seconds):
                name, photo = await _upload(request)
        except (ValueError, RuntimeError, ConnectionError, http.HttpProcessingError, web.RequestPayloadError) as error:
            raise UserError("The request's body is malformed. Send an image, or a form with one file.") from error
        # This does not use the pool, so that a refusal does not wait for other photos.
        await asyncio.to_thread(decode.check_header, photo, self._args.max_megapixels)
        options: dict[str, Any] = msgspec.structs.asdict(query) | {"at_least": query.at_least or None}
        predict = functools.partial(self._estimator.predict, photo, **options)
        faces = await asyncio.get_running_loop().run_in_executor(self._pool, predict)
        names = formats.field_names(self._estimator.model, query.at_least)
        return formats.json_record(formats.Outcome("", faces, faces.skipped), names) | {"path": name}


async def _upload(request: web.Request) -> tuple[str | None, bytes]:
    """Returns a photo's file name and content.

    `request.post` would write a large file to disk, and `request.read` would keep it while the connection is idle.
    """

    async def read(next_chunk: Callable[[int], Awaitable[bytes]]) -> bytes:
        content = io.BytesIO()
        while max(request.content_length or 0, request.content.total_bytes) <= request.client_max_size:
            if not content.write(await next_chunk(_CHUNK_BYTES)):
                return content.getvalue()
        raise web.HTTPRequestEntityTooLarge(request.client_max_size)

    name, photo = None, b""
    if request.content_type != "multipart/form-data":
        photo = await read(request.content.read)
    else:
        async for part in await request.multipart():
            if not isinstance(part, BodyPartReader) or part.name in Query.__struct_fields__ or (name and part.filename):
                raise UserError("A form must have exactly one file, and options belong in the query.")
            content = await read(part.read_chunk)
            if part.filename:
                name, photo = part.filename, content
    if not photo:
        raise UserError("The request has no photo. Send an image as the body, or as a form's file.")
    return name, photo


def _error(status: int, message: str, headers: dict[str, str] | None = None) -> web.Response:
    return web.json_response({"error": message}, status=status, headers=headers)
