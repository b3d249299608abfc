import collections
import os
import unicodedata

import numpy as np
import pytest
import scipy.io
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import save_face

from faceage_jax.commands import flags
from faceage_jax.data_prep import folders, own_photos, public_sets
from faceage_jax.data_prep.prepare import OWN_READERS, prepare
from faceage_jax.errors import UserError


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("fgnet", "001A02.JPG"),
        ("morph2", "morph_2008_nonCommercial.csv"),
        ("adience", "fold_0_data.txt"),
        ("cacd", "celebrity2000_meta.mat"),
        ("utkface", ".jpg.chip.jpg"),
        ("fairface", "fairface_label_train.csv"),
        ("agedb", "_35_f.jpg"),
    ],
)
def test_the_wrong_folder_names_what_was_expected(tmp_path, kind, expected):
    save_face(tmp_path / "holiday.jpg")
    for folder in (tmp_path, tmp_path / "missing"):
        with pytest.raises(UserError, match=expected):
            public_sets.read(kind, folder)


def test_fgnet(real_data):
    source = public_sets.read("fgnet", real_data / "FGNET")
    assert len(source.photos) == 1002
    assert len({photo.row.person for photo in source.photos}) == 82
    assert source.photos[0].row.age == 2
    assert source.photos[0].row.subject == "001"
    assert all(photo.landmarks is not None for photo in source.photos)


@pytest.mark.parametrize("release", ["", "older_release"])
def test_adience(real_data, tmp_path, release):
    for table in (real_data / "adience" / release).glob("fold_*"):
        os.symlink(table, tmp_path / table.name)
    first = save_face(tmp_path / "aligned/30601258@N03/landmark_aligned_face.2.10424815813_e94629b1ec_o.jpg")
    photos = public_sets.read("adience", tmp_path).photos
    assert len({photo.file for photo in photos}) == len(photos)
    assert [photo.row.label for photo in photos if photo.file == first] == [(25, 32)]
    if not release:
        counts = collections.Counter(photo.row.fold for photo in photos)
        assert [counts[fold] for fold in range(5)] == [4377, 3092, 3285, 2963, 3676]


def test_adiences_other_download_is_read_unless_the_aligned_one_is_there(tmp_path):
    for fold in range(5):
        text = f"user_id\toriginal_image\tface_id\tage\nu\tp.jpg\t{fold}\t(4, 6)\n"
        (tmp_path / f"fold_{fold}_data.txt").write_text(text)
    for path in ("faces/u/coarse_tilt_aligned_face.0.p.jpg", "aligned/u/landmark_aligned_face.0.p.jpg"):
        file = save_face(tmp_path / path)
        photo = public_sets.read("adience", tmp_path).photos[0]
        assert photo.file == file
        assert photo.row.path == path
        assert photo.row.label == (4, 6)


def test_cacds_metadata_cut_short_is_named(tmp_path):
    scipy.io.savemat(mat := tmp_path / "celebrity2000_meta.mat", {"other": np.arange(99)}, do_compression=True)
    save_face(tmp_path / "a.jpg")
    whole = mat.read_bytes()
    for length in range(len(whole) + 1):
        mat.write_bytes(whole[:length])
        with pytest.raises(UserError, match="Download it again"):
            public_sets.read("cacd", tmp_path)


def test_cacd(real_data, tmp_path):
    os.symlink(real_data / "cacd/celebrity2000_meta.mat", tmp_path / "celebrity2000_meta.mat")
    save_face(tmp_path / "CACD2000/any.jpg")
    counts = collections.Counter(photo.row.part for photo in public_sets.read("cacd", tmp_path).photos)
    assert counts == {"train": 145_275, "val": 7_600, "test": 10_571}


def test_cacd_finds_accented_names_as_macos_stores_them(tmp_path):
    names = ["53_Å_0001.jpg", "20_B_0001.jpg"]
    table = {"name": np.array(names, object), "age": [53, 20], "identity": [1, 2], "rank": [3, 6]}
    scipy.io.savemat(tmp_path / "celebrity2000_meta.mat", {"celebrityImageData": table})
    files = [save_face(tmp_path / "CACD2000" / unicodedata.normalize("NFD", name)) for name in names]
    assert [(p.file, p.row.part) for p in public_sets.read("cacd", tmp_path).photos] == [
        (files[0], "test"),
        (files[1], "train"),
    ]


def test_morph2(tmp_path):
    (tmp_path / "morph_2008_nonCommercial.csv").write_text(
        "id_num,picture_num,dob,doa,race,gender,facial_hair,age,age_diff,glasses,photo\n"
        "13,0,01/01/1980,01/01/1999,B,M,0,19,NULL,0,Album2/00013_00M19.JPG\n"
        "14,0,01/01/1980,01/01/1999,W,F,0,NULL,NULL,0,Album2/00014_00F19.JPG\n"
    )
    file = save_face(tmp_path / "renamed/00013_00M19.jpg")
    source = public_sets.read("morph2", tmp_path)
    (photo,) = source.photos
    assert photo.file == file
    assert photo.row.age == 19
    assert photo.row.subject == "13"
    assert photo.row.groups == {"gender": "M", "race": "B"}
    assert [problem.where for problem in source.problems] == ["row 3"]


def test_utkface_does_not_guess_a_missing_field(tmp_path):
    for name in ("25_1_2_20170116174525125.jpg.chip.jpg", "39_1_20170116174525125.jpg.chip.jpg", "cover.jpg"):
        save_face(tmp_path / name)
    source = public_sets.read("utkface", tmp_path)
    assert [(photo.row.age, *photo.row.groups.values()) for photo in source.photos] == [
        (25, "female", "asian"),
        (39, "unknown", "unknown"),
    ]
    assert [problem.path for problem in source.problems] == ["cover.jpg"]


