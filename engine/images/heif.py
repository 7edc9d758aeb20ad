"""HEIC and AVIF, which share a container. Both decoders give 8 bits, and leave the colours as they are stored."""

import io
import re

from PIL import AvifImagePlugin, Image

from engine.errors import RequestError
from engine.images.profiles import CODE_POINTS

_AVIF = {b"avif", b"avis"}
_HEIC = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs"}
_COLOUR_BOX = re.compile(rb"\0\0\0\x13colrnclx\0(.)\0(.)", re.DOTALL)


def open_heif(data: bytes) -> Image.Image | None:
    """The primary image, not yet decoded. None for a file of any other kind, such as a video."""
    if data[4:8] != b"ftyp":
        return None
    brands = {data[at : at + 4] for at in range(8, min(int.from_bytes(data[:4]), 256), 4)}
    image: Image.Image
    if brands & _AVIF:
        image = AvifImagePlugin.AvifImageFile(io.BytesIO(data))
        if box := _COLOUR_BOX.search(data):  # Pillow does not tell. The picture's comes before its gain map's
            image.info[CODE_POINTS] = ord(box[1]), ord(box[2])
    elif brands & _HEIC:
        from pillow_heif.as_plugin import HeifImageFile

        image = HeifImageFile(io.BytesIO(data))  # the container turns it, so its EXIF orientation is reset
    elif brands & {b"mif1", b"msf1"}:
        raise RequestError("is a HEIF file that holds neither HEVC nor AV1; convert it to JPEG")
    else:
        return None
    return image
