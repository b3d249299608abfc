"""Runs `faceage cache`."""

import argparse
import contextlib
import shutil

from faceage_jax import wording
from faceage_jax.stored import feature_cache


def run(args: argparse.Namespace) -> int:
    root = args.folder or feature_cache.default_folder()
    total = 0
    for folder in feature_cache.folders_in(root):
        with contextlib.suppress(FileNotFoundError):  # Another job may be clearing it.
            about = (folder / feature_cache.ABOUT).read_text()
            sizes = [entry.stat().st_size for entry in folder.glob("??/*")]
            print(f"{folder}: {wording.count_of(len(sizes), 'picture')}, {sum(sizes) / 1e6:,.1f} MB; {about}")
            total += sum(sizes)
            if args.clear:
                shutil.rmtree(folder)
    print(f"{'Removed' if args.clear else 'In all'} {total / 1e6:,.1f} MB in {root}")
    return 0
