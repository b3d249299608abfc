"""Reads a video as a player shows it: frame by frame, upright, and on one timeline."""

import collections
import contextlib
import functools
import io
import itertools
import logging
import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple

import av
import av.filter
import cv2
import numpy as np
from av.sidedata.sidedata import SideDataContainer

from faceage_jax import wording
from faceage_jax.errors import UserError
from faceage_jax.faces import decode, hdr
from faceage_jax.faces.decode import Photo, Rgb, UnreadablePhoto

Video = str | os.PathLike[str] | bytes | IO[bytes] | Iterable[Photo]

# Playlists and the like are left out: they would have FFmpeg open other files, or the network.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,asf,flv,ogg"}
_LOOK_AHEAD = 4  # Frames. This many B-frames usually depend on a frame that is shown after them.
_THREADS = 4  # Each one delays the report of a failed packet by a frame.
_LONGEST_GAP = 10  # Seconds. As in FFmpeg, a longer gap in a format such as MPEG-TS is where two clips were joined.

log = logging.getLogger(__name__)


class Frame(NamedTuple):
    second: float  # From the first frame. It never decreases.
    pixels: Callable[[], Rgb]  # Lazy, because converting costs more than decoding, and most frames are not searched.
    duration: float = 0  # Seconds on screen, where that is known.


class _Decoded(NamedTuple):
    second: float
    frame: av.VideoFrame


class _Timeline:
    """Turns timestamps, which start anew where clips were joined, into seconds from the first frame."""

    def __init__(self, stream: av.VideoStream) -> None:
        self._usual_duration = 1 / float(stream.guessed_rate or 30)
        may_jump = av.format.Flags.ts_discont in av.format.Flags(stream.container.format.flags)
        self._longest_gap = _LONGEST_GAP if may_jump else math.inf
        self._offset: float | None = None
        self._second, self._end, self.has_joins = 0.0, 0.0, False

    def place(self, frame: av.VideoFrame) -> _Decoded:
        second = self._end
        if frame.time is not None:
            step = 0 if self._offset is None else frame.time + self._offset - self._second
            # A clip starts with a key frame. Other frames also step back after damage, and as B-frames in AVI.
            joined = frame.key_frame and not -1e-3 < step <= self._longest_gap
            if self._offset is None or joined:
                self._offset, self.has_joins = self._end - frame.time, joined
            second = max(self._second, round(frame.time + self._offset, 6))
        self._second, self._end = second, second + self.duration(frame)
        return _Decoded(second, frame)

    def duration(self, frame: av.VideoFrame) -> float:
        return max(0, (frame.duration or 0) * float(frame.time_base or 0)) or self._usual_duration


def frames_of(video: Video, fps: float | None = None) -> Iterator[Frame]:
    """Returns the frames of a video file, or of a sequence of photos that are shown at `fps`."""
    if isinstance(video, io.TextIOBase):
        raise UserError("The video was opened as text. Open it with mode 'rb'.")
    if isinstance(video, str | os.PathLike | bytes | bytearray) or hasattr(video, "read"):
        return _from_file(io.BytesIO(video) if isinstance(video, bytes | bytearray) else video)
    if not isinstance(video, Iterable) or not (isinstance(fps, numbers.Real) and 0 < float(fps) < math.inf):
        raise UserError("A video is a path, bytes, an open file, or frames together with their rate, as in fps=30.")
    return (Frame(at / float(fps), functools.partial(decode.read_photo, frame)) for at, frame in enumerate(video))


@contextlib.contextmanager
def _reporting_bad_video() -> Iterator[None]:
    try:
        yield
    except (av.FFmpegError, OSError) as error:
        cause = error.strerror or error
        raise UnreadablePhoto(f"not a video that FFmpeg can read, or a damaged one ({cause!s:.100})") from error


