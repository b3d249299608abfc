"""Photos that get a right answer, or none. The model is a small one: what is checked does not depend on it."""

import io
import json

import cv2
import numpy as np
import pytest
from PIL import Image
from support import ABC_SWIN

import faceage_jax
from faceage_jax import AgeEstimator, UserError
from faceage_jax.data.dataset import data_root
from faceage_jax.data.shards import FaceSource
from faceage_jax.data.storage import open_dataset
from faceage_jax.faces import decode
from faceage_jax.faces.align import similarity
from faceage_jax.faces.decode import Decoded, read_photo


@pytest.fixture(scope="module")
def estimator(demo_run, real_data):
    return AgeEstimator.load(demo_run(ABC_SWIN))


@pytest.fixture(scope="module")
def portraits(estimator, real_data):
    photos = [read_photo(path) for path in sorted((real_data / "AAF").iterdir())[7::300]]
    return [(photo, estimator.predict(photo)[0]) for photo in photos]


def shrunk(photo, face, width):
    return cv2.resize(photo, None, fx=width / face.box[2], fy=width / face.box[2], interpolation=cv2.INTER_AREA)


@pytest.mark.parametrize("quarters", [1, 2, 3])
def test_a_turned_photo_gets_the_upright_answer_and_its_own_box(estimator, portraits, quarters):
    for photo, upright in portraits:
        (face,) = estimator.predict(np.rot90(photo, quarters))
        assert face.age == pytest.approx(upright.age, abs=0.05)
        assert np.abs(face.aligned.astype(int) - upright.aligned).mean() < 1
        inside, (x, y, width, height) = np.zeros(photo.shape[:2], np.uint8), upright.box
        inside[y : y + height, x : x + width] = 1
        assert face.box == pytest.approx(cv2.boundingRect(np.rot90(inside, quarters).copy()), abs=2)


def test_a_small_face_in_a_sideways_photo(estimator, portraits):
    small, canvas = shrunk(*portraits[4], 48), np.full((1200, 1600, 3), 120, np.uint8)
    canvas[500 : 500 + len(small), 300 : 300 + small.shape[1]] = small
    assert len(estimator.predict(np.rot90(canvas))) == 1


def test_prepare_stores_a_turned_face_upright(portraits, tmp_path):
    (tmp_path / "30").mkdir()
    for quarters in range(4):
        Image.fromarray(np.rot90(portraits[3][0], quarters)).save(tmp_path / f"30/{quarters}.png")
    faces = FaceSource(open_dataset(faceage_jax.prepare("folders", tmp_path, name="turned").name, data_root()).shards)
    assert max(np.abs(faces[row].astype(int) - faces[0]).mean() for row in range(4)) < 1


@pytest.mark.parametrize("degrees", [30, -45])
def test_a_tilted_face_comes_out_level(estimator, portraits, degrees):
    left = []
    for photo, upright in portraits:
        (face,) = estimator.predict(Image.fromarray(photo).rotate(-degrees, Image.BICUBIC, expand=True))
        warp = similarity(upright.landmarks, face.landmarks)
        left.append(abs(np.degrees(np.arctan2(warp[1, 0], warp[0, 0])) - degrees))
    assert np.median(left) < 6


def test_animals_get_no_age(estimator, real_data):
    results = list(estimator.predict_many(real_data / "animals"))
    assert sum(not result.faces and bool(result.faces.skipped) for result in results) >= 0.9 * len(results)


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        ("too small", lambda photo, face: shrunk(photo, face, 16)),
        ("too dark", lambda photo, _: (photo * 0.15).astype(np.uint8)),
        ("too blurred", lambda photo, face: cv2.GaussianBlur(photo, (0, 0), face.box[2] / 30)),
    ],
)
def test_a_face_that_cannot_be_judged_is_skipped_with_its_reason(estimator, portraits, reason, change):
    for portrait in portraits:
        faces = estimator.predict(change(*portrait))
        assert faces == []
        assert [skipped.reason for skipped in faces.skipped] == [reason]
    (forced,) = estimator.predict(change(*portraits[0]), cropped=True)
    assert not forced.calibrated


def test_a_face_without_its_eyes_gets_no_age(estimator, portraits):
    reasons = set()
    for photo, face in portraits:
        (left, _), (_, lowest) = face.landmarks[:2].min(0).astype(int), face.landmarks[:2].max(0).astype(int)
        for part in (photo[lowest:], photo[:, left:], np.rot90(photo[lowest:])):
            faces = estimator.predict(part)
            assert faces == []
            reasons |= {skipped.reason for skipped in faces.skipped}
    assert reasons == {"eyes outside the frame"}
    (forced,) = estimator.predict(photo[:, left:], cropped=True)
    assert forced.calibrated is False
    assert forced.doubt == "eyes outside the frame"


def test_a_small_face_is_answered_with_a_wider_interval(estimator, portraits):
    for portrait in portraits:
        (face,) = estimator.predict(shrunk(*portrait, 40))
        estimate = faceage_jax.Estimate(np.array([face.age]), face.probabilities[None])
        low, high = estimator.model.calibration.interval(estimate, estimator.model.scale)
        assert face.calibrated is False
        assert face.doubt == "little detail or light"
        assert face.high - face.low > 1.2 * (high - low)


