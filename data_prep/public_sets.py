"""Reads the public data sets.

Each reader gets the folder as it unpacks and all the files in it. It returns None if the folder holds something else.
"""

import re
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
import scipy.io

from faceage_jax import wording
from faceage_jax.ages import OLDEST, AgeScale, range_name
from faceage_jax.data.dataset import Description, Row
from faceage_jax.data_prep.labels import parse_age, parse_label
from faceage_jax.data_prep.source import BadLabel, Photo, Problem, Source, files_under, printable
from faceage_jax.data_prep.table import read_table
from faceage_jax.errors import UserError
from faceage_jax.faces.align import Landmarks
from faceage_jax.faces.listing import is_photo, name_key

ADIENCE_GROUPS = ("0-2", "4-6", "8-12", "15-20", "25-32", "38-43", "48-53", "60-100")
FAIRFACE_GROUPS = ("0-2", "3-9", "10-19", "20-29", "30-39", "40-49", "50-59", "60-69", f"70-{OLDEST}")


def read(kind: str, folder: Path) -> Source:
    reader, layout = READERS[kind]
    if source := reader(folder, files_under(folder)):
        return source
    raise UserError(f"{folder} is not a folder that holds this data set. Name the folder as it unpacks, with {layout}.")


def _fgnet(folder: Path, files: list[Path]) -> Source | None:
    """Reads FG-NET, where `images/001A02.JPG` is subject 1 at age 2, and `points/001a02.pts` holds its landmarks."""
    points = {file.stem.casefold(): file for file in files if file.suffix.casefold() == ".pts"}

    def labelled(file: Path, path: str) -> Photo:
        name = _parse_name(r"([0-9]{3})a([0-9]{2})[a-z]?", file.stem)
        return Photo(file, Row(path, float(name[2]), name[1]), landmarks=_landmarks(points.get(file.stem.casefold())))

    source = _from_file_names(folder, files, Description("fgnet", "lopo"), labelled)
    if source and (without := [photo.row.path for photo in source.photos if photo.landmarks is None]):
        source.notes.append(f"The detector aligned {wording.some_of(without, 3)}, for lack of a usable .pts file.")
    return source


def _landmarks(file: Path | None) -> Landmarks | None:
    body = file.read_bytes().partition(b"{")[2] if file else b""
    numbers = re.findall(rb"-?[0-9]+\.?[0-9]*(?:e[+-]?[0-9]+)?", body)
    if len(numbers) != 2 * 68:
        return None
    points = np.array(numbers, float).reshape(68, 2)[[31, 36, 67, 48, 54]]  # The 68 are not in dlib's order.
    return points if np.ptp(points, axis=0).all() else None


def _utkface(folder: Path, files: list[Path]) -> Source | None:
    """Reads UTKFace, whose files are named `<age>_<gender>_<race>_<time>.jpg.chip.jpg`."""
    genders, races = (
        {"0": "male", "1": "female"},
        {"0": "white", "1": "black", "2": "asian", "3": "indian", "4": "other"},
    )

    def labelled(file: Path, path: str) -> Photo:
        # If a field is missing, nothing shows which one, so both gender and race are unknown.
        name = _parse_name(r"([0-9]+)_(?:([0-9]?)_([0-9]?)|[0-9]?)_[0-9]{8}.*", file.name)
        groups = {"gender": genders.get(name[2], "unknown"), "race": races.get(name[3], "unknown")}
        return Photo(file, Row(path, parse_age(name[1]), groups=groups))

    return _from_file_names(folder, files, Description("utkface", "holdout"), labelled)


def _agedb(folder: Path, files: list[Path]) -> Source | None:
    """Reads AgeDB, whose files are named `<number>_<Name>_<age>_<m or f>.jpg`."""

    def labelled(file: Path, path: str) -> Photo:
        name = _parse_name(r"[0-9]+_(.+)_([0-9]+)_([mf])", file.stem)
        return Photo(
            file, Row(path, parse_age(name[2]), printable(name[1]).strip(), groups={"gender": name[3].lower()})
        )

    return _from_file_names(folder, files, Description("agedb", "holdout"), labelled)


def _from_file_names(
    folder: Path, files: list[Path], description: Description, labelled: Callable[[Path, str], Photo]
) -> Source | None:
    """Reads a data set whose labels are in the file names. `labelled` gets each file, and its path within `folder`."""
    source = Source(description)
    for file in filter(is_photo, files):
        with source.leaving_out_if_bad("", path := file.relative_to(folder).as_posix()):
            source.photos.append(labelled(file, path))
    return source if source.photos else None


def _parse_name(pattern: str, name: str) -> re.Match[str]:
    if not (match := re.fullmatch(pattern, name, re.IGNORECASE)):
        raise BadLabel("name gives no label")
    return match


def _morph2(folder: Path, files: list[Path]) -> Source | None:
    """Reads MORPH Album II, which has a table of labels whose `photo` column names the photos."""
    # Copies differ in the name of the photos' folder and in letter case, but file names are unique.
    by_name = {name_key(file.name): file for file in files}
    if not (table := by_name.get("morph_2008_noncommercial.csv")):
        return None
    source = Source(Description("morph2", "holdout", AgeScale(16, 77)))
    for where, cells, fault in read_table(table, ("id_num", "age", "photo")):
        with source.leaving_out_if_bad(where, path := cells["photo"].replace("\\", "/")):
            if fault or not cells["id_num"]:
                raise BadLabel(fault or "no id_num")
            groups: dict[str, str] = {name: cells[name].upper() for name in ("gender", "race") if name in cells}
            row, file = Row(path, parse_age(cells["age"]), cells["id_num"], groups=groups), table.parent / path
            source.photos.append(Photo(file if file.is_file() else by_name.get(name_key(file.name), file), row, where))
    return source


