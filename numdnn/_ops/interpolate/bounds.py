"""The bounds of interpolation, whose weights are never negative."""

from ...testing._terms import positive_sum

interpolate = interpolate_backward = positive_sum
