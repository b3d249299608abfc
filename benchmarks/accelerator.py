"""The first run on a GPU or a TPU: is it right, and is it fast? It takes under 8 minutes and downloads nothing.

    python benchmarks/accelerator.py [--parts=agreement,demo,...] [--batch=64] [--minutes=7.5] [--small]

  agreement     all three backbones against the CPU: features in bfloat16 and as they are served, and gradients
  demo          trains the demo in bfloat16, stops it and resumes it
  steps         whole training steps: images/s, the share of the measured matrix rate, the ratio to compiled timm
  convolutions  both forms of the grouped convolution
  attention     the window attention that ships, beside padded windows in XLA and cuDNN

Each result is printed as it comes. What needs a missing package or other hardware says so, and the rest goes on.
The status is 1 if a check failed or the time ran out. Only JAX, Flax and Optax must be installed.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import functools
import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card.
if os.environ.get("JAX_PLATFORMS", "cpu") not in ("cpu", ""):
    os.environ["JAX_PLATFORMS"] = os.environ["JAX_PLATFORMS"].removesuffix(",cpu") + ",cpu"  # For the reference.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from our_backbones import forward_flops, normal, our_step, with_random_weights
from timing import Step, seconds_in_turns

import faceage_jax
from faceage_jax.models import registry, target
from faceage_jax.models.interface import BackboneSpec
from faceage_jax.models.layers import grouped_conv
from faceage_jax.models.layers.windows import WINDOW, Windows

PARTS = ("agreement", "demo", "steps", "convolutions", "attention")  # What has never run goes last.
# For the difference's norm over the reference's. Products in TF32 would give about 1e-3 in the served features.
TOLERANCE = {"gradients": 0.01, "bfloat16 features": 0.05, "served features": 1e-4}


@dataclasses.dataclass(frozen=True)
class Scale:
    sizes: tuple[str, str, str]  # Of ABC-Swin, ResNeXt and SigLIP.
    dtype: str  # Of what is timed.
    res: int
    batch: int
    demo: str
    models: tuple[str, ...]
    attention: tuple[tuple[int, int], ...]  # A map's side, and the heads.
    convolutions: tuple[tuple[int, int], ...]  # A map's side, and the channels.
    matrix: int
    calls: int  # In one timing, with no wait between them.


FULL = Scale(
    ("tiny", "base", "base"), "bfloat16", 224, 64, "abc_swin", ("swin_b", "resnext50"),
    ((56, 4), (14, 16)), ((56, 128), (28, 256), (14, 512), (7, 1024)), 8192, 10,
)  # fmt: skip
SMALL = Scale(
    ("nano", "nano", "nano"), "float32", 32, 2, "abc_swin:res=28,epochs=3", ("resnext_nano",),
    ((14, 2),), ((7, 32),), 256, 1,
)  # fmt: skip


class StoppedError(Exception):
    pass


class Report:
    def __init__(self) -> None:
        self.failed, self._start, self._lock = False, time.monotonic(), threading.Lock()

    def say(self, subject: str, text: str, passed: bool | None = None) -> None:
        verdict = "" if passed is None else "ok, " if passed else "FAILED, "
        with self._lock:
            self.failed |= passed is False
            print(f"[{time.monotonic() - self._start:3.0f} s] {subject}: {verdict}{text}", flush=True)

    @contextlib.contextmanager
    def attempt(self, subject: str, excused: type[Exception] = ImportError) -> Iterator[None]:
        try:
            yield
        except excused as error:
            self.say(subject, f"not run, {_summary(error)}")
        except Exception as error:
            traceback.print_exc()
            self.say(subject, _summary(error), passed=False)


class Benchmark:
    def __init__(self, scale: Scale, report: Report) -> None:
        self.scale, self.report = scale, report
        self._peers: dict[str, tuple[Any, Any]] = {}

    def measure_matrix_rate(self) -> None:
        side = self.scale.matrix
        matrix = normal(0, side, side, dtype=self.scale.dtype)
        self._matrix_rate = 2 * side**3 / self._seconds(jnp.matmul, matrix, matrix)[0]
        self.report.say("matrix rate", f"{self._matrix_rate / 1e12:,.3f} TFLOP/s in {self.scale.dtype}")

    def start_peers(self) -> None:
        """PyTorch takes minutes to compile, so it does that meanwhile, in a process for each model."""
        if jax.default_backend() == "gpu":
            for model in self.scale.models:
                process = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
                self._peers[model] = process, process.submit(peer_seconds, model, self.scale)

    def agreement(self) -> None:
        specs, res = registry.specs("backbone"), self.scale.res
        with concurrent.futures.ThreadPoolExecutor() as compilers:
            for name, size in zip(("abc_swin", "resnext", "siglip"), self.scale.sizes, strict=True):
                compilers.submit(self._compare, specs[name](size), "bfloat16 features", res)
                compilers.submit(self._compare, specs[name](size), "served features", res)
                compilers.submit(self._compare, specs[name]("nano"), "gradients", min(64, res))

    def _compare(self, spec: Any, what: str, res: int) -> None:
        subject, tolerance, training = f"{spec.name} {spec.size}, {what}", TOLERANCE[what], what == "gradients"
        with self.report.attempt(subject):
            dtype = "bfloat16" if what == "bfloat16 features" else "float32"
            error = difference(*on_device_and_cpu(spec, res, dtype, training))
            self.report.say(subject, f"{error:.1e} from the CPU's float32, of {tolerance} allowed", error < tolerance)

    def demo(self) -> None:
        def stop_midway(step: int, scalars: dict[str, float]) -> None:
            if step >= 30:
                raise StoppedError

        with tempfile.TemporaryDirectory() as folder:
            overrides = {"runtime.dtype": "bfloat16", "runtime.checkpoint_steps": 20, "runtime.compilation_cache": ""}
            places: dict[str, Any] = {"workdir": f"{folder}/run", "data_dir": f"{folder}/data"}
            train = functools.partial(faceage_jax.train, self.scale.demo, overrides=overrides, **places)
            with contextlib.suppress(StoppedError):
                train(callback=stop_midway)
            metrics = train().metrics
        step, test = metrics["resumed_from_step"], metrics["test"]
        mae, constant = test["mae"], test["constant_guess_mae"]
        text = f"resumed from step {step} to a test MAE of {mae:.2f}, where a constant guess gets {constant:.2f}"
        self.report.say("demo", text, bool(step > 0 and mae < 0.9 * constant))

    def steps(self) -> None:
        for model in self.scale.models:
            with self.report.attempt(model):
                self._time_step(model)

    def _time_step(self, model: str) -> None:
        scale = self.scale
        step = our_step(model, "training", scale.res, scale.batch, scale.dtype, scale.calls)
        seconds = median_seconds(step, scale.calls)
        self.report.say(model, f"trains on {scale.batch / seconds:,.0f} images/s at batch {scale.batch}")
        with self.report.attempt(f"{model}'s share"):
            share = 3 * forward_flops(model, scale.res) * scale.batch / seconds / self._matrix_rate
            self.report.say(f"{model}'s share", f"{share:.1%} of the matrix rate")
        with self.report.attempt(f"{model} beside timm", Exception):
            if model not in self._peers:
                raise NotImplementedError("it needs a GPU. On a CPU, run steps.py")
            # After this nothing else uses the device.
            concurrent.futures.wait([compiling for _, compiling in self._peers.values()])
            process, compiling = self._peers[model]
            compiling.result()
            theirs, ours = process.submit(peer_seconds, model, scale).result(), median_seconds(step, scale.calls)
            rates = f"{scale.batch / ours:,.0f} against {scale.batch / theirs:,.0f} images/s"
            self.report.say(f"{model} beside timm", f"{theirs / ours:.2f}x compiled timm, {rates}")

    def attention(self) -> None:
        from candidates import ATTENTION

        for side, heads in self.scale.attention:
            windows, tokens = Windows.over(side, shifted=True), WINDOW**2
            qkv = normal(0, self.scale.batch, side, side, 3 * heads * 32, dtype=self.scale.dtype)
            position = normal(1, 1, 1, heads, tokens, tokens, dtype="float32")
            forms = {name: functools.partial(form, windows=windows) for name, form in ATTENTION.items()}
            self._race(f"attention, {side} px", forms, qkv, position)

    def convolutions(self) -> None:
        forms = {"XLA's own": grouped_conv.native, "block-diagonal": grouped_conv.block_diagonal}
        for side, channels in self.scale.convolutions:
            x = normal(0, self.scale.batch, side, side, channels, dtype=self.scale.dtype)
            kernel = normal(1, 3, 3, channels // 16, channels, dtype=self.scale.dtype) / channels**0.5
            unstrided = {name: functools.partial(form, stride=1) for name, form in forms.items()}
            self._race(f"convolution in 16 groups, {side} px", unstrided, x, kernel)

    def _race(self, subject: str, forms: dict[str, Any], *inputs: jax.Array) -> None:
        """Times the forward and backward pass of each form, and compares its results with the first's."""
        first = None
        for name, form in forms.items():
            with self.report.attempt(f"{subject}, {name}", Exception):
                seconds, results = self._seconds(functools.partial(with_gradients, form), *inputs)
                first = first or results
                error = max(map(difference, results, first))
                self.report.say(f"{subject}, {name}", f"{1000 * seconds:.3f} ms, {error:.1e} from the first")

    def _seconds(self, function: Callable[..., Any], *inputs: jax.Array) -> tuple[float, Any]:
        compiled = target.jit(function)

        def step() -> Any:
            for _ in range(self.scale.calls):
                results = compiled(*inputs)
            return jax.block_until_ready(results)

        return median_seconds(step, self.scale.calls), step()


