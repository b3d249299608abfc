"""`faceage serve` on loopback, with 16 clients. It needs Linux.

    python benchmarks/serve.py load FOLDER --model=MODEL [--requests=5000]
    python benchmarks/serve.py peer FOLDER --model=MODEL [--requests=200]     # needs the extra `bench`

FOLDER has portraits as JPEG files. In `load`, every tenth request is bad or too large, and each good reply must be the
line that `faceage predict` gives for its own photo. `peer` compares requests a second with the server of `plain.py` in
each of its settings. MODEL is then an export of CA-XTree at 112 px.
"""

import argparse
import asyncio
import collections
import contextlib
import io
import itertools
import json
import re
import socket
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
from PIL import Image

from faceage_jax.faces import listing
from faceage_jax.runtime import parallel

CLIENTS, PHOTOS, THRESHOLDS = 16, 200, range(15, 22)
FACEAGE = [sys.executable, "-m", "faceage_jax"]


@contextlib.contextmanager
def started(*command: str) -> Iterator[tuple[str, int]]:
    """Starts a server, and gives its address and process id. It must end with status 0 on SIGTERM."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*command, f"--port={port}"]) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1/predict", server.pid
        finally:
            server.terminate()
    assert server.returncode == 0


def seconds_for(requests: int, send: Callable[[aiohttp.ClientSession, int], Awaitable[None]]) -> float:
    async def client(numbers: Iterator[int]) -> None:
        async with aiohttp.ClientSession() as session:
            for number in numbers:
                await send(session, number)

    async def clients() -> None:
        await asyncio.gather(*map(client, [iter(range(requests))] * CLIENTS))

    start = time.perf_counter()
    asyncio.run(clients())
    return time.perf_counter() - start


def megabytes(pid: int, field: str = "VmRSS") -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 // 1_000_000


def cpu_seconds(pid: int) -> float:
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15])) / 100


def bad_requests(portrait: bytes) -> list[tuple[bytes, dict[str, Any], int, str]]:
    """Returns each one's body and query, with the status and the cause that its reply must have."""
    Image.new("1", (15_800, 15_800)).save(huge := io.BytesIO(), "PNG")
    face = np.asarray(Image.open(io.BytesIO(portrait)).convert("RGB").resize((96, 108)))
    Image.fromarray(np.tile(face, (6, 6, 1))).save(crowd := io.BytesIO(), "JPEG")
    return [
        (portrait[: len(portrait) // 2], {}, 422, "truncated"),
        (b"name,age\n" * 100, {}, 422, "not a JPEG"),
        (portrait, {"at_least": 500}, 400, "at least 500"),
        (huge.getvalue(), {}, 413, "megapixels"),
        (bytes(21_000_000), {}, 413, "MB"),
        (crowd.getvalue(), {}, 413, "faces"),
    ]


def load_test(paths: list[str], model: str, requests: int) -> None:
    flags = f"--model={model}", "--format=jsonl", *(f"--at_least={age}" for age in THRESHOLDS)
    expected = list(map(json.loads, subprocess.check_output([*FACEAGE, "predict", *paths, *flags]).splitlines()))
    photos = [Path(path).read_bytes() for path in paths]
    bad, memory = bad_requests(photos[0]), list[int]()
    seconds = collections.defaultdict[str, list[float]](list)

    async def send(session: aiohttp.ClientSession, number: int) -> None:
        start, age = time.perf_counter(), THRESHOLDS[number % len(THRESHOLDS)]
        good = photos[number % len(photos)], {"at_least": age}, 200, "portrait"
        body, query, status, kind = bad[number // 10 % len(bad)] if number % 10 == 9 else good
        name, form = f"{number}.jpg" if number % 3 else None, aiohttp.FormData()
        form.add_field("photo", io.BytesIO(body), filename=name)
        async with session.post(url, params=query, data=form if name else io.BytesIO(body)) as response:
            reply = await response.json()
        seconds[f"{status}, {kind}"].append(time.perf_counter() - start)
        assert response.status == status, (number, reply)
        if status == 200:
            line = expected[number % len(photos)]
            assert (reply["path"], reply["skipped"]) == (name, line["skipped"]), number
            for face, own in zip(reply["faces"], line["faces"], strict=True):
                assert (face["box"], face["landmarks"]) == (own["box"], own["landmarks"]), number
                assert all(abs(face[key] - own[key]) < 0.05 for key in ("age", f"p_at_least_{age}")), number
        else:
            assert kind in reply["error"], (number, reply)
        if (number + 1) % (requests // 10) == 0:
            memory.append(megabytes(pid))

    with started(*FACEAGE, "serve", f"--model={model}") as (url, pid):
        idle, rate = megabytes(pid), requests / seconds_for(requests, send)
        print(f"{requests:,} requests at {rate:.1f} a second. Every reply belongs to its own request.")
        print(f"Memory in MB: {idle} at the start, {memory} after each tenth, {megabytes(pid, 'VmHWM')} at its peak.")
    for kind, values in sorted(seconds.items()):
        p50, p95 = 1000 * np.percentile(values, [50, 95])
        print(f"{len(values):,} times {kind}: p50 {p50:.0f} ms, p95 {p95:.0f} ms")


def beside_the_peer(paths: list[str], model: str, requests: int) -> None:
    photos = [Path(path).read_bytes() for path in paths]

    async def send(session: aiohttp.ClientSession, number: int) -> None:
        async with session.post(url, data=photos[number % len(photos)], raise_for_status=True) as response:
            await response.json()

    servers = {"ours": [*FACEAGE, "serve", f"--model={model}"]}
    dtypes = (0, 1) if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else (0,)
    for threads, bfloat16 in itertools.product({1, parallel.core_count()}, dtypes):
        flags = f"--threads={threads}", f"--bfloat16={bfloat16}"
        servers[" ".join(["plain.py", *flags])] = [sys.executable, str(Path(__file__).with_name("plain.py")), *flags]
    rates = []
    for name, command in servers.items():
        with started(*command) as (url, pid):
            seconds_for(CLIENTS, send)
            before = cpu_seconds(pid)
            rates.append(requests / seconds_for(requests, send))
            cost = 1000 * (cpu_seconds(pid) - before) / requests
            print(
                f"{name}: {rates[-1]:.1f} requests/s, {cost:.1f} ms of CPU time each, {megabytes(pid)} MB", flush=True
            )
    print(f"Ours / the best plain server: {rates[0] / max(rates[1:]):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("test", choices=("load", "peer"))
    parser.add_argument("folder")
    parser.add_argument("--model", required=True)
    parser.add_argument("--requests", type=int)
    args = parser.parse_args()
    test, requests = (load_test, 5000) if args.test == "load" else (beside_the_peer, 200)
    paths = listing.photos_at(args.folder)
    test(paths[:: max(1, len(paths) // PHOTOS)][: args.requests], args.model, args.requests or requests)


if __name__ == "__main__":
    main()
