"""Any of Pillow's modes as 8-bit sRGB, the way the picture looks on a white page."""

import numpy as np
from PIL import Image

from engine.images.profiles import in_srgb


def as_rgb(image: Image.Image) -> Image.Image:
    """May give `image` itself, which is never changed."""
    info, alpha = image.info, None
    if image.mode == "F" or image.mode.startswith("I"):
        image = _in_8_bits(image)
    elif image.mode == "La":
        image = image.convert("LA")
    grey = image.mode in ("L", "LA")
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        alpha = image.getchannel("A")
    if image.mode != "CMYK":
        image = _in_mode(image, "L" if grey else "RGB")
    image = _in_mode(in_srgb(image, info), "RGB")
    if alpha is None:
        return image
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=alpha)
    return page


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    values = np.asarray(image)
    scaled = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
    white = 65_535.0
    if not image.mode.startswith("I;16"):  # these modes state no range, so take the first usual one that fits
        highest = float(scaled.max())
        white = next(top for top in (1.0, 255.0, 65_535.0, highest) if highest <= top)
    scaled *= 255 / white
    grey = scaled.clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)
    if isinstance(clear := image.info.get("transparency"), int):
        grey[values == clear] = 255
    return Image.fromarray(grey)
