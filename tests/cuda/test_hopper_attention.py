"""Hopper's attention, with several jobs to a block. `--cases` emulates all of these, and a GPU runs them."""

import math
import re
import shutil

import pytest

from numdnn import testing
from numdnn._ops.attention.cases import _case as case
from numdnn.testing._case import normal, sprinkled

from .checks import assert_no_local_memory
from .test_assembly import Inspector
from .test_attention import Counter, planned
from .test_hopper import hopper

SPOILT = sprinkled(normal(), [math.nan, math.inf])
QUICK = {
    "every option": case((1, 4, 135, 24), 203, "float16", shared=(1, 2), mask=(135, 203), dropout=0.2, seed=4),
    "a NaN outside the band": case(
        (1, 1, 270, 64), 270, "bfloat16", window=(9, 0), fills={"v": SPOILT}, gradients=False
    ),
    "causal": case((1, 3, 300, 64), 330, "bfloat16", causal="lower_right", gradients=False),
}
OTHERS = {
    "keys that a batch shares": case((2, 4, 300, 40), 330, "bfloat16", "permuted2", shared=(1, 2), causal=True),
    "queries with no key": case((1, 1, 400, 64), 130, "bfloat16", causal="lower_right"),
    "keys with no query": case((1, 1, 130, 64), 400, "bfloat16", causal=True),
    "a window": case((1, 1, 520, 64), 520, "bfloat16", window=(70, 9)),
    "a NaN in dy": case((1, 2, 75, 64), 75, "bfloat16", window=(9, 0), dy_fill=SPOILT),
    "copies": case((2, 70, 8), 19, "bfloat16", "offset", out="offset3", dy="broadcast", needs=("v",)),
    "two panels": case((1, 3, 140, 128), 270, "bfloat16", value_size=72),
    "a boolean mask": case((2, 1, 70, 32), 201, "bfloat16", mask=(2, 1, 1, 201), kind="bool"),
    "a wide mask": case((1, 1, 70, 128), 141, "float16", mask=(70, 141), kind="float32", gradients=False),
    "the widest heads": case((1, 1, 70, 256), 170, "bfloat16", value_size=160, gradients=False),
}


def check(case):
    outcomes = testing.verify(case, "cuda", backend="cuda", candidates="attention/wgmma")
    chosen = [name for outcome in outcomes for line, name in outcome.choices if line.startswith("attention")]
    assert chosen and all("/wgmma/" in name for name in chosen)


@pytest.mark.parametrize("name", QUICK | OTHERS)
def test_emulated(name, as_cuda, pytestconfig):
    if name in OTHERS and not pytestconfig.getoption("cases"):
        pytest.skip("needs --cases")
    as_cuda(hopper())
    check((QUICK | OTHERS)[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", QUICK | OTHERS)
def test_on_a_gpu(name, gpu):
    check((QUICK | OTHERS)[name])


@pytest.mark.parametrize(
    ("size", "masked"), [(8, False), (72, False), (136, False), (256, False), (64, True), (128, True)]
)
def test_every_head_fits_shared_memory(size, masked):
    forward_only = size > (64 if masked else 128)
    assert planned(Counter("sm_90a"), "bfloat16", 300, size, masked, forward_only, "attention/wgmma", right=0)


@pytest.mark.skipif(not shutil.which("ptxas"), reason="only ptxas and the driver honour setmaxnreg")
def test_it_neither_spills_nor_serialises(pytestconfig):
    """With fewer registers at its start than `setmaxnreg` shares out, a block would wait for ever."""
    forward_only = not pytestconfig.getoption("cases")
    kernels = planned(Inspector("sm_90a"), "bfloat16", 1024, 128, False, forward_only, "attention/wgmma")
    assert_no_local_memory(kernels)
    for _, report in kernels.values():
        assert "168 registers" in report and not re.search("serialized|ignored", report), report
