"""Seeded traffic with images, for a tiny Moondream and a tiny SmolVLM. Play it with `scenarios.play`."""

import random
from dataclasses import replace
from importlib.util import find_spec

import numpy as np

from engine.protocol.automata import coordinate_token, size_token
from engine.protocol.request import Grammar, ImageInput, Request, SamplingParams
from engine.protocol.spec import RegionSpec, VisionSpec
from tests.engine.scenarios import END, GRAMMARS, SPEC, Arrival, Scenario

_TOWER = {"patch": 2, "layers": 1, "width": 32, "intermediate_size": 48, "heads": 2}
MOONDREAM = replace(
    SPEC,
    kv_heads=SPEC.heads,
    forward="phi",
    vision=VisionSpec(side=12, **_TOWER, projector_width=40, margin=1, most_crops=5, bidirectional=True),
    regions=RegionSpec(intermediate_size=32, coordinate_features=8, size_features=16, end_token=END),
)
SMOLVLM = replace(SPEC, vision=VisionSpec(side=12, **_TOWER, shuffle=2))

DETECT_BY_MASKS = Grammar("grammar", "start: (<[5]> <[5]> <[6]>)*")
POINT_BY_MASKS = Grammar("grammar", "start: (<[5]> <[5]>)*")


def visual(spec, image, position=1):
    """The crops of the image with this number."""
    vision, grid = spec.vision, [(1, 1), (2, 2), (1, 3), (2, 1)][image % 4]
    shape = (vision.crops(grid), vision.patches, vision.patch_bytes)
    draw = np.random.default_rng(image)
    crops = list((draw.integers(128, size=shape) + draw.integers(128, size=(shape[0], 1, shape[2]))).astype(np.uint8))
    return ImageInput(image.to_bytes(4), position, crops, grid)


def about(spec, images, question, id=0, regions=None, **settings):
    """A request with a token before each of the numbered images, and then the question."""
    run = 1 + spec.vision.tokens
    visuals = [visual(spec, image, 1 + at * run) for at, image in enumerate(images)]
    params = SamplingParams(**{"max_tokens": 12, "temperature": 0, "seed": id} | settings)
    return Request(id, [0] * (run * len(images)) + list(question), params, visuals=visuals, regions=regions)


def vision_scenario(spec, seed, grammars=True):
    """Every kind of request that the skills make, beside plain text."""
    draw, arrivals, tick = random.Random(seed), [], 0
    kinds = [{"logprobs": 0}, {"temperature": 0.8, "top_p": 0.9}, {"repetition_penalty": 1.5}]
    if spec.regions:
        free = {"regions": "free", "temperature": 1, "logit_bias": {5: 5, 6: 4}}
        kinds += [{"regions": "point"}, {"regions": "detect"}, {"regions": "detect", "temperature": 1}, free]
    if grammars and find_spec("llguidance"):
        kinds += [{"grammar": GRAMMARS[0]}, *[{"regions": "free", "grammar": DETECT_BY_MASKS}] * bool(spec.regions)]
    for id in range(8):
        tick += draw.choice([0, 0, 0, 1, 5])
        count = draw.choice([0, 1, 1, 1] if spec.vision.bidirectional else [0, 1, 2, 4])
        question = [draw.randrange(256) for _ in range(draw.randint(1, 9))]
        if spec.regions and draw.random() < 0.3:
            question += [coordinate_token(draw.random()), size_token(draw.random(), draw.random())]
        settings = draw.choice(kinds) | {"max_tokens": draw.choice([3, 24, 45])}
        request = about(spec, [draw.randrange(5) for _ in range(count)], question, id, **settings)
        arrivals.append(Arrival(tick, request, tick + draw.randrange(12) if draw.random() < 0.15 else None))
    rows = draw.choice([2, 5])
    tight = {
        "max_num_seqs": rows,
        "max_num_batched_tokens": rows + spec.vision.tokens * spec.vision.bidirectional + draw.choice([0, 6, 70]),
        "kv_cache_tokens": draw.choice([96, 144, 192]),
        "enable_prefix_caching": draw.random() < 0.7,
    }
    return Scenario(arrivals, tight)
