"""The look of the benchmarks' tables."""

from collections.abc import Iterable

from rich import box
from rich.table import Table


def table_of_figures(headings: Iterable[str], labels: Iterable[str] = ()) -> Table:
    """The columns of `labels` come first, and hold words."""
    table = Table(*labels, box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in headings:
        table.add_column(heading, justify="right")
    return table
