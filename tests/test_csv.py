import datetime
import itertools
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from faceage_jax.data.subjects import names_nobody, subject_key
from faceage_jax.data_prep import own_photos
from faceage_jax.data_prep.labels import Calendar, parse_label
from faceage_jax.errors import UserError

CLEAN = "path,age,subject,split,sex\nimg/a.jpg,2.5,7,train,f\nimg/b.jpg,30,8,test,f\nimg/c.jpg,41,9,val,f\n"
AWKWARD_DAYS = ("0229", "0101", "0102")  # A leap day has no birthday, and 1 January may be a placeholder.


def read(tmp_path, text, unlabelled=False, **columns):
    (tmp_path / "t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return own_photos.from_table(tmp_path / "t.csv", columns, unlabelled)


def rows(*args, **options):
    source = read(*args, **options)
    assert not source.problems
    return [photo.row for photo in source.photos]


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
        CLEAN.encode("utf-16"),
        CLEAN.replace("path,age,subject,split", "File name,Age (years),Person_ID,Set"),
        CLEAN.replace("split", "fold"),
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
        *((f"x.jpg,{age},1,train,f", "age is not a number") for age in ("", "nan", "inf", "1_0", "6 months")),
        ("x.jpg,30-20,1,train,f", "age range ends before it starts"),
        ("x.jpg,Oct-19,1,train,f", "age is a date"),
        *((f"x.jpg,{age},1,train,f", "age is outside 0-122") for age in ("-1", "122.5", "1e9")),
        *(
            (row, "cells don't match the columns")
            for row in ("x.jpg,2,5,1,train,f", "x.jpg,2,5,1,train,", "x.jpg,2,1,train")
        ),
        *((f"x.jpg,3,{nobody},train,f", "no subject") for nobody in ("NA", "UNKNOWN", "-1", "-1.0", "#REF!")),
        (",3,1,train,f", "no path"),
        ("x.jpg,3,,train,f", "no subject"),
        ("x.jpg,3,1,holdout,f", "split is not train, val or test"),
    ],
)
def test_a_bad_row_is_listed_with_its_number(tmp_path, row, reason):
    source = read(tmp_path, f"{CLEAN}\n{row}\n")
    (problem,) = source.problems
    assert problem.where == "row 6"
    assert len(source.photos) == 3
    assert problem.reason.startswith(reason)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "x.jpg,3,08,train,f\n", r"'8' in test \(row 3\) and '08' in train \(row 5\)"),
        ("path,age,subject,split\na,1,Ann,train\nb,2,ANN ,test\n", "two sides"),
        ("Title\nfile,edad\na.jpg,3\n", "columns path, age; row 2 has 'file', 'edad'.*--columns"),
        ("", "no header row"),
        ("path,age,Age\na,1,2\n", "more than one column named 'age'"),
        ('path,age,note\na,1,"\nb,2,"\nc,3,\n', "stray quote in row 2"),
        ("path,age\n", "lists no photo"),
        ("path,age,person,fold\na,1,Ann,1\nb,2,ann,2\n", r"'Ann' in fold 1 \(row 2\) and 'ann' in fold 2"),
        ("path,age,fold\na,1,1\nb,2,1\n", "one fold"),
        ("path,age,split,fold\na,1,train,1\n", "both a split and folds"),
        ("path,age,subject\na,1,7\nb,1,1.23457E+12\n", r"rounded .*1.23457E\+12 in row 3"),
        ("path,age,face_x,face_y,face_w,face_h,width,height\na,1,1,1,5,5,99,99\n", "could each be the width"),
        ("path,age,source_person\na,1,x\nb,1,x\nc,1,y\n", "could say who"),
        ("path,age,person,subject_id\na,1,x,y\n", "'person' and 'subject_id' could each be the subject"),
        ("path,age,bbox\na,1,1 2 30 40\n", "seems to give face boxes"),
        ("path,age,x0,y0,x1,y1,w,h\na,1,1,2,30,40,99,99\n", "seems to give face boxes"),
        ("path,dob\na,1990-01-01\n", "no ages, and it lacks a date"),
        ("path,age_group\na,1\nb,2\n", "numbers in 'age_group' that may be codes"),
        ("path,age,dob,date\na,1,1990-01-02,2020-03-04\n", "says 1 where the dates give 30"),
        ("path,born,taken\na,03/04/1990,04/03/2020\n", "day or month comes first: in row 2 of .* 29 or 30 years"),
        (CLEAN.replace("train,f", 'train,"f'), "stray quote in row 2"),
    ],
)
def test_a_table_that_cannot_be_trusted_is_refused(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("name", ["Zoë", "O\u2019Neil", "Šimon", "€5"])
def test_one_letter_tells_the_encoding(tmp_path, encoding, name):
    assert rows(tmp_path, f"path,age,subject\na,1,{name}\n".encode(encoding))[0].subject == name


def write_workbook(path, *sheets, strays=()):
    """The least that makes an .xlsx file. Style 1 is a date. `strays` are further cells, as (column, row, value)."""

    def cell(column, row, value):
        start = f'<c r="{column}{row}"'
        if isinstance(value, datetime.date):
            return f'{start} s="1"><v>{(value - datetime.date(1899, 12, 30)).days}</v></c>'
        return (
            f'{start} t="inlineStr"><is><t>{value}</t></is></c>'
            if isinstance(value, str)
            else f"{start}><v>{value}</v></c>"
        )

    def listed(form):
        return "".join(form.format(number) for number in range(len(sheets)))

    schema = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    book = f'<Relationship Id="r" Type="{schema}/officeDocument" Target="xl/workbook.xml"/>'
    links = listed(f'<Relationship Id="r{{0}}" Type="{schema}/worksheet" Target="worksheets/{{0}}.xml"/>')
    names = listed('<sheet name="S{0}" r:id="r{0}"/>')
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("_rels/.rels", f"<Relationships>{book}</Relationships>")
        archive.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        archive.writestr("xl/workbook.xml", f'<workbook xmlns:r="{schema}"><sheets>{names}</sheets></workbook>')
        archive.writestr("xl/styles.xml", '<styleSheet><cellXfs><xf/><xf numFmtId="14"/></cellXfs></styleSheet>')
        for number, sheet in enumerate(sheets):
            cells = [("ABCDEF"[x], y + 1, value) for y, row in enumerate(sheet) for x, value in enumerate(row)]
            by_row = itertools.groupby([*cells, *strays], lambda cell: cell[1])
            body = "".join(f'<row r="{y}">{"".join(itertools.starmap(cell, row))}</row>' for y, row in by_row)
            archive.writestr(f"xl/worksheets/{number}.xml", f"<worksheet><sheetData>{body}</sheetData></worksheet>")
    return path


def test_a_workbook(tmp_path):
    path, header = tmp_path / "t.xlsx", ["Photo", "DOB", "Date taken", "Subject"]
    row = ["a.jpg", datetime.date(1990, 4, 3), datetime.date(2020, 3, 4)]
    (photo,) = own_photos.from_table(
        write_workbook(path, [["Notes"]], [["Title"], header, [*row, 1234567890123]])
    ).photos
    assert photo.where == "row 3"
    assert photo.row.age == 29
    assert photo.row.subject == "1234567890123"
    with pytest.raises(UserError, match="rounded"):
        own_photos.from_table(write_workbook(path, [header, [*row, 12345678901234567890]]))
    with pytest.raises(UserError, match="sheets S0, S1"):
        own_photos.from_table(write_workbook(path, [header], [header]))
    path.write_text(CLEAN)
    with pytest.raises(UserError, match="not a readable workbook"):
        own_photos.from_table(path)


@pytest.mark.parametrize(
    ("name", "ids"),
    [
        ("who", "aabb"),
        ("Name", "aabb"),
        ("id_num", "1122"),
        ("photo owner id", "1122"),
        ("kunde", "aabbccddee"),
        ("kunde", "abcde" * 40),
        ("code", "ab" * 40),
        ("k", ["c0", "c1", "c2"] * 40),
    ],
)
def test_a_column_that_could_be_the_subject_is_asked_about(tmp_path, name, ids):
    text = f"path,age,{name}\n" + "".join(f"{number}.jpg,3,{who}\n" for number, who in enumerate(ids))
    with pytest.raises(UserError, match=f"--columns='subject={name.lower()}'"):
        read(tmp_path, text)
    assert [row.subject for row in rows(tmp_path, text, subject=name.lower())] == list(ids)
    assert read(tmp_path, text, subject="").columns[name.lower()] == "group"


@pytest.mark.parametrize("stray", [("F", 5), ("Z", 1_048_576), ("XFD", 1_048_576), ("XFD", 900)])
def test_a_stray_cell_far_from_a_workbooks_table_costs_nothing(tmp_path, stray):
    """Read as a whole rectangle, the third sheet would need 550 GB."""
    far_row = [("A", 900, "c.jpg"), ("C", 900, 5)]
    sheet = [["Title"], [], ["path", "", "age"], ["a.jpg", "", 3]]
    path = write_workbook(tmp_path / "t.xlsx", sheet, strays=sorted([*far_row, (*stray, "x")], key=lambda c: c[1]))
    source = own_photos.from_table(path)
    assert [(photo.where, photo.row.age) for photo in source.photos] == [("row 4", 3), ("row 900", 5)]
    assert not source.problems


def test_codes_of_age_groups_give_way_to_dates_unless_they_are_named(tmp_path):
    text = "path,Age group,dob,date\na,1,1990-01-02,2020-03-04\n"
    assert rows(tmp_path, text)[0].age == 30
    assert rows(tmp_path, text, age="age group")[0].age == 1
    assert rows(tmp_path, text.replace("a,1,", "a,25-34,"))[0].label == (25, 34)


@pytest.mark.parametrize(
    ("other", "over", "start"),
    [("<=17", ">17", 18), ("13-17", "over 17", 18), ("17", "above 17", 18), ("5", ">17", 18), ("<18", ">18", 18),
     ("under 18", "over 18", 18), ("60-69", "more than 70", 70), ("5", "over 65", 65), ("<=17", ">=17", 17)],
)  # fmt: skip
def test_an_open_range_starts_where_the_other_labels_end(tmp_path, other, over, start):
    assert rows(tmp_path, f"path,age\na,{over}\nb,{other}\n")[0].label == (start, 122)


@pytest.mark.parametrize(
    "dates", ["1900-01-01,1985-09-14", "30/12/1899,1985-09-14", "1/1/1970,1985-09-14", "1975-03-15,2000:01:01 00:00:00"]
)
def test_a_placeholder_date_is_a_bad_row(tmp_path, dates):
    source = read(tmp_path, f"path,born,taken\na,{dates}\nb,1975-01-01,1980-01-02\n")
    assert [photo.row.age for photo in source.photos] == [5]
    assert source.problems[0].reason.startswith("a placeholder")


def test_where_years_are_written_as_1_january_1970_is_a_real_one(tmp_path):
    text = "path,born,taken\n" + "".join(f"a,{year}-01-01,2000-01-01\n" for year in range(1966, 1972))
    assert [row.age for row in rows(tmp_path, text)] == [34, 33, 32, 31, 30, 29]


def test_plain_groups_and_row_numbers_are_not_asked_about(tmp_path):
    lines = [f"{n}.jpg,3,{n},{n % 7},{n % 9}.5,{'ab'[n % 2]},indoor,{n % 6}" for n in range(30)]
    source = read(tmp_path, "\n".join(["path,age,id,race,blur,wave,set,camera_id", *lines]))
    assert list(source.columns.values()) == ["path", "age", *["group"] * 6]


def test_a_roles_own_name_wins_and_a_given_name_wins_over_that(tmp_path):
    text = "path,file,age,real_age,subject,person\na,b,1,2,c,d\n"
    assert [(row.path, row.age, row.subject) for row in rows(tmp_path, text)] == [("a", 1, "c")]
    (row,) = rows(tmp_path, text, path="file", age="real_age", subject="person")
    assert row.path == "b"
    assert row.age == 2
    assert row.subject == "d"
    with pytest.raises(UserError, match="no column 'who'"):
        read(tmp_path, text, subject="who")


@pytest.mark.parametrize(
    "box", ["x1,y1,x2,y2\na,1,10,20,40,60", "x_min,y_min,x_max,y_max\na,1,10,20,40,60", "x,y,w,h\na,1,10,20,30,40"]
)
def test_a_box(tmp_path, box):
    assert read(tmp_path, f"path,age,{box}").photos[0].box == (10, 20, 40, 60)
    assert read(tmp_path, f"path,age,{box}", x1="").photos[0].box is None


@pytest.mark.parametrize("box", ["0.1,0.1,0.5,0.5", "40,60,10,20", "1,2,,40", "nan,2,30,40", "1,2,inf,40"])
def test_a_bad_box_is_a_bad_row(tmp_path, box):
    assert read(tmp_path, f"path,age,x1,y1,x2,y2\na,1,{box}\nb,1,0,0,9,9").problems[0].reason.startswith("box is")


def test_unlabelled(tmp_path):
    assert [(row.path, row.age) for row in rows(tmp_path, "path\na.jpg\n", unlabelled=True)] == [("a.jpg", None)]


@pytest.mark.parametrize(
    ("label", "spellings"),
    [
        ((25, 34), ["25-34", "25 \u2013 34", "25 to 34 years", "Age 25-34"]),
        ((65, 122), ["65+", "65 and over", ">=65", "more than 65"]),
        ((0, 12), ["under 13", "<13", "<= 12", "12 or younger", "0-12"]),
        ((20, 29), ["20s"]),
        ((7, None), ["7", "7 years old", "7y", "7-7"]),
    ],
)
def test_ranges(label, spellings):
    assert {parse_label(spelling) for spelling in spellings} == {label}


@pytest.mark.parametrize(
    ("labels", "groups"),
    [
        (["25+", "under 13", "13-17", "25+"], ("0-12", "13-17", "25-122")),
        (["10-20", "20-30"], ()),
        (["10-19", "25"], ()),
        (["10-19"], ()),
        ([f"{2 * n}-{2 * n + 1}" for n in range(21)], ()),
    ],
)
def test_a_few_ranges_that_do_not_overlap_are_groups(tmp_path, labels, groups):
    assert read(tmp_path, "path,age\n" + "".join(f"a,{label}\n" for label in labels)).description.groups == groups


@given(
    st.dates(datetime.date(1900, 1, 1), datetime.date(2020, 1, 1)).filter(lambda d: f"{d:%m%d}" not in AWKWARD_DAYS),
    st.integers(1, 100),
    st.sampled_from(["%Y-%m-%d", "%Y:%m:%d 10:30:00", "%Y%m%d", "%d.%m.%Y", "%m/%d/%Y", "%d %b %Y", "%B %d, %Y"]),
)
def test_an_age_goes_up_on_the_birthday(born, years, form):
    birthday = born.replace(year=born.year + years)
    cells = [day.strftime(form) for day in (born, birthday - datetime.timedelta(1), birthday)]
    calendar = Calendar([*cells, datetime.date(2000, 3, 25).strftime(form)])
    assert [calendar.age(cells[0], taken) for taken in cells[1:]] == [years - 1, years]


@pytest.mark.parametrize(("dates", "reason"), [("1990,2020", "not a whole date"), ("2020-01-02,2020-01-01", "taken b")])
def test_bad_dates_are_a_bad_row(tmp_path, dates, reason):
    assert read(tmp_path, f"path,born,taken\na,{dates}").problems[0].reason.startswith(reason)


def test_spellings_of_one_person_and_of_two():
    people = [
        ["Ann", "Ann\u200b", " ANN\u00a0"],
        ["O'Neil", "O\u2019Neil", "O\u00b4Neil"],
        ["7", "007", "7.00", "7,0"],
        ["1001", "1,001", "1\u00a0001", "1.001E+03"],
        ["José", "Jose\u0301", "Jose"],
        *([name] for name in ("70", "7.1", "7.10", "かき", "がき", "Nan", "Na", "0")),
    ]
    keys = [set(map(subject_key, spellings)) for spellings in people]
    assert sum(map(len, keys)) == len(set.union(*keys)) == len(people)
    assert not any(names_nobody(spellings[0]) for spellings in people)


@given(st.text(st.characters(max_codepoint=0x24F)), st.data())
def test_an_invisible_character_makes_no_other_person(subject, data):
    at = data.draw(st.integers(0, len(subject)))
    assert subject_key(f"{subject[:at]}\u200b{subject[at:]}") == subject_key(subject)


def test_paths_differ_from_the_disk_in_case_or_unicode_form(tmp_path):
    (tmp_path / "Img").mkdir()
    for name in ("Zoe\u0308.JPG", "ab.jpg", "AB.jpg"):
        (tmp_path / "Img" / name).touch()
    if len(list((tmp_path / "Img").iterdir())) < 3:
        pytest.skip("this disk ignores letter case itself")
    source = read(tmp_path, "path,age\nimg/zo\u00eb.jpg,1\nImg/AB.jpg,1\nImg/Ab.jpg,1\n")
    assert [photo.file.name for photo in source.photos] == ["Zoe\u0308.JPG", "AB.jpg"]
    assert source.problems[0].reason.startswith("the path fits several files")


@pytest.mark.parametrize(
    "name",
    [
        "clean.csv",
        "other_names.csv",
        "windows_1252.csv",
        "utf_16.txt",
        "set_column.csv",
        "fold_column.csv",
        "dates.csv",
    ],
)
def test_one_table_as_people_bring_it(real_data, name):
    source = own_photos.from_table(real_data / "tables" / name)
    found = [photo.row for photo in source.photos]
    assert [row.age for row in found] == [int(photo.file.stem[-2:]) for photo in source.photos]
    assert len(found) == 18
    assert len({row.person for row in found}) == 6
    assert sum(row.part == "test" for row in found) == (3 if name == "set_column.csv" else 0)
    assert {row.fold for row in found} == ({1, 2, 3} if name == "fold_column.csv" else {None})
    assert source.description.protocol == ("official" if "column" in name else "holdout")


def test_the_ambiguous_tables(real_data):
    folder = real_data / "ambiguous_tables"
    photos = own_photos.from_table(folder / "group_codes_and_dates.csv").photos
    assert [photo.row.age for photo in photos] == [int(photo.file.stem[-2:]) for photo in photos]
    assert own_photos.from_table(folder / "over_17.csv").description.groups == ("0-17", "18-122")
    (problem,) = own_photos.from_table(folder / "placeholder_birth.csv").problems
    assert problem.reason.startswith("a placeholder for an unknown date (born 1900-01-01")
    with pytest.raises(UserError, match="--columns='subject=code'"):
        own_photos.from_table(folder / "code_column.csv")


def test_that_table_with_ranges_or_spoilt_ids(real_data):
    assert own_photos.from_table(real_data / "tables/ranges.csv").description.groups == ("0-12", "18-24", "25-122")
    for name, message in (("one_person_two_spellings", "3 subjects on two sides"), ("rounded_ids", "rounded")):
        with pytest.raises(UserError, match=message):
            own_photos.from_table(real_data / f"tables/{name}.csv")
