"""What happens to a result between the accumulator and memory."""

from __future__ import annotations

from typing import Any, NamedTuple

from numdnn.backend import IDENTITY, Activation, Tensor, accumulator_dtype

from ...arguments import Null, optional, real


class PerChannel(NamedTuple):
    """A bias or a norm's parameter, which has the data's dtype or the accumulator's. The other pointer is null."""

    narrow: Any
    wide: Any

    @classmethod
    def of(cls, tensor: Tensor | None, dtype: str) -> PerChannel:
        wide = accumulator_dtype(dtype)
        if tensor is not None and tensor.dtype == wide:
            return cls(Null(dtype), tensor)
        return cls(optional(tensor, dtype), Null(wide))


class Epilogue(NamedTuple):
    bias: PerChannel
    residual: Any  # Laid out as the output.
    a: float  # The activation's run-time arguments.
    b: float
    accumulate: bool

    @classmethod
    def of(
        cls,
        dtype: str,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        activation: Activation = IDENTITY,
        accumulate: bool = False,
    ) -> Epilogue:
        a, b = (real(value, dtype) for value in activation.arguments)
        return cls(PerChannel.of(bias, dtype), optional(residual, dtype), a, b, accumulate)