def on_device_and_cpu(spec: BackboneSpec, res: int, dtype: str, training: bool) -> Iterator[Any]:
    """A backbone's features, or in training its gradients. Both are compiled as the package compiles them."""

    def results(graph: Any, params: Any, state: Any, images: jax.Array) -> Any:
        def features(params: Any) -> jax.Array:
            keys = jax.random.split(jax.random.key(0), len(images)) if training else None
            return nnx.merge(graph, params, state, copy=True)(images, keys).pooled

        return with_gradients(features, params)[1] if training else features(params)

    build = functools.cache(functools.partial(with_random_weights, spec, res))
    for device, precision in ((jax.devices()[0], dtype), (jax.devices("cpu")[0], "float32")):
        graph, *arrays = build(precision)
        compiled = target.jit(results, jax.sharding.Mesh(np.array([device]), (target.BATCH_AXIS,)), static_argnums=0)
        yield compiled(graph, *jax.device_put((*arrays, normal(0, 2, res, res, 3, dtype=precision)), device))


def with_gradients(function: Callable[..., jax.Array], *inputs: Any) -> tuple[Any, ...]:
    output, pull_back = jax.vjp(function, *inputs)
    return output, *pull_back(jnp.cos(output))


def difference(got: Any, expected: Any) -> float:
    got, expected = (np.concatenate(jax.tree.leaves(tree), None, dtype=np.float32) for tree in (got, expected))
    return float(np.linalg.norm(got - expected) / np.linalg.norm(expected))


