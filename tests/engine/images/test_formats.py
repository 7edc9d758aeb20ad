"""Photos as phones, browsers and scanners save them.

Degas depends on no HEVC encoder, so heic/ holds CHART as x265 saved it: in tiles and on its side, mirrored, with the
profile P3, in 10 bits, and in 10 bits declared as BT.2020 with HLG.
"""

import io
import random
import struct
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from engine import RequestError
from engine.images.source_image import SourceImage
from tests.engine.images.pictures import saved
from tests.engine.images.test_source_image import exif

COLOURS = np.array([[(200, 40, 90), (30, 160, 60), (40, 60, 200)], [(240, 220, 80), (128, 128, 128), (90, 200, 210)]])
CHART = COLOURS.astype("u1").repeat(32, 0).repeat(32, 1)
HEIC = {path.stem: path.read_bytes() for path in Path(__file__).with_name("heic").iterdir()}
WHITE, P3_PRIMARIES = [0.3127, 0.329, 1], [0.68, 0.32, 1, 0.265, 0.69, 1, 0.15, 0.06, 1]
P3 = imagecodecs.cms_profile("rgb", whitepoint=WHITE, primaries=P3_PRIMARIES, gamma=2.2)
D50 = 63190, 65536, 54061  # in ICC's fixed point
P3_TO_SRGB = np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]])


def seen(source):
    """The middle of each of the chart's squares."""
    picture = SourceImage(source)
    pixels = picture.pixels()
    assert (pixels.mode, pixels.size, picture.size) == ("RGB", (96, 64), (96, 64))
    return np.asarray(pixels, int)[16::32, 16::32]


def srgb(light):
    light = np.clip(light, 0, 1)
    return 255 * np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def deep(bits, chart=CHART):
    return np.round(chart * ((2**bits - 1) / 255)).astype("u2")


def avif(values, **options):
    return imagecodecs.avif_encode(values, 95, speed=10, bitspersample=10, **options)


def lab(bits, signed, **options):
    values = np.asarray(Image.fromarray(CHART).convert("LAB")).astype(f"u{bits // 8}")
    values[..., 1:] ^= 0 if signed else 128
    values = np.moveaxis(values, 2, 0).copy() if "planarconfig" in options else values
    tiff = imagecodecs.tiff_encode(values << bits - 8, photometric="rgb", **options)
    tag = struct.Struct(options.get("byteorder", "<") + "HHIH")
    return tiff.replace(tag.pack(262, 3, 1, 2), tag.pack(262, 3, 1, 8 if signed else 9))  # the encoder has no Lab


def with_exif(jpeg, orientation):
    tags = exif(orientation).tobytes()
    return jpeg[:2] + b"\xff\xe1" + (len(tags) + 2).to_bytes(2) + tags + jpeg[2:]


ON_ITS_SIDE = np.ascontiguousarray(CHART.swapaxes(0, 1)[::-1])
FILES = {
    **{f"HEIC {name}": HEIC[name] for name in ("turned", "mirrored", "10-bits")},
    "HEIC of the general brand": HEIC["turned"][:8] + b"mif1" + HEIC["turned"][12:],
    "AVIF": saved(Image.fromarray(CHART), "AVIF", speed=10),
    "AVIF turned": saved(Image.fromarray(ON_ITS_SIDE), "AVIF", speed=10, exif=exif(6)),
    "AVIF of 10 bits": avif(deep(10)),
    "JPEG of 12 bits": imagecodecs.jpeg8_encode(deep(12), 95, bitspersample=12),
    "JPEG of 12 bits turned": with_exif(imagecodecs.jpeg8_encode(deep(12, ON_ITS_SIDE), 95, bitspersample=12), 6),
    "lossless JPEG of 16 bits": imagecodecs.jpeg8_encode(deep(16), lossless=True, bitspersample=16),
    "Lab": lab(8, signed=True),
    "Lab in planes": lab(8, signed=True, planarconfig="separate"),
    "Lab of 16 bits": lab(16, signed=True, compression="lzw"),
    "Lab of 16 bits big-endian": lab(16, signed=True, byteorder=">"),
    "ICC Lab": lab(8, signed=False),
    "ICC Lab of 16 bits": lab(16, signed=False, tile=(32, 32)),
    "floating-point RGB": imagecodecs.tiff_encode(CHART.astype("f4") / 255, photometric="rgb"),
}


@pytest.mark.parametrize("name", FILES)
def test_file_shows_the_chart_upright(name):
    assert seen(FILES[name]) == pytest.approx(COLOURS, abs=8 if "Lab" in name else 6)


def test_grey_of_12_bits_and_deep_grey_with_alpha_keep_their_levels():
    grey, alpha = CHART[..., 0], np.where(CHART[..., 1] > 100, 255, 0)
    assert seen(imagecodecs.jpeg8_encode(deep(12, grey), 95, bitspersample=12))[..., 1] == pytest.approx(
        COLOURS[..., 0], abs=1
    )
    tiff = imagecodecs.tiff_encode(deep(16, np.dstack([grey, alpha])), photometric="minisblack", extrasample=2)
    assert seen(tiff)[..., 1].tolist() == [[255, 30, 255], [240, 128, 90]]


