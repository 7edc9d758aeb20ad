"""How much sooner a repeated prompt reaches its first token. Usage: python benchmarks/prefix_cache.py [MODEL]"""

import random
import sys
from statistics import median
from time import perf_counter

from engine import LLM, SamplingParams

PROMPT_TOKENS, ROUNDS = 2000, 3


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    with LLM(model) as llm:

        def first_token_seconds(prompt: list[int]) -> float:
            began = perf_counter()
            llm.generate([prompt], SamplingParams(max_tokens=1))
            return perf_counter() - began

        prompts = [random.Random(seed).choices(range(llm.info.vocab), k=PROMPT_TOKENS) for seed in range(ROUNDS)]
        pairs = [(first_token_seconds(prompt), first_token_seconds(prompt)) for prompt in prompts]
        new, repeated = (1000 * median(times) for times in zip(*pairs, strict=True))
        print(f"{model} on {llm.info.device_name}, {PROMPT_TOKENS:,} tokens, medians of {ROUNDS}:")
        print(f"new {new:,.0f} ms, repeated {repeated:,.0f} ms, {new / repeated:.0f} times sooner")


if __name__ == "__main__":
    main(*sys.argv[1:])