def median_seconds(step: Step, calls: int) -> float:
    return statistics.median(seconds_in_turns({"": step}, repeats=5)[""]) / calls


def peer_seconds(model: str, scale: Scale) -> float:
    return median_seconds(_compiled_peer(model, scale), scale.calls)


@functools.cache
def _compiled_peer(model: str, scale: Scale) -> Step:
    from timm_backbones import peer_step

    return peer_step(model, "training", scale.res, scale.batch, "cuda", "compiled", scale.calls)


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", default=",".join(PARTS))
    parser.add_argument("--batch", type=int, help=f"of what is timed ({FULL.batch})")
    parser.add_argument("--minutes", type=float, default=7.5, help="give up after so long (7.5)")
    parser.add_argument("--small", action="store_true", help="toy sizes, which a CPU can run")
    args = parser.parse_args()
    left = args.parts.split(",")
    if unknown := set(left) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}. Choose from {', '.join(PARTS)}.")
    if jax.default_backend() == "cpu" and not args.small:
        parser.error('JAX finds no accelerator. Install ".[cuda]" or ".[tpu]", or try the script with --small.')
    scale, report = SMALL if args.small else FULL, Report()
    benchmark = Benchmark(dataclasses.replace(scale, batch=args.batch or scale.batch), report)

    def give_up() -> None:
        report.say("out of time", f"for the rest, run this again with --parts={','.join(left)} and more --minutes")
        for child in multiprocessing.active_children():
            child.kill()
        os._exit(1)  # Nothing can interrupt a compiler.

    clock = threading.Timer(60 * args.minutes, give_up)
    clock.daemon = True
    clock.start()
    report.say("device", f"{jax.devices()[0].device_kind}, with JAX {jax.__version__}")
    if "steps" in left:
        with report.attempt("matrix rate"):
            benchmark.measure_matrix_rate()
        benchmark.start_peers()
    while left:
        with report.attempt(left[0]):
            getattr(benchmark, left[0])()
        del left[0]
    sys.exit(int(report.failed))


if __name__ == "__main__":
    main()
