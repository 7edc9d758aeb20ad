import base64
import io
import random
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageFile

from engine import RequestError
from engine.images.source_image import SourceImage
from engine.images.sources import MAX_IMAGE_BYTES
from tests.engine.images.pictures import data_url, noise, saved

RGB = noise()
GREY, PALETTE, BITS = RGB.convert("L"), RGB.quantize(16), RGB.convert("1")
LEVELS = np.asarray(GREY)
PNG = saved(RGB)
BASE64 = base64.b64encode(PNG).decode()
FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"]


def same(source, twin):
    picture = SourceImage(source)
    pixels = picture.pixels()
    return (pixels.mode, picture.size, pixels.size) == ("RGB", twin.size, twin.size) and (
        pixels.tobytes() == twin.convert("RGB").tobytes()
    )


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


@pytest.fixture
def undecoded(monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("the pixels were decoded"))


TWINS = {
    **{f"rgb-{format}": (saved(RGB, format, lossless=True), RGB) for format in ("PNG", "WEBP", "BMP", "TIFF")},
    **{f"grey-{format}": (saved(GREY, format), GREY) for format in ("PNG", "GIF", "BMP", "TIFF")},
    **{f"palette-{format}": (saved(PALETTE, format), PALETTE) for format in ("PNG", "GIF", "BMP", "TIFF")},
    **{f"1-bit-{format}": (saved(BITS, format), BITS) for format in ("PNG", "BMP", "TIFF")},
    "16-bit-PNG": (saved(Image.fromarray(LEVELS.astype("<u2") * 257)), GREY),
    "16-bit-big-endian-TIFF": (saved(Image.fromarray((LEVELS.astype("u2") * 257).astype(">u2")), "TIFF"), GREY),
    "32-bit-TIFF": (saved(Image.fromarray(LEVELS.astype("i4") * 257), "TIFF"), GREY),
    "float-TIFF": (saved(Image.fromarray(LEVELS.astype("f4") / 255), "TIFF"), GREY),
    "cmyk-TIFF": (saved(RGB.convert("CMYK"), "TIFF"), RGB),
    "lzw-TIFF": (saved(RGB, "TIFF", compression="tiff_lzw"), RGB),
    "opaque-alpha": (saved(RGB.convert("RGBA")), RGB),
    "animated-GIF": (saved(PALETTE, "GIF", save_all=True, append_images=[GREY]), PALETTE),
    "animated-WEBP": (saved(RGB, "WEBP", save_all=True, append_images=[noise(seed=1)], lossless=True), RGB),
    "damaged-exif": (saved(RGB, exif=b"Exif\0\0nonsense"), RGB),
    **{f"{w}x{h}": (saved(noise(w, h)), noise(w, h)) for w, h in [(1, 1), (1, 3000), (3000, 1)]},
}


@pytest.mark.parametrize("name", TWINS)
def test_file_gives_its_clean_rgb_twin_as_bytes_and_as_a_pil_image(name):
    data, twin = TWINS[name]
    assert same(data, twin)
    assert same(Image.open(io.BytesIO(data)), twin)


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [("RGB", "JPEG", {"progressive": True}), ("CMYK", "JPEG", {}), ("RGB", "MPO", {}), ("RGB", "WEBP", {})],
)
def test_lossy_file_keeps_its_colours(mode, format, options):
    image = Image.new("RGB", (32, 32), (200, 40, 90)).convert(mode)
    more = {"save_all": True, "append_images": [noise()]} if format == "MPO" else {}
    pixels = np.asarray(SourceImage(saved(image, format, **options, **more)).pixels(), int)
    assert np.abs(pixels - (200, 40, 90)).max() <= 8


@pytest.mark.parametrize(
    ("mode", "values", "format", "options"),
    [
        *(("RGBA", [(0, 0, 0, 0), (9, 9, 9, 255)], format, {"lossless": True}) for format in ("PNG", "WEBP", "TIFF")),
        ("LA", [(0, 0), (9, 255)], "PNG", {}),
        ("RGB", [(1, 2, 3), (9, 9, 9)], "PNG", {"transparency": (1, 2, 3)}),
        ("L", [0, 9], "PNG", {"transparency": 0}),
        ("L", [0, 9], "GIF", {"transparency": 0}),
        ("I;16", [300, 9 * 257], "PNG", {"transparency": 300}),
    ],
)
def test_what_is_transparent_becomes_white(mode, values, format, options):
    image = Image.new(mode, (2, 1))
    for x, value in enumerate(values):
        image.putpixel((x, 0), value)
    assert np.asarray(SourceImage(saved(image, format, **options)).pixels()).tolist() == [[[255] * 3, [9] * 3]]


def test_half_transparent_black_becomes_grey():
    assert SourceImage(Image.new("RGBA", (1, 1), (0, 0, 0, 128))).pixels().getpixel((0, 0)) == (127, 127, 127)


