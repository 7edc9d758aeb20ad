"""From the colours that a file declares to sRGB, which is what models were trained on and viewers assume."""

import io
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageFilter

CODE_POINTS = "code_points"  # a key of an image's info: its primaries and its transfer function, by ITU-T H.273

_MOST_PROFILE_BYTES = 2**23  # a printer's has one to four MB
_NEAR = 2  # levels. The many profiles that are called sRGB differ by this much
_BT709, _BT2020, _DISPLAY_P3 = 1, 9, 12
_PRIMARIES = {  # x and y of red, green and blue
    _BT709: ((0.64, 0.33), (0.3, 0.6), (0.15, 0.06)),
    _BT2020: ((0.708, 0.292), (0.17, 0.797), (0.131, 0.046)),
    _DISPLAY_P3: ((0.68, 0.32), (0.265, 0.69), (0.15, 0.06)),
}
_D65 = 0.3127, 0.329
_LINEAR, _PQ, _HLG = 8, 16, 18
_WHITE_NITS = 203  # of a sheet of paper in an HDR picture, by ITU-R BT.2408
_KNEE = 0.8  # HDR light above it is squeezed into what is left
_TABLE_SIDE = 52  # a point at every fifth level


def in_srgb(image: Image.Image, info: dict) -> Image.Image:
    """`image` is L, RGB or CMYK, and is given back if `info` declares nothing else. An ICC profile comes first."""
    profile = info.get("icc_profile")
    if isinstance(profile, bytes) and 0 < len(profile) <= _MOST_PROFILE_BYTES:
        transform = _transform(profile, image.mode)
        return transform.apply(image) if transform else image
    declared = info.get("nclx_profile") or {}  # as the HEIC decoder gives them
    primaries, transfer = info.get(CODE_POINTS) or map(declared.get, ("color_primaries", "transfer_characteristics"))
    if primaries not in (_BT2020, _DISPLAY_P3) and transfer not in (_LINEAR, _PQ, _HLG):
        return image
    return image.convert("RGB").filter(_table(primaries if primaries in _PRIMARIES else _BT709, transfer))


@lru_cache(maxsize=4)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB, and for a profile that is damaged or of another mode, which viewers ignore too."""
    flags = ImageCms.Flags.NOCACHE | ImageCms.Flags.BLACKPOINTCOMPENSATION  # without a cache, threads may share it
    try:
        transform = ImageCms.buildTransform(
            ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags
        )
    except (OSError, ImageCms.PyCMSError):
        return None
    probe = Image.fromarray((255 * _lattice(6)).round().astype(np.uint8)[None]).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > _NEAR else None


@lru_cache(maxsize=4)
def _table(primaries: int, transfer: int) -> ImageFilter.Color3DLUT:
    light = _light(_lattice(_TABLE_SIDE), transfer) @ np.linalg.solve(_to_xyz(_BT709), _to_xyz(primaries)).T
    if transfer in (_PQ, _HLG):  # all three channels alike, which keeps the hue
        peak = light.max(axis=1, keepdims=True).clip(_KNEE)
        light *= (_KNEE + (1 - _KNEE) * np.tanh((peak - _KNEE) / (1 - _KNEE))) / peak
    light = light.clip(0, 1)
    signal = np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(_TABLE_SIDE, signal.astype(np.float32))


def _lattice(side: int) -> NDArray[np.float64]:
    """[side ** 3, 3] colours from 0 to 1, with red changing fastest."""
    return np.indices((side,) * 3).reshape(3, -1).T[:, ::-1] / (side - 1)


def _light(signal: NDArray[np.float64], transfer: int) -> NDArray[np.float64]:
    """Linear, with white at 1. The constants are those of ITU-R BT.2100, and of sRGB."""
    if transfer == _PQ:
        root = signal ** (1 / 78.84375)
        return 10_000 / _WHITE_NITS * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610)
    if transfer == _HLG:
        scene = np.where(signal < 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        return 1000 / _WHITE_NITS * scene * (scene @ _to_xyz(_BT2020)[1])[:, None] ** 0.2
    if transfer == _LINEAR:
        return signal
    return np.where(signal < 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _to_xyz(primaries: int) -> NDArray[np.float64]:
    *colours, white = ([x / y, 1, (1 - x - y) / y] for x, y in (*_PRIMARIES[primaries], _D65))
    matrix = np.transpose(colours)
    return matrix * np.linalg.solve(matrix, white)
