"""Writes copies of photos and videos with the ages drawn on them."""

import itertools
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import IO

import av
import cv2
import numpy as np

from faceage_jax.commands.formats import Outcome
from faceage_jax.commands.pictures import PictureFolder, caption
from faceage_jax.faces import decode, tracking, video
from faceage_jax.faces.decode import Rgb
from faceage_jax.inference.answers import Face, Track

_YELLOW, _GREY = (255, 210, 0), (200, 200, 200)
_TICK = Fraction(1, 90_000)
_BT_709, _LIMITED_RANGE = 1, 1  # FFmpeg's numbers. Without these tags, each player guesses the colours.


def copy_into(folder: PictureFolder, outcome: Outcome) -> None:
    with folder.new(Path(outcome.path).stem, ".mp4" if outcome.video else ".jpg") as file:
        if outcome.video:
            _write_video(file, outcome.path, [track for track in outcome.answers if isinstance(track, Track)])
            return
        with decode.decoded(outcome.path) as (pixels, reduction):
            canvas = pixels.copy()
            for skipped in outcome.skipped:
                _label(canvas, np.array(skipped.box) / reduction, skipped.reason, _GREY)
            for face in outcome.answers:
                assert isinstance(face, Face)
                _label(canvas, np.array(face.box) / reduction, caption(face), _YELLOW)
            file.write(cv2.imencode(".jpg", cv2.cvtColor(canvas, cv2.COLOR_RGB2BGR, canvas))[1].tobytes())


def _write_video(file: IO[bytes], path: str, tracks: Sequence[Track]) -> None:
    """Writes the video upright, without sound, and with each frame at its own time."""
    frames = video.frames_of(path)
    first, tick = next(frames), -1
    height, width = (side + side % 2 for side in first.pixels().shape[:2])
    with av.open(file, "w", format="mp4") as container:
        # With B-frames, an MP4 whose frames differ in duration would state the wrong length.
        stream = container.add_stream("h264", options={"preset": "veryfast", "bf": "0"})
        assert isinstance(stream, av.VideoStream)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.time_base, encoder.color_range = width, height, _TICK, _LIMITED_RANGE
        encoder.colorspace = encoder.color_primaries = encoder.color_trc = _BT_709
        for shown in itertools.chain([first], frames):
            frame = av.VideoFrame.from_ndarray(_with_tracks(shown, tracks), "rgb24")
            frame = frame.reformat(width, height, "yuv420p", dst_colorspace=_BT_709, dst_color_range=_LIMITED_RANGE)
            tick = max(tick + 1, round(shown.second / _TICK))
            frame.time_base, frame.pts = _TICK, tick
            container.mux(stream.encode(frame))
        for packet in stream.encode():
            packet.duration = round(shown.duration / _TICK)  # The muxer needs this for the last frame only.
            container.mux(packet)


def _with_tracks(frame: video.Frame, tracks: Sequence[Track]) -> Rgb:
    canvas = np.array(frame.pixels())
    for track in tracks:
        if track.first_second <= frame.second < track.last_second + tracking.SEARCH_INTERVAL - 1e-3:
            box = np.array([np.interp(frame.second, track.boxes[:, 0], edge) for edge in track.boxes.T[1:]])
            _label(canvas, box, caption(track), _YELLOW)
    return canvas


def _label(canvas: Rgb, box: np.ndarray, text: str, colour: tuple[int, int, int]) -> None:
    x, y, w, h = box.round().astype(int).tolist()
    size, line = max(0.4, w / 250 * min(1, 12 / len(text))), max(1, w // 120)
    (width, height), below = cv2.getTextSize(text, cv2.FONT_HERSHEY_SIMPLEX, size, line)
    left, top = max(0, min(x, canvas.shape[1] - width - 2 * line)), max(0, y - height - 2 * below)
    cv2.rectangle(canvas, (x, y), (x + w, y + h), colour, line)
    cv2.rectangle(canvas, (left, top), (left + width + 2 * line, top + height + 2 * below), colour, cv2.FILLED)
    cv2.putText(
        canvas, text, (left + line, top + height + below), cv2.FONT_HERSHEY_SIMPLEX, size, (0, 0, 0), line, cv2.LINE_AA
    )
