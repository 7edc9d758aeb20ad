"""The check at start-up that a device's kernels compute what the reference does, at the model's own sizes."""

from collections.abc import Callable

import torch

from engine.devices.interface import Device
from engine.errors import DegasError
from engine.kernels.comparison import Mismatch
from engine.kernels.trials import Draw, Trials
from engine.kernels.trials_vision import VisionTrials
from engine.protocol import layout
from engine.protocol.spec import ModelSpec

WAY_ON = "start with --kernels reference, which is slow, and please report this"


def check_kernels(device: Device, spec: ModelSpec, dtype: torch.dtype) -> None:
    """Raises a DegasError that names the first operation to differ or fail. What it compiles, serving uses."""
    trials = VisionTrials(device, spec, dtype)
    checks: dict[str, Callable[[], None]] = {
        "prepare": lambda: trials.prepare(
            [(2, layout.FROM_ROW, 1), (0, 13, 21), (1, layout.FROM_ROW, 5)], entries=4, tokens=32
        ),
        "gather": trials.gather,
        "rms_norm": trials.rms_norm,
        "linear": trials.linear,
        "silu_mul": trials.silu_mul,
        # A context long enough to be split, one too short for that, and a chunk whose prefix is split.
        "rotate_and_store or attend": lambda: trials.attention([(1, 290, 1), (0, 270, 37), (2, 3, 1)], 4, 48),
        "sample": lambda: _check_sampler(trials, spec.vocab),
        "advance": trials.advance,
    }
    if spec.layers[0].norm.kind != "rms":
        del checks["rms_norm"]
    if spec.layers[0].mlp.activation != "silu_gated":
        del checks["silu_mul"]
    if spec.vision:
        names = ("normalise", "layer_norm", "gelu", "attend_crops", "average", "scatter")
        checks |= {name: getattr(trials, name) for name in names} | {"gather from a range": trials.gather_range}
    if spec.vision and spec.vision.most_bidirectional:
        # A chunk that begins within the prefix and runs past it, beside a row that has no such prefix.
        checks["attend both ways"] = lambda: trials.attention([(0, 16, 150), (1, 0, 9)], 4, 160, visible_until=154)
    if spec.regions:
        checks |= {"fourier": trials.fourier, "locate": trials.locate}
    where = f"on {device.name} in {str(dtype).removeprefix('torch.')}"
    for operation, check in checks.items():
        kernel = f"the {device.kernels.name} kernel for {operation}"
        try:
            check()
        except Mismatch as error:
            raise DegasError(f"{kernel} differs from its reference {where} ({error}); {WAY_ON}") from error
        except DegasError:
            raise
        except Exception as error:
            raise DegasError(f"{kernel} cannot run {where} ({type(error).__name__}: {error}); {WAY_ON}") from error


def _check_sampler(trials: Trials, vocab: int) -> None:
    # Rounding decides about one draw in a million, between all but equal tokens. A fault shows on new logits too.
    try:
        _sample(trials, vocab)
    except Mismatch:
        _sample(trials, vocab)


def _sample(trials: Trials, vocab: int) -> None:
    logits = 2 * trials.normal(11, vocab)
    best = logits.argmax(1).tolist()
    warm = {layout.TEMPERATURE: 1.5}
    penalties = {layout.PENALISED: 1, layout.PRESENCE: 1.0, layout.FREQUENCY: 1.0, layout.REPETITION: 1.5}
    draws = [
        Draw({layout.LOGPROBS: 3}),
        Draw(warm),
        Draw(warm | {layout.TOP_K: 20, layout.TOP_P: 0.8}),
        Draw(warm | {layout.TOP_P: 0.1}),
        Draw({layout.TEMPERATURE: 5.0, layout.MIN_P: 0.8}),
        Draw(penalties, counts={best[5]: layout.IN_PROMPT + 2}),
        Draw({layout.BANNED_UNTIL: 100}, biases={vocab - 1: 50.0, 0: 60.0}, bans=[0]),
        Draw(warm, allowed=range(1, vocab, max(vocab // 5, 1))),
        Draw({layout.TEMPERATURE: 5.0, layout.TOP_K: 3}),
        Draw({layout.LOGPROBS: 0}, action=vocab // 2),
    ]
    trials.sample(logits, draws)
