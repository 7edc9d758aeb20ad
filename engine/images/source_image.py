"""An image as it was sent: its header is read and checked at once, and its pixels only when they are wanted."""

import hashlib
import io
import math
import re
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice

from PIL import (
    BmpImagePlugin,
    ExifTags,
    GifImagePlugin,
    Image,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)

from engine.errors import RequestError
from engine.images.colours import as_rgb
from engine.images.deep import DeepJpeg, DeepTiff
from engine.images.heif import open_heif
from engine.images.sources import image_bytes

MAX_PIXELS = 64_000_000
MAX_SIDE = 65_535
MAX_SCANS = 100  # each takes a pass over all of a JPEG's pixels; a progressive one has about ten

_MOST_READS = 2**14  # for a header. Pillow reads it in Python, and joins some of its pieces in quadratic time
_SCAN = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]")

# By a file's first bytes. Pillow knows dozens more, of which some run other programs.
_READERS: dict[bytes, Callable[[io.BytesIO], Image.Image]] = {
    b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    b"\x89PNG": PngImagePlugin.PngImageFile,
    b"GIF8": GifImagePlugin.GifImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
    b"II": TiffImagePlugin.TiffImageFile,
    b"MM": TiffImagePlugin.TiffImageFile,
}
# By what Pillow says of a sound file that it has no mode for.
_DEEP_READERS: dict[str, Callable[[io.BytesIO], Image.Image]] = {
    "-bit layers": DeepJpeg,
    "unknown pixel mode": DeepTiff,
}
_TURNS = {  # by EXIF orientation; from 5 on they swap the sides
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_LOADING = threading.Lock()  # callers' threads may share a PIL image that has not read its file yet


class SourceImage:
    """`source` is a data URL, a file's bytes or a PIL image. A RequestError calls it `name`, and blames `field`."""

    def __init__(self, source: object, name: str = "the image", field: str = "image_url") -> None:
        self._name, self._field = name, field
        self._data = b""
        with self._blamed():
            if isinstance(source, Image.Image):
                with _LOADING:
                    _check_size(*source.size)
                    source.load()
                    self._image, self._orientation = source, _orientation(source)
                    stored = source.size
            else:
                self._data = image_bytes(source)
                header = _opened(self._data)  # not kept: its metadata may be large
                _check_size(*header.size)
                self._orientation, stored = _orientation(header), _stored_size(header)
        self.size = (stored[1], stored[0]) if self._orientation >= 5 else stored  # upright

    def digest(self) -> bytes:
        """Equal only for equal pictures. A file is not decoded for it."""
        if self._data:
            return b"file" + hashlib.sha256(self._data).digest()
        return f"pixels{self.size}".encode() + hashlib.sha256(self.pixels().tobytes()).digest()

    def pixels(self) -> Image.Image:
        """Upright, in RGB; the first frame of several. It may be the caller's own image, so do not change it."""
        with self._blamed():
            image = _opened(self._data) if self._data else self._image  # anew, so that this object holds no pixels
            if image.format == "HEIF":  # one of several would be unpacked again at each use
                image = image.copy()
            image.load()
            turn = None if image.format == "TIFF" else _TURNS.get(self._orientation)  # Pillow has turned a TIFF
            image = as_rgb(image) if turn is None else as_rgb(image).transpose(turn)
            if image.size != self.size:  # the prompt was laid out for that size
                raise ValueError("its header gives another size")
            return image

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            raise RequestError(f"{self._name} {error}", self._field) from None
        except Image.DecompressionBombError:
            complaint = f"has more than the {MAX_PIXELS:,} pixels allowed; scale it down"
            raise RequestError(f"{self._name} {complaint}", self._field) from None
        except Exception as error:  # a decoder fails in many ways
            cause = " ".join(str(error)[:200].split()) or type(error).__name__
            raise RequestError(f"{self._name} is damaged or cut short ({cause}); send it again", self._field) from None


class _File(io.BytesIO):
    reads_left: float = _MOST_READS

    def read(self, size: int | None = -1, /) -> bytes:
        self.reads_left -= 1
        if self.reads_left < 0:
            raise RequestError("has a header of too many pieces; save it again without its metadata")
        return super().read(size)


def _opened(data: bytes) -> Image.Image:
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return WebPImagePlugin.WebPImageFile(io.BytesIO(data))
    if heif := open_heif(data):
        return heif
    reader = next((reader for start, reader in _READERS.items() if data.startswith(start)), None)
    if not reader:
        raise RequestError("is not a JPEG, PNG, WebP, HEIC, AVIF, GIF, BMP or TIFF file; convert it to one of those")
    try:
        image = reader(file := _File(data))
    except SyntaxError as error:
        if not (deep := next((deep for words, deep in _DEEP_READERS.items() if words in str(error)), None)):
            raise
        image = deep(file := _File(data))
    if type(image) is TiffImagePlugin.TiffImageFile and image.mode == "LAB":  # in planes, Pillow gets its signs wrong
        image = DeepTiff(file := _File(data))
    file.reads_left = math.inf
    if image.format == "JPEG" and any(islice(_SCAN.finditer(data), MAX_SCANS, None)):
        raise RequestError(f"has more than the {MAX_SCANS} scans allowed; save it again")
    if isinstance(image, TiffImagePlugin.TiffImageFile):  # a tile is decoded whole, however small the picture
        _check_size(*(image.tag_v2.get(tag, 1) for tag in (TiffImagePlugin.TILEWIDTH, TiffImagePlugin.TILELENGTH)))
    if image.format == "PNG" and (exif := _png_exif(data)):
        image.info["exif"] = exif
    return image


def _png_exif(data: bytes) -> bytes:
    """The chunk may follow the pixels, where Pillow finds it only by decoding them."""
    at = data.rfind(b"eXIf")
    if at < 0:
        return b""
    end = at + 4 + int.from_bytes(data[at - 4 : at])
    return data[at + 4 : end] if zlib.crc32(data[at:end]).to_bytes(4) == data[end : end + 4] else b""


def _check_size(width: int, height: int) -> None:
    if not (0 < min(width, height) <= max(width, height) <= MAX_SIDE and width * height <= MAX_PIXELS):
        raise RequestError(
            f"is {width:,} x {height:,} pixels, but may have {MAX_PIXELS:,} in all "
            f"and from 1 to {MAX_SIDE:,} on a side; scale it"
        )


def _stored_size(image: Image.Image) -> tuple[int, int]:
    """Pillow gives a TIFF's size upright if a tag turns it, but not if its XMP does."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return image.tag_v2[TiffImagePlugin.IMAGEWIDTH], image.tag_v2[TiffImagePlugin.IMAGELENGTH]
    return image.size


def _orientation(image: Image.Image) -> int:
    try:
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)  # a PNG's own method would decode it
        return int(value) if value in _TURNS else 1
    except Exception:  # viewers show a picture whose EXIF is damaged as it is stored
        return 1
