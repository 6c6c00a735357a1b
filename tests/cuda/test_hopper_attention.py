"""Hopper's attention, with several jobs to a block. `--cases` emulates all of these, and a GPU runs them."""

import math
import re
import shutil

import numpy as np
import pytest

import numdnn
from numdnn import testing
from numdnn._ops.attention.cases import _case as case
from numdnn.testing._case import normal, sprinkled

from .checks import assert_no_local_memory
from .test_assembly import Inspector
from .test_attention import Counter, planned
from .test_hopper import hopper

SPOILT = sprinkled(normal(), [math.nan, math.inf])
RAMP = lambda random, shape: np.arange(shape[1]) * np.linspace(0, 0.1, shape[0])[:, None]  # noqa: E731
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
    "four warpgroups": case((11, 12, 200, 40), 70, "bfloat16", causal=True, gradients=False),
    "four with a mask": case((11, 12, 200, 64), 130, "bfloat16", mask=(200, 130), gradients=False),
    "two panels": case((1, 3, 140, 128), 270, "bfloat16", value_size=72),
    "a boolean mask": case((2, 1, 70, 32), 201, "bfloat16", mask=(2, 1, 1, 201), kind="bool"),
    "a mask that is the same for all keys": case((2, 1, 70, 64), 150, "bfloat16", mask=(2, 1, 70, 1)),
    "large scores": case((1, 1, 140, 64), 520, "bfloat16", fills={"q": normal(0, 20), "k": normal(0, 20)}),
    "rising scores": case((1, 1, 70, 64), 900, "bfloat16", mask=(70, 900), fills={"mask": RAMP}),
    "the widest heads": case((1, 1, 70, 256), 170, "bfloat16", value_size=160, gradients=False),
}


def check(name, monkeypatch):
    """Without a NaN there is no second launch, which would mend a mistake that gave one."""
    case = (QUICK | OTHERS)[name]
    if "NaN" not in name:
        monkeypatch.setattr("numdnn_cuda.ops.attention.wgmma._again", lambda *arguments, **tasks: None)
    outcomes = testing.verify(case, "cuda", backend="cuda", candidates="attention/wgmma")
    chosen = [choice for outcome in outcomes for line, choice in outcome.choices if line.startswith("attention")]
    assert chosen and all("/wgmma/" in choice for choice in chosen)


@pytest.mark.parametrize("name", QUICK | OTHERS)
def test_emulated(name, as_cuda, pytestconfig, monkeypatch):
    if name in OTHERS and not pytestconfig.getoption("cases"):
        pytest.skip("needs --cases")
    as_cuda(hopper())
    check(name, monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize("name", QUICK | OTHERS)
def test_on_a_gpu(name, gpu, monkeypatch):
    check(name, monkeypatch)


def huge_scores_keep_their_sum():
    """The first 128 keys have the lowest mask, or lose to the last two by far."""
    q, k, v, dy = (np.zeros((rows, 64), "float16") for rows in (70, 130, 130, 70))
    q[:, 0], k[128:, 0], v[:, 0], dy[:, 0] = 1e4, 1e4, np.arange(130), 1
    for mask in (None, np.where(np.arange(130) < 128, np.finfo("float16").min, 0).astype("float16")):
        *arrays, given = (x if x is None else numdnn.asarray(x, "cuda") for x in (q, k, v, mask, dy))
        with numdnn.options(algorithm="attention/wgmma"):
            y, saved = numdnn.attention(*arrays, scale=0.3, save=True)
            dv = numdnn.attention_backward(given, saved, ("v",)).v
        assert (y.to_numpy("cpu")[:, 0] == 128.5).all() and dv.to_numpy("cpu")[:, 0].tolist() == [0] * 128 + [35, 35]


def test_huge_scores_emulated(as_cuda, thorough):
    as_cuda(hopper())
    huge_scores_keep_their_sum()


@pytest.mark.gpu
def test_huge_scores_on_a_gpu(gpu):
    huge_scores_keep_their_sum()


@pytest.mark.parametrize(
    ("size", "masked"), [(8, False), (72, False), (136, False), (256, False), (64, True), (128, True), (256, True)]
)
def test_every_head_fits_shared_memory(size, masked):
    forward_only = size > 128
    assert planned(Counter("sm_90a"), "bfloat16", 300, size, masked, forward_only, "attention/wgmma", right=0)


def test_lengths_share_two_kernels_forward_and_one_for_each_gradient():
    lengths = (65, 197, 1024, 4096, 40960)
    kernels = {kernel for length in lengths for kernel in planned(Counter("sm_90a"), "bfloat16", length, 64)}
    assert len(kernels) == 4


@pytest.mark.skipif(not shutil.which("ptxas"), reason="only ptxas and the driver honour setmaxnreg")
def test_it_neither_spills_nor_serialises(pytestconfig):
    """With fewer registers at its start than `setmaxnreg` shares out, a block would wait for ever."""
    forward_only = not pytestconfig.getoption("cases")
    kernels = planned(Inspector("sm_90a"), "bfloat16", 1024, 128, False, forward_only, "attention/wgmma")
    assert_no_local_memory(kernels)
    for _, report in kernels.values():
        assert "168 registers" in report and not re.search("serialized|ignored", report), report