# How a camera stores an upright picture under each orientation.
UP = np.asarray(RGB)
SIDE = UP.swapaxes(0, 1)
STORED = [UP, UP[:, ::-1], UP[::-1, ::-1], UP[::-1], SIDE, SIDE[::-1], SIDE[::-1, ::-1], SIDE[:, ::-1]]


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF", "JPEG"])
def test_every_exif_orientation_is_turned_upright(format):
    for orientation, stored in enumerate(STORED, 1):
        options = {"lossless": True, "quality": 100, "subsampling": 0} if format != "TIFF" else {}
        data = saved(Image.fromarray(stored), format, exif=exif(orientation), **options)
        for picture in (SourceImage(data), SourceImage(Image.open(io.BytesIO(data)))):
            assert picture.size == RGB.size
            assert np.abs(np.asarray(picture.pixels(), int) - UP).max() <= (5 if format == "JPEG" else 0)


def test_tiff_that_only_its_xmp_turns_is_upright():
    data = saved(Image.fromarray(STORED[5]), "TIFF", tiffinfo={700: b'<rdf:Description tiff:Orientation="6"/>'})
    assert same(data, RGB) and same(Image.open(io.BytesIO(data)), RGB)


def test_upright_size_is_known_from_the_header_even_if_the_exif_follows_the_pixels(undecoded):
    late = PNG[:-12] + chunk(b"eXIf", exif(6).tobytes()[6:]) + PNG[-12:]
    assert (SourceImage(PNG).size, SourceImage(late).size) == ((24, 16), (16, 24))


def test_callers_image_is_left_as_it_was():
    image = Image.open(io.BytesIO(saved(RGB.convert("RGBA"), exif=exif(6))))
    assert SourceImage(image).pixels().size == SourceImage(image).pixels().size == (16, 24)
    assert (image.mode, image.size, image.getexif()[0x0112]) == ("RGBA", (24, 16), 6)


URLS = {
    "wrong subtype": f"data:image/jpeg;base64,{BASE64}",
    "no type": f"data:;base64,{BASE64}",
    "parameters": f"data:application/octet-stream;charset=utf-8;name=a b.png;base64,{BASE64}",
    "capitals and spaces": f"  DATA:IMAGE/PNG; BASE64, {BASE64}\n",
    "wrapped": "data:image/png;base64," + base64.encodebytes(PNG).decode().replace("\n", "\r\n"),
    "unpadded": "data:image/png;base64," + base64.b64encode(PNG + bytes(4 - len(PNG) % 3)).decode().rstrip("="),
    "url-safe": "data:image/png;base64," + base64.urlsafe_b64encode(PNG).decode(),
    "percent-encoded base64": "data:image/png;base64," + quote(BASE64, safe=""),
    "percent-encoded bytes": "data:image/png," + quote(PNG),
}


@pytest.mark.parametrize("name", URLS)
def test_odd_data_url_is_read(name):
    assert same(URLS[name], RGB)


def png_claiming(width, height):
    return PNG[:8] + chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)) + PNG[33:]


REFUSED = {
    "too many pixels": (png_claiming(8001, 8000), "8,001 x 8,000 pixels.*64,000,000"),
    "a bomb": (png_claiming(60_000, 60_000), "60,000 x 60,000 pixels"),
    "too long": (png_claiming(1, 70_000), "65,535 on a side"),
    "empty": ("data:image/png;base64,", "is empty"),
    "bad base64": ("data:image/png;base64,a*b?é", "base64 is invalid"),
    "bare base64": (BASE64, "not a data URL"),
    "not an image": (data_url(b"<svg xmlns='http://www.w3.org/2000/svg'/>"), "not a JPEG, PNG"),
    "a broken header": (PNG[:20], "damaged"),
    "a number": (7, "is a int"),
    **{format: (saved(RGB, format), "not a JPEG, PNG") for format in ("EPS", "PPM", "ICO", "TGA", "PCX")},
}


@pytest.mark.parametrize("name", REFUSED)
def test_bad_image_is_refused_before_it_is_decoded(name, undecoded):
    source, complaint = REFUSED[name]
    with pytest.raises(RequestError, match=f"^the image .*{complaint}") as refusal:
        SourceImage(source)
    assert refusal.value.field == "image_url"


def test_file_over_the_limit_of_bytes_is_refused():
    padded = PNG.ljust(MAX_IMAGE_BYTES, b"\0")
    assert same(padded, RGB)
    with pytest.raises(RequestError, match="20 MiB"):
        SourceImage(padded + b"\0")


def test_local_file_is_never_read(tmp_path):
    path = tmp_path / "picture.png"
    path.write_bytes(PNG)
    for source in (path, str(path), path.as_uri()):
        with pytest.raises(RequestError, match="data URL"):
            SourceImage(source)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", FORMATS)
def test_cut_file_is_refused_and_a_corrupted_one_is_read_or_refused(format):
    data, dice = saved(RGB, format), random.Random(0)
    with pytest.raises(RequestError, match="damaged or cut short"):
        SourceImage(data[: len(data) * 3 // 4]).pixels()
    for _ in range(40):
        corrupted = bytearray(data)
        corrupted[dice.randrange(min(len(data), 160))] = dice.randrange(256)
        try:
            picture = SourceImage(corrupted)
            assert picture.pixels().size == picture.size
        except RequestError:
            pass
