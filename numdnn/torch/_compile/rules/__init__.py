"""What each of ATen's ops is in the core's problems. No rule fuses or chooses a layout: the core's passes do."""

from . import attention, layers, lookups, losses, movement, norms, pointwise, products, reductions, sampling, selections  # noqa: F401
