import contextlib
import logging
import os
import struct
import subprocess
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

from faceage_jax.faces import decode, listing
from faceage_jax.runtime import parallel

COLOURS = np.array([[[200, 40, 40], [40, 200, 40], [40, 40, 200]], [[0, 0, 0], [128, 128, 128], [250, 250, 250]]])
PICTURE = COLOURS.repeat(32, 0).repeat(32, 1).astype(np.uint8)


def save(picture, path, **options):
    """Saves HEIF without registering its plugin, which the decoder must not rely on."""
    image = Image.fromarray(picture)
    if path.suffix.lower() in (".heic", ".hif"):
        pillow_heif.from_pillow(image).save(path, **options)
    else:
        image.save(path, **options)


def assert_shows(path, colours):
    photo = decode.read_photo(path)
    assert photo.dtype == np.uint8
    assert photo.shape == PICTURE.shape
    np.testing.assert_allclose(photo[16::32, 16::32], colours, atol=6)


@pytest.mark.parametrize(
    "suffix", ["jpg", "PNG", "webp", "tiff", "bmp", "HEIC", "avif", "hif", "mpo", "jpe", "gif", "ppm", "jp2"]
)
def test_every_format_decodes(tmp_path, suffix):
    save(PICTURE, tmp_path / f"a.{suffix}")
    assert_shows(*listing.photos_at(tmp_path), COLOURS)


def test_every_kind_of_source_is_turned_alike(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(np.rot90(PICTURE)).save(path := tmp_path / "a.jpg", exif=exif)
    with path.open("rb") as file, Image.open(path) as image:
        for source in (path.read_bytes(), bytearray(path.read_bytes()), file, image, ImageOps.exif_transpose(image)):
            assert_shows(source, COLOURS)
        with pytest.raises(decode.UnreadablePhoto, match="rewind"):
            decode.read_photo(file)


@pytest.mark.parametrize("suffix", ["tiff", "png"])
@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_a_16_bit_file_need_not_fill_its_bits(tmp_path, suffix, bits):
    for picture, colours in ((PICTURE[..., ::-1], COLOURS), (PICTURE[..., 0], COLOURS[..., :1].repeat(3, -1))):
        cv2.imwrite(path := str(tmp_path / f"a.{suffix}"), picture.astype(np.uint16) << bits - 8)
        assert_shows(path, colours)


@given(st.floats(0.01, 1), st.sampled_from([".png", ".tiff"]), st.booleans())
def test_a_dark_photo_is_as_dark_in_16_bits_as_in_8(gain, suffix, grey):
    dark = (gain * (PICTURE[..., 0] if grey else PICTURE)).round().astype(np.uint8)
    shallow, deep = (cv2.imencode(suffix, values)[1].tobytes() for values in (dark, dark * np.uint16(257)))
    np.testing.assert_array_equal(decode.read_photo(deep), decode.read_photo(shallow))


@pytest.mark.parametrize("gain", [0.01, 0.03, 0.06, 0.15, 0.22])
def test_a_dark_photo_that_uses_all_16_bits_stays_dark(gain):
    content = cv2.imencode(".png", (PICTURE[..., ::-1] * 257.0 * gain).astype(np.uint16))[1].tobytes()
    np.testing.assert_allclose(decode.read_photo(content), PICTURE * gain, atol=1)


def test_a_tiff_that_states_its_range_needs_no_highlights(tmp_path):
    Image.fromarray(PICTURE[..., 0] * np.uint16(8)).save(tmp_path / "a.tiff", tiffinfo={281: 4095})
    assert_shows(tmp_path / "a.tiff", COLOURS[..., :1].repeat(3, -1) / 2)


def test_a_pipe_is_read(tmp_path):
    reading, writing = os.pipe()
    with open(writing, "wb") as pipe:
        Image.fromarray(PICTURE).save(pipe, "PNG")
    with open(reading):
        assert_shows(f"/dev/fd/{reading}", COLOURS)


HOST_PROGRAM = """
import sys, warnings, cv2, numpy
from PIL import Image

def state():
    opencv = cv2.utils.logging.getLogLevel(), cv2.getNumThreads()
    return Image.MAX_IMAGE_PIXELS, dict(Image.OPEN), dict(Image.EXTENSION), list(warnings.filters), opencv

Image.init()
before = state()
from faceage_jax import UserError
from faceage_jax.faces import decode, detect
for path in sys.argv[1:]:
    decode.read_photo(path)
try:
    detect.Detector(path)
except UserError:
    pass
assert state() == before, (before, state())
"""


def test_the_host_program_keeps_its_settings(tmp_path):
    save(PICTURE, heic := tmp_path / "a.heic")
    cv2.imwrite(str(deep := tmp_path / "a.tiff"), PICTURE * np.uint16(16))
    done = subprocess.run([sys.executable, "-c", HOST_PROGRAM, heic, deep], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "bmp", "gif", "webp", "heic", "avif", "jp2"])
