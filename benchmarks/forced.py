"""What a grammar's fixed text gains as drafts: JSON on one stream, with real weights and no drafter.

\b
    python -m benchmarks.forced

Each reply is generated with forecasts and without, in turns. The time is the whole request's, prompt included.
"""

import json
from collections import Counter
from time import perf_counter
from typing import Literal
from unittest.mock import patch

import click
from pydantic import BaseModel

from engine import LLM, Grammar, SamplingParams
from engine.constraints.position import MatcherState


class Contact(BaseModel, extra="forbid"):
    name: str
    age: int
    email: str
    city: str
    job_title: str
    is_manager: bool


class Review(BaseModel, extra="forbid"):
    product: str
    sentiment: Literal["positive", "neutral", "negative"]
    rating: int
    summary: str


TEXTS: dict[type[BaseModel], list[str]] = {
    Contact: [
        "Maria Lopez, 34, leads a team of nurses in Madrid. Write to maria.lopez@clinic.es.",
        "Tom Becker is a 27-year-old web developer from Berlin, at tom@becker.dev.",
        "Our head of sales in Toronto is Aisha Khan (akhan@northwind.com), who has just turned 45.",
        "Chen Wei, a chef aged 52, lives in Singapore and reads his mail at chen.wei@example.org.",
    ],
    Review: [
        "This kettle boils fast and looks great on the counter. Five stars.",
        "The headphones broke after two weeks and support never answered. One star.",
        "A decent backpack for the price, though the zips feel cheap. Three stars.",
        "I love this desk lamp. It is bright, easy to adjust and uses little power. Four stars.",
    ],
}


def generate(llm: LLM, schema: type[BaseModel], text: str, forecasts: bool) -> tuple[str, Counter[str], float]:
    """The reply, its tokens and steps, and its seconds."""
    grammar = Grammar("json", json.dumps(schema.model_json_schema()))
    message = {"role": "user", "content": f"Give {', '.join(schema.model_fields)} as JSON.\n\n{text}"}
    core = llm._driver._open_core()
    with patch.object(MatcherState, "wants_forecast", MatcherState.wants_forecast if forecasts else False):
        before, began = core.stats(), perf_counter()
        (reply,) = llm.chat([message], SamplingParams(max_tokens=160, temperature=0, grammar=grammar))
        seconds, after = perf_counter() - began, core.stats()
    counts = Counter(
        tokens=len(reply.token_ids),
        steps=after.steps - before.steps,
        drafted=after.drafted_tokens - before.drafted_tokens,
        accepted=after.accepted_tokens - before.accepted_tokens,
    )
    return reply.text, counts, seconds


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--rounds", type=click.IntRange(1), default=3)
def main(model: str, rounds: int) -> None:
    with LLM(model, enable_prefix_caching=False) as llm:
        click.echo(f"{model} on {llm.info.device_name}, {llm.info.dtype}")
        for schema, texts in TEXTS.items():
            generate(llm, schema, texts[0], True)  # compiles the grammar
            counts, ratios, changed = Counter[str](), [], 0
            for turn in range(rounds):
                seconds = {True: 0.0, False: 0.0}
                for index, text in enumerate(texts):
                    order = (True, False) if (turn + index) % 2 else (False, True)
                    runs = {forecasts: generate(llm, schema, text, forecasts) for forecasts in order}
                    seconds = {forecasts: seconds[forecasts] + run[2] for forecasts, run in runs.items()}
                    counts, changed = counts + runs[True][1], changed + (runs[True][0] != runs[False][0])
                ratios.append(seconds[False] / seconds[True])
            click.echo(
                f"{schema.__name__}: {', '.join(f'{ratio:.2f}' for ratio in ratios)} times the speed; "
                f"{counts['tokens'] / counts['steps']:.2f} tokens a step; "
                f"{counts['accepted']} of {counts['drafted']} drafts kept; {changed} replies changed"
            )


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.forced")
