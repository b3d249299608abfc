"""Decodes a photo from any source to upright 8-bit sRGB."""

import contextlib
import errno
import functools
import io
import math
import os
import re
import struct
import threading
from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple

import cv2
import numpy as np
import pillow_heif
from jaxtyping import UInt8, UInt16
from PIL import Image, ImageCms
from PIL.ExifTags import Base as Tag

from faceage_jax.errors import UserError
from faceage_jax.faces import hdr
from faceage_jax.runtime.library_call import shared

Rgb = UInt8[np.ndarray, "height width 3"]
Photo = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Image.Image | Rgb

MAX_PIXELS = 250_000_000
_MEGAPIXELS_AT_ONCE = 150  # For all threads together. Decoding takes up to 15 bytes for each pixel.
_LEAST_REDUCED_SIDE = 4000  # A JPEG is decoded at a half or a quarter of its size if that leaves this much.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "JPEG2000", "PPM")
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
_SATURATED = 0.97  # Of a sensor's range. Values that end this near its top show which range that is.

_megapixels, _queue = threading.Semaphore(_MEGAPIXELS_AT_ONCE), threading.Lock()


class UnreadablePhoto(UserError):
    """A photo that cannot be decoded. The message is only the reason, and the caller adds the path."""


class TooManyPixels(UserError):
    """A photo is larger than the limit that the caller set."""


class Decoded(NamedTuple):
    pixels: Rgb
    reduction: float = 1.0  # The photo's full width divided by the width of `pixels`.


def read_photo(photo: Photo) -> Rgb:
    """Decodes a photo at its full size."""
    with decoded(photo, reduce=False) as (pixels, _):
        return pixels


