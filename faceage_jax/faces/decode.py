"""A photo from any source as upright 8-bit sRGB."""

import contextlib
import errno
import functools
import io
import os
import struct
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import cv2
import numpy as np
import pillow_heif
from jaxtyping import UInt8
from PIL import ExifTags, Image, ImageCms

from faceage_jax.errors import UserError
from faceage_jax.faces import hdr

Rgb = UInt8[np.ndarray, "height width 3"]
Photo = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Image.Image | Rgb

MAX_PIXELS = 250_000_000
_PIXELS_IN_FLIGHT = 150_000_000  # Over all threads. Each takes up to 15 bytes on its way.
_LEAST_REDUCED_SIDE = 4000  # A JPEG is decoded at a half or a quarter of its size if that leaves this much.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "JPEG2000", "PPM")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TOO_LARGE = f"larger than the limit of {MAX_PIXELS // 1_000_000} megapixels"

pillow_heif.register_heif_opener()
# Pillow's own limit is below what phones take.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadablePhoto(UserError):
    """The message is the reason alone; callers know the path."""


class Decoded(NamedTuple):
    pixels: Rgb
    reduction: float = 1.0  # The photo's own pixels to one of these.


class _Budget:
    """Lets threads hold only so many pixels together. A larger photo has it to itself."""

    def __init__(self) -> None:
        self._left, self._changed = _PIXELS_IN_FLIGHT, threading.Condition()

    @contextlib.contextmanager
    def holding(self, pixels: int) -> Iterator[None]:
        share = min(pixels, _PIXELS_IN_FLIGHT)
        with self._changed:
            self._changed.wait_for(lambda: self._left >= share)
            self._left -= share
        try:
            yield
        finally:
            with self._changed:
                self._left += share
                self._changed.notify_all()


_budget = _Budget()


def read_photo(photo: Photo) -> Rgb:
    """At its full size."""
    with decoded(photo, reduce=False) as (pixels, _):
        return pixels


