"""Mean KL divergence from the 16-bit model, on the CPU, for each of CHECKPOINTS and each option that is named.

\b
    python -m benchmarks.quality --llama-cpp build/bin model-q4_0.gguf --quantization int4 --kv-cache-dtype fp8

CHECKPOINTS are GGUF files, folders or names on the hub, all made from --model. The base is --model in transformers, in
float32. With --llama-cpp, llama.cpp runs each GGUF file too, on the same tokens and against the same base. Errors are
standard errors. DEGAS_CPU_THREADS sets the threads.
"""

import hashlib
import json
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray
from rich.console import Console

from benchmarks.quality import predictions
from benchmarks.quality.divergence import Divergences, Estimate, Logprobs, divergences, mean, ratio
from benchmarks.quality.text import CHUNK, SCORED, Chunks, chunks_of, python_reference
from benchmarks.variants import Variant, variant_options, variants_of
from engine.bench.columns import table_of_figures
from engine.bench.options import file_option, number_option
from engine.errors import DegasError
from engine.kernels.cpu.machine import thread_count
from engine.models.families import locate_model

_COLUMNS = {"Degas": ".6f", "llama.cpp": ".6f", "Degas over llama.cpp": ".3f"}


@dataclass(frozen=True)
class Comparison:
    folder: Path
    text: str
    chunks: Chunks
    store: Path

    @cached_property
    def base(self) -> NDArray[np.float32]:
        """[chunks, positions, vocab]."""
        sources = self.folder.glob("*.safetensors")
        return self._kept(sources, lambda: np.stack(list(predictions.transformers(self.folder, self.chunks))))

    def figures(self, variant: Variant, lines: int, llama_cpp: Path | None) -> dict[str, Estimate]:
        ours = self._divergences(predictions.degas(variant, self.chunks, lines))
        if not (llama_cpp and variant.gguf):
            return {"Degas": mean(ours)}
        theirs = self.of_llama_cpp(llama_cpp / "llama-perplexity", variant.gguf)
        return dict(zip(_COLUMNS, [mean(ours), mean(theirs), ratio(ours, theirs)], strict=True))

    def of_llama_cpp(self, program: Path, gguf: Path) -> Divergences:
        found = predictions.llama_cpp(program, gguf, self.text, self.chunks, thread_count())
        return self._kept([*self.folder.glob("*.safetensors"), program, gguf], lambda: self._divergences(found))

    def _divergences(self, found: Iterable[Logprobs]) -> Divergences:
        return np.concatenate([divergences(*pair) for pair in zip(self.base, found, strict=True)])

    def _kept(self, sources: Iterable[Path], make: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        """Made again for other tokens, or once one of the files has changed."""
        versions = sorted((str(each.resolve()), each.stat().st_mtime_ns) for each in sources)
        path = self.store / f"{hashlib.sha256(repr((versions, self.chunks.tolist())).encode()).hexdigest()[:16]}.npy"
        if not path.exists():
            made = make()
            with tempfile.NamedTemporaryFile(dir=self.store, delete=False) as file:
                np.save(file, made)
            Path(file.name).replace(path)
        return np.load(path, mmap_mode="r")


def _print(title: str, rows: dict[str, dict[str, Estimate]]) -> None:
    table = table_of_figures(_COLUMNS, labels=[""])
    for name, row in rows.items():
        cells = {key: " ± ".join(format(part, _COLUMNS[key]) for part in each) for key, each in row.items()}
        table.add_row(name, *(cells.get(key, "-") for key in _COLUMNS))
    Console(width=160, highlight=False, markup=False).print(title, table)


@click.command(help=__doc__, context_settings={"show_default": True})
@variant_options
@click.option("--llama-cpp", type=Path, help="The folder of llama-perplexity.")
@click.option("--text", type=click.File(encoding="utf-8"), help="Default: the prose of Python's language reference.")
@number_option("--chunks", default=8, help=f"Of {CHUNK} tokens. The second half of each is scored.")
@number_option("--lines", default=64, help="Tokens in each of Degas's steps. With 1, the kernels are a lone stream's.")
@click.option(
    "--keep",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder in which the base and llama.cpp's figures are kept for later runs.",
)
@file_option("--json", "json_path", help="Write the figures here.")
def main(
    llama_cpp: Path | None, text: Any, chunks: int, lines: int, keep: Path | None, json_path: Path | None, **named: Any
) -> None:
    rows: dict[str, dict[str, Estimate]] = {}
    try:
        folder, words = locate_model(named["model"], weights=True), text.read() if text else python_reference()
        with tempfile.TemporaryDirectory() as scratch:
            comparison = Comparison(folder, words, chunks_of(words, folder, chunks), keep or Path(scratch))
            for variant in variants_of(**named):
                rows[str(variant)] = row = comparison.figures(variant, lines, llama_cpp)
                click.echo(f"{variant}: {', '.join(f'{key} {each.value:.6f}' for key, each in row.items())}", err=True)
    except (DegasError, FileNotFoundError) as error:
        raise click.ClickException(str(error)) from None
    finally:  # a variant that fails does not cost the figures before it
        if rows:
            _print(f"Mean KL from {named['model']}, over {chunks * len(range(CHUNK)[SCORED]):,} predictions", rows)
            if json_path:
                written = {name: {key: each._asdict() for key, each in row.items()} for name, row in rows.items()}
                json_path.write_text(json.dumps(written, indent=2) + "\n")


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.quality")
