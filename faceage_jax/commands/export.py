"""`faceage export` writes a model as one ONNX or StableHLO file."""

import argparse

from faceage_jax.inference.export import export, output_names
from faceage_jax.io import buckets
from faceage_jax.runtime import xla
from faceage_jax.stored import model_folder


def run(args: argparse.Namespace) -> int:
    xla.take_memory_as_needed()
    model, out = model_folder.load(args.model), buckets.path(args.out)
    difference, res = export(model, args.format, out), model.architecture.res
    print(f"Wrote {out}, which agrees with JAX within {difference:.1g} years.")
    outputs = ", ".join(output_names(model, args.format))
    print(f"It takes aligned faces as uint8 RGB (batch, {res}, {res}, 3), and gives {outputs}.")
    return 0