@contextlib.contextmanager
def decoded(photo: Photo, reduce: bool = True, least_side: int | None = None) -> Iterator[Decoded]:
    """Decodes a photo, once other threads hold few enough pixels. Do not keep the pixels after the block.

    With `reduce`, a large JPEG is decoded at a fraction of its size, but with a long side of at least `least_side`.
    """
    photo = detached(photo, copy=False)
    if isinstance(photo, np.ndarray):
        yield Decoded(photo)
        return
    with contextlib.ExitStack() as held:
        with _calling_pillow():
            file, image = (None, photo) if isinstance(photo, Image.Image) else _open(photo, held)
        _check_size(image.width, image.height)
        width = image.width
        if file and reduce and (factor := max(image.size) // (least_side or _LEAST_REDUCED_SIDE)) > 1:
            image.draft(None, (max(1, image.width // factor), max(1, image.height // factor)))
        reduction = width / image.width
        with _queue:  # One thread at a time takes its share, so a photo above the limit is decoded alone.
            for _ in range(min(math.ceil(image.width * image.height / 1e6), _MEGAPIXELS_AT_ONCE)):
                held.enter_context(_megapixels)
        yield Decoded(_srgb_pixels(image, file), reduction)


def check_header(content: bytes, max_megapixels: float) -> None:
    """Raises TooManyPixels for a photo above the limit, without decoding it."""
    limit = min(max_megapixels, MAX_PIXELS / 1e6)
    with contextlib.ExitStack() as held, _calling_pillow(), contextlib.suppress(Image.DecompressionBombError):
        if math.prod(_open(content, held)[1].size) <= limit * 1e6:
            return
    raise TooManyPixels(f"The photo is larger than the limit of {limit:g} megapixels. Send a smaller copy.")


@shared
@contextlib.contextmanager
def quiet_opencv() -> Iterator[None]:
    """Hides OpenCV's warnings during one call. Its log level is shared by the whole process, so it is put back."""
    level = cv2.utils.logging.getLogLevel()
    cv2.utils.logging.setLogLevel(min(level, cv2.utils.logging.LOG_LEVEL_ERROR))
    try:
        yield
    finally:
        cv2.utils.logging.setLogLevel(level)


def detached(photo: object, copy: bool = True) -> str | bytes | Image.Image | Rgb:
    """Checks a photo, and returns it in a form that its owner can no longer change or close."""
    if isinstance(photo, str | os.PathLike):
        return os.fsdecode(photo)
    with _calling_pillow():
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
    """Returns the fraction of the pixel limit that a photo takes while it waits to be searched."""
    if isinstance(photo, Image.Image):
        return photo.width * photo.height / 1e6 / _MEGAPIXELS_AT_ONCE
    size = photo.size if isinstance(photo, np.ndarray) else len(photo) if isinstance(photo, bytes) else 0
    return size / 3e6 / _MEGAPIXELS_AT_ONCE


def _open(source: str | bytes, held: contextlib.ExitStack) -> tuple[IO[bytes], Image.Image]:
    """Opens a file and reads its header. The HEIF plugin is not registered, as that would change the whole process."""
    if source == b"":
        raise UnreadablePhoto("empty; rewind a file that has been read")
    given = io.BytesIO(source) if isinstance(source, bytes) else held.enter_context(open(source, "rb"))  # noqa: SIM115
    file = given if given.seekable() else io.BytesIO(given.read())
    with contextlib.suppress(Image.UnidentifiedImageError):
        return file, Image.open(file, formats=_FORMATS)
    with contextlib.suppress(SyntaxError):
        file.seek(0)
        return file, pillow_heif.HeifImageFile(file)
    raise UnreadablePhoto("not a JPEG, PNG, WebP, TIFF, HEIC, AVIF or other known image")


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise UnreadablePhoto(_TOO_LARGE if width and height else "has no pixels")


@shared
@contextlib.contextmanager
def _pillow_limit_raised() -> Iterator[None]:
    """Lets Pillow read photos up to our limit. Its own limit belongs to the whole process, so it is put back."""
    before = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = before and max(before, 2 * MAX_PIXELS)  # For AVIF, Pillow allows only half of it.
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = before


@contextlib.contextmanager
def _calling_pillow() -> Iterator[None]:
    """Wraps calls to Pillow, whose plugins raise many kinds of error for a damaged file."""
    try:
        with _pillow_limit_raised():
            yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise UnreadablePhoto(_TOO_LARGE) from error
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


def _srgb_pixels(image: Image.Image, file: IO[bytes] | None) -> Rgb:
    """Decodes an image to upright sRGB. `file` is its source, or None for an image that the caller opened."""
    coding, profile = _hdr_coding(image, file), image.info.get("icc_profile")
    deep = image.mode in ("RGB", "RGBA") and ";16" in str(getattr(image, "tile", ""))
    tags = getattr(image, "tag_v2", {})
    image = _upright(image)
    # Pillow keeps only the top byte of 16-bit colour, which is too coarse for HDR and for a range of under 16 bits.
    needs_all_bits = deep and (image.mode == "RGB" if coding else np.max(image.getextrema()[:3]) < 64)
    values = _16_bit_colour(file) if file and needs_all_bits else None
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white.
        values = np.asarray(image).clip(0, 65535).astype(np.uint16, copy=False)
    if coding:
        signal = _to_rgb(image, None) if values is None else values
        return hdr.tone_mapped(signal if signal.ndim == 3 else np.dstack([signal] * 3), *coding)
    if values is not None:
        image = Image.fromarray((values >> _bits_used(values, tags) - 8).astype(np.uint8))
    return _to_rgb(image, profile)


@_calling_pillow()
def _upright(image: Image.Image) -> Image.Image:
    # Not `ImageOps.exif_transpose`: it writes the EXIF back, which fails on any camera's mistyped tag.
    image.load()  # First, because TIFF and HEIC turn themselves as they load, and then drop the tag.
    turn = None
    with contextlib.suppress(SyntaxError, struct.error):  # Viewers show a photo whose EXIF block is broken.
        turn = _TURNS.get(image.getexif().get(Tag.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _hdr_coding(image: Image.Image, file: IO[bytes] | None) -> tuple[int, int, bool] | None:
    """Returns the transfer curve, the primaries and whether the range is full, if the image says that it is HDR."""
    primaries, curve, full_range = 0, 0, 1
    if file and image.format == "PNG" and (chunk := _cicp_chunk(file)):  # It overrides a colour profile.
        primaries, curve, _, full_range = chunk[1]
    elif profile := image.info.get("icc_profile"):
        if isinstance(profile, bytes) and (tag := re.search(rb"cicp\0{4}(.{4})", profile, re.DOTALL)):
            primaries, curve, *_ = tag[1]
    elif file and image.format == "AVIF":  # Pillow does not pass the codes on.
        import av  # Every input process loads this module, and none needs FFmpeg.

        file.seek(0)
        content = io.BytesIO(file.read())
        with contextlib.suppress(av.FFmpegError, IndexError, UnicodeError), av.open(content, "r", "mov") as container:
            codec = container.streams.video[0].codec_context
            primaries, curve = codec.color_primaries, codec.color_trc
    elif named := image.info.get("nclx_profile"):
        primaries, curve = named["color_primaries"], named["transfer_characteristics"]
    return (curve, primaries, bool(full_range)) if curve in hdr.CURVES else None


def _cicp_chunk(file: IO[bytes]) -> re.Match[bytes] | None:
    """Finds the colour codes of a PNG file, which come before its pixels. Pillow does not pass them on."""
    file.seek(0)
    return re.search(rb"\0\0\0\x04cICP(.{4})", file.read(1 << 20), re.DOTALL)


def _16_bit_colour(file: IO[bytes]) -> UInt16[np.ndarray, "height width 3"] | None:
    file.seek(0)
    with quiet_opencv(), contextlib.suppress(cv2.error):  # OpenCV turns the image upright as well.
        return cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH)
    return None


def _bits_used(values: UInt16[np.ndarray, "..."], tiff_tags: Mapping[int, Any]) -> int:
    """Finds how many of 16 bits the camera used. Small values do not tell, because a dark photo has them too."""
    top = int(values.max())
    bits = next(bits for bits in (8, 10, 12, 14, 16) if top < 1 << bits)
    stated = {tag: np.ravel(tiff_tags.get(tag, ())).tolist() for tag in (Tag.BitsPerSample, Tag.MaxSampleValue)}
    for depth in range(bits, 16, 2):
        if depth in stated[Tag.BitsPerSample] or (1 << depth) - 1 in stated[Tag.MaxSampleValue]:
            return depth
    if bits in (8, 16):  # As 16 bits, values under 256 would all be black.
        return bits
    from_8_bits = not (values % 257).any() or not (values % 256).any()
    return bits if top >= _SATURATED * (1 << bits) and not from_8_bits else 16


@_calling_pillow()
def _to_rgb(image: Image.Image, profile: bytes | None) -> Rgb:
    if image.mode == "F":
        raise UnreadablePhoto("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    if image.has_transparency_data:  # Pixels under full transparency can hold anything.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    if profile and (to_srgb := _to_srgb(profile, image.mode)):
        image = to_srgb.point(image)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


@functools.lru_cache(16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns the transform to sRGB, or None for sRGB itself and for a bad profile, which viewers ignore too."""
    with contextlib.suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if not (source.profile.profile_description or "").startswith("sRGB IEC61966"):
            return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None
