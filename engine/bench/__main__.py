"""The engine's benchmarks, for a machine that has only the engine's dependencies."""

import click

from engine.bench.command import bubble


@click.group(commands=[bubble])
def main() -> None:
    """Measure the engine."""


if __name__ == "__main__":
    main(prog_name="python -m engine.bench")
