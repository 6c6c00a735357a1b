"""A factory's function is compiled once, unless it captures other values."""

import numpy as np
from numba import njit

from numdnn.backend import first_like


def scaler(factor, inline="never"):
    scale = njit(lambda x: x * factor, inline=inline)
    return njit(lambda x: scale(x)).py_func


def test_the_same_values_give_the_same_function():
    assert first_like(scaler((2, 0.5))) is first_like(scaler((2, 0.5)))


def test_values_that_python_calls_equal_are_told_apart():
    factors = [1, 1.0, True, 0.0, -0.0, (1,), (1.0,), np.ones(2), np.ones(2)]
    made = [*map(scaler, factors), scaler(1, "always")]
    assert len(set(map(first_like, made))) == len(made)
