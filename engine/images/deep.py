"""JPEGs and TIFFs whose samples Pillow has no mode for. It reads their headers, and imagecodecs their pixels."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, JpegImagePlugin, TiffImagePlugin

from engine.errors import RequestError

_FRAMES = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}  # the markers that start one
_GREY, _RGB, _CMYK, _SIGNED_LAB, _LAB = 1, 2, 5, 8, 9  # TIFF's photometric interpretations
_MODES = {_GREY: "L", _RGB: "RGB", _CMYK: "CMYK", _SIGNED_LAB: "LAB", _LAB: "LAB"}
_UNSIGNED, _SIGNED, _FLOAT = 1, 2, 3
_SAMPLES = {(_UNSIGNED, 8): "u1", (_UNSIGNED, 16): "u2", (_FLOAT, 16): "f2", (_FLOAT, 32): "f4"}
_LAB_SAMPLES = {(_UNSIGNED, 8): "u1", (_UNSIGNED, 16): "u2", (_SIGNED, 8): "i1", (_SIGNED, 16): "i2"}
_PREMULTIPLIED, _ALPHA = 1, 2
_MOST_BYTES = 2**29  # of samples: 64 million pixels of four 16-bit ones
_BAND = 2**20  # samples that are scaled at once


class DeepJpeg(JpegImagePlugin.JpegImageFile):
    """Of 12 bits, or lossless with up to 16."""

    def __init__(self, file: io.BytesIO) -> None:
        self._data = data = file.getvalue()
        file.seek(2)
        while (marker := file.read(2)[1]) not in _FRAMES:  # 0xFF is padding
            file.seek(-1 if marker == 0xFF else int.from_bytes(file.read(2)) - 2, io.SEEK_CUR)
        at = file.tell() + 2
        self._precision = data[at]
        if not 2 <= self._precision <= 16:
            raise SyntaxError(f"it claims {self._precision} bits a sample")
        file.seek(at)
        file.write(b"\x08")  # in a copy, so that Pillow reads the rest of the header
        file.seek(0)
        super().__init__(file)

    def load(self) -> Any:
        import imagecodecs

        if self.tile:
            if self._data.rfind(b"\xff\xd9") < self._data.rfind(b"\xff\xda"):  # the decoder would fill in grey
                raise OSError("image file is truncated")
            bands = len(self.getbands())
            out = np.empty((self.height, self.width, bands)[: 2 + (bands > 1)], "u2" if self._precision > 8 else "u1")
            values = _in_8_bits(imagecodecs.jpeg8_decode(self._data, out=out), 2**self._precision - 1)
            raw = "CMYK;I" if self.mode == "CMYK" else self.mode  # inverted, as Adobe writes it
            self.im, self.tile = Image.frombytes(self.mode, self.size, values.data, "raw", raw).im, []
        return Image.Image.load(self)


class DeepTiff(TiffImagePlugin.TiffImageFile):
    """Lab, colour in floating point, and alpha beside either or beside deep grey."""

    format = "deep TIFF"  # unlike Pillow's, it is not turned upright as it is loaded

    def __init__(self, file: io.BytesIO) -> None:
        self._data = file.getvalue()
        super().__init__(file)

    def _setup(self) -> None:
        tags = self.tag_v2
        self._size = tags[TiffImagePlugin.IMAGEWIDTH], tags[TiffImagePlugin.IMAGELENGTH]
        self._colours = tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION, 0)
        self._mode = _MODES.get(self._colours, "L")
        self._count = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
        kind, bits = tags.get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0], tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,))[0]
        dtype = (_LAB_SAMPLES if self.mode == "LAB" else _SAMPLES).get((kind, bits))
        if self._colours not in _MODES or not dtype or not 0 <= self._count - len(self.getbands()) <= 4:
            raise RequestError(
                f"is a kind of TIFF that Degas does not read ({self._count} samples of {bits} bits, format {kind}, "
                f"photometric interpretation {self._colours}); convert it to PNG"
            )
        self._dtype, self._decoded = np.dtype(dtype), False
        tile = tags.get(TiffImagePlugin.TILEWIDTH, 1) * tags.get(TiffImagePlugin.TILELENGTH, 1)
        if (size := max(tile, self.width * self.height) * self._count * self._dtype.itemsize) > _MOST_BYTES:
            raise RequestError(f"unpacks to {size >> 20:,} MiB but may to {_MOST_BYTES >> 20}; save it in 8 bits")
        if TiffImagePlugin.ICCPROFILE in tags:
            self.info["icc_profile"] = tags[TiffImagePlugin.ICCPROFILE]

    def load(self) -> Any:
        if not self._decoded:
            image = self._image(self._samples())
            self.im, self._mode, self._decoded = image.im, image.mode, True
        return Image.Image.load(self)

    def _samples(self) -> NDArray[Any]:
        """[height, width, samples]. The decoder refuses a file that does not fill just this array."""
        import imagecodecs

        planar = self.tag_v2.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2
        shape = (self._count, self.height, self.width) if planar else (self.height, self.width, self._count)
        out = np.empty(shape, self._dtype)
        imagecodecs.tiff_decode(self._data, out=out)
        return np.moveaxis(out, 0, 2) if planar else out

    def _image(self, samples: NDArray[Any]) -> Image.Image:
        bands, size = len(self.getbands()), self._dtype.itemsize
        if self._dtype.kind == "f":
            values = _in_8_bits(samples, 1.0 if np.nanmedian(samples.max(axis=1)) < 16 else 255.0)
        else:
            values = (samples.view(f"u{size}") >> 8 * (size - 1)).astype(np.uint8)
        if self._colours == _LAB:
            values[..., 1:3] ^= 128
        image = Image.frombytes(self.mode, self.size, values[..., :bands].tobytes())
        extra = self.tag_v2.get(TiffImagePlugin.EXTRASAMPLES, (0,))[0]
        if self._count == bands or extra not in (_PREMULTIPLIED, _ALPHA):
            return image
        layers = [*image.convert("RGB").split(), Image.fromarray(values[..., bands])]
        return Image.merge("RGBa" if extra == _PREMULTIPLIED else "RGBA", layers).convert("RGBA")


def _in_8_bits(values: NDArray[Any], white: float) -> NDArray[np.uint8]:
    out, rows = np.empty(values.shape, np.uint8), max(1, _BAND // values[0].size)
    for at in range(0, len(values), rows):
        scaled = np.nan_to_num(values[at : at + rows].astype(np.float32)).clip(0, white) * (255 / white)
        out[at : at + rows] = scaled.round()
    return out
