"""How well a model points, detects and segments, on drawn scenes whose answers are known.

python benchmarks/skills.py [MODEL] [--scenes 20]
"""

import math
import random
from collections.abc import Iterator
from statistics import fmean
from typing import Any, NamedTuple

import click
import numpy as np
from PIL import Image, ImageDraw

from engine import LLM
from engine.images.drawing import outline

SIDE = 512
COLOURS = ["red", "green", "blue", "orange", "purple", "black"]
SHAPES = {"circle": 64, "square": 4, "triangle": 3}  # corners
SKILLS = ["point", "detect", "segment"]

Result = dict[str, Any]
Mask = np.ndarray[Any, np.dtype[np.bool_]]


class Scene(NamedTuple):
    image: Image.Image
    name: str
    mask: Mask  # of the shape that is asked for


def scenes(count: int) -> Iterator[Scene]:
    """Two shapes on white that differ in kind and colour, and do not touch."""
    dice = random.Random(0)
    for _ in range(count):
        while True:
            radii = [dice.uniform(0.12, 0.24) for _ in range(2)]
            centres = [(dice.uniform(radius, 1 - radius), dice.uniform(radius, 1 - radius)) for radius in radii]
            if math.dist(*centres) > sum(radii):
                break
        image, drawn = Image.new("RGB", (SIDE, SIDE), "white"), []
        kinds = zip(dice.sample(COLOURS, 2), dice.sample(list(SHAPES), 2), centres, radii, strict=True)
        for colour, shape, (x, y), radius in kinds:
            mask = Image.new("1", image.size)
            ImageDraw.Draw(mask).regular_polygon((x * SIDE, y * SIDE, radius * SIDE), SHAPES[shape], fill=1)
            image.paste(colour, mask=mask)
            drawn.append(Scene(image, f"{colour} {shape}", np.asarray(mask)))
        yield drawn[0]


def filled(corners: list[tuple[float, float]]) -> Mask:
    mask = Image.new("1", (SIDE, SIDE))
    if corners:
        ImageDraw.Draw(mask).polygon([(x * SIDE, y * SIDE) for x, y in corners], fill=1)
    return np.asarray(mask)


def as_segment(left: float, top: float, right: float, bottom: float) -> Result:
    return {"path": "M 0 0 L 1 0 L 1 1 L 0 1 Z", "bbox": {"x_min": left, "y_min": top, "x_max": right, "y_max": bottom}}


def bounds(mask: Mask) -> Result:
    rows, columns = mask.nonzero()
    return as_segment(*(edge / SIDE for edge in (columns.min(), rows.min(), columns.max(), rows.max())))


def overlap(one: Mask, other: Mask) -> float:
    return float((one & other).sum() / (one | other).sum())


def score(skill: str, result: Result, truth: Mask) -> float:
    """Of the first point or box. An empty answer scores 0."""
    if skill == "segment":
        return overlap(filled(outline(result)), truth)
    if not (found := result["points" if skill == "point" else "objects"]):
        return 0
    if skill == "detect":
        return overlap(filled(outline(as_segment(*found[0].values()))), filled(outline(bounds(truth))))
    row, column = (min(int(found[0][axis] * SIDE), SIDE - 1) for axis in "yx")
    return float(truth[row, column])


def centre(scene: Scene) -> Result:
    """Without looking: the middle of the image, and a box over its middle half."""
    middle = as_segment(0.25, 0.25, 0.75, 0.75)
    return {"points": [{"x": 0.5, "y": 0.5}], "objects": [middle["bbox"]], **middle}


def true_box(scene: Scene) -> Result:
    """The shape's own box and that box's centre, which shows what the scores can reach."""
    whole = bounds(scene.mask)
    box = whole["bbox"]
    point = {axis: (box[f"{axis}_min"] + box[f"{axis}_max"]) / 2 for axis in "xy"}
    return {"points": [point], "objects": [box], **whole}


@click.command(help=__doc__)
@click.argument("model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
@click.option("--scenes", "count", default=20, type=click.IntRange(1))
def main(model: str, count: int) -> None:
    drawn, shared = list(scenes(count)), {"detail": "low", "settings": {"max_objects": 1}}
    calls = [
        {"skill": skill, "image_url": scene.image, "object": scene.name, **shared}
        for scene in drawn
        for skill in SKILLS
    ]
    with LLM(model, max_model_len=2048, max_num_seqs=32, kv_cache_tokens=24576) as llm:
        print(f"{model} on {llm.info.device_name}, {llm.info.dtype}, {count} scenes")
        replies = iter(llm.skills(calls))
    answers = [next(replies) | next(replies) | next(replies) for _ in drawn]
    for scene, answer in zip(drawn, answers, strict=True):
        click.echo(f"{scene.name}: {answer}", err=True)
    print("| | Point hit rate | Detect IoU | Segment IoU |\n|---|---|---|---|")
    rivals = {"The model": answers, "Always the centre": map(centre, drawn), "The true box": map(true_box, drawn)}
    for name, results in rivals.items():
        pairs = list(zip(results, drawn, strict=True))
        means = [fmean(score(skill, result, scene.mask) for result, scene in pairs) for skill in SKILLS]
        print(f"| {name} | {' | '.join(f'{mean:.2f}' for mean in means)} |")


if __name__ == "__main__":
    main()