@pytest.mark.parametrize("format", ["HEIC", "AVIF", "JPEG", "PNG", "WEBP", "TIFF"])
def test_profile_is_applied(format):
    options = {} if format == "TIFF" else {"quality": 100, "speed": 10}
    data = HEIC["p3-profile"] if format == "HEIC" else saved(Image.fromarray(CHART), format, icc_profile=P3, **options)
    assert seen(data) == pytest.approx(srgb((COLOURS / 255) ** 2.2 @ P3_TO_SRGB.T), abs=5)


def test_profile_is_applied_before_what_is_transparent_becomes_white():
    grey = imagecodecs.cms_profile("gray", whitepoint=WHITE, gamma=1.0)
    image = Image.fromarray(np.array([[(64, 255), (64, 0)]], "u1"))
    pixels = SourceImage(saved(image, icc_profile=grey)).pixels()
    assert np.asarray(pixels)[0, :, 0] == pytest.approx(np.array([srgb(64 / 255), 255]), abs=1)


@pytest.mark.parametrize(
    "profile", [imagecodecs.cms_profile("srgb"), b"nonsense", P3[:200]], ids=["sRGB", "junk", "cut"]
)
def test_profile_of_srgb_or_a_damaged_one_changes_no_pixel(profile):
    assert (np.asarray(SourceImage(saved(Image.fromarray(CHART), icc_profile=profile)).pixels()) == CHART).all()


def press_profile():
    """Of a press whose cyan alone prints as L 55, a -37, b -50, and whose other inks print black."""
    corners = [(255, 128, 128)] + [(0, 128, 128)] * 15
    corners[8] = (140, 128 - 37, 128 - 50)
    identity, ramp = struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).ravel()), bytes(range(256))
    table = (
        b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + 4 * ramp + np.array(corners, "u1").tobytes() + 3 * ramp
    )
    header = struct.pack(">I4xI12s12x4s28x3i48x", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp", *D50)
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk_is_shown_as_its_profile_prints_it(format):
    data = saved(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), format, icc_profile=press_profile())
    for source in (data, Image.open(io.BytesIO(data))):
        assert SourceImage(source).pixels().getpixel((4, 4)) == pytest.approx((0, 151, 218), abs=4)  # not (0, 255, 255)


def test_primaries_declared_by_number_are_applied():
    light = np.where(COLOURS < 11, COLOURS / 255 / 12.92, ((COLOURS / 255 + 0.055) / 1.055) ** 2.4)
    assert seen(avif(deep(10), primaries=12, transfer=13)) == pytest.approx(srgb(light @ P3_TO_SRGB.T), abs=5)


@pytest.mark.parametrize(("transfer", "grey", "white"), [(16, 0.38, 0.58), (18, 0.38, 0.75)], ids=["PQ", "HLG"])
def test_hdr_shows_a_grey_card_and_paper_at_their_usual_levels(transfer, grey, white):
    """The signals are those of ITU-R BT.2408: 26 and 203 nits."""
    signal = np.array([[0, grey, white], [1, 1, 1]]).repeat(32, 0).repeat(32, 1)[..., None].repeat(3, 2)
    levels = seen(avif(deep(10, 255 * signal), primaries=9, transfer=transfer))[..., 1]
    assert levels[0, :2] == pytest.approx(np.array([0, srgb(26 / 203)]), abs=3)
    assert 240 <= levels[0, 2] < levels[1].min()


def test_hdr_heic_looks_as_the_same_avif_does():
    assert seen(HEIC["hlg"]) == pytest.approx(seen(avif(deep(10), primaries=9, transfer=18, matrix=9)), abs=8)
    assert np.abs(seen(HEIC["hlg"]) - COLOURS).max() > 30


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (imagecodecs.tiff_encode(np.zeros((4, 4), "c8")), "a kind of TIFF that Degas does not read"),
        (b"\0\0\0\x14ftypmif1\0\0\0\0jpeg", "neither HEVC nor AV1"),
        (b"\0\0\0\x14ftypisom\0\0\0\0mp41", "is not a JPEG, PNG, WebP, HEIC, AVIF"),
        (FILES["AVIF"].replace(struct.pack(">II", 96, 64), struct.pack(">II", 9000, 9000)), "9,000 x 9,000 pixels"),
    ],
    ids=["complex TIFF", "other HEIF", "video", "large AVIF"],
)
def test_file_that_is_not_read_is_not_called_damaged(data, complaint):
    with pytest.raises(RequestError, match=complaint):
        SourceImage(data)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["HEIC turned", "AVIF of 10 bits", "JPEG of 12 bits", "Lab of 16 bits"])
def test_cut_file_is_refused_and_a_corrupted_one_is_read_or_refused(name):
    data, dice = FILES[name], random.Random(0)
    with pytest.raises(RequestError, match="damaged or cut short"):
        SourceImage(data[: len(data) * 7 // 8]).pixels()
    for _ in range(60):
        corrupted = bytearray(data)
        corrupted[dice.randrange(len(data))] = dice.randrange(256)
        try:
            picture = SourceImage(corrupted)
            assert picture.pixels().size == picture.size
        except RequestError:
            pass
