"""`faceage cache`."""

import argparse
import shutil

from faceage_jax import wording
from faceage_jax.stored import feature_cache


def run(args: argparse.Namespace) -> int:
    root = args.folder or feature_cache.default_folder()
    holdings = feature_cache.holdings(root)
    for held in holdings:
        print(f"{held.folder}: {wording.count_of(held.pictures, 'picture')}, {held.size / 1e6:,.1f} MB; {held.about}")
        if args.clear:
            shutil.rmtree(held.folder)
    print(f"{'Removed' if args.clear else 'In all'} {sum(held.size for held in holdings) / 1e6:,.1f} MB in {root}")
    return 0
