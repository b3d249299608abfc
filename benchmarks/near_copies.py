"""How many near-copies are found, how many strangers are joined, and how the search scales, on one thread.

    python benchmarks/near_copies.py PHOTOS [--data_dir=DIR] [--sets fgnet utkface_holdout aaf]

PHOTOS holds UTKFace/, AAF/, FGNET/ and, if you have known pairs, utkface_near_pairs.csv with `path` and `train_path`.
The sets are prepared ones.
"""

import argparse
import collections
import csv
import io
import time
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps
from scipy import sparse, special

from faceage_jax.data import dataset, shards
from faceage_jax.data.leakage.perceptual_hash import SIZE, likeness
from faceage_jax.data.leakage.search import MAX_DISTANCE, Signatures, distance, near_pairs
from faceage_jax.data_prep import fgnet
from faceage_jax.faces import choose
from faceage_jax.faces.align import Alignment
from faceage_jax.faces.decode import Rgb, read_photo
from faceage_jax.faces.detect import Detector


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--data_dir")
    parser.add_argument("--sets", nargs="+", default=["fgnet", "utkface_holdout", "aaf"])
    parser.add_argument("--sample", type=int, default=400, help="photos to copy from each folder")
    parser.add_argument("--sizes", nargs="+", type=int, default=[2_000, 20_000, 200_000])
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    cv2.setNumThreads(1)
    rng = np.random.default_rng(args.seed)
    changes = report_recall(args.photos, args.sample, rng)
    real = [report_joins(dataset.open_dataset(name, dataset.data_root(args.data_dir))) for name in args.sets]
    report_scaling(np.concatenate(real), changes, args.sizes, rng)


def sign(faces: Iterable[Rgb]) -> Signatures:
    return np.frombuffer(b"".join(map(likeness, faces)), np.uint8).reshape(-1, SIZE)


def copies_of(photo: Rgb, rng: np.random.Generator) -> dict[str, Rgb]:
    def saved(image: Image.Image) -> Image.Image:
        image.save(file := io.BytesIO(), "JPEG", quality=int(rng.integers(50, 91)))
        return Image.open(file)

    image = Image.fromarray(photo)
    small = ImageOps.scale(image, rng.uniform(0.5, 0.9))
    copies = {"re-saved": saved(image), "resized": small, "mirrored": ImageOps.mirror(image)}
    copies["all three"] = saved(ImageOps.mirror(small))
    return {kind: np.asarray(copy) for kind, copy in copies.items()}


def report_recall(folder: Path, sample: int, rng: np.random.Generator) -> Signatures:
    """Returns the bits that each copy changed."""
    detector, changes = Detector(), []

    def aligned(photo: Rgb) -> Rgb:
        faces = detector.main_faces(photo)
        return Alignment().cut(photo, choose.most_central(faces, photo).landmarks if faces else None)

    def found(ones: Signatures, others: Signatures) -> str:
        changes.append(ones ^ others)
        count = np.equal(*near_pairs(ones, others).T).sum()
        return f"{count} of {len(ones)} ({count / len(ones):.1%})"

    if (pairs := folder / "utkface_near_pairs.csv").exists():
        listed = list(csv.DictReader(pairs.read_text().splitlines()))
        sides = (sign(aligned(read_photo(folder / row[side])) for row in listed) for side in ("path", "train_path"))
        print("Listed UTKFace pairs:", found(*sides))
    marked = {photo.file: photo.landmarks for photo in fgnet.read(folder / "FGNET").photos}
    sources = {name: sorted((folder / name).glob("*.jpg")) for name in ("UTKFace", "AAF")} | {"FGNET": sorted(marked)}
    for name, paths in sources.items():
        signed = collections.defaultdict(list)
        for path in (paths[index] for index in rng.permutation(len(paths))[:sample]):
            photo = read_photo(path)
            for kind, copy in ({"original": photo} | copies_of(photo, rng)).items():
                signed[kind].append(sign([aligned(copy)]))
            if path in marked:
                signed["its own landmarks"].append(sign([Alignment().cut(photo, marked[path])]))
        originals = np.concatenate(signed.pop("original"))
        for kind, copies in signed.items():
            print(f"{name}, {kind}: {found(np.concatenate(copies), originals)}")
    return np.concatenate(changes)


def report_joins(data: dataset.Dataset) -> Signatures:
    source = shards.FaceSource(data.shards)
    signatures = sign(source[index] for index in range(len(data.rows)))
    some = [source[index] for index in range(min(500, len(data.rows)))]
    start = time.process_time()
    sign(some)
    each = (time.process_time() - start) / len(some)
    pairs, judged = near_pairs(signatures), signatures[signatures.any(1)]
    graph = sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), (len(signatures),) * 2)
    largest = np.sort(np.bincount(sparse.csgraph.connected_components(graph, directed=False)[1]))[:-6:-1]
    print(
        f"{data.name}: {len(signatures):,} faces at {1000 * each:.2f} ms, {len(signatures) - len(judged)} too plain, "
        f"{len(pairs):,} pairs, largest groups {largest.tolist()}"
    )
    if all(row.subject for row in data.rows):
        people = np.array([row.person for row in data.rows])
        strangers = (distance(signatures[people != people[row]], signatures[[row]]) for row in range(len(people)))
        nearest = min(apart.min() for apart, signature in zip(strangers, signatures, strict=True) if signature.any())
        joined = np.not_equal(*people[pairs.T]).sum()
        print(f"  {joined} pairs join two people; the nearest two are {nearest} bits apart (limit {MAX_DISTANCE})")
    return judged


def report_scaling(real: Signatures, changes: Signatures, sizes: list[int], rng: np.random.Generator) -> None:
    """On made-up signatures whose bits lean and correlate as real ones do, a tenth of them with a copy."""
    bits = np.unpackbits(real, axis=1)
    strengths, axes = np.linalg.eigh(np.sin(np.pi / 2 * np.corrcoef(bits.T)))
    mixing, cuts = (axes * np.sqrt(strengths.clip(0))).T, special.ndtri(bits.mean(0))
    for size in sizes:
        blocks = (rng.standard_normal((1000, 8 * SIZE)) @ mixing < cuts for _ in range(-(-size // 1000)))
        signatures = np.concatenate([np.packbits(block, axis=1) for block in blocks])[:size]
        count = size // 10
        signatures[-count:] = signatures[:count] ^ rng.choice(changes, count)
        near = (distance(signatures[:count], signatures[-count:]) <= MAX_DISTANCE).sum()
        start = time.process_time()
        pairs = near_pairs(signatures)
        seconds, right = time.process_time() - start, (np.diff(pairs) == size - count).sum()
        print(
            f"{size:,} signatures: {seconds:.2f} s, {right:,} of the {near:,} pairs within the limit, "
            f"{len(pairs) - right} others"
        )


if __name__ == "__main__":
    main()
