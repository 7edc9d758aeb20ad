"""Refusing what will not fit in memory, since the system would kill it without a word. No torch."""

import contextlib
import math
from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open

from engine.checkpoint.folder import weight_files
from engine.devices.nvidia import largest_card
from engine.errors import DegasError
from engine.kernels.cpu import machine

ENGINE_BYTES = 400 * 10**6  # an engine's libraries and tokenizer


def check_memory(needs: dict[str, int], remedy: str = "take a smaller model, or free some") -> None:
    """`needs` has bytes, by what they are for."""
    if (total := sum(needs.values())) > (available := machine.available_memory()):
        parts = ", ".join(f"{_size(size)} for {purpose}" for purpose, size in needs.items() if size)
        whole = f" ({_size(total)} in all)" if sum(map(bool, needs.values())) > 1 else ""
        raise DegasError(f"too little memory: it takes {parts}{whole}, and {_size(available)} is available; {remedy}")


def weight_bytes(folder: Path, dtype: str) -> int:
    """At least, once loaded. A damaged file counts for nothing here, and is explained when it is read."""
    sizes = [0]
    for name in weight_files(folder):
        with contextlib.suppress(SafetensorError, OSError), safe_open(folder / name, framework="numpy") as file:
            sizes += [math.prod(file.get_slice(key).get_shape()) for key in file.keys()]  # noqa: SIM118
    return host_bytes(sizes, dtype)


def host_bytes(sizes: Sequence[int], dtype: str) -> int:
    """What tensors of these numbers of values take on a CPU, at least."""
    parameters = sum(sizes) + max(sizes)  # a tied head is packed apart, and any tensor is held twice while it is packed
    return parameters * {"float32": 32, "float16": 16}.get(dtype, 12) // 8  # bfloat16 may be squeezed


def check_fit(sizes: Sequence[int], dtype: str, device: str) -> None:
    """Refuse weights that alone are too much for `device`. For auto, they must be too much for either kind."""
    on_host, on_card = host_bytes(sizes, dtype), sum(sizes) * (4 if dtype == "float32" else 2)
    if device != "cuda" and on_host <= machine.available_memory():
        return
    card = 0 if device == "cpu" else largest_card()
    if 0 < card < on_card:
        raise DegasError(
            f"too little memory: it takes {_size(on_card)} for weights, on one GPU, and the largest has {_size(card)}; "
            "take a smaller model"
        )
    if not card and device != "cuda":
        check_memory({"weights": on_host})


def memory_kills() -> int:
    """How many processes Linux has killed for lack of memory since it started. 0 on other systems."""
    with contextlib.suppress(OSError):
        counts = dict(line.split() for line in (machine.ROOT / "proc/vmstat").read_text().splitlines())
        return int(counts.get("oom_kill", 0))
    return 0


def _size(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.0f} MB"
