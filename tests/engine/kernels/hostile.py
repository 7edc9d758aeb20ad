"""Makes Triton's interpreter show more: it shuffles the programs, poisons scratch, and checks every address.

It also spares the interpreter work that shows nothing.
"""

import math
import random
from dataclasses import replace

import numpy as np
import torch
from triton.runtime import interpreter


def install(monkeypatch):
    builder, executor, draw = interpreter.interpreter_builder, interpreter.GridExecutor, random.Random(0)
    order, spans, patched = [], [], set()

    def before(owner, name, action):
        original = getattr(owner, name)

        def call(*arguments, **keywords):
            action(*arguments, **keywords)
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, call)

    def note_tensors(_, *arguments, **keywords):
        """The interpreter itself would let a kernel reach all of a tensor's storage, and beyond."""
        tensors = [each for each in (*arguments, *keywords.values()) if isinstance(each, torch.Tensor) and each.numel()]
        spans[:] = [(each.data_ptr(), each.data_ptr() + _reach(each)) for each in tensors]
        patched.clear()

    def patch_once(function):
        """The interpreter rewrites its language at every call within a kernel, which is most of its time."""
        if (package := function.__module__.startswith("triton.") and function.__module__) not in patched:
            patched.add(package)
            return patch_language(function)
        return None

    def shuffle(*grid):
        order[:] = [np.unravel_index(index, grid) for index in draw.sample(range(math.prod(grid)), math.prod(grid))]

    def check(pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)]
        if addresses.size:
            low, high = addresses.min(), addresses.max()
            assert any(first <= low and high < end for first, end in spans), "an access is outside the kernel's tensors"

    def poisoned(tensor, *arguments, **keywords):
        fresh = new_empty(tensor, *arguments, **keywords)
        return fresh.fill_(torch.nan if fresh.is_floating_point() else torch.iinfo(fresh.dtype).max // 4)

    def numpy_dtype(dtype):
        """The interpreter builds a table for each answer."""
        if (name := dtype.scalar.name) not in dtypes:
            dtypes[name] = find_dtype(dtype)
        return dtypes[name]

    dtypes, find_dtype = {}, interpreter._get_np_dtype
    monkeypatch.setattr(interpreter, "_get_np_dtype", numpy_dtype)
    # It would do each sum and product of integers again in 64 bits, for an assertion that it then drops.
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    set_index, new_empty = builder.set_grid_idx, torch.Tensor.new_empty
    patch_language = interpreter._patch_lang
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(builder, "set_grid_idx", lambda *_: set_index(*map(int, order.pop())))
    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    before(executor, "__call__", note_tensors)
    before(builder, "set_grid_dim", shuffle)
    before(builder, "create_masked_load", lambda pointers, mask, *_: check(pointers, mask))
    before(builder, "create_masked_store", lambda pointers, _, mask, *__: check(pointers, mask))
    before(builder, "create_atomic_rmw", lambda _, pointers, __, mask, *___: check(pointers, mask))


def _reach(tensor):
    return (
        1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    ) * tensor.itemsize
