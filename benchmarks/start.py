"""Seconds from typing `faceage train` to the end of its first step, with an empty compilation cache and a full one.

    python benchmarks/start.py CONFIG... [--repeats=3]

Prepare the data and download the weights first. Each start has a new workdir.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

from timing import median_and_range


def seconds_to_first_step(config: str, cache: str) -> float:
    with tempfile.TemporaryDirectory() as workdir:
        command = [sys.executable, "-m", "faceage_jax.main", f"--config={config}", f"--workdir={workdir}"]
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
        environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        start, line = time.perf_counter(), ""
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as run:
            for line in run.stderr or ():
                if line.startswith("Step 1/"):
                    run.kill()
                    return time.perf_counter() - start
    sys.exit(f"The run took no step: {line}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("configs", nargs="+", metavar="CONFIG")
    parser.add_argument("--repeats", type=int, default=3, help="of the warm start")
    args = parser.parse_args()
    for config in args.configs:
        with tempfile.TemporaryDirectory() as cache:
            cold, *warm = (seconds_to_first_step(config, cache) for _ in range(1 + args.repeats))
        shares = median_and_range([seconds / cold for seconds in warm], 2)
        print(f"{config}: cold {cold:.1f} s, warm {median_and_range(warm)} s, {shares} of cold", flush=True)


if __name__ == "__main__":
    main()
