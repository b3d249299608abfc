import json
import tracemalloc
from unittest import mock

import av
import cv2
import numpy as np
import pytest
from support import ABC_SWIN

from faceage_jax import AgeEstimator, UserError
from faceage_jax.faces import following, video
from faceage_jax.faces.decode import read_photo
from faceage_jax.faces.quality import Quality
from faceage_jax.faces.sightings import Sighting

FPS = 10


def write_video(path, frames, rotation=0, **options):
    with av.open(path, "w") as container:
        stream = container.add_stream(
            "h264", rate=FPS, options={"crf": "12", "g": "5", "preset": "ultrafast"} | options
        )
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        container.metadata["title"] = "A title"
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return path


def scene(*placed):
    canvas = np.full((360, 640, 3), 110, np.uint8)
    for photo, x in placed:
        canvas[40 : 40 + len(photo), x : x + photo.shape[1]] = photo
    return canvas


@pytest.fixture(scope="module")
def estimator(demo_run, real_data):
    return AgeEstimator.load(demo_run(ABC_SWIN))


@pytest.fixture(scope="module")
def people(real_data):
    photos = [read_photo(path) for path in sorted((real_data / "AAF").iterdir())[400::1500]]
    return [cv2.resize(photo, (220, 220 * len(photo) // photo.shape[1]), interpolation=3)[:300] for photo in photos]


@pytest.fixture(scope="module")
def clip(people):
    """The second person comes in after a second."""
    return [scene((people[0], 2 * at), *[(people[1], 420 - 3 * at)] * (at >= FPS)) for at in range(3 * FPS)]


def test_two_people_give_two_tracks_and_a_drawn_copy(demo_run, estimator, clip, faceage, tmp_path):
    path = write_video(tmp_path / "clip.MP4", clip)
    command = "predict", f"--model={demo_run(ABC_SWIN)}", path, "--at_least=18"
    status, out, _ = faceage(*command, "--format=jsonl", f"--draw={tmp_path}/drawn")
    tracks = json.loads(out)["tracks"]
    assert [(track["first_second"], track["last_second"], track["frames"]) for track in tracks] == [
        (0, 2.8, 5),
        (1, 2.8, 5),
    ]
    stills = [estimator.predict(frame.pixels()) for frame in list(video.frames_of(path))[::2]]
    for track, on_the_right in zip(tracks, (False, True), strict=True):
        own = [face for faces in stills for face in faces if (face.box[0] > 320) == on_the_right]
        assert min(face.age for face in own) <= track["age"] <= max(face.age for face in own)
        assert track["high"] - track["low"] >= min(face.high - face.low for face in own)  # Five frames are one person.
    drawn = list(video.frames_of(tmp_path / "drawn/clip.mp4"))
    assert status == 0 and [frame.second for frame in drawn] == pytest.approx(np.arange(len(clip)) / FPS)
    yellow = [(np.abs(frame.pixels().astype(int) - (255, 210, 0)).max(-1) < 40)[:, 320:].sum() for frame in drawn]
    assert yellow[FPS - 1] < 50 and yellow[FPS + 1] > 500


def test_a_cut_to_someone_else_starts_a_new_track(estimator, people):
    frames = (scene((people[at // 4], 100)) for at in range(8))
    assert [(track.first_second, track.last_second) for track in estimator.predict_video(frames, fps=4)] == [
        (0, 0.75),
        (1, 1.75),
    ]
    with pytest.raises(UserError, match="fps=30"):
        estimator.predict_video([scene()])


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_a_phones_rotation_tag_is_followed(tmp_path, degrees):
    upright = np.zeros((64, 32, 3), np.uint8)
    upright[:16, :16] = 255
    # The tag is the anticlockwise turn that a player applies.
    path = write_video(tmp_path / "phone.mov", [np.rot90(upright, -degrees // 90).copy()], degrees)
    (frame,) = video.frames_of(path.read_bytes())
    assert np.abs(frame.pixels().astype(int) - upright).mean() < 3
    assert np.abs(cv2.VideoCapture(str(path)).read()[1].astype(int) - upright).mean() < 3


def test_what_is_no_video_is_named_and_a_playlist_is_not_followed(tmp_path):
    whole = write_video(tmp_path / "whole.mp4", [scene()] * 3).read_bytes()
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile whole.mp4\n")
    (tmp_path / "empty.mp4").touch()
    for source in (whole[:600], b"", b"text", tmp_path / "list.mp4", tmp_path / "empty.mp4"):
        with pytest.raises(UserError, match="not a video"):
            list(video.frames_of(source))
    with pytest.raises(UserError, match="missing file"):
        list(video.frames_of(tmp_path / "gone.mp4"))


def test_a_title_that_is_not_utf8_is_no_obstacle_and_an_unknown_codec_is_named(tmp_path):
    content = write_video(tmp_path / "a.mkv", [scene()]).read_bytes()
    assert len(list(video.frames_of(content.replace(b"A title", b"Caf\xe9 \xff\xfe")))) == 1
    with pytest.raises(UserError, match="codec"):
        list(video.frames_of(content.replace(b"V_MPEG4/ISO/AVC", b"V_NOBODY/KNOWS_")))


@pytest.mark.parametrize("mistake", [TypeError, ValueError, AttributeError])
def test_a_programming_error_is_not_blamed_on_the_file(monkeypatch, mistake):
    monkeypatch.setattr(av, "open", mock.Mock(side_effect=mistake))
    with pytest.raises(mistake):
        list(video.frames_of(b"video"))


@pytest.mark.parametrize("bf", ["0", "3"])  # B-frames are built on later ones too.
@pytest.mark.parametrize("skip", [0, 0.5])  # The decoder fails on a whole packet of zeros, and conceals half a one.
def test_damaged_frames_and_those_built_on_them_are_left_out_and_counted(tmp_path, caplog, bf, skip):
    noise = np.random.default_rng(0).integers(0, 256, (64, 256, 3), np.uint8)
    frames = [noise[:, 3 * at : 3 * at + 64].copy() for at in range(60)]
    path = write_video(tmp_path / "a.mp4", frames, preset="medium", g="20", bf=bf, sc_threshold="0", b_strategy="0")
    sound = [frame.pixels() for frame in video.frames_of(path)]
    assert len(sound) == 60 and not caplog.text
    with av.open(path) as container:
        packets = [(packet.pos, packet.size) for packet in container.demux()]
    for start, size in (packets[20], packets[21], packets[25]):
        content = bytearray(path.read_bytes())
        content[start + int(skip * size) : start + size] = bytes(size - int(skip * size))
        caplog.clear()
        kept = {round(second * FPS): pixels() for second, pixels in video.frames_of(content)}
        assert kept.keys() >= {*range(12), *range(40, 60)}
        assert all(np.array_equal(pixels, sound[at]) for at, pixels in kept.items())
        assert f"damaged video: {60 - len(kept)} frames" in caplog.text


def test_a_walker_keeps_one_track(estimator, people):
    small = cv2.resize(people[1], None, fx=0.4, fy=0.4, interpolation=cv2.INTER_AREA)
    assert len(estimator.predict_video((scene((small, 85 * at)) for at in range(6)), fps=5)) == 1


def test_people_who_cross_keep_their_own_tracks(estimator, people):
    one, other = (cv2.resize(photo, None, fx=0.7, fy=0.7, interpolation=cv2.INTER_AREA) for photo in people[:2])
    tracks = estimator.predict_video((scene((one, x), (other, 480 - x)) for x in range(0, 481, 60)), fps=5)
    moves = [np.sign(np.diff(track.boxes[:, 1])) for track in tracks if len(track.boxes) > 1]
    assert {tuple(set(own)) for own in moves} == {(1,), (-1,)}  # A swap would turn both back.


def test_a_long_trail_keeps_a_few_good_sightings_from_all_over_it():
    class OneFace:
        def every_face(self, photo, at_a_glance):
            crop = np.indices((112, 112, 3)).sum(0).astype(np.uint8)
            return [
                Sighting((0, 0, 99, 99), crop, Quality(random.random(), 200), None, random.choice([None, "too dark"]))
            ]

    random = np.random.default_rng(0)
    tracemalloc.start()
    (trail,) = following.trails((video.Frame(at / 5, lambda: None) for at in range(500)), OneFace())
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert peak < 50 * trail.last.crop.nbytes
    assert [sighting.unfit for _, sighting in trail.kept] == [None] * following.KEPT
    assert np.ptp([second for second, _ in trail.kept]) > 50
