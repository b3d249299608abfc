import dataclasses
import json
import types

import numpy as np
import pytest
from etils import epath
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from faceage_jax.data import shards, storage
from faceage_jax.data.dataset import Damaged
from faceage_jax.data.leakage import near_copies
from faceage_jax.data.leakage.perceptual_hash import FACE
from faceage_jax.data_prep import own_photos, store
from faceage_jax.data_prep.prepare import prepare
from faceage_jax.faces import neighbours
from faceage_jax.faces.align import TEMPLATE, Alignment, model_input
from faceage_jax.faces.box import Box
from faceage_jax.faces.crops import FaceCropper
from faceage_jax.faces.decode import Decoded, read_photo
from faceage_jax.stored import model_info

HIDING = Alignment(hide_neighbours=True)
WHITE = np.full((256, 256, 3), 255, np.uint8)
OWN, BESIDE = Box(101, 97, 155, 167), Box(146, 97, 200, 167)  # In the wide view, where a pixel is 3 of the crop's.


def hidden(*boxes, alignment=HIDING):
    yunet = types.SimpleNamespace(in_picture=lambda _: [types.SimpleNamespace(box=box) for box in boxes])
    return neighbours.hidden(yunet, WHITE, np.array(TEMPLATE), WHITE, alignment)


@given(st.floats(115, 141), st.floats(112, 152), st.floats(5, 200), st.booleans())
def test_a_detection_in_or_around_the_face_changes_nothing(x, y, side, face_is_detected):
    false = Box.from_xywh(x - side / 2, y - side / 2, side, side)
    np.testing.assert_array_equal(hidden(*[OWN] * face_is_detected, false), WHITE)


@given(st.floats(0, 256), st.floats(0, 256), st.floats(5, 200))
def test_no_detection_hides_the_eyes_the_nose_or_the_mouth(x, y, side):
    assert hidden(OWN, Box.from_xywh(x - side / 2, y - side / 2, side, side))[100:205, 80:175].min() == 255


def test_a_neighbour_is_black_at_any_zoom():
    stored, closer = hidden(OWN, BESIDE), HIDING.zoomed(1.3)
    assert stored[60:220, 216:].max() == 0
    assert stored[:, :128].min() == 255
    trained_on = model_input(stored[HIDING.window(closer)], 112).astype(int)
    assert np.abs(trained_on - model_input(hidden(OWN, BESIDE, alignment=closer), 112)).mean() < 0.5


def test_a_stored_model_hides_nobody():
    assert not model_info.load(model_info.RETIRED / "builtin-1").alignment.hide_neighbours


@pytest.fixture
def table(tmp_path, real_data):
    """A table with one face, and with the same face beside a smaller one."""
    alone, other = (Image.open(real_data / f"FGNET/images/{name}.JPG").convert("RGB") for name in ("001A22", "001A02"))
    photo = Image.new("RGB", (600, 500), "grey")
    photo.paste(alone.resize((400, 500)))
    photo.save(tmp_path / "alone.png")
    photo.paste(other.resize((160, 200)), (290, 180))
    photo.save(tmp_path / "pair.png")
    (tmp_path / "photos.csv").write_text("path,age\nalone.png,22\npair.png,22\n")
    return tmp_path / "photos.csv"


def prepared(table, hide):
    root = epath.Path(table.parent / "data")
    if hide:
        prepare("csv", table, data_dir=root)
    else:  # As earlier releases did it.
        store.store(own_photos.from_table(table, {}, False), root / "photos", Alignment(), None, 0)
        manifest = json.loads((path := root / "photos/dataset.json").read_text())
        del manifest["description"]["alignment"]["hide_neighbours"]
        path.write_text(json.dumps(manifest))
    return storage.open_dataset("photos", root)


def test_prepare_and_predict_hide_the_same_pixels(table):
    data = prepared(table, hide=True)
    assert {row.path: row.neighbour_hidden for row in data.rows} == {"alone.png": False, "pair.png": True}
    hiding, plain = (FaceCropper(alignment, 224, None) for alignment in (data.description.alignment, Alignment()))
    for index, row in enumerate(data.rows):
        photo = read_photo(table.parent / row.path)
        face, before = (cropper.in_photo(photo, cropped=False)[0] for cropper in (hiding, plain))
        assert (face.crop != before.crop).any() == row.neighbour_hidden
        np.testing.assert_array_equal(face.unhidden if row.neighbour_hidden else face.crop, before.crop)
        in_video, in_box = hiding.every_face(Decoded(photo), quick=True)[0], hiding.in_boxes(photo, [face.box])[0]
        for crop in (model_input(shards.FaceSource(data.shards)[index], 224), in_video.crop):
            assert np.abs(crop.astype(int) - face.crop).mean() < 2
        assert (in_box.unhidden is not None) == row.neighbour_hidden


def test_hiding_changes_the_fingerprint_but_not_the_hashes(table):
    old, new = prepared(table, hide=False), prepared(table, hide=True)
    assert old.fingerprint != new.fingerprint
    for kind in new.hash_kinds:
        np.testing.assert_array_equal(near_copies.hashes_of(old, kind), near_copies.hashes_of(new, kind))

    assert old.notes_on_neighbours(model_hides=False) == new.notes_on_neighbours(model_hides=True) == []
    assert "Prepare it again" in old.notes_on_neighbours(model_hides=True)[0]
    assert "hidden in 1 photo of" in new.notes_on_neighbours(model_hides=False)[0]


def test_a_data_set_without_neighbours_keeps_its_fingerprint(table):
    table.write_text("path,age\nalone.png,22\n")
    old, new = prepared(table, hide=False), prepared(table, hide=True)
    assert new.description.alignment == dataclasses.replace(old.description.alignment, hide_neighbours=True)
    assert old.fingerprint == new.fingerprint
    assert new.notes_on_neighbours(model_hides=False) == []


def test_lost_hashes_are_not_computed_from_changed_faces(table):
    data = prepared(table, hide=True)
    (data.shards / f"{FACE}.npz").unlink()
    with pytest.raises(Damaged, match="prepare"):
        near_copies.hashes_of(data, FACE)
