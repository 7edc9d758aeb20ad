"""The text, in chunks as llama-perplexity cuts and scores them."""

from pathlib import Path
from pydoc_data.topics import topics

import click
import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

CHUNK = 512  # tokens, which see nothing before them
SCORED = slice(CHUNK // 2, CHUNK - 1)  # the positions whose predictions count

Chunks = NDArray[np.int32]  # [chunks, CHUNK]

_SHORTEST_PARAGRAPH = 200  # characters


def python_reference() -> str:
    """The prose of Python's language reference, which comes with Python and varies a little with its version."""
    paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    prose = (" ".join(each.split()) for each in paragraphs if each[:1].isalpha() and len(each) >= _SHORTEST_PARAGRAPH)
    return "\n\n".join(dict.fromkeys(prose))


def chunks_of(text: str, folder: Path, count: int) -> Chunks:
    """If the tokenizer begins a text with a special token, that replaces the first of each chunk."""
    encoding = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text)
    if len(encoding) < (needed := max(count, 2) * CHUNK):
        raise click.ClickException(f"the text has {len(encoding):,} tokens but needs {needed:,}")
    chunks = np.array(encoding.ids[: count * CHUNK], np.int32).reshape(count, CHUNK)
    if encoding.special_tokens_mask[0]:
        chunks[:, 0] = encoding.ids[0]
    return chunks
