"""SmolVLM's prompts: each image becomes a run of tokens for each tile, between markers that say where it lies."""

from collections.abc import Sequence

from engine.errors import RequestError
from engine.text.tokenizer import Tokenizer

_IMAGE, _AROUND, _WHOLE = "<image>", "<fake_token_around_image>", "<global-img>"


def with_tiles(tokenizer: Tokenizer, text: str, grids: Sequence[tuple[int, int]], run: int) -> str:
    """`text` is a rendered template, in which the caller's words are escaped. `run` is the tokens of one tile."""
    if not grids:
        return text
    first, *rest = text.split(_IMAGE)
    if _IMAGE not in tokenizer.added_tokens:
        raise RequestError(f"this model's tokenizer has no {_IMAGE} token, so it takes only text", "messages")
    if len(rest) != len(grids):
        raise RequestError(
            f"the model's chat template shows {len(rest)} of the {len(grids)} images; put them in user messages",
            "messages",
        )
    return first + "".join(_spelled(*grid, _IMAGE * run) + after for grid, after in zip(grids, rest, strict=True))


def tile_positions(tokenizer: Tokenizer, tokens: Sequence[int], run: int) -> list[int]:
    image = tokenizer.added_tokens.get(_IMAGE)
    return [at for at, token in enumerate(tokens) if token == image][::run]


def _spelled(rows: int, columns: int, run: str) -> str:
    lines = [
        "".join(f"{_AROUND}<row_{row}_col_{column}>{run}" for column in range(1, columns + 1)) + "\n"
        for row in range(1, rows + 1)
    ]
    return "".join(lines) + ("\n" if lines else "") + f"{_AROUND}{_WHOLE}{run}{_AROUND}"
