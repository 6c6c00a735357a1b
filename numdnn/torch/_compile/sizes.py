"""Sizes: what traced values come to, once the symbols among the inputs have values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import SymBool, SymFloat, SymInt
from torch._subclasses import FakeTensor

from ..._errors import UnsupportedError
from ...backend import Tensor
from ...backend.planner import Scratch
from ...backend.tensor import COMPUTED

SYMBOLIC = {SymInt: int, SymFloat: float, SymBool: bool}
DTYPES = {getattr(torch, name): name for name in COMPUTED}


class Sizes:
    """Its methods raise UnsupportedError for what is not known before the program runs, or means nothing to numdnn."""

    def __init__(self, symbols: Mapping[sympy.Symbol, int], device: torch.device) -> None:
        self._symbols = {symbol: sympy.Integer(value) for symbol, value in symbols.items()}
        self._known: dict[Any, Any] = {}
        self._device = device

    def number(self, n: Any) -> Any:
        if type(n) not in SYMBOLIC:
            return n
        if (formula := n.node.expr) not in self._known:
            if formula.free_symbols - self._symbols.keys():
                raise UnsupportedError("a size or a number is known only when it runs")
            self._known[formula] = formula.xreplace(self._symbols)
        return SYMBOLIC[type(n)](self._known[formula])

    def tensor(self, x: Any) -> Tensor:
        """A traced tensor's layout, in new scratch."""
        if not isinstance(x, torch.Tensor) or type(x) not in (FakeTensor, torch.Tensor, torch.nn.Parameter):
            raise UnsupportedError(f"it has a {type(x).__name__}")
        if x.device != self._device:
            raise UnsupportedError(f"a tensor is on {x.device}, and the others on {self._device}")
        if x.layout is not torch.strided or x.is_nested or x.is_neg():
            raise UnsupportedError("a tensor is sparse, nested or lazily negated")
        if x.dtype not in DTYPES:
            raise UnsupportedError(f"a tensor is {x.dtype}")
        tensor = Tensor(tuple(map(self.number, x.shape)), self.strides(x), DTYPES[x.dtype])
        return replace(tensor, buffer=Scratch(tensor.span[1]))

    def strides(self, x: torch.Tensor) -> tuple[int, ...]:
        """Those of axes of size 1 too, which a Tensor forgets and PyTorch's later ops heed."""
        return tuple(map(self.number, x.stride()))
