import json
import logging
import os
import re
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
from etils import epath
from PIL import Image
from support import save_face, snapshot, write_photo_table

from faceage_jax.data import shards, storage
from faceage_jax.data_prep import prepare as library
from faceage_jax.data_prep import store
from faceage_jax.errors import UserError
from faceage_jax.faces.align import Alignment
from faceage_jax.faces.decode import read_photo
from faceage_jax.faces.detect import Detector
from faceage_jax.faces.quality import NOT_HUMAN


@pytest.fixture
def prepare(faceage, tmp_path):
    return lambda table, *flags: faceage("prepare", "csv", table, "--align=none", f"--data_dir={tmp_path}/data", *flags)


def opened(tmp_path, name="photos"):
    return storage.open_dataset(name, epath.Path(tmp_path / "data"))


def append(table, *lines):
    table.write_text(table.read_text() + "".join(f"{line}\n" for line in lines))


def test_each_row_keeps_its_own_face_across_shards(prepare, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "FACES_PER_SHARD", 5)
    table = write_photo_table(tmp_path)
    (tmp_path / "img/7.jpg").write_text("broken")
    assert prepare(table)[0] == 0
    data = opened(tmp_path)
    faces = shards.FaceSource(data.shards)
    assert len(data.rows) == 35
    for index, row in enumerate(data.rows):
        expected = Alignment().cut(read_photo(tmp_path / row.path), None)
        assert np.abs(faces[index].astype(int) - expected).mean() < 1.5


def test_a_few_bad_rows_are_listed_and_summed_up(prepare, tmp_path):
    table = write_photo_table(tmp_path, people=30)
    (tmp_path / "text.jpg").write_text("hello")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "img/0.jpg").read_bytes()[:900])
    append(table, "gone.jpg,3,x", "text.jpg,3,x", "cut.jpg,3,x", "img/0.jpg,old,x")
    status, out, err = prepare(table)
    assert status == 0
    for line in (
        "row 92: gone.jpg: missing",
        "row 93: text.jpg: not a JPEG",
        "row 94: cut.jpg: truncated",
        "row 95",
    ):
        assert line in err
    assert "kept           90" in out
    assert "dropped        4" in out


@pytest.mark.parametrize(("column", "sides"), [("split", ("train", "test")), ("fold", ("1", "2"))])
def test_dropped_rows_of_a_given_test_part_are_counted_and_listed(prepare, tmp_path, column, sides):
    lines = [
        f"{save_face(tmp_path / f'{number}.jpg', number=number).name},30,{sides[number % 2]}" for number in range(4)
    ]
    (tmp_path / "text.jpg").write_text("hello")
    lines += [f"0.jpg,old,{sides[1]}", f"gone.jpg,3,{sides[1]}", f"text.jpg,3,{sides[1]}", f"other.jpg,3,{sides[0]}"]
    (table := tmp_path / "photos.csv").write_text("\n".join([f"path,age,{column}", *lines]))
    expected = {"0.jpg", "gone.jpg", "text.jpg"} | ({"other.jpg"} if column == "fold" else set())
    for _ in ("new", "unchanged"):
        _, out, _ = prepare(table, "--max_bad_percent=50")
        (line,) = [line for line in out.splitlines() if "in test part" in line]
        assert f" {len(expected)} of the dropped photos" in line
        assert set(re.findall(r"\w+\.jpg", line)) == expected
    assert (
        set(json.loads((tmp_path / "data/photos/dataset.json").read_text())["summary"]["left_out_of_test"]) == expected
    )


@pytest.mark.parametrize("bad", ["gone.jpg", "photos.csv"])
def test_too_many_bad_rows_store_nothing(prepare, tmp_path, bad):
    table = write_photo_table(tmp_path)
    append(table, *[f"{bad},3,x"] * 4)
    status, _, err = prepare(table)
    assert status == 2
    assert "4 of 40 photos are unusable" in err
    assert not snapshot(tmp_path / "data")
    assert prepare(table, "--max_bad_percent=10")[0] == 0


def test_an_unchanged_source_is_left_alone_and_a_changed_one_is_not(prepare, tmp_path):
    table = write_photo_table(tmp_path)
    prepare(table)
    before, first = snapshot(tmp_path / "data"), opened(tmp_path)
    assert prepare(table)[0] == 0
    assert snapshot(tmp_path / "data") == before
    save_face(tmp_path / "img/3.jpg", number=999)
    prepare(table)
    assert opened(tmp_path).fingerprint != first.fingerprint


