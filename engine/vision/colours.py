"""Any of Pillow's modes as 8-bit RGB, the way the picture looks on a white page."""

import numpy as np
from PIL import Image


def as_rgb(image: Image.Image) -> Image.Image:
    """May give `image` itself, which is never changed."""
    if image.mode == "F" or image.mode.startswith("I"):
        image = _in_8_bits(image)
    elif image.mode == "La":
        image = image.convert("LA")
    if image.has_transparency_data:
        clear = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(clear, mask=clear)
    return image if image.mode == "RGB" else image.convert("RGB")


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