def _adience(folder: Path, files: list[Path]) -> Source | None:
    """Reads Adience, which has a table of age groups for each of five folds, and two downloads of its photos."""
    downloads = {"landmark_aligned_face": "aligned", "coarse_tilt_aligned_face": "faces"}  # The first is preferred.
    files = sorted(files, key=lambda file: len(file.parts))  # The shallowest copy counts.
    labels = next((file.parent for file in files if file.name == "fold_0_data.txt"), folder)
    tables = [labels / f"fold_{fold}_data.txt" for fold in range(5)]
    sample = next((file for prefix in downloads for file in files if file.name.startswith(f"{prefix}.")), None)
    if sample is None or not all(table.exists() for table in tables):
        return None
    prefix, photos = sample.name.partition(".")[0], sample.parent.parent
    source, listed = Source(Description("adience", "official", groups=ADIENCE_GROUPS)), set()
    for fold, table in enumerate(tables):
        for line, cells, fault in read_table(table, ("user_id", "original_image", "face_id", "age")):
            name = f"{cells['user_id']}/{prefix}.{cells['face_id']}.{cells['original_image']}"
            where, path = f"{table.name} {line}", f"{downloads[prefix]}/{name}"
            group = "-".join(re.findall("[0-9]+", cells["age"]))
            if fault:
                source.problems.append(Problem(where, path, fault, tested=True))
            elif group not in ADIENCE_GROUPS:
                source.problems.append(Problem(where, path, "age is not one of the eight groups", expected=True))
            elif name in listed:  # The older release repeats rows.
                source.problems.append(Problem(where, path, "listed twice", expected=True))
            else:
                listed.add(name)
                gender = cells["gender"] if cells.get("gender") in ("f", "m") else "unknown"
                age, age_to = parse_label(group)
                row = Row(path, age, cells["face_id"], fold=fold, groups={"gender": gender}, age_to=age_to)
                source.photos.append(Photo(photos / name, row, where))
    return source


def _cacd(folder: Path, files: list[Path]) -> Source | None:
    """Reads CACD, which has a MATLAB file whose celebrity ranks give the official split."""
    by_name = {name_key(file.name): file for file in files}
    if not (metadata := by_name.get("celebrity2000_meta.mat")) or not any(map(is_photo, files)):
        return None
    try:
        has_header = metadata.stat().st_size >= 128  # Without one, SciPy raises TypeError.
        table = scipy.io.loadmat(metadata, simplify_cells=True) if has_header else {}
        fields = [table["celebrityImageData"][field].tolist() for field in ("name", "age", "identity", "rank")]
    except (OSError, ValueError, KeyError, NotImplementedError, zlib.error, scipy.io.matlab.MatReadError) as error:
        raise UserError(f"{metadata} is damaged, or is not CACD's metadata ({error}). Download it again.") from error
    source = Source(Description("cacd", "official"))
    for name, age, identity, rank in zip(*fields, strict=True):
        part = "val" if rank <= 2 else "test" if rank <= 5 else "train"
        file = by_name.get(name_key(name)) or folder / name
        source.photos.append(Photo(file, Row(file.name, float(age), str(identity), part)))
    return source


def _fairface(folder: Path, files: list[Path]) -> Source | None:
    """Reads FairFace, which has a table of age groups and a folder of photos for each of `train` and `val`."""
    names = {"train": "fairface_label_train.csv", "test": "fairface_label_val.csv"}  # It has no test part.
    tables = {part: file for part, name in names.items() for file in files if file.name == name}
    roots = sorted({file.parent.parent for file in files if is_photo(file) and file.parent.name in ("train", "val")})
    if not tables or not roots:
        return None
    is_split = len(tables) == len(names)
    source = Source(Description("fairface", "official" if is_split else "holdout", groups=FAIRFACE_GROUPS))
    if not is_split:
        source.notes.append(f"The given split needs both {' and '.join(names.values())}, and one is missing.")
    if len(roots) > 1:  # Of the two published crops, the wider sorts last.
        source.notes.append(f"Of several copies of the photos, {roots[-1].relative_to(folder)} was used.")
    for part, table in tables.items():
        for line, cells, fault in read_table(table, ("file", "age", "gender", "race")):
            where, path = f"{table.name} {line}", cells["file"]
            with source.leaving_out_if_bad(where, path, tested=is_split and part == "test"):
                if fault:
                    raise BadLabel(fault)
                age, age_to = parse_label(cells["age"])
                if range_name(age, age_to or age) not in FAIRFACE_GROUPS:
                    raise BadLabel(f"age is not one of the nine groups ({cells['age']!r})")
                groups = {"gender": cells["gender"], "race": cells["race"]}
                row = Row(path, age, part=part if is_split else "", groups=groups, age_to=age_to)
                source.photos.append(Photo(roots[-1] / path, row, where))
    return source


# The reader of each kind, and the files that it expects.
READERS = {
    "fgnet": (_fgnet, "images/001A02.JPG and points/001a02.pts"),
    "morph2": (_morph2, "morph_2008_nonCommercial.csv and the photos that it lists"),
    "adience": (_adience, "fold_0_data.txt to fold_4_data.txt, and the photos in aligned/ or faces/"),
    "cacd": (_cacd, "celebrity2000_meta.mat and CACD2000/<age>_<Name>_<number>.jpg"),
    "utkface": (_utkface, "files named like 25_0_1_20170116174525125.jpg.chip.jpg"),
    "fairface": (_fairface, "fairface_label_train.csv, fairface_label_val.csv, train/1.jpg and val/1.jpg"),
    "agedb": (_agedb, "files named like 0_FirstLast_35_f.jpg"),
}
