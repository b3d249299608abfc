import dataclasses

import numpy as np
import pytest

from faceage_jax.data import dataset, demo
from faceage_jax.data.augment import Augmentation
from faceage_jax.data.pipeline import Pipeline
from faceage_jax.data.shards import FaceSource
from faceage_jax.faces.align import model_input

EVERYTHING = Augmentation(rotate=5, zoom=0.1, light=0.2, grey=0.3)


@pytest.fixture(scope="module")
def pipeline():
    data = demo.open_or_draw("demo", dataset.data_root())
    # The row's number as its age shows which rows a batch holds.
    rows = [dataclasses.replace(row, age=index) for index, row in enumerate(data.rows)]
    return Pipeline(dataclasses.replace(data, rows=rows), data.description.alignment, res=28, batch=4)


def training(pipeline, steps, seed=0):
    with pipeline.training(np.arange(10, 20), steps, seed, EVERYTHING) as batches:
        return [np.stack(part) for part in zip(*batches, strict=True)]


def test_every_pass_shows_every_image_once_in_a_new_order(pipeline):
    images, rows = training(pipeline, range(5))
    first, second = rows.reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10, 20))
    assert first != second
    assert (images.dtype, images.shape) == (np.uint8, (5, 4, 28, 28, 3))


def test_a_batch_depends_on_seed_and_step_alone(pipeline):
    images, _ = training(pipeline, range(6))
    shares = [training(dataclasses.replace(pipeline, host=host, hosts=2, workers=3), range(4, 6))[0] for host in (0, 1)]
    np.testing.assert_array_equal(np.concatenate(shares, 1), images[4:])
    assert (training(pipeline, range(6), seed=1)[0] != images).any()


@pytest.mark.parametrize("hosts", [1, 2, 4])
def test_evaluation_holds_each_image_once_and_then_padding(pipeline, hosts):
    rows, shares = np.array([7, 3, 900, 4, 11]), []
    for host in range(hosts):
        with dataclasses.replace(pipeline, host=host, hosts=hosts).evaluation(rows) as batches:
            shares.append(np.stack(list(batches)))
    images = np.concatenate(shares, 1).reshape(8, 28, 28, 3)
    faces = FaceSource(pipeline.dataset.shards)
    np.testing.assert_array_equal(images[:5], [model_input(faces[row], 28) for row in rows])
    assert not images[5:].any()


def test_a_zoom_crops_aligned_faces_and_leaves_the_others_whole(pipeline):
    rows = [dataclasses.replace(row, face_found=index != 1) for index, row in enumerate(pipeline.dataset.rows)]
    data = dataclasses.replace(pipeline.dataset, rows=rows)
    with Pipeline(data, pipeline.alignment.zoomed(2), res=28, batch=2).evaluation(np.arange(2)) as batches:
        faces = FaceSource(data.shards)
        expected = [model_input(faces[0][110:238, 64:192], 28), model_input(faces[1], 28)]
        np.testing.assert_array_equal(next(batches), expected)


def test_the_papers_augmentation_is_a_crop_and_a_flip():
    face = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    crops = [face[y : y + 28, x : x + 28] for y in range(5) for x in range(5)]
    possible = {view.tobytes() for crop in crops for view in (crop, crop[:, ::-1])}
    assert {Augmentation()(face, 28, np.random.default_rng(seed)).tobytes() for seed in range(600)} == possible
