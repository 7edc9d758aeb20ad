"""To and from float8_e4m3fn. Kernels hold it as bytes, since Triton has no such type before compute capability 8.9."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

LARGEST = tl.constexpr(448.0)


def as_bytes(tensor: Tensor) -> Tensor:
    """Any other dtype stays."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.float8_e4m3fn else tensor


@triton.jit
def to_fp8(x: tl.tensor) -> tl.tensor:
    """The nearest to each float32, and of two the even one. What is too large becomes the largest."""
    if cuda_capability_geq(9):  # for 8.9, Triton 3.6 first cuts to float16, and so rounds some values the wrong way
        codes = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(x), LARGEST)
        bits = size.to(tl.int32, bitcast=True)
        normal = (bits - (120 << 23) + 0x7FFFF + ((bits >> 20) & 1)) >> 20
        # Beside 2^14 a float32 has the spacing of the subnormals, so the addition does the rounding.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        codes = (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)
    return codes


@triton.jit
def from_fp8(codes: tl.tensor) -> tl.tensor:
    """As float16, which holds them all."""
    if cuda_capability_geq(8, 9):
        x = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        moved = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
        x = moved.to(tl.float16, bitcast=True) * 256.0
    return x
