"""Quantized matrices of random codes, in the forms that checkpoints have."""

from dataclasses import dataclass

import torch

from engine.kernels.quantized import Factors, Levels, Quantized, planes_of


@dataclass(frozen=True)
class Form:
    bits: int
    zero: int = 0
    group: int = 32  # 0 is a whole line
    block: int = 0  # of the values, if the scales have steps
    offsets: bool = False
    zero_points: bool = False  # only the offsets have steps
    levels: Levels = "linear"
    factors: torch.dtype = torch.float16
    shuffled: bool = False


FORMS = {
    "Q8_0": Form(8, 128),
    "Q4_0": Form(4, 8),
    "Q4_1": Form(4, offsets=True),
    "Q5_0": Form(5, 16),
    "Q2_K": Form(2, group=16, block=256, offsets=True),
    "Q3_K": Form(3, 4, group=16, block=256),
    "Q4_K": Form(4, block=256, offsets=True),
    "Q5_K": Form(5, block=256, offsets=True),
    "Q6_K": Form(6, 32, group=16, block=256),
    "IQ4_XS": Form(4, block=256, levels="nonlinear"),
    "mxfp4": Form(4, levels="e2m1", factors=torch.bfloat16),
    "fp8": Form(8, group=128, levels="e4m3", factors=torch.float32),
    "int8 lines": Form(8, 128, group=0, factors=torch.float32),
    "gptq": Form(4, group=64, offsets=True, zero_points=True, shuffled=True),
    "gptq8": Form(8, 128, group=128, offsets=True, zero_points=True),
    "groups of 24": Form(6, group=24, block=96, offsets=True),
}


def quantized(form: Form, outputs: int, inputs: int, dtype: torch.dtype) -> Quantized:
    """Its weights are of about 1 / sqrt(inputs). The first line has the highest codes, and the last the lowest."""
    draw = torch.Generator().manual_seed(outputs + inputs)
    codes = torch.randint(1 << form.bits, (outputs, inputs), generator=draw, dtype=torch.uint8)
    codes[0], codes[-1] = (1 << form.bits) - 1, 0
    if form.levels == "e4m3":
        codes[codes & 127 == 127] -= 1  # NaN
    group = form.group or inputs
    level = {"linear": 2**form.bits, "nonlinear": 128, "e2m1": 6, "e4m3": 448}[form.levels]

    def factors(size: float, steps: bool) -> Factors:
        block = form.block or group
        values = torch.randn(outputs, -(-inputs // block), generator=draw) * size / (20 if steps else 1)
        drawn = torch.randint(-32, 64, (outputs, -(-inputs // group)), generator=draw, dtype=torch.int8)
        return Factors(values.to(form.factors), block, group, drawn if steps else None)

    scales = factors(2 / level / inputs**0.5, bool(form.block))
    offsets = factors(1 / inputs**0.5, bool(form.block) or form.zero_points) if form.offsets else None
    columns = torch.randperm(inputs, generator=draw).int() if form.shuffled else None
    planes = planes_of(codes, form.bits)
    return Quantized(planes, form.bits, inputs, scales, offsets, form.levels, form.zero, columns, dtype=dtype)
