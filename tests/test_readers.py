import collections
import os
import unicodedata

import numpy as np
import pytest
import scipy.io
from support import save_face

from faceage_jax.commands.prepare import READERS
from faceage_jax.data_prep import adience, cacd, fgnet, morph2, utkface
from faceage_jax.errors import UserError


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("fgnet", "001A02.JPG"),
        ("morph2", "morph_2008_nonCommercial.csv"),
        ("adience", "fold_0_data.txt"),
        ("cacd", "celebrity2000_meta.mat"),
        ("utkface", ".jpg.chip.jpg"),
    ],
)
def test_the_wrong_folder_names_what_was_expected(tmp_path, kind, expected):
    save_face(tmp_path / "holiday.jpg")
    for folder in (tmp_path, tmp_path / "missing"):
        with pytest.raises(UserError, match=expected):
            READERS[kind](folder)


def test_fgnet(real_data):
    source = fgnet.read(real_data / "FGNET")
    assert (len(source.photos), len({photo.row.person for photo in source.photos})) == (1002, 82)
    assert (source.photos[0].row.age, source.photos[0].row.subject) == (2, "001")
    assert all(photo.landmarks is not None for photo in source.photos)


@pytest.mark.parametrize("release", ["", "older_release"])
def test_adience(real_data, tmp_path, release):
    for table in (real_data / "adience" / release).glob("fold_*"):
        os.symlink(table, tmp_path / table.name)
    first = save_face(tmp_path / "aligned/30601258@N03/landmark_aligned_face.2.10424815813_e94629b1ec_o.jpg")
    photos = adience.read(tmp_path).photos
    assert len({photo.file for photo in photos}) == len(photos)
    assert [adience.GROUPS[int(photo.row.age)] for photo in photos if photo.file == first] == ["25-32"]
    if not release:
        counts = collections.Counter(photo.row.fold for photo in photos)
        assert [counts[fold] for fold in range(5)] == [4377, 3092, 3285, 2963, 3676]


def test_cacd(real_data, tmp_path):
    os.symlink(real_data / "cacd/celebrity2000_meta.mat", tmp_path / "celebrity2000_meta.mat")
    save_face(tmp_path / "CACD2000/any.jpg")
    counts = collections.Counter(photo.row.part for photo in cacd.read(tmp_path).photos)
    assert counts == {"train": 145_275, "val": 7_600, "test": 10_571}


def test_cacd_finds_accented_names_as_macos_stores_them(tmp_path):
    names = ["53_Å_0001.jpg", "20_B_0001.jpg"]
    table = {"name": np.array(names, object), "age": [53, 20], "identity": [1, 2], "rank": [3, 6]}
    scipy.io.savemat(tmp_path / "celebrity2000_meta.mat", {"celebrityImageData": table})
    files = [save_face(tmp_path / "CACD2000" / unicodedata.normalize("NFD", name)) for name in names]
    assert [(p.file, p.row.part) for p in cacd.read(tmp_path).photos] == [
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
    source = morph2.read(tmp_path)
    (photo,) = source.photos
    assert (photo.file, photo.row.age, photo.row.subject) == (file, 19, "13")
    assert photo.row.groups == {"gender": "M", "race": "B"}
    assert [problem.where for problem in source.problems] == ["row 3"]


def test_utkface_does_not_guess_a_missing_field(tmp_path):
    for name in ("25_1_2_20170116174525125.jpg.chip.jpg", "39_1_20170116174525125.jpg.chip.jpg", "cover.jpg"):
        save_face(tmp_path / name)
    source = utkface.read(tmp_path)
    assert [(photo.row.age, *photo.row.groups.values()) for photo in source.photos] == [
        (25, "female", "asian"),
        (39, "unknown", "unknown"),
    ]
    assert [problem.path for problem in source.problems] == ["cover.jpg"]


def test_the_utkface_sample_is_accounted_for(real_data, faceage, tmp_path):
    _, out, _ = faceage("prepare", "utkface", real_data / "UTKFace", "--align=none", f"--data_dir={tmp_path}")
    for fact in ("kept           10,377", "161 groups", "89 of the groups", "8 malformed names", "3 of them"):
        assert fact in out
