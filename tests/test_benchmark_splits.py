import csv
import runpy
from pathlib import Path

import pytest

SPLITS = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/splits.py"))


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        ("fgnet_holdout", "FGNET"),
        ("utkface_holdout", "UTKFace"),
        ("utkface_coral", "UTKFace"),
        ("aaf", "AAF"),
        ("aaf_teens", "AAF_teens"),
    ],
)
def test_the_rules_and_lists_give_the_splits_of_the_manual(real_data, name, folder):
    def content(lines):
        return {Path(line["path"]).name: (int(line["age"]), line["split"], line.get("subject")) for line in lines}

    with (real_data / f"{name}.csv").open(newline="") as file:
        assert content(SPLITS["table"](name, real_data / folder)) == content(csv.DictReader(file))


def test_the_names_of_wikipedias_photos_give_their_ages(real_data):
    with (real_data / "wiki.csv").open(newline="") as file:
        rows = {Path(row.pop("path")).stem: row for row in csv.DictReader(file)}
    assert SPLITS["SPLITS"]["wiki"]([]) | SPLITS["SPLITS"]["wiki_train"]([]) == rows


def test_fairfaces_sample_takes_the_first_photos_of_each_range(tmp_path):
    lines = [f"train/{number}.jpg,{'0-2' if number % 2 else 'more than 70'},Male,Black" for number in range(1000)]
    (tmp_path / "fairface_label_train.csv").write_text("\n".join(["file,age,gender,race", *lines]))
    table = SPLITS["table"]("fairface_sample", tmp_path)
    assert [Path(line["path"]).stem for line in table] == [str(number) for number in range(340)]
    assert {line["age"] for line in table} == {"0-2", "70-122"}

    (tmp_path / "fairface_label_val.csv").write_text("file,age,gender,race\nval/1.jpg,3-9,Male,Black")
    assert [line["split"] for line in SPLITS["table"]("fairface_40k", tmp_path)] == ["train"] * 1000 + ["val"]
