import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from faceage_jax.data_prep import public_sets
from faceage_jax.errors import UserError
from faceage_jax.faces import detect
from faceage_jax.faces.align import TEMPLATE, Alignment, model_input
from faceage_jax.faces.box import Box
from faceage_jax.faces.decode import read_photo
from faceage_jax.faces.detect import Detector
from faceage_jax.faces.yunet import PASS_SIDES, Detection, TooManyFaces, YuNet


@given(st.floats(-60, 60), st.floats(0.5, 4))
def test_landmarks_land_on_the_template(degrees, zoom):
    pose = cv2.getRotationMatrix2D((0, 0), degrees, zoom)[:, :2]
    landmarks = (np.array(TEMPLATE) - 128) @ pose.T + 500
    rows, columns = np.ogrid[:1000, :1000]
    photo = np.zeros((1000, 1000, 3), np.uint8)
    for channel, (x, y) in enumerate(landmarks[[0, 1, 4]]):
        photo[..., channel] = 255 * np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / (2 * (3 * zoom) ** 2))
    face = Alignment().cut(photo, landmarks)
    for channel, point in enumerate((0, 1, 4)):
        moments = cv2.moments(face[..., channel].copy())
        np.testing.assert_allclose(
            np.array([moments["m10"], moments["m01"]]) / moments["m00"], TEMPLATE[point], atol=0.3
        )


@given(st.floats(1, 2))
def test_a_window_on_a_stored_face_shows_what_the_zoomed_template_cuts_from_the_photo(zoom):
    photo = np.dstack([*np.indices((256, 256)), np.zeros((256, 256))]).astype(np.uint8)  # Colour tells the place.
    stored, landmarks = Alignment(), np.array(TEMPLATE)
    closer = stored.zoomed(zoom)
    trained_on = model_input(stored.cut(photo, landmarks)[stored.window(closer)], 112)
    np.testing.assert_allclose(trained_on.astype(int), model_input(closer.cut(photo, landmarks), 112), atol=1)
    assert closer.template[1][0] - closer.template[0][0] == pytest.approx(68 * zoom, abs=0.6)
    assert Alignment("none").zoomed(zoom) == Alignment("none")


def test_which_face_has_the_label():
    def face(x, side):
        return Detection(Box.from_xywh(x, 0, side, side), np.full((5, 2), (x + side / 2, 50)), 1.0)

    central, neighbour, photo = face(80, 40), face(0, 50), np.zeros((100, 200, 3), np.uint8)
    assert detect.most_central([neighbour, central], photo) is central
    assert detect.clearly_dominant([neighbour, central]) is None
    assert detect.clearly_dominant([face(150, 20), neighbour]) is neighbour


def test_the_detectors_path_is_not_a_pattern(tmp_path):
    (tmp_path / "d1.onnx").touch()
    with pytest.raises(UserError, match="does not exist"):
        Detector(tmp_path / "d[1].onnx")


def test_a_wrong_detector_file_is_refused(tmp_path):
    (other := tmp_path / "other.onnx").write_bytes(b"not a network")
    with pytest.raises(UserError, match="not a YuNet model"):
        Detector(other)


@pytest.fixture(scope="module")
def portraits(real_data):
    return public_sets.read("fgnet", real_data / "FGNET").photos[::50]


def test_supplied_and_detected_landmarks_agree(portraits):
    detector, misses = Detector(), []
    for photo in portraits:
        (face,) = detector.main_faces(read_photo(photo.file))
        eyes = np.linalg.norm(photo.landmarks[0] - photo.landmarks[1])
        misses.append(np.linalg.norm(face.landmarks - photo.landmarks, axis=1) / eyes)
    assert np.median(misses, axis=0).max() < 0.12


def test_preparing_and_predicting_find_the_same_landmarks(portraits):
    detector = Detector()
    for photo in portraits:
        pixels = read_photo(photo.file)
        (face,) = detector.all_faces(pixels)
        np.testing.assert_array_equal(face.landmarks, detector.main_faces(pixels)[0].landmarks)


