"""What the tests of each family of convolution kernels ask of it."""

import re

from numdnn import testing


def assert_serves_every_pass(pattern, candidates):
    (case,) = testing.cases(pattern)
    outcomes = testing.verify(case, "cuda", backend="cuda", candidates=candidates + "*")
    choices = (choice for outcome in outcomes for choice in outcome.choices)
    served = {line.split()[0] for line, name in choices if name.startswith(candidates)}
    assert served == {"conv", "conv_backward_input", "conv_backward_weight"}


def assert_no_local_memory(kernels):
    for kernel, (_, report) in kernels.items():
        assert re.search(r"(\d+) bytes stack frame", report)[1] == "0", f"{kernel}\n{report}"
