"""A video's frames, upright, one at a time."""

import collections
import contextlib
import functools
import io
import logging
import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple

import av
import numpy as np

from faceage_jax import wording
from faceage_jax.errors import UserError
from faceage_jax.faces import decode, hdr
from faceage_jax.faces.decode import Photo, Rgb, UnreadablePhoto

Video = str | os.PathLike[str] | bytes | IO[bytes] | Iterable[Photo]

# Playlists and the like are left out: they would have FFmpeg open other files, or the network.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,asf,flv,ogg"}
# Before version 19, PyAV refuses a video whose title is not UTF-8. Version 19 accepts it, and has no such argument.
_ANY_TITLE: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
_LOOKING_AHEAD = 4  # Frames. So many are usually built on one that is shown after them.
_THREADS = 4  # Each one delays the news of a failed packet by a frame.

log = logging.getLogger(__name__)


class Frame(NamedTuple):
    second: float  # From the first frame.
    pixels: Callable[[], Rgb]  # Converting costs more than decoding, and most frames are not looked at.


def frames_of(video: Video, fps: float | None = None) -> Iterator[Frame]:
    if isinstance(video, str | os.PathLike | bytes | bytearray) or hasattr(video, "read"):
        return _from_file(io.BytesIO(video) if isinstance(video, bytes | bytearray) else video)
    if not isinstance(video, Iterable) or not (isinstance(fps, numbers.Real) and 0 < float(fps) < math.inf):
        raise UserError("A video is a path, bytes, an open file, or frames together with their rate, as in fps=30.")
    return (Frame(at / float(fps), functools.partial(decode.read_photo, frame)) for at, frame in enumerate(video))


def _from_file(source: object) -> Iterator[Frame]:
    with contextlib.ExitStack() as opened:
        try:
            file = opened.enter_context(open(source, "rb")) if isinstance(source, str | os.PathLike) else source
        except (OSError, ValueError) as error:
            raise UnreadablePhoto(decode.why_unopened(error)) from error
        try:
            container = opened.enter_context(av.open(file, "r", container_options=_OPTIONS, **_ANY_TITLE))
            if not isinstance(stream := container.streams.best("video"), av.VideoStream):
                raise UnreadablePhoto("holds no video")
            if (decoder := stream.codec_context) is None:
                raise UnreadablePhoto("uses a video codec that FFmpeg cannot decode; convert it to H.264")
            decoder.thread_type, decoder.thread_count = "AUTO", _THREADS
            start, second, count = 0.0, 0.0, 0
            for count, frame in enumerate(_sound_frames(container.demux(stream)), start=1):
                second = (count - 1) / float(stream.guessed_rate or 30) if frame.time is None else frame.time
                start = second if count == 1 else start
                yield Frame(second - start, functools.partial(_upright, frame, float(stream.sample_aspect_ratio or 1)))
            stated = float(
                stream.duration * (stream.time_base or 0)
                if stream.duration
                else (container.duration or 0) / av.time_base
            )
        except (av.FFmpegError, OSError) as error:
            cause = getattr(error, "strerror", None) or error
            raise UnreadablePhoto(f"not a video that FFmpeg can read, or a damaged one ({cause!s:.100})") from error
    if not count:
        raise UnreadablePhoto("holds no frame that can be decoded")
    if second - start < 0.9 * stated - 1:
        log.warning("A video's frames end at %.1f s of %.1f, so it may be cut short.", second - start, stated)


def _sound_frames(packets: Iterable[av.Packet]) -> Iterator[av.VideoFrame]:
    """Damage smears every frame up to the next key frame, and a smeared face would get a wrong age."""
    held, failed_at = collections.deque[av.VideoFrame](), -math.inf
    damaged, smeared, left_out = False, False, 0
    for packet in packets:
        left_out += bool(packet.size) and not packet.is_discard
        try:
            frames = [frame for frame in packet.decode() if isinstance(frame, av.VideoFrame)]
        except av.InvalidDataError:
            frames, damaged, smeared = [], True, True
            failed_at = failed_at if packet.pts is None else max(failed_at, packet.pts)
        for frame in frames:
            if smeared or frame.is_corrupt:
                held.clear()
                # A key frame from before a failed packet may come out after it.
                mends = frame.key_frame and (frame.pts is None or frame.pts > failed_at)
                damaged, smeared = True, frame.is_corrupt or not mends
            held.append(frame)
            if len(held) > _LOOKING_AHEAD:
                left_out -= 1
                yield held.popleft()
    yield from (last := [] if smeared else list(held))
    if damaged:
        log.warning("Left out of a damaged video: %s.", wording.count_of(left_out - len(last), "frame"))


def _upright(frame: av.VideoFrame, pixel_aspect: float) -> Rgb:
    width = round(frame.width * np.clip(pixel_aspect, 0.25, 4))
    if frame.color_trc in hdr.CURVES:
        signal = frame.to_ndarray(format="rgb48le", width=width)
        pixels = hdr.tone_mapped(signal, frame.color_trc, frame.color_primaries)
    else:
        pixels = frame.to_ndarray(format="rgb24", width=width)
    return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))
