"""The bounds of the pools. A maximum has no error."""

from ...testing._terms import positive_sum
from ..elementwise.bounds import zero

max_pool = zero
max_pool_backward = avg_pool = avg_pool_backward = positive_sum
