"""SmolVLM in Degas beside transformers on the CPU, at the published picture size.

    python benchmarks/vision.py agree    # in float32, prompts and greedy replies are equal, alone and batched
    python benchmarks/vision.py time     # one request, from the picture to its last token

A picture is up to 17 tiles, and a tile takes seconds on a small machine. `agree` encodes each three times.
"""

import json
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
import transformers
from PIL import Image, ImageDraw
from rich.console import Console
from rich.table import Table
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from engine import LLM, SamplingParams
from engine.kernels.cpu.machine import thread_count
from engine.models.families import locate_model

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe the shapes and their colours."
SHAPES = [
    (1500, 200),
    (3, 900),
    (90, 7),
    (640, 480),
    (480, 640),
    (512, 512),
    (1, 1),
    (37, 53),
    (2400, 1801),
    (999, 450),
]
COLOURS = ["red", "green", "blue", "yellow", "black", "white", "orange", "purple"]

Tokens = tuple[list[int], list[int]]  # of the prompt and of the reply


def picture(size: tuple[int, int], seed: int = 0) -> Image.Image:
    draw, (width, height) = random.Random(f"{size} {seed}"), size
    background, *colours = draw.sample(COLOURS, 4)
    image = Image.new("RGB", size, background)
    pen = ImageDraw.Draw(image)
    for shape, colour in zip([pen.rectangle, pen.ellipse, pen.ellipse], colours, strict=True):
        left, top = draw.uniform(0, 0.6) * width, draw.uniform(0, 0.6) * height
        shape([left, top, left + draw.uniform(0.2, 0.4) * width, top + draw.uniform(0.2, 0.4) * height], colour)
    return image


class Peer:
    """transformers, with the image processor that uses Pillow."""

    def __init__(self, folder: Path, dtype: str) -> None:
        template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
        run = json.loads((folder / "processor_config.json").read_text())["image_seq_len"]
        parts = Idefics3ImageProcessorPil.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
        self._processor = transformers.Idefics3Processor(*parts, image_seq_len=run, chat_template=template)
        self._model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=getattr(torch, dtype))

    def answer(self, image: Image.Image, tokens: int, low: bool = False, may_end: bool = True) -> Tokens:
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
        text = self._processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = self._processor(text=[text], images=[[image]], do_image_splitting=not low, return_tensors="pt")
        settings: dict[str, Any] = {"max_new_tokens": tokens, "do_sample": False}
        with torch.inference_mode():
            made = self._model.generate(**inputs, **settings | ({} if may_end else {"eos_token_id": None}))
        prompt = inputs.input_ids[0].tolist()
        return prompt, made[0, len(prompt) :].tolist()


def answers(llm: LLM, images: list[Image.Image], tokens: int, low: bool = False, may_end: bool = True) -> list[Tokens]:
    parts = [{"type": "image_url", "image_url": {"url": each, "detail": "low" if low else "auto"}} for each in images]
    chats = [[{"role": "user", "content": [part, {"type": "text", "text": QUESTION}]}] for part in parts]
    replies = llm.chat(chats, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=not may_end))
    return [(reply.prompt_token_ids, reply.token_ids) for reply in replies]


@click.group(help=__doc__)
def main() -> None:
    torch.set_num_threads(thread_count())
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


@main.command()
@click.option("--pictures", default=len(SHAPES), type=click.IntRange(1, len(SHAPES)), show_default=True)
@click.option("--tokens", default=24, type=click.IntRange(1), show_default=True, help="Most tokens in a reply.")
def agree(pictures: int, tokens: int) -> None:
    """Fails unless every token equals transformers'."""
    console, folder, images = (
        Console(),
        locate_model(MODEL, weights=True),
        [picture(size) for size in SHAPES[:pictures]],
    )
    with console.status("transformers"):
        expected = list(map(partial(Peer(folder, "float32").answer, tokens=tokens), images))
    with (
        console.status("Degas"),
        LLM(folder, device="cpu", dtype="float32", enable_prefix_caching=False, kv_cache_tokens=16_384) as llm,
    ):
        alone = [answers(llm, [image], tokens)[0] for image in images]
        batched = answers(llm, images, tokens)
    table = Table("picture", "prompt tokens", "reply tokens", "alone", "batched", title=f"{MODEL} in float32")
    for image, theirs, *ours in zip(images, expected, alone, batched, strict=True):
        verdicts = ["equal" if each == theirs else "DIFFERENT" for each in ours]
        table.add_row(f"{image.width} x {image.height}", *(f"{len(part):,}" for part in theirs), *verdicts)
    console.print(table)
    if not expected == alone == batched:
        raise click.ClickException("Degas and transformers differ")


@main.command("time")
@click.option("--detail", "details", multiple=True, default=["low", "auto"], type=click.Choice(["low", "auto"]))
@click.option("--peer", "peers", multiple=True, default=["float32"], type=click.Choice(["float32", "bfloat16"]),
              help="transformers' dtypes, of which the fastest counts. Add bfloat16 if the CPU has it.")  # fmt: skip
@click.option("--tokens", default=24, type=click.IntRange(1), show_default=True, help="Tokens in the reply.")
@click.option("--rounds", default=3, type=click.IntRange(1), show_default=True, help="The medians are reported.")
def time_requests(details: tuple[str, ...], peers: tuple[str, ...], tokens: int, rounds: int) -> None:
    """Each in turn, with the same threads. Every round has a new picture of 640 x 480, so no cache helps."""
    console, folder = Console(), locate_model(MODEL, weights=True)
    with LLM(folder, device="cpu", enable_prefix_caching=False, kv_cache_tokens=2048) as llm:
        runners: dict[str, Callable[..., object]] = {"Degas": lambda image, *rest: answers(llm, [image], *rest)}
        runners |= {f"transformers {dtype}": Peer(folder, dtype).answer for dtype in peers}
        for runner in runners.values():
            runner(picture((64, 64)), 2, True, False)

        def seconds(runner: Callable[..., object], image: Image.Image, low: bool) -> float:
            time.sleep(0.3)  # the previous runner's threads stop spinning
            began = time.perf_counter()
            runner(image, tokens, low, False)
            return time.perf_counter() - began

        title = f"Seconds a request: {MODEL} in {llm.info.dtype}, {thread_count()} threads of {llm.info.device_name}"
        table = Table("detail", *runners, "times as fast (range)", title=title)
        for detail in details:
            with console.status(detail):
                images = [picture((640, 480), seed) for seed in range(rounds)]
                times = [[seconds(runner, image, detail == "low") for runner in runners.values()] for image in images]
            ratios = [min(theirs) / ours for ours, *theirs in times]
            medians = [f"{statistics.median(column):.2f}" for column in zip(*times, strict=True)]
            table.add_row(detail, *medians, f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})")
    console.print(table)


if __name__ == "__main__":
    main()
