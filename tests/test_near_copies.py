import csv
import hashlib
import io
import itertools

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps
from scipy.sparse.csgraph import connected_components
from support import save_face

from faceage_jax.data import demo
from faceage_jax.data.leakage.perceptual_hash import BLANK, SIZE, likeness
from faceage_jax.data.leakage.search import MAX_DISTANCE, distance, near_pairs
from faceage_jax.data_prep import fgnet
from faceage_jax.faces import choose
from faceage_jax.faces.align import SIDE, Alignment
from faceage_jax.faces.decode import read_photo
from faceage_jax.faces.detect import Detector

MIRROR = np.repeat(np.array([0, 255], np.uint8), SIZE // 2)


def sign(faces):
    return np.frombuffer(b"".join(map(likeness, faces)), np.uint8).reshape(-1, SIZE)


def shaded_face(number):
    """Dark eyes and mouth on skin with blotches of its own. A hash draws them alike in every NumPy."""
    blotches = np.frombuffer(hashlib.shake_128(bytes([number])).digest(32 * 32), np.uint8).reshape(32, 32)
    face = cv2.resize(140 + blotches // 4, (SIDE, SIDE))
    for centre, axes in ((94, 118), (18, 10)), ((161, 118), (18, 10)), ((128, 192), (30, 7)):
        cv2.ellipse(face, centre, axes, 0, 0, 360, 50, -1)
    return np.dstack([face] * 3)


def resaved_smaller_and_mirrored(photo):
    ImageOps.mirror(ImageOps.scale(Image.fromarray(photo), 0.7)).save(file := io.BytesIO(), "JPEG", quality=70)
    return np.asarray(Image.open(file))


def random_signatures(seed, count):
    return np.random.default_rng(seed).integers(0, 256, (count, SIZE), np.uint8)


def with_flips(signatures, flips):
    places = np.random.default_rng(9).permuted(np.tile(np.arange(8 * SIZE), (len(signatures), 1)), axis=1)
    return signatures ^ np.packbits(places < np.reshape(flips, (-1, 1)), axis=1)


def compare_all(ones, others):
    signs, *ways = (np.unpackbits(rows, axis=1) * 2.0 - 1 for rows in (ones, others, others ^ MIRROR))
    return np.minimum(*((8 * SIZE - signs @ way.T) / 2 for way in ways))


def test_the_signature_is_the_one_that_stored_models_hold():
    stored = bytes.fromhex(
        "7a02dd9267ab308e4f6187df57a15118d4cbd04604c7eb9a176b120cc9a88ea0"
        "72e6cfa705e0b5d159acea2c597ff1aa93543782f9fe8674e38c763aff2053e6"
    )
    # Another processor's rounding may tip a wave that is close to zero.
    assert np.bitwise_count(sign([shaded_face(0)]) ^ np.frombuffer(stored, np.uint8)).sum() <= 4


def test_mirroring_inverts_the_second_half():
    faces = [shaded_face(number) for number in range(10)]
    changed = sign(faces) ^ sign(face[:, ::-1] for face in faces) ^ MIRROR
    assert np.bitwise_count(changed).sum(1).max() <= 8


def test_copies_match_although_their_landmarks_differ():
    template, rng = np.array(Alignment().template), np.random.default_rng(0)
    faces = [shaded_face(number) for number in range(40)]
    copies = [
        Alignment().cut(resaved_smaller_and_mirrored(face), 0.7 * (template + rng.normal(0, 4, (5, 2))))
        for face in faces
    ]
    assert near_pairs(sign(copies), sign(faces)).tolist() == [[row, row] for row in range(40)]


def test_stand_in_pictures_are_not_joined(tmp_path):
    rng = np.random.default_rng(0)
    ramp = np.broadcast_to(np.linspace(0, 1, 64)[:, None, None], (64, 64, 3))
    pictures = itertools.chain(
        (read_photo(save_face(tmp_path / "face.jpg", number % 90, number)) for number in range(300)),
        (demo.draw_face(30, number // 4, number) for number in range(100)),
        (np.full((64, 64, 3), colour, np.uint8) for colour in [0, 255, *rng.integers(0, 256, (50, 3))]),
        ((ramp * brightness).astype(np.uint8) for brightness in range(5, 256, 10)),
        (rng.integers(0, 256, (side, side, 3), np.uint8) for side in (16, 32, 64, 256, 512) for _ in range(30)),
    )
    assert near_pairs(sign(Alignment().cut(picture, None) for picture in pictures)).tolist() == []


def test_dim_and_blurred_faces_still_match():
    face = shaded_face(0)
    pairs = near_pairs(sign([face // 2, cv2.GaussianBlur(face, (0, 0), 2)]), sign([face]))
    assert pairs.tolist() == [[0, 0], [1, 0]]


def test_the_search_finds_what_comparing_all_pairs_finds():
    originals = random_signatures(0, 2500)
    copies = with_flips(originals[:600], 1 + np.arange(600) % (MAX_DISTANCE + 20))
    copies[::2] ^= MIRROR
    apart = compare_all(copies, originals)
    assert np.array_equal(distance(copies, originals[:600]), apart.diagonal())
    expected = np.argwhere(apart <= MAX_DISTANCE)
    assert 500 <= len(expected) < 600
    assert np.array_equal(near_pairs(copies, originals), expected)
    assert np.array_equal(near_pairs(np.concatenate([copies, originals])), expected + np.array([0, 600]))


def test_row_order_does_not_matter():
    signatures = with_flips(random_signatures(0, 10).repeat(60, 0), 50)  # Crowds, of which only some pairs are given.
    order = np.random.default_rng(0).permutation(len(signatures))
    assert np.array_equal(np.unique(np.sort(order[near_pairs(signatures[order])]), axis=0), near_pairs(signatures))


@pytest.mark.parametrize("flips", [0, 1, 30])
def test_a_crowd_of_copies_is_connected_by_few_pairs(flips):
    crowd = with_flips(random_signatures(0, 1).repeat(1500, 0), flips)
    pairs = near_pairs(crowd)
    assert len(pairs) < 200 * len(crowd)
    joined = np.zeros((len(crowd), len(crowd)), bool)
    joined[tuple(pairs.T)] = True
    assert connected_components(joined)[0] == 1
    others = np.concatenate([random_signatures(1, 500), crowd[:1]])
    assert near_pairs(crowd, others).tolist() == [[row, 500] for row in range(len(crowd))]


def test_blank_and_empty_sets_match_nothing():
    blanks = np.frombuffer(BLANK * 3000, np.uint8).reshape(-1, SIZE)
    some = np.concatenate([blanks[:2], random_signatures(0, 1).repeat(2, 0)])
    assert near_pairs(some).tolist() == [[2, 3]]
    for nothing in (blanks, blanks[:0]):
        assert near_pairs(nothing).shape == near_pairs(nothing, some).shape == near_pairs(some, nothing).shape == (0, 2)


@pytest.fixture(scope="module")
def aligned(real_data):
    detector = Detector()
    return lambda photo: Alignment().cut(photo, choose.most_central(detector.main_faces(photo), photo).landmarks)


def test_utkface_s_known_near_copies_are_found(real_data, aligned):
    with (real_data / "utkface_near_pairs.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    sides = (sign(aligned(read_photo(real_data / row[side])) for row in rows) for side in ("path", "train_path"))
    assert np.equal(*near_pairs(*sides).T).sum() >= 39


def test_fgnet_s_copies_are_found_and_its_people_kept_apart(real_data, aligned):
    photos = fgnet.read(real_data / "FGNET").photos
    originals = sign(Alignment().cut(read_photo(photo.file), photo.landmarks) for photo in photos)
    assert near_pairs(originals).tolist() == []
    copies = sign(aligned(resaved_smaller_and_mirrored(read_photo(photo.file))) for photo in photos[1::4])
    copy, original = near_pairs(copies, originals).T
    assert np.array_equal(1 + 4 * copy, original)
    assert len(copy) >= 0.95 * len(copies)