@pytest.mark.parametrize("faces_change", [False, True])
def test_a_new_preparation_version_cuts_the_faces_again(prepare, tmp_path, monkeypatch, faces_change):
    table = write_photo_table(tmp_path, people=1)
    prepare(table)
    first = opened(tmp_path)
    monkeypatch.setattr(store, "_PREPARATION", 0)
    if faces_change:
        monkeypatch.setattr(shards, "encode", lambda face, encode=shards.encode: encode(face // 2))
    prepare(table)
    assert opened(tmp_path).shards != first.shards
    assert (opened(tmp_path).fingerprint != first.fingerprint) == faces_change


def test_shards_stay_while_a_data_set_is_open(prepare, tmp_path):
    table = write_photo_table(tmp_path)
    prepare(table)
    old = opened(tmp_path).shards
    readers = [opened(tmp_path) for _ in range(2)]
    save_face(tmp_path / "img/3.jpg", number=999)
    while readers:
        assert prepare(table)[0] == 0
        assert shards.FaceSource(old)[35].shape == (256, 256, 3)
        readers.pop()
    prepare(table)
    assert list(old.parent.glob("shards-*")) == [opened(tmp_path).shards]


@pytest.mark.parametrize("odd", ["a[1]", "a?", "a*", "a**", "a[0:2]", "a@2", "a#1", "a%31", "a 1", "a{1}"])
def test_no_name_is_read_as_a_pattern(tmp_path, odd):
    table = write_photo_table(tmp_path, people=1)
    places = [(folder, name) for folder in ("a1", f"{odd},", odd) for name in ("a1", odd)]
    for folder, name in places:
        library.prepare("csv", table, name=name, data_dir=tmp_path / folder, align="none")
    for folder, name in places:
        assert shards.FaceSource(storage.open_dataset(name, epath.Path(tmp_path / folder)).shards)[2].any()
    with pytest.raises(UserError, match=re.escape(f"(there: {', '.join(sorted(['a1', odd, 'demo']))})")):
        storage.open_dataset("typo", epath.Path(tmp_path / odd))


def cut(content):
    return content[: len(content) // 2]


def with_json(**changes):
    return lambda content: json.dumps(json.loads(content) | changes).encode()


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        *((name, cut) for name in ("dataset.json", "index.json", "dataset_info.json", "*array_record*")),
        *((name, lambda _, text=text: text) for name in ("dataset.json", "index.json") for text in (b"[]", b"{}")),
        *(("dataset.json", with_json(**{key: ".."})) for key in ("description", "shards", "summary", "format_version")),
        ("index.json", lambda content: content.replace(b"5.0", b"6.0")),
        ("index.json", None),
    ],
)
def test_damage_is_named_and_prepare_mends_it(prepare, tmp_path, pattern, damage):
    table = write_photo_table(tmp_path, people=2)
    prepare(table)
    fingerprint = opened(tmp_path).fingerprint
    (file,) = (tmp_path / "data").rglob(pattern)
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    shards._open.cache_clear()  # As in a later process.
    with pytest.raises(UserError, match=r"(?s)is damaged.*faceage prepare"):
        shards.FaceSource(opened(tmp_path).shards)[5]
    assert prepare(table)[0] == 0
    assert shards.FaceSource(opened(tmp_path).shards)[5].any()
    assert opened(tmp_path).fingerprint == fingerprint


def test_another_programs_dataset_json_is_not_overwritten(prepare, tmp_path):
    (tmp_path / "data/photos").mkdir(parents=True)
    (tmp_path / "data/photos/dataset.json").write_text("[1]")
    assert "not a file of faceage-jax" in prepare(write_photo_table(tmp_path, people=1))[2]


def test_a_version_1_set_of_age_groups_opens_in_years_and_keeps_its_fingerprint(tmp_path):
    for fold, group in enumerate(["(0, 2)", "(25, 32)", "(60, 100)", "(0, 2)", "(4, 6)"]):
        save_face(tmp_path / f"aligned/u/landmark_aligned_face.{fold}.a.jpg", number=fold)
        (tmp_path / f"fold_{fold}_data.txt").write_text(
            f"user_id\toriginal_image\tface_id\tage\nu\ta.jpg\t{fold}\t{group}"
        )

    def prepared():
        library.prepare("adience", tmp_path, align="none", data_dir=tmp_path / "data")
        return opened(tmp_path, "adience")

    new = prepared()
    path, index = new.shards.parent / "dataset.json", new.shards / "index.json"
    manifest, rows = json.loads(path.read_text()), json.loads(index.read_text())
    groups = manifest["description"].pop("groups")
    manifest["description"]["scale"] = {"first": 0, "last": 7, "groups": groups}
    del manifest["description"]["public"], manifest["checksums"]
    for row in rows:
        row["age"] = float(groups.index(f"{row['age']:g}-{row.pop('age_to'):g}"))
    path.write_text(json.dumps(manifest | {"format_version": 1, "fingerprint": "old", "source_fingerprint": "old"}))
    index.write_text(json.dumps(rows))

    old = opened(tmp_path, "adience")
    assert old.rows == new.rows
    assert old.description == new.description
    assert old.fingerprint == "old"
    assert prepared().fingerprint == "old"
    save_face(tmp_path / "aligned/u/landmark_aligned_face.0.a.jpg", number=9)
    assert prepared().fingerprint != "old"


def test_many_bad_rows_of_one_kind_take_a_few_lines(prepare, tmp_path):
    table = write_photo_table(tmp_path, people=1)
    append(table, *(f"gone{number}.jpg,3,x" for number in range(500)), "img/0.jpg,old,x")
    _, _, err = prepare(table)
    assert "missing file: 500" in err
    assert "row 505" in err
    assert len(err.splitlines()) == 8


def test_a_stricter_limit_holds_for_an_unchanged_source(prepare, tmp_path):
    table = write_photo_table(tmp_path)
    (tmp_path / "img/7.jpg").write_text("broken")
    assert [prepare(table, f"--max_bad_percent={limit}")[0] for limit in (5, 0, 5)] == [0, 2, 0]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf_8(faceage, tmp_path):
    name = os.fsdecode(b"Ren\xe9")
    save_face(tmp_path / f"photos/30/{name}/{name}.jpg")
    (tmp_path / f"photos/30/{name}/{name}2.jpg").touch()
    flags = "--align=none", f"--data_dir={tmp_path}/data", "--columns=subject=folder2", "--max_bad_percent=50"
    status, _, err = faceage("prepare", "folders", tmp_path / "photos", *flags)
    assert status == 0, err
    assert r"Ren\xe92.jpg" in err
    assert [(row.path, row.subject) for row in opened(tmp_path).rows] == [(f"30/{name}/{name}.jpg", r"Ren\xe9")]


def test_columns_on_the_command_line(prepare, tmp_path):
    table = write_photo_table(tmp_path, people=2)
    table.write_text(table.read_text().replace("path,age,subject", 'Bild,"Alter, Jahre",who'))
    _, out, _ = prepare(table, "--columns=path=bild,age=Alter, Jahre", "--columns=subject=who")
    assert "alter, jahre: age" in out
    assert "people         2" in out
    assert "Give each role once" in prepare(table, "--columns=bild")[2]


def test_the_function_is_quiet_and_leaves_the_process_as_it_was(tmp_path, capfd, monkeypatch, request):
    table = write_photo_table(tmp_path, people=1)
    logger = logging.getLogger("faceage_jax")
    request.addfinalizer(lambda level=logger.level: logger.setLevel(level))
    logger.setLevel(logging.NOTSET)
    monkeypatch.setattr(logging.root, "handlers", [])
    threads = cv2.getNumThreads()
    done = library.prepare("csv", table, data_dir=tmp_path / "data", align="none", unlabelled=True)
    assert done.name == "photos"
    assert str(done.folder) == f"{tmp_path}/data/photos"
    assert done.summary["kept"] == 3
    assert cv2.getNumThreads() == threads
    assert logging.root.handlers == []
    assert capfd.readouterr() == ("", "")
    assert np.isnan(opened(tmp_path).labels).all()
    assert not opened(tmp_path).description.public


@pytest.mark.parametrize(
    "wrong",
    [
        {"kind": "table"},
        {"align": "yes"},
        {"max_bad_percent": float("nan")},
        {"columns": "path=file"},
        {"columns": {"who": "name"}},
        {"kind": "fgnet", "unlabelled": True},
        {"name": "demo"},
    ],
)
def test_the_function_checks_its_arguments(tmp_path, wrong):
    with pytest.raises(UserError):
        library.prepare(**{"kind": "csv", "source": write_photo_table(tmp_path, people=1), "align": "none"} | wrong)


def test_help_imports_no_numpy():
    code = "import sys; from faceage_jax import cli; cli.flags.build_parser(); sys.exit('numpy' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", code]) == 0


