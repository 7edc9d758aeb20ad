"""The shapes that steps are padded to. Each costs a capture at start-up, so there are few."""

from typing import NamedTuple

from engine.scheduler.limits import Limits


class Bucket(NamedTuple):
    entries: int
    tokens: int
    logits: int
    decode_only: bool


_DECODE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192)
_MIXED_SIZES = (16, 32, 64, 128, 192)
# A product takes as long for padding as for tokens. So sizes rise by 128, and from 2,048 on by an eighth at most.
_LARGE_SIZES = (
    *range(256, 2048, 128),
    *(size << doublings for doublings in range(12) for size in range(2048, 4096, 256)),
)


def decode_buckets(limits: Limits, pads: bool) -> list[Bucket]:
    """For steps of one token an entry. Like the others, they rise."""
    return [Bucket(size, size, size, True) for size in _sizes(_DECODE_SIZES, limits.rows, pads)]


def mixed_buckets(limits: Limits, pads: bool) -> list[Bucket]:
    """For steps with prompt chunks or drafts."""
    sizes = _sizes(_MIXED_SIZES, limits.step_tokens, pads)
    return [Bucket(min(size, limits.rows), size, min(size, limits.logits), False) for size in sizes]


def sampler_buckets(limits: Limits, pads: bool) -> list[Bucket]:
    """One for the logits of every other bucket, so a step's sampler never outgrows its forward."""
    sizes = sorted({limits.rows, *_sizes(_DECODE_SIZES, limits.logits, pads)})
    return [Bucket(min(size, limits.rows), size, size, False) for size in sizes]


def _sizes(small: tuple[int, ...], most: int, pads: bool) -> list[int]:
    return [size for size in small + _LARGE_SIZES if pads and size < most] + [most]
