"""How many of MaskBench's schemas are accepted, and what becomes of their valid and invalid instances.

python benchmarks/schemas.py jsonschemabench/maskbench/data
"""

import json
import random
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

import click
from llguidance import LLMatcher, LLTokenizer

from engine.constraints.grammar import GrammarCompiler
from engine.constraints.schema import reply_fault
from engine.constraints.translation import matcher_of
from engine.errors import RequestError
from engine.models.families import locate_model
from engine.protocol.request import Grammar

MODEL, VOCAB, END = "HuggingFaceTB/SmolLM2-135M-Instruct", 49_152, 2


def after(matcher: LLMatcher, text: str) -> LLMatcher | None:
    matcher, tokens = matcher.deep_copy(), list(text.encode(errors="surrogatepass"))
    return matcher if matcher.try_consume_tokens(tokens) == len(tokens) else None


def written(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def reordered(matcher: LLMatcher | None, value: Any) -> LLMatcher | None:
    """The matcher after the value, with its keys in an order that the grammar takes."""
    if not isinstance(value, dict | list) or not matcher:
        return matcher and after(matcher, written(value))
    if isinstance(value, dict):
        opened = after(matcher, "{")
        return opened and members(opened, value, "")
    matcher = after(matcher, "[")
    for at, item in enumerate(value):
        matcher = reordered(matcher and after(matcher, "," * bool(at)), item)
    return matcher and after(matcher, "]")


def members(matcher: LLMatcher, left: dict[str, Any], comma: str) -> LLMatcher | None:
    """Goes on with a key after which the others that could have come now still can."""
    if not left:
        return after(matcher, "}")
    possible = {key: found for key in left if (found := after(matcher, f"{comma}{written(key)}:"))}
    for key, keyed in possible.items():
        valued = reordered(keyed, left[key])
        if valued and all(after(valued, f",{written(other)}:") for other in possible if other != key):
            return members(valued, {each: left[each] for each in left if each != key}, ",")
    return None


def verdict(source: str, start: LLMatcher, value: Any) -> str:
    as_given = after(start, written(value))
    if not (end := as_given or reordered(start, value)) or not end.is_accepting():
        return "forbidden by the grammar"
    if reply_fault(source, written(value)):
        return "failed by the check"
    return "passed" if as_given else "passed with the keys in the schema's order"


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--count", default=300)
@click.option("--seed", default=0)
def main(folder: Path, count: int, seed: int) -> None:
    counts, alphabet = Counter[str](), LLTokenizer("byte")
    with closing(GrammarCompiler(locate_model(MODEL, weights=False) / "tokenizer.json", VOCAB, [END])) as compiler:
        for path in random.Random(seed).sample(sorted(folder.glob("*.json")), count):
            case = json.loads(path.read_bytes())
            grammar = Grammar("json", json.dumps(case["schema"]))
            try:
                compiler.check(grammar)
            except RequestError as error:
                counts["schemas refused"] += 1
                print(f"{path.name}: {error}")
                continue
            counts["schemas accepted"] += 1
            start = matcher_of(grammar, alphabet)
            for test in case.get("tests", ()):
                outcome = verdict(grammar.source, start, test["data"])
                counts[label := f"{'valid' if test['valid'] else 'invalid'} instances {outcome}"] += 1
                if outcome.startswith("passed") != test["valid"]:
                    print(f"{path.name}: one of the {label}")
    for label, number in sorted(counts.items()):
        print(f"{number:6} {label}")


if __name__ == "__main__":
    main()