@contextlib.contextmanager
def decoded(photo: Photo, reduce: bool = True) -> Iterator[Decoded]:
    """Waits while other threads hold too many pixels. Let go of them on leaving."""
    if not isinstance(photo, str | os.PathLike | bytes):
        photo = detached(photo, copy=False)
    if isinstance(photo, np.ndarray):
        yield Decoded(photo)
        return
    with contextlib.ExitStack() as held:
        with _as_unreadable():
            image = photo if isinstance(photo, Image.Image) else held.enter_context(_opened(photo))
            _check_size(image.width, image.height)
            width, own = image.width, image is not photo  # A caller's image is left as it is.
            deep = own and ";16" in str(getattr(image, "tile", "")) and image.mode in ("RGB", "RGBA")
            if own and reduce and (factor := max(image.size) // _LEAST_REDUCED_SIDE) > 1:
                image.draft(None, (max(1, image.width // factor), max(1, image.height // factor)))
            reduction = width / image.width
            held.enter_context(_budget.holding(image.width * image.height))
            pixels = _to_rgb(_upright(_in_full_depth(image, photo) if deep else image), image.info.get("icc_profile"))
            curve, primaries = _coding(image, photo)
            pixels = hdr.tone_mapped(pixels, curve, primaries) if curve in hdr.CURVES else pixels
        yield Decoded(pixels, reduction)


def detached(photo: object, copy: bool = True) -> str | bytes | Image.Image | Rgb:
    """The photo as it is now, whatever its owner goes on to write into it, or close."""
    if isinstance(photo, str | os.PathLike):
        return os.fsdecode(photo)
    with _as_unreadable():
        if isinstance(photo, np.ndarray):
            if photo.dtype != np.uint8 or photo.ndim != 3 or photo.shape[2] != 3 or not photo.size:
                raise UnreadablePhoto(f"is {photo.dtype} {photo.shape}, not uint8 RGB of shape (height, width, 3)")
            _check_size(*photo.shape[:2])
            return np.array(photo, order="C", copy=copy or None)
        if isinstance(photo, Image.Image):
            _check_size(*photo.size)
            return photo.copy() if copy else photo
        content = photo.read() if hasattr(photo, "read") and not isinstance(photo, io.TextIOBase) else photo
    if not isinstance(content, bytes | bytearray | memoryview):
        kinds = "a path, bytes, a file open in binary mode, a PIL image or a uint8 RGB array"
        raise UnreadablePhoto(f"is a {type(content).__name__}, and not {kinds}")
    return bytes(content)


def bulk(photo: object) -> float:
    """The share of the pixels in flight that a photo takes while it waits."""
    if isinstance(photo, Image.Image):
        return photo.width * photo.height / _PIXELS_IN_FLIGHT
    return (
        (photo.size if isinstance(photo, np.ndarray) else len(photo) if isinstance(photo, bytes) else 0)
        / 3
        / _PIXELS_IN_FLIGHT
    )


def _opened(source: str | os.PathLike[str] | bytes) -> Image.Image:
    if source == b"":
        raise UnreadablePhoto("empty; rewind a file that has been read")
    return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=_FORMATS)


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise UnreadablePhoto(_TOO_LARGE if width and height else "has no pixels")


@contextlib.contextmanager
def _as_unreadable() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise UnreadablePhoto(_TOO_LARGE) from error
    except Image.UnidentifiedImageError as error:
        raise UnreadablePhoto("not a JPEG, PNG, WebP, TIFF, HEIC, AVIF or other known image") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, AssertionError, struct.error) as error:
        unopened = isinstance(error, OSError) and error.filename
        reason = why_unopened(error) if unopened else f"truncated or damaged image ({str(error).strip()!s:.100})"
        raise UnreadablePhoto(reason) from error


def why_unopened(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "missing file"
    if isinstance(error, IsADirectoryError):
        return "a folder, and no photo was found in it"
    if getattr(error, "errno", None) == errno.ENAMETOOLONG:
        return "too long for a path; pass an encoded image as bytes, after any base64.b64decode"
    return f"cannot be opened ({getattr(error, 'strerror', error)})"


def _upright(image: Image.Image) -> Image.Image:
    # Not `ImageOps.exif_transpose`: it writes the EXIF back, which fails on any camera's mistyped tag.
    image.load()  # First, because TIFF and HEIC turn themselves as they load, and then drop the tag.
    turn = None
    with contextlib.suppress(SyntaxError, struct.error):  # Viewers show a photo whose EXIF block is broken.
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _coding(image: Image.Image, source: Photo) -> tuple[int, int]:
    """The curve and the primaries that a HEIC or an AVIF names in place of a colour profile, or zeros."""
    if image.info.get("icc_profile"):
        return 0, 0
    if image.format == "AVIF" and isinstance(source, str | os.PathLike | bytes):  # Pillow does not pass them on.
        import av  # Every input process loads this module, and none needs FFmpeg.

        content = source if isinstance(source, bytes) else Path(source).read_bytes()
        with contextlib.suppress(av.FFmpegError, IndexError), av.open(io.BytesIO(content), "r", "mov") as container:
            codec = container.streams.video[0].codec_context
            return codec.color_trc, codec.color_primaries
    named = image.info.get("nclx_profile") or {}
    return named.get("transfer_characteristics", 0), named.get("color_primaries", 0)


def _in_full_depth(image: Image.Image, source: Photo) -> Image.Image:
    """Of 16-bit colour Pillow keeps the top byte, which is next to nothing where a camera filled only 12 bits."""
    if np.max(image.getextrema()[:3]) >= 64:
        return image
    content = np.frombuffer(source, np.uint8) if isinstance(source, bytes) else np.fromfile(str(source), np.uint8)
    values = cv2.imdecode(content, cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH)  # This turns it upright as well.
    return image if values is None else _to_8_bits(values)


def _to_8_bits(values: np.ndarray) -> Image.Image:
    """They are taken to have the fewest of 8, 10, 12, 14 and 16 bits that hold them all."""
    bits = next((bits for bits in (8, 10, 12, 14) if values.max() < 1 << bits), 16)
    return Image.fromarray((values.clip(0, 65535) >> bits - 8).astype(np.uint8))


def _to_rgb(image: Image.Image, profile: bytes | None) -> Rgb:
    if image.mode == "F":
        raise UnreadablePhoto("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white.
        image = _to_8_bits(np.asarray(image))
    if image.has_transparency_data:  # Pixels under full transparency can hold anything.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    if profile and (to_srgb := _to_srgb(profile, image.mode)):
        image = to_srgb.point(image)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


@functools.lru_cache(16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB itself, and for a profile that is damaged or for other colours, which viewers ignore too."""
    with contextlib.suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if not (source.profile.profile_description or "").startswith("sRGB IEC61966"):
            return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None
