import dataclasses
import multiprocessing
import os
import signal
import subprocess
import sys

import cv2
import numpy as np
import pytest

from faceage_jax.data import augment, dataset, demo, input_processes
from faceage_jax.data.augment import Augmentation
from faceage_jax.data.pipeline import Pipeline
from faceage_jax.data.shards import FaceSource
from faceage_jax.distributed import mesh
from faceage_jax.faces.align import Alignment, model_input

EVERYTHING = Augmentation(rotate=5, zoom=0.1, light=0.2, grey=0.3, blur=0.3, dark=0.3, jpeg=0.3, surroundings=0.3)


@pytest.fixture(scope="module")
def pipeline():
    data = demo.open_or_draw("demo", dataset.data_root())
    # The row's number as its age shows which rows a batch holds.
    rows = [dataclasses.replace(row, age=index) for index, row in enumerate(data.rows)]
    return Pipeline(dataclasses.replace(data, rows=rows), data.description.alignment, res=28, batch=4)


def training(pipeline, steps, seed=0):
    with dataclasses.replace(pipeline, augment=EVERYTHING).training(
        np.arange(10, 20), pipeline.dataset.labels, steps, seed
    ) as batches:
        return [np.stack(part) for part in zip(*(batch[:2] for batch in batches), strict=True)]


def test_every_pass_shows_every_image_once_in_a_new_order(pipeline):
    images, rows = training(pipeline, range(5))
    first, second = rows[..., 0].reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10, 20))
    assert first != second
    assert images.dtype == np.uint8
    assert images.shape == (5, 4, 28, 28, 3)


def test_a_batch_depends_on_seed_and_step_alone(pipeline):
    images, _ = training(pipeline, range(6))
    shares = [training(dataclasses.replace(pipeline, host=host, hosts=2, workers=3), range(4, 6))[0] for host in (0, 1)]
    np.testing.assert_array_equal(np.concatenate(shares, 1), images[4:])
    assert (training(pipeline, range(6), seed=1)[0] != images).any()


def test_processes_make_the_same_batches_as_threads(pipeline):
    second_host = dataclasses.replace(pipeline, host=1, hosts=2)
    ours = training(dataclasses.replace(second_host, processes=2), range(3, 10))
    for part, expected in zip(ours, training(second_host, range(3, 10)), strict=True):
        np.testing.assert_array_equal(part, expected)
    assert not multiprocessing.active_children()


def test_a_failure_in_a_process_is_the_trainers_own():
    def load(step):
        if step == 1:
            raise dataset.Damaged("shards", "a test")
        return [os.getpid()]

    with input_processes.loaded(load, range(3), 1) as batches:
        assert next(batches) != [os.getpid()]
        with pytest.raises(dataset.Damaged, match="a test"):
            next(batches)


