"""What happens to a result between the accumulator and memory."""

from __future__ import annotations

from typing import Any, NamedTuple

from numdnn.backend import IDENTITY, Problem, Tensor, accumulator_dtype

from ...arguments import Null, optional, passed, real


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
    """`activation(sums * scales + bias + residual)`, which is stored or accumulated."""

    scales: PerChannel
    bias: PerChannel
    residual: Any  # Laid out as the output.
    a: Any  # The activation's run-time arguments.
    b: Any
    accumulate: bool

    @classmethod
    def of(cls, dtype: str, problem: Problem | None = None) -> Epilogue:
        """Of those fields that the problem has."""
        scales, bias, residual = (getattr(problem, name, None) for name in ("scales", "bias", "residual"))
        arguments = getattr(problem, "activation", IDENTITY).arguments
        a, b = (tuple(map(passed, one)) if isinstance(one, tuple) else real(one, dtype) for one in arguments)
        terms = PerChannel.of(scales, dtype), PerChannel.of(bias, dtype)
        return cls(*terms, optional(residual, dtype), a, b, getattr(problem, "accumulate", False))

    @property
    def is_scaled(self) -> bool:
        return isinstance(self.scales.wide, Tensor)

    @property
    def adds(self) -> bool:
        return isinstance(self.residual, Tensor) or self.accumulate
