"""numdnn's ops under `jax.jit`, `jax.grad` and `jax.vmap`, on XLA's own buffers and stream."""

from typing import TYPE_CHECKING, Any

from .._integration import lift_all as _lift_all
from ._lax import conv_general_dilated
from ._nn import dot_product_attention
from ._primitive import run as _run

globals().update(_OPS := _lift_all(_run, __name__))
__all__ = ["conv_general_dilated", "dot_product_attention"]
__all__ += _OPS

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
