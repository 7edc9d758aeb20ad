"""Arguments that are compiled into a kernel, which then exists once for each of their values."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model


class Constant:
    """A subclass is a frozen dataclass, whose `repr` says all about it."""


class ConstantType(types.Type):
    """An intrinsic finds the constant in its argument's type. The word that the kernel gets means nothing."""

    def __init__(self, value: Constant) -> None:
        self.value = value
        super().__init__(repr(value))


@register_model(ConstantType)
class ConstantModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: ConstantType) -> None:
        super().__init__(manager, kind, ir.IntType(64))