def test_all_of_utkface_is_accounted_for(real_data):
    source = public_sets.read("utkface", real_data / "UTKFace")
    assert len(source.photos) == 23_708
    assert source.problems == []
    assert sum("unknown" in photo.row.groups.values() for photo in source.photos) == 3


def test_the_command_offers_every_kind():
    assert (*OWN_READERS, *public_sets.READERS) == flags.KINDS


def test_fairface(real_data, tmp_path):
    header, *lines = (real_data / "labels/fairface_label_train.csv").read_text().splitlines()
    (tmp_path / "fairface_label_train.csv").write_text("\n".join([header, *lines]))
    for number, line in enumerate(lines):
        save_face(tmp_path / "fairface-img-margin025-trainval" / line.partition(",")[0], number=number)
    assert public_sets.read("fairface", tmp_path).description.protocol == "holdout"

    (tmp_path / "fairface_label_val.csv").write_text(f"{header}\nval/1.jpg,more than 70,Male,Black,True")
    save_face(tmp_path / "fairface-img-margin025-trainval/val/1.jpg", number=999)
    source = public_sets.read("fairface", tmp_path)
    assert source.description.protocol == "official"
    assert len(source.description.groups) == 9
    assert source.photos[0].row.label == (50, 59)
    assert source.photos[-1].row.label == (70, 122)
    summary = prepare("fairface", tmp_path, align="none", data_dir=tmp_path / "data").summary
    assert summary["parts"] == {"test": 1, "train": len(lines)}


def test_agedb(real_data, tmp_path):
    for name in (real_data / "labels/agedb_names.txt").read_text().splitlines():
        (tmp_path / name).touch()
    source = public_sets.read("agedb", tmp_path)
    assert len(source.photos) == 16_488
    assert len({photo.row.person for photo in source.photos}) == 567
    row = next(photo.row for photo in source.photos if photo.file.name.startswith("4509_"))
    assert row.subject == "CarlosSantana"
    assert row.age == 48
    assert row.groups == {"gender": "m"}


def in_folders(root, *paths, **options):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    return folders.read(root, **options)


def test_a_folder_for_each_age_or_range(tmp_path):
    paths = ["007/a.jpg", "25_34/a.jpg", "age_65+/a.jpg", "under_13/a.jpg", "misc/a.jpg", "a.jpg", "lost+found/a.jpg"]
    source = in_folders(tmp_path, *paths)
    assert [photo.row.label for photo in source.photos] == [(7, 7), (25, 34), (65, 122), (0, 12)]
    assert [problem.path for problem in source.problems] == ["a.jpg", "misc/a.jpg"]
    assert [photo.row.age for photo in folders.read(tmp_path, unlabelled=True).photos] == [None] * 6


@pytest.mark.parametrize("names", ["0 1 2 3", "001 002 005", "1 2 4", "012 047", " ".join(map(str, range(1, 83)))])
def test_numbered_folders_are_ages_only_if_the_user_says_so(tmp_path, names):
    with pytest.raises(UserError, match="--columns=age=folder1"):
        in_folders(tmp_path, *(f"{name}/a.jpg" for name in names.split()))
    photos = folders.read(tmp_path, {"age": "folder1"}).photos
    assert {photo.row.age for photo in photos} == set(map(int, names.split()))


@pytest.mark.parametrize("names", ["20 21 22", "1 8 34", "0-2 3 4"])
def test_folders_that_do_not_look_counted_are_ages(tmp_path, names):
    assert len(in_folders(tmp_path, *(f"{name}/a.jpg" for name in names.split())).photos) == 3


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.text("a1[]*?{}%d !#$&()+^~-", min_size=1, max_size=5).filter(lambda text: text != "1"))
@example("[1]")
def test_no_path_is_used_as_a_pattern(tmp_path_factory, odd):
    root = tmp_path_factory.mktemp("odd")
    for middle, age in (("1", 20), (odd, 30)):  # The first is what a pattern might match.
        folder, name = root / f"x{middle}x", f"{age}_0_0_20170116{middle}.jpg"
        in_folders(folder, f"{age}/{name}", unlabelled=True)
        (folder / f"t{middle}.csv").write_text(f"path,age\n{age}/{name.upper()},{age}\n")
    for source in (
        folders.read(folder),
        public_sets.read("utkface", folder),
        own_photos.from_table(folder / f"t{odd}.csv"),
    ):
        assert [(photo.file, photo.row.age) for photo in source.photos] == [(folder / "30" / name, 30)]


def test_further_levels_of_folders_are_a_split_or_asked_about(tmp_path):
    with pytest.raises(UserError, match=r"such as 'bo'.*--columns='subject=folder3'"):
        in_folders(tmp_path, "train/20/ann/a.jpg", "train/30/ann/a.jpg", "test/20/bo/a.jpg")
    rows = [photo.row for photo in folders.read(tmp_path, {"subject": "folder3"}).photos]
    assert [(r.part, r.age, r.subject) for r in rows] == [
        ("test", 20, "bo"),
        ("train", 20, "ann"),
        ("train", 30, "ann"),
    ]


@pytest.mark.parametrize(("path", "message"), [("001/25/a.jpg", "could each be the age"), ("a.jpg", "--unlabelled")])
def test_folders_that_give_no_clear_age(tmp_path, path, message):
    with pytest.raises(UserError, match=message):
        in_folders(tmp_path, path)
