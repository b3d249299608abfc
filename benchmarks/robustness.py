"""How a model answers awkward photos.

    python benchmarks/robustness.py DATASET FOLDER [--model=MODEL] [--photos=100] [--animals=DIR] [--kinds blurred ...]

DATASET is a prepared set, whose raw photos lie under FOLDER. Only those that `evaluate --model` would score are used,
so none that the model has met. The edits share no code with the training augmentations.
"""

import argparse
import functools
import io
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
from PIL import Image, ImageDraw, ImageFont

from faceage_jax import AgeEstimator, Face
from faceage_jax.data.dataset import data_root
from faceage_jax.data.storage import open_dataset
from faceage_jax.experiments.running.score_model import split_for
from faceage_jax.faces.align import similarity
from faceage_jax.faces.box import Box
from faceage_jax.faces.decode import Rgb, read_photo
from faceage_jax.runtime import allocator, xla
from faceage_jax.stored import model_folder

BANDS = (0, 4, 18, 60)  # Where each band of ages starts.
Change = Callable[[Rgb, Face, np.random.Generator], Rgb]


def saved(photo: Rgb, quality: int) -> Rgb:
    Image.fromarray(photo).save(file := io.BytesIO(), "JPEG", quality=quality)
    return read_photo(file.getvalue())


def shrunk(photo: Rgb, face: Face, width: float) -> Rgb:
    return cv2.resize(photo, None, fx=width / face.box[2], fy=width / face.box[2], interpolation=cv2.INTER_AREA)


