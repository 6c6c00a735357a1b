"""A function as the epilogue of each kind of convolution kernel."""

from dataclasses import replace

import pytest

from numdnn.backend import Activation, expr

from .fused import candidates, check
from .test_fused import SCALED, SCALED_ON_A_GPU


@pytest.mark.gpu
@pytest.mark.parametrize("name", SCALED | SCALED_ON_A_GPU)
def test_a_function(name, gpu):
    problem = (SCALED | SCALED_ON_A_GPU)[name]
    x = expr.operand(0, problem.x.dtype)
    problem = replace(problem, activation=Activation("function", expr.where(x > 0.5, x * x * 0.25, x * 0.5 - 0.1875)))
    kinds = {algorithm.rpartition("/")[0]: algorithm for algorithm in candidates(gpu, problem, name.partition(",")[0])}
    for algorithm in kinds.values():
        check(gpu, problem, algorithm)