def test_an_interrupted_prepare_leaves_what_was_there(prepare, tmp_path, monkeypatch):
    table = write_photo_table(tmp_path)
    prepare(table)
    before = snapshot(tmp_path / "data")
    save_face(tmp_path / "img/3.jpg", number=999)

    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(shards, "encode", interrupt)
    for name in ("photos", "new"):
        with pytest.raises(KeyboardInterrupt):
            prepare(table, f"--name={name}")
    assert snapshot(tmp_path / "data") == before
    with pytest.raises(UserError, match="No data set named 'new'"):
        opened(tmp_path, "new")


def test_names_paths_and_row_order_do_not_reach_the_data(prepare, tmp_path):
    table = write_photo_table(tmp_path)
    header, *rows = table.read_text().replace("img/", "other\\").splitlines()
    shutil.copytree(tmp_path / "img", tmp_path / "moved/other")
    (tmp_path / "moved/copy.csv").write_text("\n".join([header, *reversed(rows)]))
    prepare(table)
    prepare(tmp_path / "moved/copy.csv")
    one, other = opened(tmp_path), opened(tmp_path, "copy")
    assert one.fingerprint == other.fingerprint
    assert [row.digest for row in one.rows] == [row.digest for row in other.rows]


def test_shards_of_a_newer_format_ask_for_an_upgrade(prepare, tmp_path):
    prepare(write_photo_table(tmp_path))
    manifest = tmp_path / "data/photos/dataset.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        opened(tmp_path)


