"""The most that a model's buffers have to hold."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sizes:
    context: int
    tokens: int  # in a step
    logits: int  # lines of them in a step
    patches: int = 0  # that a step encodes
    feature_pages: int = 0  # for the tokens of encoded images