def test_grey_compressed_and_masked_faces_are_answered(estimator, portraits):
    changed = []
    for photo, face in portraits:
        Image.fromarray(photo).save(compressed := io.BytesIO(), "JPEG", quality=10)
        (x, y, width, height), mouth = face.box, int(face.landmarks[2:, 1].mean()) - 10
        masked = cv2.rectangle(photo.copy(), (x + 20, mouth), (x + width - 20, y + height), (150, 190, 220), -1)
        changed += [Image.fromarray(photo).convert("L"), compressed.getvalue(), masked]
    assert np.mean([len(faces) == 1 for _, faces, _ in estimator.predict_many(changed)]) >= 0.9


def test_real_faces_are_out_of_distribution_for_a_model_calibrated_on_drawings(estimator, portraits):
    assert estimator.model.calibration.calibrated
    assert not any(face.calibrated for _, face in portraits)


def test_a_cropped_wall_shows_that_no_face_was_found(estimator, portraits):
    rows, columns = np.indices((200, 200))
    mortar = (rows % 30 < 4) | ((columns + rows // 30 * 35) % 70 < 4)
    (wall,) = estimator.predict(np.where(mortar[..., None], 200, (150, 70, 50)).astype(np.uint8), cropped=True)
    assert wall.face_found is False
    assert wall.calibrated is False
    assert wall.score is None
    assert wall.landmarks is None
    assert estimator.predict(portraits[0][0], cropped=True)[0].face_found


def test_the_callers_boxes_are_answered_in_their_order(estimator, portraits):
    (photo, face), canvas = portraits[4], np.full((900, 1200, 3), 90, np.uint8)
    canvas[100 : 100 + len(photo), 600 : 600 + photo.shape[1]] = photo
    box = (face.box[0] + 610, face.box[1] + 95, *face.box[2:])
    empty, found = estimator.predict(canvas, boxes=np.array([(20, 20, 100, 120), box]))
    assert empty.face_found is False
    assert found.face_found is True
    assert found.box == box
    assert np.abs(found.landmarks - face.landmarks - (600, 100)).max() < 0.1 * face.box[2]
    for boxes, message in (([(2000, 0, 50, 50)], "does not fit"), (box, "list of"), ([(0, 0, 0, 5)], "list of")):
        with pytest.raises(UserError, match=message):
            estimator.predict(canvas, boxes=boxes)


def test_a_reduced_jpeg_keeps_its_own_pixels_in_the_answer(estimator, portraits, monkeypatch):
    photo, face = portraits[4]
    Image.fromarray(cv2.resize(photo, None, fx=4, fy=4)).save(large := io.BytesIO(), "JPEG")
    monkeypatch.setattr("faceage_jax.faces.decode._LEAST_REDUCED_SIDE", max(photo.shape))
    (reduced,) = estimator.predict(large.getvalue())
    assert np.array(reduced.box) / 4 == pytest.approx(face.box, abs=4)
    assert reduced.landmarks / 4 == pytest.approx(face.landmarks, abs=4)
    monkeypatch.setattr("faceage_jax.faces.decode._LEAST_REDUCED_SIDE", 20)  # At an eighth, it would be too small.
    Image.fromarray(photo).save(plain := io.BytesIO(), "JPEG")
    assert len(estimator.predict(plain.getvalue())) == 1


def test_a_close_up_from_a_phone_is_decoded_in_full_only_for_a_small_face(estimator, portraits, monkeypatch):
    photo, widths = cv2.resize(portraits[4][0], (3024, 3400)), []
    monkeypatch.setattr(
        decode, "Decoded", lambda pixels, reduction: widths.append(pixels.shape[1]) or Decoded(pixels, reduction)
    )
    Image.fromarray(photo).save(alone := io.BytesIO(), "JPEG")
    (face,) = estimator.predict(alone.getvalue())
    assert widths == [1512]
    photo[3200:3335, 40:160] = cv2.resize(portraits[3][0], (120, 135), interpolation=cv2.INTER_AREA)
    Image.fromarray(photo).save(both := io.BytesIO(), "JPEG")
    faces = estimator.predict(both.getvalue(), age_check=18)
    assert widths == [1512, 1512, 3024]
    assert faces[0].landmarks == pytest.approx(face.landmarks, abs=0.02 * face.box[2])
    assert faces.age_check.reason == "several faces"


def test_the_command_lists_what_it_skipped(demo_run, portraits, faceage, tmp_path):
    photo, _ = portraits[4]
    Image.fromarray(np.hstack([photo, (photo * 0.15).astype(np.uint8)])).save(pair := tmp_path / "pair.png")
    command = "predict", f"--model={demo_run(ABC_SWIN)}", pair
    line = json.loads(faceage(*command, "--format=jsonl", f"--draw={tmp_path}")[1])
    (face,), (skipped,) = line["faces"], line["skipped"]
    assert face["face_found"]
    assert face["score"] > 0.9
    assert np.shape(face["landmarks"]) == (5, 2)
    assert skipped.keys() == {"box", "reason"}
    assert skipped["box"][0] > photo.shape[1]
    assert "too dark" in faceage(*command)[1]
    assert "too dark" in faceage(*command, "--format=csv")[1]
    assert (tmp_path / "pair.jpg").exists()
