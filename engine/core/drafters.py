"""The drafter that a config asks for."""

from engine.config.speculative import SpeculativeConfig
from engine.errors import DegasError
from engine.protocol.layout import MAX_DRAFTS
from engine.runner.drafter import Drafter, NgramDrafter

_SHORTEST_NGRAM, _LONGEST_NGRAM = 1, 16


def make_drafter(config: SpeculativeConfig) -> Drafter:
    drafts = config.num_speculative_tokens or MAX_DRAFTS
    if config.method != "ngram":
        raise DegasError(f"speculative_config's method is {config.method}, which Degas does not implement; use ngram")
    shortest = config.prompt_lookup_min or _SHORTEST_NGRAM
    return NgramDrafter(drafts, shortest, config.prompt_lookup_max or max(shortest, _LONGEST_NGRAM))
