"""Stand-in photos and small readers that several test files use."""

import csv
import dataclasses
import json
import shutil

import numpy as np
from PIL import Image

from faceage_jax.data import dataset, demo, storage

# Small enough to train in seconds, and shared, so that each is compiled once.
ABC_SWIN = "abc_swin:res=28,epochs=8"
CA_XTREE = "ca_xtree:res=28,epochs=4"
# A head on cached features, for tests that need any trained model. It compiles ten times as fast as those above.
FROZEN = "siglip:res=32,epochs=2"


def save_face(path, age=30, number=0, side=64):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(demo.draw_face(age, number, number)).resize((side, side)).save(path, "JPEG")
    return path


def write_photo_table(folder, people=12, each=3, name="photos", first=0, **columns):
    """A CSV of drawn faces. Each of `columns` is a function of the person's number."""
    lines = [["path", "age", "subject", *columns]]
    for person in range(first, first + people):
        for number in range(person * each, (person + 1) * each):
            age = 5 + number * 7 % 70
            save_face(folder / "img" / f"{number}.jpg", age, number)
            lines.append([f"img/{number}.jpg", age, f"p{person}", *(value(person) for value in columns.values())])
    with (folder / f"{name}.csv").open("w", newline="") as file:
        csv.writer(file).writerows(lines)
    return folder / f"{name}.csv"


def demo_with_labels(name, relabel, groups=()):
    """A data set of the demo's faces, where `relabel` turns each age into a range."""
    source, folder = demo.open_or_draw("demo", dataset.data_root()), dataset.data_root() / name

    def write(shards):
        shutil.copytree(source.shards, shards, dirs_exist_ok=True)
        labels = [relabel(row.age) for row in source.rows]
        return [
            dataclasses.replace(row, age=low, age_to=high) for row, (low, high) in zip(source.rows, labels, strict=True)
        ], {}

    if not folder.exists():
        storage.publish(folder, dataclasses.replace(source.description, groups=groups), name, write)
    return name


def parts_of(workdir):
    with (workdir / "split.csv").open(newline="") as file:
        return {row["path"]: row["part"] for row in csv.DictReader(file)}


def metrics_of(workdir):
    return json.loads((workdir / "metrics.json").read_text())


def predictions_of(workdir):
    with (workdir / "predictions.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def snapshot(folder):
    """Changes whenever a file other than a lock does."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock" and path.name != ".lock")
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in files}


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def gaussians(means, spreads):
    density = np.exp(-0.5 * np.square((np.arange(123) - np.asarray(means)[:, None]) / np.reshape(spreads, (-1, 1))))
    return density / density.sum(1, keepdims=True)
