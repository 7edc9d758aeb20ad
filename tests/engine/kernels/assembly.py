"""Gives Triton's interpreter what the quantized kernels need and it lacks: bfloat16, and the PTX that they hold."""

import re
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle


def _lop3(a, b, c, table):
    """Each bit of the table is the result for one setting of the three."""
    terms = [(a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in range(8)]
    return np.bitwise_or.reduce([term for row, term in enumerate(terms) if int(table[0]) >> row & 1])


def _prmt(a, b, selector):
    picks = [selector >> 4 * place & 15 for place in range(4)]
    assert all((pick < 8).all() for pick in picks), "the top bit would spread a byte's sign"
    return sum(((b << 32 | a) >> 8 * pick & 255) << 8 * place for place, pick in enumerate(picks))


INSTRUCTIONS = {
    "and.b32": np.bitwise_and,
    "shr.u32": np.right_shift,
    "shf.r.wrap.b32": lambda low, high, shift: (high << 32 | low) >> (shift & 31),
    "lop3.b32": _lop3,
    "prmt.b32": _prmt,
}


def _run(text, constraints, values, types, pure, pack):
    """Neighbouring 16-bit values share a register."""
    assert pack == 2 and constraints == ",".join(["=r"] * len(types) + ["r"] * len(values))
    pairs = [np.ascontiguousarray(each.data).reshape(-1).view(np.uint32).astype(np.uint64) for each in values]
    registers = {f"${len(types) + index}": each for index, each in enumerate(pairs)}
    for name, operands in re.findall(r"([.\w]+) ([^;]+);", text):
        if name != ".reg":
            target, *sources = operands.split(", ")
            given = [registers[s] if s in registers else np.full_like(pairs[0], int(s, 0)) for s in sources]
            registers[target] = INSTRUCTIONS[name](*given) & 0xFFFFFFFF

    def result(index):
        words = registers[f"${index}"].astype(np.uint32).view(interpreter._get_np_dtype(types[index].scalar))
        return TensorHandle(words.reshape(values[0].data.shape), types[index].scalar)

    return SimpleNamespace(get_result=result)


def _widened(handle):
    if handle.dtype.scalar not in (tl.bfloat16, tl.float8e4nv):
        return handle
    dtype = torch.bfloat16 if handle.dtype.scalar == tl.bfloat16 else torch.float8_e4m3fn
    bits = np.array(handle.data).view(f"int{8 * dtype.itemsize}")
    return TensorHandle(torch.from_numpy(bits).view(dtype).float().numpy(), tl.float32)


def _narrowed(handle):
    bits = torch.from_numpy(np.array(handle.data, np.float32)).bfloat16().view(torch.int16)
    return TensorHandle(bits.numpy().view(np.uint16), tl.bfloat16)


def install(monkeypatch):
    builder = interpreter.interpreter_builder
    cast, binary, dot = builder.cast_impl, builder.binary_op, builder.create_dot

    def rounded_cast(source, dtype):
        return _narrowed(_widened(source)) if dtype.scalar == tl.bfloat16 else cast(_widened(source), dtype)

    def rounded_binary(left, right, op):
        result = binary(_widened(left), _widened(right), op)
        return _narrowed(result) if left.dtype.scalar == tl.bfloat16 else result

    monkeypatch.setattr(builder, "create_inline_asm", _run)
    monkeypatch.setattr(builder, "cast_impl", rounded_cast)
    monkeypatch.setattr(builder, "binary_op", rounded_binary)
    monkeypatch.setattr(builder, "create_dot", lambda a, b, *rest: dot(_widened(a), _widened(b), *rest))