def test_a_photo_above_pillows_own_limit_is_read(tmp_path, monkeypatch, suffix):
    save(PICTURE, tmp_path / f"a.{suffix}")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_shows, [tmp_path / f"a.{suffix}"] * 8, [COLOURS] * 8))
    with pytest.raises(decode.UnreadablePhoto):
        decode.read_photo(b"no image")
    assert Image.MAX_IMAGE_PIXELS == 1000


def wide_profile(primaries):
    """An ICC profile with sRGB's curve and other primaries, given as XYZ under D50."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), primaries, strict=True):
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "heic"])
def test_display_p3_shows_as_in_a_viewer(tmp_path, suffix):
    profile = wide_profile([(0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)])
    linear = ((PICTURE / 255 + 0.055) / 1.055) ** 2.4
    in_p3 = linear @ np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]]).T
    stored = (255 * (1.055 * in_p3 ** (1 / 2.4) - 0.055)).round().astype(np.uint8)
    save(stored, tmp_path / f"a.{suffix}", icc_profile=profile, quality=100)
    assert_shows(tmp_path / f"a.{suffix}", COLOURS)
    Image.fromarray(PICTURE).save(tmp_path / "damaged.png", icc_profile=profile[:99])
    assert_shows(tmp_path / "damaged.png", COLOURS)


def test_a_broken_exif_block_is_ignored(tmp_path):
    Image.fromarray(PICTURE).save(tmp_path / "a.png", exif=b"Exif\0\0garbagegarbage")
    assert_shows(tmp_path / "a.png", COLOURS)


def test_bulky_items_wait_in_small_numbers():
    taken = []
    results = parallel.map_in_threads(str, (taken.append(item) or item for item in range(9)), lambda _: 0.4)
    assert next(results) == "0"
    assert len(taken) == 3
    assert len(list(results)) == 8


def test_a_large_jpeg_is_decoded_reduced(tmp_path):
    Image.new("RGB", (16_320, 64)).save(tmp_path / "a.jpg")
    with decode.decoded(tmp_path / "a.jpg") as (pixels, reduction):
        assert pixels.shape == (16, 4080, 3)
        assert reduction == 4


@pytest.mark.parametrize(("limit", "photos"), [(5, 2), (1, 1)])
def test_threads_hold_only_so_many_pixels_together(tmp_path, monkeypatch, limit, photos):
    Image.new("L", (2000, 1000)).save(tmp_path / "a.png")
    monkeypatch.setattr(decode, "_MEGAPIXELS_AT_ONCE", limit)
    monkeypatch.setattr(decode, "_megapixels", threading.Semaphore(limit))
    held = []

    def hold(number):
        with decode.decoded(tmp_path / "a.png"):
            held.append(number)
            time.sleep(0.02)
            together = len(held)
            held.remove(number)
        return together

    with ThreadPoolExecutor(8) as pool:
        assert max(pool.map(hold, range(8))) <= photos


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "heic"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_applied_once(tmp_path, suffix, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    save(np.rot90(PICTURE, turns), tmp_path / f"a.{suffix}", exif=exif.tobytes())
    assert_shows(tmp_path / f"a.{suffix}", COLOURS)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_survives_a_mistyped_tag(tmp_path, orientation):
    turn, resolution_unit_as_text = (
        struct.pack(">HHIHH", 0x112, 3, 1, orientation, 0),
        struct.pack(">HHI4s", 0x128, 2, 2, b"2"),
    )
    for name, tags in (("clean.jpg", [turn]), ("odd.jpg", [turn, resolution_unit_as_text])):
        exif = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, len(tags)) + b"".join(tags) + bytes(4)
        Image.fromarray(PICTURE).save(tmp_path / name, exif=exif)
    with Image.open(tmp_path / "clean.jpg") as clean:
        np.testing.assert_array_equal(decode.read_photo(tmp_path / "odd.jpg"), ImageOps.exif_transpose(clean))


@pytest.mark.parametrize(("mode", "suffix"), [("CMYK", "jpg"), ("RGBA", "png"), ("P", "png")])
def test_colour_modes(tmp_path, mode, suffix):
    Image.fromarray(PICTURE).convert(mode, palette=Image.Palette.ADAPTIVE).save(tmp_path / f"a.{suffix}")
    assert_shows(tmp_path / f"a.{suffix}", COLOURS)


@pytest.mark.parametrize(("dtype", "factor", "suffix"), [("u1", 1, "png"), ("u2", 257, "png"), ("u2", 257, "tiff")])
def test_grey_keeps_its_shades(tmp_path, dtype, factor, suffix):
    Image.fromarray(PICTURE[..., 0].astype(dtype) * factor).save(tmp_path / f"a.{suffix}")
    assert_shows(tmp_path / f"a.{suffix}", COLOURS[..., :1].repeat(3, -1))


def test_what_is_transparent_stays_hidden(tmp_path):
    Image.fromarray(np.dstack([PICTURE, np.zeros_like(PICTURE[..., 0])])).save(tmp_path / "a.png")
    assert_shows(tmp_path / "a.png", np.full_like(COLOURS, 255))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp", "tiff", "heic"])
def test_a_truncated_file_is_refused(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    save(np.random.default_rng(0).integers(0, 255, (99, 99, 3), np.uint8), path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(decode.UnreadablePhoto, match="truncated"):
        decode.read_photo(path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "gif", "heic", "avif", "16.png", "16.tiff"])
def test_a_damaged_file_is_decoded_or_refused(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(decode, "MAX_PIXELS", 100_000)
    path, random = tmp_path / f"a.{suffix}", np.random.default_rng(0)
    if suffix.startswith("16"):
        cv2.imwrite(str(path), PICTURE * np.uint16(16))
    else:
        save(PICTURE, path)
    for _ in range(50):
        content = bytearray(path.read_bytes())
        content[random.integers(-200, 200) % len(content)] = random.integers(256)
        with contextlib.suppress(decode.UnreadablePhoto):
            pixels = decode.read_photo(content)
            assert pixels.dtype == np.uint8
            assert pixels.shape[2] == 3


@pytest.mark.parametrize("side", [16_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    Image.new("L", (1, 1)).save(path := tmp_path / "a.png")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    start = time.monotonic()
    with pytest.raises(decode.UnreadablePhoto, match="250 megapixels"):
        decode.read_photo(path)
    assert time.monotonic() - start < 1
    assert decode.MAX_PIXELS > 16_320 * 12_240  # A 200-megapixel phone's.


def test_listing_skips_hidden_files_and_survives_a_loop(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("faceage_jax"), "propagate", True)
    for name in ("b/2.JPG", "1.heic", "._1.heic", "__MACOSX/3.jpg", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b" / "up").symlink_to(tmp_path)
    assert listing.photos_at(tmp_path) == [str(tmp_path / "1.heic"), str(tmp_path / "b/2.JPG")]
    assert "Skipped 1 file without a photo's extension: 1 '.txt'" in caplog.text