UNGUARDED = """
import os, signal
from faceage_jax.data import input_processes

print("began", flush=True)
signal.signal(signal.SIGTERM, lambda *_: None)
with input_processes.loaded(lambda step: [step], range(99), 1) as batches:
    os.killpg(0, signal.SIGTERM)
    print(*(next(batches)[0] for _ in range(9)), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_processes_need_no_main_guard_outlast_sigterm_and_die_with_the_trainer(tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED)
    # The output ends only once every process that shares it has.
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, start_new_session=True, timeout=300)
    assert done.returncode == -signal.SIGKILL, done.stderr
    assert done.stdout == "began\n0 1 2 3 4 5 6 7 8\n", done.stderr


def test_batches_are_sent_ahead_in_order():
    drawn = iter(np.arange(12).reshape(6, 2))
    sent = mesh.sent_ahead(drawn, 2)
    assert [next(sent).tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    sent.close()
    assert next(drawn).tolist() == [8, 9]  # Two more were on their way.
    assert [batch.tolist() for batch in mesh.sent_ahead(drawn, 2)] == [[10, 11]]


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


def views(face, **settings):
    return np.stack([Augmentation(**settings)(face, 112, np.random.default_rng(seed)) for seed in range(500)])


def test_each_augmentation_has_the_size_that_it_is_given():
    brightness = views(np.full((128, 128, 3), 128, np.uint8), light=0.2)[:, 0, 0, 0] / 128
    assert (brightness.min(), brightness.max()) == pytest.approx((0.8, 1.2), abs=0.01)

    halves = np.full((128, 128, 3), 128, np.uint8)
    halves[64:] = 178
    lit = views(halves, light=0.2).astype(float)
    contrast = (lit[:, -1, 0, 0] / lit[:, 0, 0, 0] - 1) * 128 / 50
    assert (contrast.min(), contrast.max()) == pytest.approx((0.8, 1.2), abs=0.04)

    red = views(np.full((128, 128, 3), (200, 0, 0), np.uint8), grey=0.1)
    assert (red[:, 0, 0, 1] > 0).mean() == pytest.approx(0.1, abs=0.03)

    bar = np.zeros((128, 128, 3), np.uint8)
    bar[60:68, 34:94] = 255
    shapes = [cv2.moments(view[..., 0].copy()) for view in views(bar, rotate=5, zoom=0.05)]
    angles = [np.degrees(np.arctan2(2 * shape["mu11"], shape["mu20"] - shape["mu02"])) / 2 for shape in shapes]
    zooms = [(shape["m00"] / bar[..., 0].sum()) ** 0.5 for shape in shapes]
    assert (min(angles), max(angles)) == pytest.approx((-5, 5), abs=0.1)
    assert (min(zooms), max(zooms)) == pytest.approx((0.95, 1.05), abs=0.005)


TEXTURE = np.random.default_rng(0).integers(60, 200, (128, 128, 3), np.uint8)


@pytest.mark.parametrize(
    ("name", "measure", "changed"),
    [
        ("low_res", lambda views: views.std((1, 2, 3)), lambda spread: spread < 30),
        ("blur", lambda views: views.std((1, 2, 3)), lambda spread: spread < 39.9),
        ("dark", lambda views: views.mean((1, 2, 3)), lambda light: (light > 30) & (light < 106)),
        ("sepia", lambda views: (views[..., 0] > views[..., 2]).mean((1, 2)), lambda warm: warm == 1),
        ("jpeg", lambda views: (views[..., 0] - 1.0 * views[..., 2]).std((1, 2)), lambda colour: colour < 40),
        ("resave", lambda views: (views[..., 0] - 1.0 * views[..., 2]).std((1, 2)), lambda colour: colour < 40),
        ("colour_cast", lambda views: np.ptp(views.mean((1, 2)), axis=1), lambda tint: tint > 15),
        ("numbers", lambda views: np.ptp(views, axis=(1, 2, 3)), lambda extent: extent > 139),
    ],
)
def test_each_degradation_happens_as_often_as_it_is_asked_to(name, measure, changed):
    assert changed(measure(views(TEXTURE, **{name: 0.3}))).mean() == pytest.approx(0.3, abs=0.06)
    assert not changed(measure(views(TEXTURE))).any()


@pytest.mark.parametrize("zoom", [1, 1.3])
def test_a_number_leaves_eyes_nose_and_mouth_alone(zoom):
    alignment, face = Alignment().zoomed(zoom), np.zeros((128, 128, 3), np.uint8)
    x, y = (np.array(alignment.template) / 2).round().astype(int).T
    face[y, x] = 255
    for seed in range(200):
        plain, written = (
            Augmentation(numbers=share)(face, 112, np.random.default_rng(seed), alignment.tight_box) for share in (0, 1)
        )
        assert (written != plain).any()
        assert (written[plain > 0] == 255).all()


@pytest.mark.parametrize("zoom", [1, 1.3])
def test_other_surroundings_leave_eyes_nose_and_mouth_alone(zoom):
    alignment, black = Alignment().zoomed(zoom), []
    x, y = (np.array(alignment.template) / 2).round().astype(int).T
    for seed in range(100):
        changed = augment.with_other_surroundings(TEXTURE, alignment.tight_box, np.random.default_rng(seed))
        np.testing.assert_array_equal(
            changed[y.min() - 8 : y.max() + 8, x.min() - 8 : x.max() + 8],
            TEXTURE[y.min() - 8 : y.max() + 8, x.min() - 8 : x.max() + 8],
        )
        assert (changed[0] != TEXTURE[0]).mean() > 0.9
        black.append(not changed[0].any())
    assert np.mean(black) == pytest.approx(0.3, abs=0.12)


def test_further_sets_follow_the_main_one(pipeline):
    first = dataclasses.replace(pipeline.dataset, rows=pipeline.dataset.rows[:5])
    both, soft_targets = dataclasses.replace(pipeline, dataset=first, also=[pipeline.dataset]), np.arange(20.0)[:, None]
    np.testing.assert_array_equal(
        [both.picture(row, 0) for row in (4, 5, 12)], [pipeline.picture(row, 0) for row in (4, 0, 7)]
    )
    with both.training(np.arange(20), pipeline.dataset.labels, range(3), 0, soft_targets) as batches:
        assert all((batch.soft_targets == batch.labels).all() for batch in batches)