def _from_file(source: Any) -> Iterator[Frame]:
    with _reporting_bad_video(), contextlib.ExitStack() as opened:
        try:
            file = opened.enter_context(open(source, "rb")) if isinstance(source, str | os.PathLike) else source
        except (OSError, ValueError) as error:  # ValueError: the path holds a null character.
            raise UnreadablePhoto(decode.why_unopened(error)) from error
        container = opened.enter_context(av.open(file, "r", container_options=_OPTIONS))
        if not isinstance(stream := container.streams.best("video"), av.VideoStream):
            raise UnreadablePhoto("holds no video")
        if (decoder := stream.codec_context) is None:
            raise UnreadablePhoto("uses a video codec that FFmpeg cannot decode; convert it to H.264")
        decoder.thread_type, decoder.thread_count = "AUTO", _THREADS
        timeline, pixel_aspect = _Timeline(stream), float(stream.sample_aspect_ratio or 1)
        before = current = end = None
        for after in itertools.chain(_intact_frames(container.demux(stream), timeline), [None]):
            if current:
                window = [(neighbour or current).frame for neighbour in (before, current, after)]
                duration = after.second - current.second if after else timeline.duration(current.frame)
                end = current.second + duration
                yield Frame(current.second, functools.partial(_as_displayed, window, pixel_aspect), duration)
            before, current = current, after
        stated = (stream.duration or 0) * float(stream.time_base or 0) or (container.duration or 0) / av.time_base
    if end is None:
        raise UnreadablePhoto("holds no frame that can be decoded")
    if end < 0.9 * stated - 1 and not timeline.has_joins:
        log.warning("A video's frames end at %.1f s of %.1f s, so it may be cut short.", end, stated)


def _intact_frames(packets: Iterable[av.Packet], timeline: _Timeline) -> Iterator[_Decoded | None]:
    """Decodes the packets, and yields None where damaged frames are left out.

    Damage smears every frame up to the next key frame, and a smeared face would get a wrong age.
    """
    waiting = collections.deque[_Decoded]()
    since_failure = collections.deque[int | None](maxlen=64)  # The timestamps of the latest packets.
    damaged, smeared, left_out = False, False, 0
    for packet in packets:
        left_out += bool(packet.size) and not packet.is_discard
        try:
            frames = [frame for frame in packet.decode() if isinstance(frame, av.VideoFrame)]
            since_failure.append(packet.pts)
        except av.InvalidDataError:
            frames, damaged, smeared = [], True, True
            since_failure.clear()
        for frame in frames:
            if smeared or frame.is_corrupt:
                waiting.clear()
                yield None
                # A key frame from before a failed packet may come out after it.
                recovered = frame.key_frame and (frame.pts is None or frame.pts in since_failure)
                damaged, smeared = True, frame.is_corrupt or not recovered
            waiting.append(timeline.place(frame))
            if len(waiting) > _LOOK_AHEAD:
                left_out -= 1
                yield waiting.popleft()
    yield from (last := [] if smeared else list(waiting))
    if damaged:
        log.warning("Left out of a damaged video: %s.", wording.count_of(left_out - len(last), "frame"))


@_reporting_bad_video()
def _as_displayed(window: list[av.VideoFrame], pixel_aspect: float) -> Rgb:
    """Returns the middle one of three frames: deinterlaced, tone-mapped, with square pixels, and upright."""
    frame = window[1]
    whole = _deinterlaced(window) if frame.interlaced_frame or _is_combed(frame) else frame
    width = round(frame.width * np.clip(pixel_aspect, 0.25, 4))
    if frame.color_trc in hdr.CURVES:
        signal = whole.to_ndarray(format="rgb48le", width=width)
        pixels = hdr.tone_mapped(signal, frame.color_trc, frame.color_primaries)
    else:
        pixels = whole.to_ndarray(format="rgb24", width=width)
    # `frame.rotation` takes a mirror for a half turn, and `frame.side_data` keeps the frame alive in a cycle.
    if matrix := SideDataContainer(frame).get("DISPLAYMATRIX"):  # type: ignore[call-arg]  # The stub is wrong.
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # It moves (x, y) to (ax + cy, bx + dy).
        if abs(b) > abs(a):
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return np.ascontiguousarray(pixels)


def _is_combed(frame: av.VideoFrame) -> bool:
    """Detects interlacing without a flag: in some region, adjacent rows differ more than alternate rows."""
    if frame.height < 64:
        return False
    luma = frame.to_ndarray(format="gray", width=128, interpolation="POINT").astype(np.float32)
    differences = (abs(luma[gap:] - luma[:-gap]) for gap in (1, 2))
    adjacent, alternate = (cv2.resize(each, (8, 8), interpolation=cv2.INTER_AREA) for each in differences)
    return bool((adjacent > 1.5 * alternate + 2).any())


def _deinterlaced(window: list[av.VideoFrame]) -> av.VideoFrame:
    frame, graph = window[1], av.filter.Graph()
    source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=frame.time_base)
    graph.link_nodes(source, graph.add("bwdif", "mode=send_frame"), graph.add("buffersink"))
    for other in window:
        fits = (other.width, other.height, other.format.name) == (frame.width, frame.height, frame.format.name)
        graph.vpush(other if fits else frame)
    graph.vpull()
    return graph.vpull()
