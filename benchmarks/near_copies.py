"""Measures how many near-copies are found, how many different people are joined, and how the search scales.

    python benchmarks/near_copies.py PHOTOS

PHOTOS holds FGNET/ and the tables in `--tables`, each with the columns `path` and `split`. Only their validation and
test photos are copied, because the thresholds were set on their training photos. If PHOTOS also holds
utkface_near_pairs.csv, with the columns `path` and `train_path`, those pairs are looked for too.
"""

import argparse
import csv
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from scipy import special

from faceage_jax.data.dataset import Dataset
from faceage_jax.data.leakage import near_copies
from faceage_jax.data.leakage.perceptual_hash import FACE, FACE_V1, PHOTO, SCENE, SIZE
from faceage_jax.data.leakage.search import Hashes, distance, near_pairs
from faceage_jax.data.storage import open_dataset
from faceage_jax.data_prep.prepare import prepare
from faceage_jax.faces.decode import read_photo

Edit = Callable[[Image.Image], Image.Image]

HASHES = {"all hashes": (FACE_V1, FACE, PHOTO, SCENE), "face hashes": (FACE_V1, FACE), "first face hash": (FACE_V1,)}
THRESHOLD = near_copies.THRESHOLDS[FACE, FACE]
rng = np.random.default_rng(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--tables", nargs="+", default=["aaf.csv", "fgnet_holdout.csv", "utkface_holdout.csv"])
    parser.add_argument("--sample", type=int, default=200, help="photos to copy from each table")
    parser.add_argument("--sizes", nargs="+", type=int, default=[2_000, 20_000, 200_000])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        changes = [report_recall(args.photos / table, args.sample, Path(scratch)) for table in args.tables]
        if (table := args.photos / "utkface_near_pairs.csv").exists():
            sides = [prepared(photos_in(table, column), Path(scratch)) for column in ("path", "train_path")]
            print("Listed UTKFace pairs:", recall(*sides))
        fgnet = prepare("fgnet", args.photos / "FGNET", data_dir=scratch)
        report_joins(people := open_dataset(fgnet.name, fgnet.folder.parent))
        report_scaling(near_copies.hashes_of(people, FACE), np.concatenate(changes), args.sizes)


def watermarked(image: Image.Image, tiled: bool, colour: str) -> Image.Image:
    """Text of 25-50% opacity, level or at 30 degrees: one large line across the middle, or small lines all over."""
    side, size = 2 * max(image.size), image.width * (rng.uniform(0.05, 0.08) if tiled else rng.uniform(0.08, 0.13))
    text = "\n".join(["© photo stock     " * 8] * 20) if tiled else "© PHOTO STOCK"
    mask, opacity = Image.new("L", (side, side)), int(rng.integers(64, 129))
    ImageDraw.Draw(mask).text((side / 2, side / 2), text, opacity, ImageFont.load_default(size), "mm", 2.5 * size)
    left, top = (side - image.width) // 2, (side - image.height) // 2
    mask = mask.rotate(int(rng.choice([0, 30])), Image.Resampling.BILINEAR)
    mask = mask.crop((left, top, left + image.width, top + image.height))
    return Image.composite(Image.new("RGB", image.size, colour), image, mask)


EDITS: dict[str, Edit] = {
    "shrunk and mirrored": lambda image: ImageOps.mirror(ImageOps.scale(image, rng.uniform(0.5, 0.9))),
    "a third wider": lambda image: image.resize((image.width * 4 // 3, image.height)),
    "a third taller": lambda image: image.resize((image.width, image.height * 4 // 3)),
    "resized to a square": lambda image: image.resize((224, 224)),
    "darkened to a quarter": lambda image: image.point(lambda level: level / 4),
    "white watermark across": lambda image: watermarked(image, False, "white"),
    "white watermark all over": lambda image: watermarked(image, True, "white"),
    "black watermark across": lambda image: watermarked(image, False, "black"),
    "cropped by a tenth": lambda image: ImageOps.crop(image, min(image.size) // 20),
}


def photos_in(table: Path, column: str = "path", most: int | None = None) -> list[Image.Image]:
    rows = [row for row in csv.DictReader(table.read_text().splitlines()) if row.get("split") != "train"]
    chosen = rng.permutation(len(rows))[:most] if most else np.arange(len(rows))
    return [Image.fromarray(read_photo(table.parent / rows[index][column])) for index in chosen]


def prepared(images: list[Image.Image], scratch: Path, align: str = "auto") -> Dataset:
    """Saves the images as JPEGs of quality 60-95, named by their place in the list, and prepares them."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    for number, image in enumerate(images):
        image.save(folder / f"{number}.jpg", quality=int(rng.integers(60, 96)))
    done = prepare("folders", folder, data_dir=scratch / "data", align=align, unlabelled=True, max_bad_percent=100)
    return open_dataset(done.name, done.folder.parent)


def recall(copies: Dataset, originals: Dataset) -> str:
    """A photo that `prepare` left out cannot leak, so only pairs that it kept count."""
    count, found = len({row.path for row in copies.rows} & {row.path for row in originals.rows}), []
    for name, kinds in HASHES.items():
        tables = ({kind: near_copies.hashes_of(data, kind) for kind in kinds} for data in (copies, originals))
        pairs = {(copies.rows[one].path, originals.rows[other].path) for one, other in near_copies.matches(*tables)}
        found.append(f"{name} {sum(one == other for one, other in pairs) / count:.1%}")
    return f"of {count}, {'; '.join(found)}"


def report_recall(table: Path, sample: int, scratch: Path) -> Hashes:
    """Returns the bits that the edits changed in the face hashes."""
    images, changes = photos_in(table, most=sample), []
    originals = prepared(images, scratch)
    hashes = dict(zip((row.path for row in originals.rows), near_copies.hashes_of(originals, FACE), strict=True))
    for name, edit in EDITS.items():
        copies = prepared(list(map(edit, images)), scratch)
        print(f"{table.stem}, {name}: {recall(copies, originals)}")
        rows = zip(copies.rows, near_copies.hashes_of(copies, FACE), strict=True)
        changes += [own ^ hashes[row.path] for row, own in rows if row.path in hashes]
    print(f"{table.stem}, another --align: {recall(prepared(images, scratch, 'none'), originals)}")
    return np.array(changes)


def report_joins(data: Dataset) -> None:
    people = np.array([row.person for row in data.rows])
    joined = np.not_equal(*people[near_copies.copies_among([data]).T]).sum()
    print(f"{data.name}: {joined} pairs of its {len(people):,} photos join two people")
    for kind in (FACE_V1, FACE, PHOTO):
        judged = near_copies.hashes_of(data, kind).any(1)
        hashes, own = near_copies.hashes_of(data, kind)[judged], people[judged]
        nearest = min(distance(hashes[own != own[row]], hashes[[row]]).min() for row in range(len(own)))
        threshold = near_copies.THRESHOLDS[kind, kind]
        print(
            f"  {kind} of {len(own):,} photos: the nearest two people are {nearest} bits apart (threshold {threshold})"
        )


def report_scaling(real: Hashes, changes: Hashes, sizes: list[int]) -> None:
    """Times the search on simulated hashes, whose bits lean and correlate as real ones do. A tenth have a copy."""
    bits = np.unpackbits(real[real.any(1)], axis=1)
    strengths, axes = np.linalg.eigh(np.sin(np.pi / 2 * np.corrcoef(bits.T)))
    mixing, cuts = (axes * np.sqrt(strengths.clip(0))).T, special.ndtri(bits.mean(0))
    for size in sizes:
        blocks = (rng.standard_normal((1000, 8 * SIZE)) @ mixing < cuts for _ in range(-(-size // 1000)))
        hashes = np.concatenate([np.packbits(block, axis=1) for block in blocks])[:size]
        count = size // 10
        hashes[-count:] = hashes[:count] ^ rng.choice(changes, count)
        near = (distance(hashes[:count], hashes[-count:]) <= THRESHOLD).sum()
        start = time.process_time()
        pairs = near_pairs(hashes, None, THRESHOLD)
        seconds, right = time.process_time() - start, (np.diff(pairs) == size - count).sum()
        print(
            f"{size:,} hashes: {seconds:.2f} s, {right:,} of the {near:,} pairs within the threshold, "
            f"{len(pairs) - right} others"
        )


if __name__ == "__main__":
    main()
