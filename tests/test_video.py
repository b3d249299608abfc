import contextlib
import json
import tracemalloc
from unittest import mock

import av
import cv2
import numpy as np
import pytest
from support import ABC_SWIN

from faceage_jax import AgeEstimator, UserError
from faceage_jax.commands import annotate
from faceage_jax.commands.formats import Outcome
from faceage_jax.commands.pictures import PictureFolder
from faceage_jax.faces import tracking, video
from faceage_jax.faces.box import Box
from faceage_jax.faces.crops import FaceCrop
from faceage_jax.faces.decode import read_photo
from faceage_jax.faces.quality import Quality

FPS = 10


def write_video(path, frames, display=None, ticks=None, durations=(), **options):
    """`ticks` are the frames' timestamps, and `display` is a rotation and whether to mirror."""
    with av.open(path, "w") as container:
        container.metadata["title"] = "A title"
        stream = container.add_stream("h264", FPS, {"crf": "12", "g": "5", "preset": "ultrafast"} | options)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        if display:
            stream.set_display_rotation(*display)
        pictures = [av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24") for frame in frames]
        for picture, tick in zip(pictures, ticks or range(len(frames)), strict=True):
            picture.pts = tick
        packets = [packet for picture in [*pictures, None] for packet in stream.encode(picture)]
        for packet, duration in zip(packets, durations, strict=False):
            packet.duration = duration
        container.mux(packets)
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
    assert status == 0
    assert [frame.second for frame in drawn] == pytest.approx(np.arange(len(clip)) / FPS)
    yellow = [(np.abs(frame.pixels().astype(int) - (255, 210, 0)).max(-1) < 40)[:, 320:].sum() for frame in drawn]
    assert yellow[FPS - 1] < 50
    assert yellow[FPS + 1] > 500


def test_a_cut_to_someone_else_starts_a_new_track(estimator, people):
    frames = (scene((people[at // 4], 100)) for at in range(8))
    assert [(track.first_second, track.last_second) for track in estimator.predict_video(frames, fps=4)] == [
        (0, 0.75),
        (1, 1.75),
    ]
    with pytest.raises(UserError, match="fps=30"):
        estimator.predict_video([scene()])


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_a_phones_rotation_and_mirror_tags_are_followed(tmp_path, degrees, mirrored):
    upright = np.zeros((64, 32, 3), np.uint8)
    upright[:16, :16] = 255
    # A player turns the stored frame anticlockwise, and then mirrors it.
    stored = np.rot90(upright[:, ::-1] if mirrored else upright, -degrees // 90)
    path = write_video(tmp_path / "phone.mov", [stored], (degrees, mirrored))
    (frame,) = video.frames_of(path.read_bytes())
    assert np.abs(frame.pixels().astype(int) - upright).mean() < 3
    if not mirrored:  # OpenCV knows only rotations.
        assert np.abs(cv2.VideoCapture(str(path)).read()[1].astype(int) - upright).mean() < 3


class GreyFaces:
    """Finds one face in each frame. Frames of different greys show different people."""

    def every_face(self, photo, quick):
        crop = np.random.default_rng(round(photo.pixels.mean() / 50)).integers(0, 256, (14, 14, 3), np.uint8)
        return [FaceCrop(Box(0, 0, 99, 99), crop, Quality(1, 200), None)]


def greys(*levels):
    return [np.full((64, 64, 3), level, np.uint8) for level in levels]


def spans(source):
    tracklets = tracking.tracklets(video.frames_of(source), GreyFaces())
    return [(round(one.path[0][0], 2), round(one.path[-1][0], 2), len(one.kept)) for one in tracklets]


def test_held_frames_give_the_tracks_of_a_constant_rate_and_keep_their_length_when_drawn(tmp_path):
    constant = write_video(tmp_path / "constant.mp4", greys(0, *[100] * 99, *[200] * 100))
    held = write_video(tmp_path / "held.mp4", greys(0, 100, 200), ticks=[0, 1, 100], durations=[1, 99, 100])
    assert spans(constant) == [(0, 0, 1), (0.2, 9.8, 5), (10, 19.8, 5)]
    assert spans(held) == [(0, 0, 1), (0.1, 9.8, 5), (10, 19.8, 5)]
    annotate.copy_into(PictureFolder(tmp_path / "drawn"), Outcome(str(held), video=True))
    drawn = video.frames_of(tmp_path / "drawn/held.mp4")
    assert [frame.duration for frame in drawn] == pytest.approx([0.1, 9.9, 10])


@pytest.mark.parametrize(("first", "second"), [(0, 0), (500, 0), (0, 25), (0, 30), (0, 5000)])
def test_joined_clips_follow_one_another_whatever_their_timestamps(tmp_path, caplog, first, second):
    clips = [
        write_video(tmp_path / "part.ts", greys(level) * 30, ticks=range(start, start + 30)).read_bytes()
        for level, start in ((100, first), (200, second))
    ]
    assert spans(b"".join(clips)) == [(0, 2.8, 5), (3, 5.8, 5)]
    assert not caplog.text


def test_b_frames_in_an_avi_are_not_taken_for_joins(tmp_path):
    path = write_video(tmp_path / "a.avi", greys(*range(40)), preset="medium", g="20", bf="3", b_strategy="0")
    seconds = [frame.second for frame in video.frames_of(path)]
    assert seconds == sorted(seconds)
    assert seconds[-1] == pytest.approx(3.9)


def test_the_real_clips_with_held_frames_and_a_join(estimator, real_data):
    def tracks(name):
        found = estimator.predict_video(real_data / "videos" / name)
        return [(round(track.first_second), round(track.last_second)) for track in found]

    assert tracks("held_frames.mp4") == [(0, 10), (0, 10), (10, 20)]  # Two children, then an adult.
    assert [track.frames for track in estimator.predict_video(real_data / "videos/held_frames.mp4")] == [5, 5, 5]
    assert tracks("two_clips_joined.ts") == [(0, 3), (0, 3), (3, 6)]


@pytest.mark.parametrize("flags", ["+ildct+ilme", "-ildct"])  # A careless conversion keeps the comb and drops the flag.
def test_an_interlaced_clip_shows_one_moment_in_each_frame(tmp_path, flags):
    fields = [
        cv2.circle(np.zeros((128, 256, 3), np.uint8), (60 + 12 * at, 64), 40, (250, 120, 60), -1) for at in range(10)
    ]
    fields = np.array([cv2.blur(field, (5, 5)) for field in fields])
    woven = fields[::2].copy()
    woven[:, 1::2] = fields[1::2, 1::2]
    frames = list(video.frames_of(write_video(tmp_path / "a.ts", woven, flags=flags)))
    errors = np.abs(cv2.cvtColor(frames[2].pixels(), cv2.COLOR_RGB2GRAY) - fields[4:6] @ [0.299, 0.587, 0.114])
    assert (np.abs(woven[2].astype(int) - fields[4]).max(-1) > 40).mean() > 0.02
    assert (errors > 40).mean((1, 2)).min() < 0.002


def test_a_drawn_copy_names_its_colours(tmp_path):
    red, green, blue = colour = 200, 60, 30
    path = write_video(tmp_path / "a.mp4", [np.full((64, 64, 3), colour, np.uint8)])
    annotate.copy_into(PictureFolder(tmp_path / "drawn"), Outcome(str(path), video=True))
    with av.open(tmp_path / "drawn/a.mp4") as container:
        (frame,) = container.decode(video=0)
    assert frame.colorspace == 1
    assert frame.color_primaries == 1
    assert frame.color_trc == 1
    assert frame.color_range == 1
    luma_by_bt_709 = 16 + 219 / 255 * (0.2126 * red + 0.7152 * green + 0.0722 * blue)
    assert frame.to_ndarray()[32, 32] == pytest.approx(luma_by_bt_709, abs=2)


def test_what_is_no_video_is_named_and_a_playlist_is_not_followed(tmp_path):
    whole = write_video(tmp_path / "whole.mp4", [scene()] * 3).read_bytes()
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile whole.mp4\n")
    (tmp_path / "empty.mp4").touch()
    for source in (whole[:600], b"", b"text", tmp_path / "list.mp4", tmp_path / "empty.mp4"):
        with pytest.raises(UserError, match="not a video"):
            list(video.frames_of(source))
    with pytest.raises(UserError, match="missing file"):
        list(video.frames_of(tmp_path / "gone.mp4"))


@pytest.mark.parametrize("name", ["a[1].mp4", "a*?.mp4", "a%03d.mp4", "concat:a1|a1.mp4", "caf\udce9 .mp4"])
def test_a_videos_name_is_neither_a_pattern_nor_a_url(tmp_path, name):
    write_video(tmp_path / "a1.mp4", greys(0))
    path = write_video(tmp_path / "b.mp4", greys(0, 0)).rename(tmp_path / name)
    assert len(list(video.frames_of(path))) == 2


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


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "avi"])
def test_any_damage_gives_frames_in_order_or_one_message(tmp_path, suffix):
    whole = np.frombuffer(write_video(tmp_path / f"a.{suffix}", greys(*range(0, 240, 20))).read_bytes(), np.uint8)
    random = np.random.default_rng(0)
    for _ in range(25):
        content = whole.copy()
        content[random.integers(len(whole), size=8)] = random.integers(256, size=8)
        with contextlib.suppress(UserError):
            seconds = [frame.second for frame in video.frames_of(content.tobytes()) if frame.pixels().size]
            assert seconds == sorted(seconds)


@pytest.mark.parametrize("bf", ["0", "3"])  # B-frames are built on later ones too.
@pytest.mark.parametrize("skip", [0, 0.5])  # The decoder fails on a whole packet of zeros, and conceals half a one.
def test_damaged_frames_and_those_built_on_them_are_left_out_and_counted(tmp_path, caplog, bf, skip):
    noise = np.random.default_rng(0).integers(0, 256, (64, 256, 3), np.uint8)
    frames = [noise[:, 3 * at : 3 * at + 64].copy() for at in range(60)]
    path = write_video(tmp_path / "a.mp4", frames, preset="medium", g="20", bf=bf, sc_threshold="0", b_strategy="0")
    sound = [frame.pixels() for frame in video.frames_of(path)]
    assert len(sound) == 60
    assert not caplog.text
    with av.open(path) as container:
        packets = [(packet.pos, packet.size) for packet in container.demux()]
    for start, size in (packets[20], packets[21], packets[25]):
        content = bytearray(path.read_bytes())
        content[start + int(skip * size) : start + size] = bytes(size - int(skip * size))
        caplog.clear()
        kept = {round(second * FPS): pixels() for second, pixels, _ in video.frames_of(content)}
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


def test_a_long_track_keeps_a_few_good_detections_from_all_over_it():
    class OneFace:
        def every_face(self, photo, quick):
            crop = np.indices((112, 112, 3)).sum(0).astype(np.uint8)
            return [
                FaceCrop(
                    Box(0, 0, 99, 99), crop, Quality(random.random(), 200), None, random.choice([None, "too dark"])
                )
            ]

    random = np.random.default_rng(0)
    tracemalloc.start()
    (tracklet,) = tracking.tracklets((video.Frame(at / 5, lambda: None) for at in range(500)), OneFace())
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert peak < 50 * tracklet.last.crop.nbytes
    assert [detection.skip_reason for _, detection in tracklet.kept] == [None] * tracking.KEPT
    assert np.ptp([second for second, _ in tracklet.kept]) > 50