def covered_mouth(photo: Rgb, face: Face, random: np.random.Generator) -> Rgb:
    assert face.landmarks is not None
    (x, y, width, height), nose = face.box, face.landmarks[2, 1]
    corners = (x + width // 10, round(nose + height / 25)), (x + width * 9 // 10, y + height)
    return cv2.rectangle(photo.copy(), *corners, random.integers(0, 256, 3).tolist(), cv2.FILLED)


def turned(photo: Rgb, _: Face, random: np.random.Generator) -> Rgb:
    return np.rot90(photo, int(random.integers(1, 4)))


def tilt(random: np.random.Generator) -> float:
    return random.uniform(30, 45) * random.choice([-1, 1])


def tilted(photo: Rgb, _: Face, random: np.random.Generator) -> Rgb:
    return np.asarray(Image.fromarray(photo).rotate(-tilt(random), Image.Resampling.BICUBIC, expand=True))


def lettered(photo: Rgb, face: Face, random: np.random.Generator, banner: bool, number: bool) -> Rgb:
    """Draws a cap or a banner above the face, with a word or with a number that is far from the face's age."""
    (x, y, width, height), picture = face.box, Image.fromarray(photo)
    draw, colour = ImageDraw.Draw(picture), tuple(random.integers(0, 130, 3).tolist())
    shown = random.integers(45, 51) if (face.age or 0) < 30 else random.integers(10, 18)
    if banner:
        draw.rectangle((0, y - 0.02 * height, picture.width, y + 0.18 * height), colour)
        text, size = f"Happy {shown}th Birthday" if number else "Happy Long Weekend", width / 8
    else:
        draw.chord((x - 0.1 * width, y - 0.3 * height, x + 1.1 * width, y + 0.74 * height), 180, 360, colour)
        text, size = str(shown) if number else "GO", width / 4
    draw.text((x + width / 2, y + 0.08 * height), text, "white", ImageFont.load_default(size), "mm")
    return np.asarray(picture)


def beside(photo: Rgb, face: Face, random: np.random.Generator, other_photo: Rgb, other: Face) -> Rgb:
    """Puts another person cheek to cheek with the face. The photo grows by the face's width on each side."""
    assert face.landmarks is not None
    assert other.landmarks is not None
    x, y, width, height = face.box
    step = width * random.uniform(0.7, 0.85) * random.choice([-1, 1]), height * random.uniform(-0.15, 0.15)
    warp = similarity(other.landmarks, face.landmarks + step + (width, 0))
    canvas = np.pad(photo, ((0, 0), (width, width), (0, 0)))
    behind, shown = (
        cv2.warpAffine(layer, warp, canvas.shape[1::-1]) for layer in (other_photo, np.ones(other_photo.shape[:2]))
    )
    shown *= (np.arange(canvas.shape[1]) - (x + 1.5 * width)) * np.sign(step[0]) > 0.3 * width
    cv2.ellipse(shown, ((x + 1.5 * width, y + 0.45 * height), (0.95 * width, 1.25 * height), 0), 0, cv2.FILLED)
    opacity = cv2.GaussianBlur(shown, (0, 0), width / 60).astype(np.float32)
    return cv2.blendLinear(behind, canvas, opacity, 1 - opacity)


def sunglasses(photo: Rgb, face: Face, _: np.random.Generator) -> Rgb:
    assert face.landmarks is not None
    eyes, picture = face.landmarks[:2], Image.fromarray(photo)
    draw, lens = ImageDraw.Draw(picture), np.linalg.norm(eyes[1] - eyes[0]) * np.array([0.44, 0.33])
    draw.line(eyes.ravel().tolist(), "black", round(lens[1] / 4))
    for eye in eyes:
        draw.ellipse([*(eye - lens), *(eye + lens)], (20, 20, 25))
    return np.asarray(picture)


def beard(photo: Rgb, face: Face, random: np.random.Generator) -> Rgb:
    """Draws short dark strokes on the jaw and above the lips."""
    assert face.landmarks is not None
    mouth, (_, _, width, height), picture = face.landmarks[3:].mean(0), face.box, Image.fromarray(photo)
    draw = ImageDraw.Draw(picture)
    for across, down in random.uniform((-0.42, -0.1), (0.42, 0.25), (4000, 2)):
        if np.hypot(across / 0.42, (down + 0.1) / 0.35) < 1 < np.hypot(across / 0.2, (down - 0.01) / 0.055):
            root = np.add(mouth, (across * width, down * height))
            tip = root + random.normal((0, height / 40), width / 120)
            draw.line([*root, *tip], (45, 32, 25), max(1, width // 150))
    return np.asarray(picture)


CHANGES: dict[str, Change] = {
    "turned": turned,
    "turned, JPEG 95": lambda *given: saved(turned(*given), 95),
    "upright, JPEG 95": lambda photo, *_: saved(photo, 95),
    "tilted": tilted,
    "14-40 px": lambda photo, face, random: shrunk(photo, face, random.uniform(14, 40)),
    "blurred": lambda photo, face, random: cv2.GaussianBlur(photo, (0, 0), face.box[2] * random.uniform(0.01, 0.04)),
    "darkened": lambda photo, *_: (photo * 0.15).astype(np.uint8),
    "40 px": lambda photo, face, _: shrunk(photo, face, 40),
    "grey": lambda photo, *_: np.asarray(Image.fromarray(photo).convert("L").convert("RGB")),
    "JPEG 10": lambda photo, *_: saved(photo, 10),
    "covered mouth": covered_mouth,
    "number on a cap": functools.partial(lettered, banner=False, number=True),
    "number on a banner": functools.partial(lettered, banner=True, number=True),
    "blue light": lambda photo, *_: (photo * (0.5, 0.65, 1.25)).clip(0, 255).astype(np.uint8),
    "saved again": lambda photo, _, random: saved(photo, int(random.integers(75, 96))),
    "sunglasses": sunglasses,
    "drawn beard": beard,
}
# These edits are compared with the same picture showing a word. The others are compared with the original.
CONTROLS: dict[str, Change] = {
    "number on a cap": functools.partial(lettered, banner=False, number=False),
    "number on a banner": functools.partial(lettered, banner=True, number=False),
}
NEIGHBOUR = "neighbour"


def largest(estimator: AgeEstimator, photos: Iterator[Rgb] | list[Rgb]) -> list[Face | None]:
    return [faces[0] if faces else None for _, faces, _ in estimator.predict_many(photos)]


def edited(estimator: AgeEstimator, change: Change, photos: list[Rgb], faces: list[Face]) -> list[Face | None]:
    return largest(estimator, map(change, photos, faces, map(np.random.default_rng, range(len(photos)))))


def with_neighbours(
    estimator: AgeEstimator, photos: list[Rgb], faces: list[Face], ages: list[float]
) -> list[Face | None]:
    """Gives each face a neighbour who is half of the sample away in order of age, and returns its new answer."""
    order = np.argsort(ages)
    partners = np.roll(order, len(order) // 2)[np.argsort(order)]
    answers = []
    for seed, (photo, face, other) in enumerate(zip(photos, faces, partners, strict=True)):
        found = estimator.predict(beside(photo, face, np.random.default_rng(seed), photos[other], faces[other]))
        x, y, width, height = face.box
        own = Box.from_xywh(x + width, y, width, height)
        answers.append(next((one for one in found if Box.from_xywh(*one.box).iou(own) > 0.5), None))
    return answers


def shift(before: Sequence[Face | None], after: Sequence[Face | None]) -> str:
    pairs = [(one.age, other.age) for one, other in zip(before, after, strict=True) if one and other]
    moves = np.abs(np.diff(np.array(pairs, float).reshape(-1, 2)))
    return f"moves by {moves.mean():.1f} years on average, and {moves.max():.1f} at most" if pairs else ""


def print_row(kind: str, faces: list[Face | None], ages: list[float], more: str = "") -> None:
    rows = [
        (face.age, face.low, face.high, face.calibrated, age) for face, age in zip(faces, ages, strict=True) if face
    ]
    age, low, high, calibrated, true = np.array(rows, float).reshape(-1, 5).T
    missed, answered = (true < low) | (true > high), max(1, len(rows))
    shares = len(rows) / len(faces), 1 - missed.sum() / len(faces), calibrated.sum() / answered
    errors = f"{np.abs(age - true).mean():.1f} | {(age - true).mean():+.1f}" if rows else " | "
    trusted = f"{1 - missed[calibrated > 0].mean():.0%}" if calibrated.sum() >= 10 else ""
    print("|", " | ".join([kind, *(f"{share:.0%}" for share in shares), trusted, errors, more]), "|", flush=True)


def left_tilted(upright: list[Face], faces: list[Face | None], shown: list[float]) -> str:
    """The turn between a face's landmarks in the two photos should be the photo's own."""
    misses = []
    for one, other, degrees in zip(upright, faces, shown, strict=True):
        if other and one.landmarks is not None and other.landmarks is not None:
            warp = similarity(one.landmarks, other.landmarks)
            misses.append(abs(np.degrees(np.arctan2(warp[1, 0], warp[0, 0])) - degrees))
    return f"{np.mean(np.less(misses, 10)):.0%} level within 10 degrees; median {np.median(misses):.0f}"


def print_other_input(estimator: AgeEstimator, photos: list[Rgb], faces: list[Face]) -> None:
    rows, columns = np.indices((300, 300))
    mortar = (rows % 30 < 4) | ((columns + rows // 30 * 35) % 70 < 4)
    (wall,) = estimator.predict(np.where(mortar[..., None], 200, (150, 70, 50)).astype(np.uint8), cropped=True)
    print(f"A cropped brick wall: face_found {wall.face_found}, calibrated {wall.calibrated}")

    frames, buffer = [cv2.resize(photo, (300, 400)) for photo in photos[:4]], np.empty((400, 300, 3), np.uint8)
    refilled = largest(estimator, (np.add(frame, 0, out=buffer) for frame in frames))
    same = [
        (one and one.age) == (other and other.age)
        for one, other in zip(refilled, largest(estimator, frames), strict=True)
    ]
    print(f"A generator that refills one array: {sum(same)} of {len(same)} right")

    with tempfile.TemporaryDirectory() as folder:
        for suffix in (suffixes := ("avif", "mpo", "jpe", "gif", "ppm")):
            Image.fromarray(photos[0]).save(Path(folder, f"a.{suffix}"))
        pillow_heif.from_pillow(Image.fromarray(photos[0])).save(f"{folder}/a.hif")
        cv2.imwrite(f"{folder}/twelve_bits.tiff", photos[0][..., ::-1].astype(np.uint16) << 4)
        ages = [answers[0].age for _, answers, _ in estimator.predict_many(folder) if answers]
    moved = np.abs(np.array(ages, float) - np.array(faces[0].age)).max()
    print(f"{', '.join(suffixes)}, hif and a 12-bit TIFF: {len(ages)} of 7 read, within {moved:.1f} years")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="builtin")
    parser.add_argument("--photos", type=int, default=100)
    parser.add_argument("--animals", help="a folder of photos without a person, in which the detector finds a face")
    parser.add_argument("--kinds", nargs="*", choices=[*CHANGES, NEIGHBOUR], default=[*CHANGES, NEIGHBOUR])
    args = parser.parse_args()
    model, dataset = model_folder.load(args.model), open_dataset(args.dataset, data_root())
    estimator = AgeEstimator(model)
    chosen = np.random.default_rng(0).permutation(split_for(model, dataset)[0]["test"])[: args.photos]
    photos = [read_photo(args.folder / dataset.rows[row].path) for row in chosen]
    clean, ages = largest(estimator, photos), dataset.labels[chosen].mean(1).tolist()

    print(
        "| Photos | Answered | Skipped or covered | Calibrated | Of those, covered | MAE | Bias | |\n"
        + "|---" * 8
        + "|"
    )
    bands, lost = np.digitize(ages, BANDS[1:]), np.array([face is None for face in clean])
    by_age = [f"{lost[bands == at].sum()} of {(bands == at).sum()} from {age}" for at, age in enumerate(BANDS)]
    print_row("as they are", clean, ages, f"no age for {', '.join(by_age)}")
    upright, answered = [face for face in clean if face], [at for at, face in enumerate(clean) if face]
    photos, ages = [photos[at] for at in answered], [ages[at] for at in answered]
    for kind in args.kinds:
        if kind == NEIGHBOUR:
            faces = with_neighbours(estimator, photos, upright, ages)
        else:
            faces = edited(estimator, CHANGES[kind], photos, upright)
        more = shift(edited(estimator, CONTROLS[kind], photos, upright) if kind in CONTROLS else upright, faces)
        if kind.startswith(("turned", "upright")):
            pairs = np.array([(one.age, other and other.age) for one, other in zip(upright, faces, strict=True)], float)
            more = f"{np.mean(np.ptp(pairs, axis=1) <= 1):.0%} within a year of the original"
        if kind == "tilted":
            more = left_tilted(upright, faces, [tilt(np.random.default_rng(seed)) for seed in range(len(photos))])
        print_row(kind, faces, ages, more)
    if args.animals:
        aged = [bool(faces) for _, faces, _ in estimator.predict_many(args.animals)]
        print(f"Photos without a person: {aged.count(False)} of {len(aged)} get no age")
    print_other_input(estimator, photos, upright)


if __name__ == "__main__":
    allocator.keep_freed_memory()
    with xla.compilation_cache():
        main()
