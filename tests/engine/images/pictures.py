"""Images for tests, and input processors that need no engine."""

import base64
import io

import numpy as np
from PIL import Image

from engine.frontend.call import Call
from engine.frontend.input import InputProcessor
from engine.models.families import read_spec
from engine.protocol.request import SamplingParams
from engine.protocol.results import EngineInfo
from engine.text.tokenizer import Tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def noise(width=24, height=16, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def image_part(source, **more):
    return {"type": "image_url", "image_url": {"url": source, **more}}


def inputs_for(folder, context=2048, end_tokens=(0,)):
    spec = read_spec(folder)
    info = EngineInfo("cpu", "", "", "", spec.vocab, context, 1, context, end_tokens, {}, spec.vision, spec.regions)
    return InputProcessor(Tokenizer(folder), info)


def request_of(inputs, prompt, params=None, **options):
    request, _ = next(inputs.process(Call([prompt], params or SamplingParams(), **options)))
    return request
