"""`python -m faceage_jax.evaluate` is `faceage evaluate`."""

import sys

import faceage_jax
from faceage_jax import cli

if __name__ == "__main__":
    cli.main(["evaluate", *sys.argv[1:]])
else:  # An import binds this entry to `faceage_jax.evaluate`, which must stay the function.
    sys.modules[__name__] = faceage_jax.evaluate  # type: ignore[assignment]
