import pytest

from faceage_jax.data_prep import csv_file
from faceage_jax.errors import UserError

CLEAN = "path,age,subject,split,sex\nimg/a.jpg,2.5,7,train,f\nimg/b.jpg,30,8,test,f\nimg/c.jpg,41,9,val,f\n"


def read(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return csv_file.read(tmp_path / "t.csv")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace("2.5", "2,5"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("2.5", '"2,5"'),
        CLEAN.replace("path,age", "Path,AGE").replace("train", "Train").replace("val,f", "Validation,F"),
        '"Our" photos, 2026\n\n' + CLEAN.replace("\nimg/b", "\n,,,,\n\nimg/b"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("img/", ".\\img\\"),
        CLEAN.replace(",7,", ",007,"),
    ],
)
def test_a_table_as_people_save_it(tmp_path, text):
    source = read(tmp_path, text)
    assert not source.problems
    assert [(p.row.path, p.row.age, p.row.person, p.row.part, p.row.groups) for p in source.photos] == [
        ("img/a.jpg", 2.5, "7", "train", {"sex": "f"}),
        ("img/b.jpg", 30, "8", "test", {"sex": "f"}),
        ("img/c.jpg", 41, "9", "val", {"sex": "f"}),
    ]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        *((f"x.jpg,{age},1,train,f", "age is not a number") for age in ("", "nan", "inf", "1_0", "20-30")),
        *((f"x.jpg,{age},1,train,f", "age is outside 0-122") for age in ("-1", "122.5", "1e9")),
        *(
            (row, "cells don't match the columns")
            for row in ("x.jpg,2,5,1,train,f", "x.jpg,2,5,1,train,", "x.jpg,2,1,train")
        ),
        ("x.jpg,3,NA,train,f", "no subject"),
        (",3,1,train,f", "no path"),
        ("x.jpg,3,,train,f", "no subject"),
        ("x.jpg,3,1,holdout,f", "split is not train, val or test"),
    ],
)
def test_a_bad_row_is_listed_with_its_number(tmp_path, row, reason):
    source = read(tmp_path, f"{CLEAN}\n{row}\n")
    (problem,) = source.problems
    assert (problem.where, len(source.photos)) == ("row 6", 3)
    assert problem.reason.startswith(reason)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "x.jpg,3,08,train,f\n", r"'8' in test \(row 3\) and '08' in train \(row 5\)"),
        ("path,age,subject,split\na,1,Ann,train\nb,2,ANN ,test\n", "two sides"),
        ("file,years\na.jpg,3\n", "no header row with the columns path, age"),
        ("", "no header row"),
        ("path,age,Age\na,1,2\n", "more than one column named 'age'"),
        ('path,age,note\na,1,"\nb,2,"\nc,3,\n', "stray quote in row 2"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.replace("train,f", 'train,"f'), "stray quote in row 2"),
    ],
)
def test_a_table_that_cannot_be_trusted_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, text)
