"""Pictures of many shapes, drawn from a seed."""

import random

from PIL import Image, ImageDraw

SHAPES = [
    (640, 480),
    (480, 640),
    (512, 512),
    (1, 1),
    (37, 53),
    (1500, 200),
    (3, 900),
    (2400, 1801),
    (1025, 513),
    (90, 7),
]
_COLOURS = ["red", "green", "blue", "yellow", "black", "white", "orange", "purple"]


def picture(size):
    """Shapes and fine lines, so that a shift by one pixel or another filter shows."""
    draw, (width, height) = random.Random(str(size)), size
    background, *colours = draw.sample(_COLOURS, 5)
    image = Image.new("RGB", size, background)
    pen = ImageDraw.Draw(image)
    for shape, colour in zip([pen.rectangle, pen.ellipse, pen.ellipse, pen.line], colours, strict=True):
        left, top = draw.uniform(0, 0.6) * width, draw.uniform(0, 0.6) * height
        shape([left, top, left + draw.uniform(0.2, 0.4) * width, top + draw.uniform(0.2, 0.4) * height], colour)
    return image


def noise(size):
    return Image.frombytes("RGB", size, random.Random(str(size)).randbytes(3 * size[0] * size[1]))
