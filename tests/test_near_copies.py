import base64
import csv
import hashlib
import io
import itertools

import cv2
import numpy as np
import pytest
from etils import epath
from PIL import Image, ImageDraw, ImageFont, ImageOps
from scipy.sparse.csgraph import connected_components
from support import save_face

import faceage_jax
from faceage_jax.data import demo, storage
from faceage_jax.data.leakage import near_copies, search
from faceage_jax.data.leakage.graph import PhotoGraph
from faceage_jax.data.leakage.perceptual_hash import (
    BLANK,
    FACE,
    FACE_V1,
    PHOTO,
    SIZE,
    face_hash,
    face_hash_v1,
    photo_hash,
)
from faceage_jax.data.leakage.search import distance
from faceage_jax.data.leakage.seen import Seen
from faceage_jax.data.protocols import Split
from faceage_jax.data_prep import public_sets
from faceage_jax.errors import UserError
from faceage_jax.experiments.setup.load_config import load_config
from faceage_jax.experiments.setup.plan import make_plan
from faceage_jax.faces import detect
from faceage_jax.faces.align import SIDE, Alignment
from faceage_jax.faces.decode import read_photo
from faceage_jax.faces.detect import Detector

THRESHOLD = near_copies.THRESHOLDS[FACE, FACE]
MIRROR = np.repeat(np.array([0, 255], np.uint8), SIZE // 2)


def sign(faces, function=face_hash):
    return near_copies.as_hashes(list(map(function, faces)))


def near_pairs(ones, others=None):
    return search.near_pairs(ones, others, THRESHOLD)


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


def random_hashes(seed, count):
    return np.random.default_rng(seed).integers(0, 256, (count, SIZE), np.uint8)


def with_flips(hashes, flips):
    places = np.random.default_rng(9).permuted(np.tile(np.arange(8 * SIZE), (len(hashes), 1)), axis=1)
    return hashes ^ np.packbits(places < np.reshape(flips, (-1, 1)), axis=1)


def compare_all(ones, others):
    signs, *ways = (np.unpackbits(rows, axis=1) * 2.0 - 1 for rows in (ones, others, others ^ MIRROR))
    return np.minimum(*((8 * SIZE - signs @ way.T) / 2 for way in ways))


@pytest.mark.parametrize(
    ("function", "stored"),
    [
        (
            face_hash_v1,
            "7a02dd9267ab308e4f6187df57a15118d4cbd04604c7eb9a176b120cc9a88ea0"
            "72e6cfa705e0b5d159acea2c597ff1aa93543782f9fe8674e38c763aff2053e6",
        ),
        (
            face_hash,
            "7a03dd9267ab308e4f6383d35ba1515cd6cff146055eabba174a1648d9e98ea0"
            "71eecfa517e0b5d158a8ea2c59d591aa935537a2f8baa436c3b85a1afb3442d1",
        ),
        (
            photo_hash,
            "5cabeb6d2c5427ccd2c265de3835d1e4157df510ee8602434a559821598d49ee"
            "4b9c3177c4efda16f6d4248ab781b9f1241ae2d67db83f9fad437ef74c118250",
        ),
    ],
)
def test_each_hash_is_the_one_that_stored_models_hold(function, stored):
    # Another processor's rounding may tip a coefficient that is close to zero.
    assert (
        np.bitwise_count(sign([shaded_face(0)], function) ^ np.frombuffer(bytes.fromhex(stored), np.uint8)).sum() <= 4
    )


@pytest.mark.parametrize("function", [face_hash_v1, face_hash, photo_hash])
def test_mirroring_inverts_the_second_half(function):
    faces = [shaded_face(number) for number in range(10)]
    changed = sign(faces, function) ^ sign((face[:, ::-1].copy() for face in faces), function) ^ MIRROR
    assert np.bitwise_count(changed).sum(1).max() <= 8


@pytest.mark.parametrize("stretch", [(4 / 3, 1), (1, 4 / 3)])
def test_a_stretched_and_darkened_face_matches(stretch):
    landmarks = np.array(Alignment().template) * stretch
    faces = [shaded_face(number) for number in range(20)]
    copies = [Alignment().cut(cv2.resize(face // 4, None, None, *stretch), landmarks) for face in faces]
    assert near_pairs(sign(copies), sign(faces)).tolist() == [[row, row] for row in range(20)]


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
    pictures = list(
        itertools.chain(
            (read_photo(save_face(tmp_path / "face.jpg", number % 90, number)) for number in range(300)),
            (demo.draw_face(30, number // 4, number) for number in range(100)),
            (np.full((64, 64, 3), colour, np.uint8) for colour in [0, 255, *rng.integers(0, 256, (50, 3))]),
            ((ramp * brightness).astype(np.uint8) for brightness in range(5, 256, 10)),
            (rng.integers(0, 256, (side, side, 3), np.uint8) for side in (16, 32, 64, 256, 512) for _ in range(30)),
        )
    )
    faces = [Alignment().cut(picture, None) for picture in pictures]
    hashes = {FACE_V1: sign(faces, face_hash_v1), FACE: sign(faces), PHOTO: sign(pictures, photo_hash)}
    assert near_copies.matches(hashes).tolist() == []


def test_dim_and_blurred_faces_still_match():
    face = shaded_face(0)
    pairs = near_pairs(sign([face // 2, cv2.GaussianBlur(face, (0, 0), 2)]), sign([face]))
    assert pairs.tolist() == [[0, 0], [1, 0]]


def test_the_search_finds_what_comparing_all_pairs_finds():
    originals = random_hashes(0, 2500)
    copies = with_flips(originals[:600], 1 + np.arange(600) % (THRESHOLD + 20))
    copies[::2] ^= MIRROR
    apart = compare_all(copies, originals)
    assert np.array_equal(distance(copies, originals[:600]), apart.diagonal())
    expected = np.argwhere(apart <= THRESHOLD)
    assert 500 <= len(expected) < 600
    assert np.array_equal(near_pairs(copies, originals), expected)
    assert np.array_equal(near_pairs(np.concatenate([copies, originals])), expected + np.array([0, 600]))


def test_row_order_does_not_matter():
    hashes = with_flips(random_hashes(0, 10).repeat(60, 0), 50)  # Crowds, of which only some pairs are given.
    order = np.random.default_rng(0).permutation(len(hashes))
    assert np.array_equal(np.unique(np.sort(order[near_pairs(hashes[order])]), axis=0), near_pairs(hashes))


@pytest.mark.parametrize("flips", [0, 1, 30])
def test_a_crowd_of_copies_is_connected_by_few_pairs(flips):
    crowd = with_flips(random_hashes(0, 1).repeat(1500, 0), flips)
    pairs = near_pairs(crowd)
    assert len(pairs) < 200 * len(crowd)
    joined = np.zeros((len(crowd), len(crowd)), bool)
    joined[tuple(pairs.T)] = True
    assert connected_components(joined)[0] == 1
    others = np.concatenate([random_hashes(1, 500), crowd[:1]])
    assert near_pairs(crowd, others).tolist() == [[row, 500] for row in range(len(crowd))]


def test_blank_and_empty_sets_match_nothing():
    blanks = np.frombuffer(BLANK * 3000, np.uint8).reshape(-1, SIZE)
    some = np.concatenate([blanks[:2], random_hashes(0, 1).repeat(2, 0)])
    assert near_pairs(some).tolist() == [[2, 3]]
    for nothing in (blanks, blanks[:0]):
        assert near_pairs(nothing).shape == near_pairs(nothing, some).shape == near_pairs(some, nothing).shape == (0, 2)


@pytest.fixture(scope="module")
def aligned(real_data):
    detector = Detector()
    return lambda photo: Alignment().cut(photo, detect.most_central(detector.main_faces(photo), photo).landmarks)


def test_utkface_s_known_near_copies_are_found(real_data, aligned):
    with (real_data / "utkface_near_pairs.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    sides = (sign(aligned(read_photo(real_data / row[side])) for row in rows) for side in ("path", "train_path"))
    assert np.equal(*near_pairs(*sides).T).sum() >= 39


def test_fgnet_s_copies_are_found_and_its_people_kept_apart(real_data, aligned):
    photos = public_sets.read("fgnet", real_data / "FGNET").photos
    originals = sign(Alignment().cut(read_photo(photo.file), photo.landmarks) for photo in photos)
    assert near_pairs(originals).tolist() == []
    copies = sign(aligned(resaved_smaller_and_mirrored(read_photo(photo.file))) for photo in photos[1::4])
    copy, original = near_pairs(copies, originals).T
    assert np.array_equal(1 + 4 * copy, original)
    assert len(copy) >= 0.95 * len(copies)


def prepared(folder, name, photos, align="none"):
    (folder / name / "30").mkdir(parents=True)
    for number, photo in enumerate(photos):
        Image.fromarray(photo).save(folder / name / f"30/{number}.jpg", quality=90)
    faceage_jax.prepare("folders", folder / name, data_dir=folder / "data", align=align)
    return storage.open_dataset(name, epath.Path(folder / "data"))


def trained_on(data):
    return Seen.from_json(Seen().plus(data, Split(np.full(len(data.rows), "train", object))).to_json()).trained


def test_a_model_with_only_the_first_kind_of_hash_still_recognises_its_photos(tmp_path):
    faces = [shaded_face(number) for number in range(6)]
    hashes = [base64.b64encode(face_hash_v1(face)).decode() for face in faces[:3]]
    side = {"photos": [], "likenesses": hashes, "people": {}}
    inherited = Seen.from_json({"trained": side, "validated": side, "notes": []}).trained
    copies = prepared(tmp_path, "copies", map(resaved_smaller_and_mirrored, faces))
    assert inherited.shown_in(copies).tolist() == [row.path < "30/3" for row in copies.rows]
    assert (inherited | trained_on(prepared(tmp_path, "rest", faces[3:]))).shown_in(copies).all()
    assert (inherited | trained_on(copies)).needs_same_alignment(copies)
    assert not trained_on(copies).needs_same_alignment(copies)


def test_a_missing_face_hash_is_computed_again_and_a_missing_photo_hash_is_damage(tmp_path):
    data = prepared(tmp_path, "faces", map(shaded_face, range(3)))
    before = near_copies.hashes_of(data, FACE)
    (data.shards / f"{FACE}.npz").write_bytes(b"damaged")
    (data.shards / f"{PHOTO}.npz").unlink()
    near_copies._load.cache_clear()  # As in a later process.
    assert np.array_equal(near_copies.hashes_of(data, FACE), before)
    with pytest.raises(UserError, match="faceage prepare"):
        near_copies.hashes_of(data, PHOTO)


def test_the_folds_of_a_stored_run_rest_on_the_hashes_that_it_began_with(tmp_path):
    faces = [shaded_face(number) for number in range(10)]
    prepared(tmp_path, "both", faces + [cv2.resize(face, (SIDE * 2, SIDE)) for face in faces])
    config, root = load_config("ca_xtree:size=nano,res=28,dataset=both,protocol=kfold"), epath.Path(tmp_path / "data")
    earlier = {"config": config.to_dict(), "identity": {"hash_kinds": [[FACE_V1]]}}
    for stored, tested in ((None, 2), (earlier, 4)):
        plan = make_plan(config, root, stored)
        assert [len(plan.split(fold)["test"]) for fold in range(5)] == [tested] * 5


def watermarked(photo):
    image = Image.fromarray(photo)
    font = ImageFont.load_default(image.width / 9)
    ImageDraw.Draw(layer := Image.new("L", image.size)).text(np.divide(image.size, 2), "PHOTO STOCK", 100, font, "mm")
    return np.asarray(Image.composite(Image.new("RGB", image.size, "white"), image, layer))


@pytest.fixture(scope="module")
def portraits(real_data):
    return [read_photo(file) for file in sorted((real_data / "FGNET/images").iterdir())[7::50]]


@pytest.mark.parametrize("aligns", [("auto", "auto"), ("auto", "none"), ("none", "auto"), ("none", "none")])
def test_edited_copies_are_recognised_however_each_side_is_aligned(portraits, tmp_path, aligns):
    edits = itertools.cycle([lambda photo: cv2.resize(photo, (224, 224)), lambda photo: photo // 4, watermarked])
    seen = trained_on(prepared(tmp_path, "originals", portraits[:15], aligns[0]))
    copies = prepared(tmp_path, "copies", [next(edits)(photo) for photo in portraits], aligns[1])
    assert seen.shown_in(copies).tolist() == [int(row.path[3:-4]) < 15 for row in copies.rows]


def test_people_before_one_fixed_camera_stay_apart(portraits, tmp_path):
    scenes = [cv2.resize(shaded_face(0), (900, 600)) for _ in range(6)]
    for scene, portrait in zip(scenes, portraits, strict=False):
        scene[20:170, 20:140] = cv2.resize(portrait, (120, 150))
    data = prepared(tmp_path, "scenes", scenes, "auto")
    assert len(set(PhotoGraph.of_dataset(data).picture)) == 6
    assert trained_on(data).shown_in(prepared(tmp_path, "whole", [scenes[0] // 2])).all()