def test_a_large_face_in_a_sideways_phone_photo(portraits, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    for photo in portraits[:3]:
        with Image.open(photo.file) as image:
            zoom = 3000 / image.width
            image.resize((3000, round(image.height * zoom))).rotate(90, expand=True).save(tmp_path / "a.jpg", exif=exif)
        (face,) = Detector().all_faces(read_photo(tmp_path / "a.jpg"))
        assert np.abs(face.landmarks[:2] - photo.landmarks[:2] * zoom).max() < 200


def test_onnx_runtime_detects_what_opencv_does(portraits):
    pytest.importorskip("onnxruntime")
    plain, fast = YuNet(), YuNet(fast=True)
    assert fast._fast
    photos = [read_photo(photo.file) for photo in portraits[:6]]
    for photo in [*photos, np.hstack([cv2.resize(photo, (120, 150)) for photo in photos])]:
        expected, found = (
            [[*face.box, *face.landmarks.ravel(), face.score] for face in yunet.search(photo, PASS_SIDES, False)]
            for yunet in (plain, fast)
        )
        assert expected
        np.testing.assert_allclose(found, expected, atol=1e-3)
    assert fast.in_picture(np.zeros((160, 160, 3), np.uint8)) == []


@pytest.mark.parametrize("shape", [(4032, 3024), (3001, 2003)])
def test_halving_a_large_photo_does_not_move_its_crop(shape, monkeypatch):
    photo = cv2.resize(np.random.default_rng(0).integers(0, 256, (40, 30, 3), np.uint8), shape[::-1])
    landmarks = np.array(TEMPLATE) * shape[1] / 300 + 100
    halved = Alignment().cut(photo, landmarks)
    monkeypatch.setattr("faceage_jax.faces.align._LARGE_PIXELS", np.inf)
    assert 0 < np.abs(halved.astype(int) - Alignment().cut(photo, landmarks)).mean() < 0.5


def test_a_crowd_is_refused_before_each_face_is_looked_at(portraits, monkeypatch):
    crowd = np.tile(cv2.resize(read_photo(portraits[3].file), (80, 100)), (4, 5, 1))
    assert len(Detector(max_faces=20).all_faces(crowd)) == 20
    monkeypatch.delattr(detect, "looked_at_again")
    with pytest.raises(TooManyFaces, match="limit of 19"):
        Detector(max_faces=19).all_faces(crowd)


def test_small_faces_in_a_large_group_photo(portraits):
    canvas = np.full((3000, 4000, 3), 120, np.uint8)
    # Two of the places straddle the edges of the detector's tiles.
    corners = [(x, y) for x in (100, 900, 1570, 2790, 3800) for y in (200, 1385, 2700)]
    for photo, (x, y) in zip(portraits, corners, strict=False):
        canvas[y : y + 64, x : x + 52] = cv2.resize(read_photo(photo.file), (52, 64), interpolation=cv2.INTER_AREA)
    centres = [face.landmarks.mean(0) for face in Detector().all_faces(canvas)]
    assert len(centres) == len(corners)
    assert all(min(np.abs(centre - (x + 26, y + 36)).max() for centre in centres) < 15 for x, y in corners)


def test_tightly_cropped_faces(real_data):
    detector = Detector()
    crops = [read_photo(path)[15:-15, 15:-15] for path in sorted((real_data / "UTKFace").iterdir())[::200]]
    assert np.mean([len(detector.all_faces(crop)) == 1 for crop in crops]) >= 0.95


@pytest.mark.parametrize("shape", [(1, 1), (3, 900), (480, 640), (1800, 1700)])
def test_no_face_in_pictures_without_one(real_data, shape):
    noise = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    detector = Detector()
    assert detector.all_faces(noise) == detector.all_faces(np.zeros_like(noise)) == []


@pytest.mark.parametrize("quarters", [1, 3])
def test_sideways_faces_beside_an_upright_one(portraits, quarters):
    detector, (upright, *others) = Detector(), (cv2.resize(read_photo(photo.file), (240, 300)) for photo in portraits)
    found = []
    for other in others:
        canvas = np.full((400, 1000, 3), 120, np.uint8)
        canvas[50:350, :240], canvas[50:290, 300:600] = upright, np.rot90(other, quarters)
        faces = sorted((face for face in detector.all_faces(canvas) if face.human), key=lambda face: face.box.left)
        found.append([face.tilt for face in faces] == pytest.approx([0, 90 * (quarters - 2)], abs=30))
    assert np.mean(found) >= 0.9