def test_own_photos_need_one_clear_face(prepare, tmp_path, real_data):
    face = read_photo(real_data / "FGNET/images/001A22.JPG")
    Image.fromarray(face).save(tmp_path / "one.jpg")
    Image.fromarray(np.hstack([face, face])).save(tmp_path / "two.jpg")
    Image.new("RGB", (300, 200), "blue").save(tmp_path / "none.jpg")
    (tmp_path / "photos.csv").write_text("path,age\none.jpg,22\ntwo.jpg,22\nnone.jpg,22\n")
    _, _, err = prepare(tmp_path / "photos.csv", "--align=auto", "--max_bad_percent=70")
    assert "row 3: two.jpg: ambiguous" in err
    assert "row 4: none.jpg: no face found" in err
    assert [row.path for row in opened(tmp_path).rows] == ["one.jpg"]
    assert prepare(tmp_path / "photos.csv", "--align=auto")[0] == 2


def test_animals_are_left_out_of_own_photos_but_not_of_a_public_set(tmp_path, real_data):
    photos = [*sorted((real_data / "animals").iterdir())[:4], real_data / "FGNET/images/001A22.JPG"]
    (tmp_path / "photos").mkdir()
    copies = [shutil.copy(photo, tmp_path / f"photos/{number}_Ann_30_f.jpg") for number, photo in enumerate(photos)]
    own = library.prepare(
        "folders", tmp_path / "photos", data_dir=tmp_path, name="own", unlabelled=True, max_bad_percent=90
    )
    skipped = [copy.name for copy in copies if not any(face.human for face in Detector().all_faces(read_photo(copy)))]
    assert len(skipped) >= 3
    assert sorted((path, reason) for _, path, reason in own.summary["left_out"]) == [
        (name, NOT_HUMAN) for name in skipped
    ]
    assert library.prepare("agedb", tmp_path / "photos", data_dir=tmp_path).summary["kept"] == 5


def test_a_public_set_keeps_a_picture_without_a_face(tmp_path, real_data):
    Image.new("RGB", (300, 200), "blue").save(tmp_path / "0_Ann_30_f.jpg")
    library.prepare("agedb", tmp_path, data_dir=tmp_path / "data")
    assert [row.face_found for row in opened(tmp_path, "agedb").rows] == [False]


@pytest.mark.parametrize("align", ["auto", "none"])
def test_the_box_picks_the_face(prepare, tmp_path, real_data, align):
    photo = Image.new("RGB", (1000, 500), "grey")
    photo.paste(Image.open(real_data / "FGNET/images/001A22.JPG").convert("L").resize((400, 500)), (0, 0))
    photo.paste(Image.open(real_data / "FGNET/images/001A02.JPG").convert("RGB").resize((120, 150)), (410, 200))
    photo.save(tmp_path / "both.png")
    boxes = {22: (0, 0, 400, 500), 2: (410, 200, 530, 350), 50: (540, 100, 900, 400), 60: (2000, 0, 2100, 100)}
    lines = [f"both.png,{age},{','.join(map(str, box))}" for age, box in boxes.items()]
    (tmp_path / "photos.csv").write_text("\n".join(["path,age,x1,y1,x2,y2", *lines]))
    _, out, err = prepare(tmp_path / "photos.csv", f"--align={align}", "--max_bad_percent=50")
    assert ("row 4: both.png: no face found in the box" in err) == (align == "auto")
    assert "row 5: both.png: box does not fit" in err
    assert "duplicates     0" in out

    data = opened(tmp_path)
    faces = {row.age: shards.FaceSource(data.shards)[index] for index, row in enumerate(data.rows)}
    for age in (22, 2):
        photo.crop(boxes[age]).save(tmp_path / "alone.png")
        (tmp_path / "alone.csv").write_text("path,age\nalone.png,1")
        prepare(tmp_path / "alone.csv", f"--align={align}")
        alone = shards.FaceSource(opened(tmp_path, "alone").shards)[0]
        assert np.abs(faces[age].astype(int) - alone)[80:200, 80:180].mean() < 12
