import struct
import zlib

import av
import cv2
import numpy as np
import pillow_heif
import pytest

from faceage_jax.faces import decode, hdr, video

COLOURS = np.array([[20, 20, 20], [64, 64, 64], [128, 128, 128], [200, 150, 120], [120, 75, 50], [60, 120, 200]])
BT_2020, P3 = 9, 12
CHROMATICITIES = {
    1: [(0.64, 0.33), (0.3, 0.6), (0.15, 0.06)],
    BT_2020: [(0.708, 0.292), (0.17, 0.797), (0.131, 0.046)],
    P3: [(0.68, 0.32), (0.265, 0.69), (0.15, 0.06)],
}


def to_xyz(primaries):
    *columns, white = ([x / y, 1, (1 - x - y) / y] for x, y in [*CHROMATICITIES[primaries], (0.3127, 0.329)])
    return np.transpose(columns) * np.linalg.solve(np.transpose(columns), white)


def encoded(curve, primaries=BT_2020):
    """Stripes of COLOURS as BT.2408 places them in HDR: the other way round from the product."""
    light = ((COLOURS / 255 + 0.055) / 1.055) ** 2.4
    nits = 203 * np.linalg.solve(to_xyz(primaries), to_xyz(1) @ light.T).T
    if curve == hdr.PQ:
        power = (nits / 1e4) ** 0.1593017578125
        signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    else:
        scene = nits / 1000 * (nits @ to_xyz(primaries)[1] / 1000)[:, None] ** (-1 / 6)
        bright = 0.17883277 * np.log((12 * scene - 0.28466892).clip(1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)
    return (65535 * signal).round().astype(np.uint16)[None].repeat(64, 0).repeat(32, 1)


@pytest.mark.parametrize("primaries", [BT_2020, P3])
@pytest.mark.parametrize("curve", hdr.CURVES)
def test_ordinary_colours_come_back(curve, primaries):
    pixels = hdr.tone_mapped(encoded(curve, primaries).repeat(20, 0), curve, primaries)
    assert pixels.shape == (1280, 192, 3)
    np.testing.assert_allclose(pixels[-1, 16::32], COLOURS, atol=1)


@pytest.mark.parametrize(("curve", "white"), [(hdr.PQ, 0.58), (hdr.HLG, 0.75)])  # BT.2408's signals for paper.
def test_light_above_white_keeps_its_detail(curve, white):
    greys = hdr.tone_mapped(np.arange(256, dtype=np.uint8)[None, :, None].repeat(3, 2), curve, BT_2020)[0, :, 1]
    assert greys[0] == 0
    assert (np.diff(greys.astype(int)) >= 0).all()
    assert 220 < greys[round(255 * white)] < greys[round(255 * white) + 20] - 8 < greys[-1]


def written(path, curve, codec, options):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate=10, options=options)
        tags = stream.codec_context
        tags.height, tags.width, tags.pix_fmt = 64, 192, "yuv420p10le"
        tags.color_trc, tags.color_primaries, tags.colorspace, tags.color_range = curve, BT_2020, BT_2020, 1
        frame = av.VideoFrame.from_ndarray(encoded(curve), "rgb48le")
        frame.pts = 0
        container.mux(stream.encode(frame.reformat(format="yuv420p10le", dst_colorspace=BT_2020, dst_color_range=1)))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("curve", hdr.CURVES)
def test_a_video_is_tone_mapped(tmp_path, curve):
    (frame,) = video.frames_of(written(tmp_path / "phone.mov", curve, "hevc", {"x265-params": "lossless=1"}))
    np.testing.assert_allclose(frame.pixels()[32, 16::32], COLOURS, atol=5)


def test_an_avif_is_tone_mapped(tmp_path):
    path = written(tmp_path / "export.avif", hdr.PQ, "libsvtav1", {"crf": "2"})
    for source in (path, path.read_bytes()):
        np.testing.assert_allclose(decode.read_photo(source)[32, 16::32], COLOURS, atol=6)


@pytest.mark.parametrize("curve", hdr.CURVES)
def test_a_cameras_heif_is_tone_mapped(tmp_path, curve):
    coding = dict(color_primaries=BT_2020, transfer_characteristics=curve, matrix_coefficients=9, full_range_flag=1)
    picture = pillow_heif.from_bytes("RGB;16", (192, 64), encoded(curve).tobytes())
    picture.save(path := tmp_path / "camera.hif", quality=-1, chroma=444, **coding)
    np.testing.assert_allclose(decode.read_photo(path)[32, 16::32], COLOURS, atol=5)


def png_with(signal, name, content):
    plain, chunk = cv2.imencode(".png", signal[..., ::-1])[1].tobytes(), name + content
    return plain[:33] + struct.pack(">I", len(content)) + chunk + struct.pack(">I", zlib.crc32(chunk)) + plain[33:]


@pytest.mark.parametrize("full_range", [True, False])
@pytest.mark.parametrize("curve", hdr.CURVES)
def test_a_png_is_tone_mapped(curve, full_range):
    signal = encoded(curve) if full_range else (256 * (16 + 219 * (encoded(curve) / 65535))).round().astype(np.uint16)
    codes = bytes([BT_2020, curve, 0, full_range])
    np.testing.assert_allclose(decode.read_photo(png_with(signal, b"cICP", codes))[32, 16::32], COLOURS, atol=1)
    shallow = png_with((signal >> 8).astype(np.uint8), b"cICP", codes)
    np.testing.assert_allclose(decode.read_photo(shallow)[32, 16::32], COLOURS, atol=6)


def test_a_png_that_names_srgb_is_left_as_it_is():
    plain = COLOURS[None].astype(np.uint8)
    np.testing.assert_array_equal(decode.read_photo(png_with(plain, b"cICP", bytes([1, 13, 0, 1]))), plain)


def test_a_colour_profile_may_name_the_hdr_curve():
    tag = b"cicp" + bytes([0, 0, 0, 0, P3, hdr.PQ, 0, 1])
    profile = bytes(128) + struct.pack(">I4sII", 1, b"cicp", 144, len(tag)) + tag
    content = png_with(encoded(hdr.PQ, P3), b"iCCP", b"HDR\0\0" + zlib.compress(profile))
    np.testing.assert_allclose(decode.read_photo(content)[32, 16::32], COLOURS, atol=1)
