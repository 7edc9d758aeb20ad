"""An operation: what it computes, the cases that a kernel is checked on, and the work that a kernel is timed on."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, ParamSpec

from torch import Tensor

from engine.kernels.operands import Operands, TimingShapes
from engine.protocol.spec import ModelSpec

P = ParamSpec("P")
Compared = Mapping[str, Tensor | Callable[[], Tensor]]  # by the name that an error gives each


@dataclass(frozen=True)
class Case:
    """One call on host tensors, which a set of kernels and the reference must leave alike."""

    call: Callable[..., None]  # takes the kernels, then the arguments
    arguments: tuple[Any, ...]
    results: Compared  # views of the arguments, or functions that read them
    tolerance: float = 0.0  # for floats, both absolute and relative
    name: str = ""  # for an error, where the operation's would say too little
    retry: Callable[[], "Case"] | None = None  # where rounding alone can fail a case, another that then decides


@dataclass(frozen=True)
class Timing:
    """One line of the report on kernels."""

    shape: str
    arguments: tuple[Any, ...]
    moved: int  # bytes that have to be read or written
    rivals: Mapping[str, partial[Any]] = field(default_factory=dict)  # torch's ways; no keyword arguments
    flops: int = 0


@dataclass(frozen=True)
class Op(Generic[P]):
    name: str  # also that of its kernel in each set
    reference: Callable[P, None]  # in plain torch; its signature and docstring are the contract of every kernel
    cases: Callable[[ModelSpec, Operands], Iterator[Case]]  # at a model's sizes; none if the model has no use for it
    timings: Callable[[TimingShapes], Iterator[Timing]]

    def call(self, kernels: Any, *arguments: Any) -> None:
        getattr(kernels, self.name)(*arguments)

    def __get__(self, kernels: Any, owner: type) -> Callable[P, None]:
        """As an attribute of a set of kernels, an operation is that set's own kernel."""
        return self.reference if kernels is None else kernels.implementation(self)
