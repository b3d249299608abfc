import csv
import runpy
from pathlib import Path

import pytest

SPLITS = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/splits.py"))


@pytest.mark.parametrize(
    ("name", "folder"),
    [("fgnet_holdout", "FGNET"), ("utkface_holdout", "UTKFace"), ("utkface_coral", "UTKFace"), ("aaf", "AAF")],
)
def test_the_rules_and_lists_give_the_splits_of_the_manual(real_data, name, folder):
    def content(lines):
        return {Path(line["path"]).name: (int(line["age"]), line["split"], line.get("subject")) for line in lines}

    with (real_data / f"{name}.csv").open(newline="") as file:
        assert content(SPLITS["table"](name, real_data / folder)) == content(csv.DictReader(file))
