"""Search a family's cases for one that fails, and name it even if it ends the process."""

import functools
import random
from contextlib import contextmanager, nullcontext
from types import FunctionType, SimpleNamespace
from unittest.mock import patch

import hypothesis
from hypothesis import strategies as st

import numdnn
from numdnn import testing
from numdnn._runtime import registry, state
from numdnn.testing._memory import fenced
from numdnn_cpu.device import CpuDevice

from ..plain import ops_beyond
from . import layers, maps
from .drawing import FINITE, Draw

FAMILIES = {
    family.__name__: family
    for family in (
        *(layers.conv, layers.grouped, layers.depthwise, layers.mobile, layers.conv_transpose, layers.conv_gradient),
        *(layers.linear, layers.matmul, layers.take, layers.quantized_layer, layers.quantize, layers.recurrent_layer),
        *(maps.pool, maps.adaptive_pool, maps.interpolate, maps.batch_norm, maps.group_norm, maps.layer_norm),
        *(maps.softmax, maps.activation, maps.transform, maps.binary, maps.total, maps.concat, maps.ctc_loss),
    )
}


def varied_row(op, draw, pattern="*"):
    """For an op with no generator of its own: one of its rows in the case table, with other layouts and values."""
    case = draw.pick(*(case for case in testing.cases(pattern) if case.op == op and case.tiny and not case.in_place))
    return draw.varied(case, dict.fromkeys((*case.inputs, "dy"), FINITE))


_GENERATED = """
    conv conv_transpose linear quantized_conv quantized_linear quantize dequantize lstm gru rnn max_pool avg_pool
    adaptive_max_pool adaptive_avg_pool interpolate batch_norm group_norm layer_norm rms_norm softmax log_softmax
    activation transform add multiply sum concat ctc_loss matmul take
"""  # The ops that those generators draw.
FAMILIES |= {op: functools.partial(varied_row, op) for op in ops_beyond(_GENERATED.split()) if op not in FAMILIES}
FAMILIES["grid_sample"] = functools.partial(varied_row, "grid_sample", pattern="*,float32*")
FAMILIES["elementwise"] = functools.partial(varied_row, "elementwise", pattern="*/gated,*float32*")  # Few kernels.

_LONGEST_NAME = 500  # That a crash's traceback shows, of a file or a function.
_ALIGNMENT = 64  # Of a device's allocations.
_THREADS = (1, 2, 3, 5)
_SMALL_CACHE = 16384  # Bytes.


def cases(family, thorough):
    """A strategy. With a draw for each choice, Hypothesis would spend most examples on near copies and sizes of 1."""
    return st.binary(min_size=Draw.BYTES, max_size=Draw.BYTES).map(lambda data: FAMILIES[family](Draw(data, thorough)))


def search(strategy, check, count, seed):
    """Call `check` on `count` cases. Returns the names of those that differ."""
    names = set()

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(strategy)
    def holds(case):
        if case.name not in names:  # Different draws may come to one case.
            under_the_name(case.name, lambda: check(case))
            names.add(case.name)

    holds()
    return names


def under_the_name(name, function):
    """Call `function` from a frame called `name`. The traceback of a crash shows nothing but the frames' names."""
    code = (lambda function: function()).__code__
    named = code.replace(co_filename=name[:_LONGEST_NAME], co_name=name[_LONGEST_NAME:] or "this case")
    FunctionType(named, {})(function)


def verify(case, device):
    with _cpu_for(case) if device == "cpu" else nullcontext():
        return testing.verify(case, device, backend=device)


@contextmanager
def _cpu_for(case):
    """The name decides the threads and the size of the cache, so that small cases are cut up as large ones are."""
    device, pick = _fenced_cpu(), random.Random(case.name).choice
    variant = device.variant._replace(cache_bytes=pick([device.variant.cache_bytes, _SMALL_CACHE]))
    with (
        patch.dict(registry._devices, cpu=device),
        patch.object(device, "variant", variant),
        numdnn.options(threads=pick(_THREADS)),
    ):
        state.calls.clear()
        try:
            yield
        finally:
            state.calls.clear()


@functools.cache
def _fenced_cpu():
    """Its workspaces, packed weights and saved arrays start as NaN, and end at a fence."""

    def allocate(nbytes, stream):
        memory = fenced(max(nbytes + -nbytes % _ALIGNMENT, _ALIGNMENT), "after")
        return SimpleNamespace(address=memory.ctypes.data, memory=memory)

    device = CpuDevice(registry.device_named("cpu").variant, max(_THREADS))
    device.allocate = allocate
    return device
