"""A small function for each of ONNX's operators, and the patterns of several that numdnn has as one."""

from . import (  # noqa: F401
    attention,
    indexing,
    layers,
    movement,
    norms,
    pointwise,
    products,
    quantized,
    recurrent,
    reductions,
    resizing,
    structure,
)
