"""Prepares the data sets of the manual's figures from your own copies of the public photos.

    python benchmarks/splits.py NAME FOLDER

fgnet_holdout     FG-NET by person: every fifth is tested, and of the rest those whose number ends in 3 validate
utkface_holdout   a sample of UTKFace (Zhang, Song and Qi) without identical files, split by photo
utkface_third     of that, every third training photo, every second for validation, and every fifth for the test
utkface_coral     UTKFace's ages 21-60, with the test part of Cao, Mirjalili and Raschka
aaf               a sample of All-Age-Faces (Cheng et al.), split by photo. FOLDER holds its whole portraits.
aaf_teens         more of those portraits, of ages 13-17, for validation and test
wiki              a sample of IMDB-WIKI's Wikipedia photos (Rothe, Timofte and Van Gool), for validation and test
wiki_train        more of those photos, of other people, for training
fairface_sample   the first training photos of each age range in FairFace (Karkkainen and Joo), with padding 0.25
fairface_taught   three times as many of each age range
fairface_40k      the first 40,000 training photos, and the first 1,000 of its `val` folder for validation
fairface_test     photos 1,001 to 1,560 of FairFace's `val` folder

`splits/` lists the file names of the parts that no rule gives.
"""

import argparse
import collections
import csv
import math
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import faceage_jax
from faceage_jax.ages import range_name
from faceage_jax.data_prep.labels import parse_label
from faceage_jax.data_prep.public_sets import FAIRFACE_GROUPS
from faceage_jax.faces.listing import photos_at

PARTS = {"train": 3, "val": 2, "test": 5}  # With the stride of `utkface_third`.
FAIRFACE_PHOTOS = dict(zip(FAIRFACE_GROUPS, (170, 430, 660, 500, 430, 370, 330, 260, 170), strict=True))
FAIRFACE_MULTIPLES = {"fairface_sample": 1, "fairface_taught": 3, "fairface_40k": math.inf}  # Of those counts.
Line = dict[str, str]


def listed(name: str, strided: bool = False) -> dict[str, str]:
    lists = {part: Path(__file__).parent / "splits" / f"{name}.{part}.txt" for part in PARTS}
    stems = {part: path.read_text().split() for part, path in lists.items() if path.exists()}
    return {stem: part for part in stems for stem in stems[part][:: PARTS[part] if strided else 1]}


def fgnet(stems: list[str]) -> dict[str, Line]:
    def line(person: int, age: str) -> Line:
        part = "test" if person % 5 == 0 else "val" if person % 10 == 3 else "train"
        return {"age": age, "subject": f"{person:03d}", "split": part}

    return {stem: line(int(stem[:3]), stem[4:6]) for stem in stems if re.fullmatch("[0-9]{3}A[0-9]{2}[ab]?", stem)}


def utkface(parts: dict[str, str]) -> dict[str, Line]:
    return {stem: {"age": stem.partition("_")[0], "split": part} for stem, part in parts.items()}


def coral(stems: list[str]) -> dict[str, Line]:
    adults = [stem for stem in stems if re.match("(2[1-9]|[345][0-9]|60)_", stem)]
    return utkface(dict.fromkeys(adults, "train") | listed("utkface_coral"))


def aaf(name: str) -> dict[str, Line]:
    """Its photos up to number 7,380 are of women and girls."""
    return {
        stem: {"age": stem[-2:], "gender": "f" if int(stem[:5]) <= 7380 else "m", "split": part}
        for stem, part in listed(name).items()
    }


def wiki(stem: str, part: str) -> Line:
    """Takes each photo to be from the middle of its year, as the data set's authors do."""
    person, born, year = stem.split("_")
    return {"age": str(int(year) - int(born[:4]) - (born[5:] > "07-01")), "subject": f"wiki{person}", "split": part}


def fairface(name: str, folder: Path) -> list[Line]:
    def lines(source: str, rows: slice, part: str) -> Iterator[Line]:
        with (folder / f"fairface_label_{source}.csv").open(newline="") as file:
            for row in list(csv.DictReader(file))[rows]:
                low, high = parse_label(row["age"])
                labels = {"age": range_name(low, high or low), "gender": row["gender"], "race": row["race"]}
                yield {"path": str(folder.resolve() / row["file"]), **labels, "split": part}

    if name == "fairface_test":
        return list(lines("val", slice(1000, 1560), "test"))
    chosen, taken = [], collections.Counter[str]()
    for line in lines("train", slice(40_000), "train"):
        taken[line["age"]] += 1
        if taken[line["age"]] <= FAIRFACE_MULTIPLES[name] * FAIRFACE_PHOTOS[line["age"]]:
            chosen.append(line)
    return [*chosen, *lines("val", slice(1000), "val")] if name == "fairface_40k" else chosen


SPLITS: dict[str, Callable[[list[str]], dict[str, Line]]] = {
    "fgnet_holdout": fgnet,
    "utkface_holdout": lambda _: utkface(listed("utkface_holdout")),
    "utkface_third": lambda _: utkface(listed("utkface_holdout", strided=True)),
    "utkface_coral": coral,
    "aaf": lambda _: aaf("aaf"),
    "aaf_teens": lambda _: aaf("aaf_teens"),
    "wiki": lambda _: {stem: wiki(stem, part) for stem, part in listed("wiki").items()},
    "wiki_train": lambda _: {stem: wiki(stem, part) for stem, part in listed("wiki_train").items()},
}
FAIRFACE = (*FAIRFACE_MULTIPLES, "fairface_test")


def table(name: str, folder: Path) -> list[Line]:
    if name in FAIRFACE:
        return fairface(name, folder)
    paths = {Path(path).name.partition(".")[0]: path for path in photos_at(str(folder.resolve()))}
    lines = SPLITS[name](list(paths))
    if not lines or lines.keys() - paths.keys():
        raise faceage_jax.UserError(
            f"{folder} lacks {min(lines.keys() - paths.keys(), default='every photo')} of {name}."
        )
    return [{"path": paths[stem], **line} for stem, line in lines.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=[*SPLITS, *FAIRFACE])
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    try:
        lines = table(args.name, args.folder)
        with tempfile.NamedTemporaryFile("w", suffix=".csv", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([lines[0], *(line.values() for line in lines)])
            file.flush()
            # The detector rejects about a tenth of FairFace's tight crops.
            print("Prepared", faceage_jax.prepare("csv", file.name, name=args.name, max_bad_percent=25).folder)
    except faceage_jax.UserError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
