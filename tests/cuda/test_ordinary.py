"""numdnn's compiler on ordinary `numba.cuda` kernels: they mean what they do under Numba, and they assemble."""

import itertools
import math
from typing import NamedTuple

import numba
import numpy as np
import pytest
from numba import cuda, float32
from numba.cuda import jit

import numdnn
from numdnn_cuda.offline import OfflineGpu

from .running import emulate, plan_of

FULL = 0xFFFFFFFF
TILE = 4


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def run(request):
    """`run(kernel, blocks, threads, *arguments)`, which changes the arrays among them."""

    def emulated(*arguments, **keywords):
        emulate(*arguments, **keywords)
        plan_of(OfflineGpu("sm_75"), *arguments, **keywords)

    def real(*arguments, **keywords):
        device = request.getfixturevalue("gpu")
        plan, arrays = plan_of(device, *arguments, **keywords)
        spans = [np.lib.array_utils.byte_bounds(array) for array in arrays]
        copies = [device.allocate(max(high - low, 1), None) for low, high in spans]
        for copy, (low, high) in zip(copies, spans, strict=True):
            device.copy(copy.address, low, high - low, 0)
        starts = [c.address + a.ctypes.data - low for c, a, (low, _) in zip(copies, arrays, spans, strict=True)]
        device.run(plan.steps, starts, 0)
        for copy, (low, high) in zip(copies, spans, strict=True):
            device.copy(low, copy.address, high - low, 0)

    return emulated if request.param == "emulated" else real


def arithmetic(i, n, x, whole, real):
    """Its results depend on signs, widths and promotions."""
    whole[0], whole[1], whole[2] = (i - 1) % n, (i - 1) // n, divmod(-i, n)[1]
    whole[3], whole[4], whole[5] = i * 1_000_000_007 * n + round(i / 2), i << 33 >> 2, ~i ^ n & 6 | (i > n)
    whole[6], whole[7], whole[8] = min(i, n, 2), max(i, -n) + abs(i), int(x * -2.5) + pow(n, 3) + n**-1
    whole[9] = np.int32(i * 2**31 + 5) + np.uint8(n) + (not i) + (0 <= i < n or i == -7)
    value = x * x
    real[0], real[1], real[2] = value, x * 0.1, i / n
    value = value * 0.1
    real[3], real[4], real[5] = value, float32(0.1) * x, x * i + x**2


def test_numbers_behave_as_under_numba(run):
    device_function, host_function = cuda.jit(device=True)(arithmetic), numba.njit(arithmetic)

    @cuda.jit
    def kernel(pairs, x, whole, real):
        k = cuda.grid(1)
        device_function(pairs[k, 0], pairs[k, 1], x, whole[k], real[k])

    pairs, x = np.array(list(itertools.product([-7, -1, 0, 1, 6], [-4, 3])), np.int32), np.float32(1.1)
    got, wanted = ((np.zeros((len(pairs), 10), np.int64), np.zeros((len(pairs), 6))) for _ in "ab")
    run(kernel, 2, len(pairs) // 2, pairs, x, *got)
    for (i, n), whole, real in zip(pairs, *wanted, strict=True):
        host_function(i, n, x, whole, real)
    np.testing.assert_array_equal(got[0], wanted[0])
    np.testing.assert_allclose(got[1], wanted[1], rtol=1e-15)


class Scaling(NamedTuple):
    factor: float
    offsets: tuple


@cuda.jit(device=True)
def scaled(value, scaling, which=0):
    return value * scaling.factor + scaling.offsets[which]


def test_arrays_tuples_and_loops(run):
    @jit
    def kernel(x, bias, scaling, y, facts):
        row, column = cuda.grid(2)
        if row >= len(y) or column >= y.shape[-1]:
            return
        total = 0
        for k, weight in enumerate((1, 10)):
            total += weight * x[row - k, -1 - column]
        if bias is not None:
            total += bias[column]
        y[row][column] = scaled(total, which=row % 2, scaling=scaling) + scaled(x[1:-1, column][0], scaling)
        (height,), k = x.shape[:1], 0
        while k < 2:
            facts[k] = x.strides[k]
            k += 1
        facts[2], facts[3] = x.size + 100 * x.ndim + 1000 * height, cuda.gridsize(2)[1] + len(x[3:99])

    x, scaling = np.arange(60, dtype=np.float16).reshape(6, 10)[::-1, ::2].T, Scaling(0.5, (3, 7))
    for bias in (None, np.arange(6, dtype=np.int8)):
        y, facts = np.zeros((5, 6), np.float32), np.zeros(4, np.int64)
        run(kernel, (3, 2), (2, 4), x, bias, scaling, y, facts)
        total = (x + 10 * np.roll(x, 1, 0))[:, ::-1].astype(float) + (0 if bias is None else bias)
        np.testing.assert_array_equal(y, total * 0.5 + np.array([[3], [7], [3], [7], [3]]) + x[1] * 0.5 + 3)
        assert facts.tolist() == [*x.strides, 5230, 10]


def test_shared_and_local_memory(run):
    @cuda.jit
    def kernel(x, y):
        tile, other = cuda.shared.array((TILE, TILE + 1), dtype=float32), cuda.shared.array(TILE, np.int16)
        rest, mine = cuda.shared.array(0, x.dtype)[1:], cuda.local.array(shape=(2,), dtype=numba.float64)
        i, j = cuda.threadIdx.y, cuda.threadIdx.x
        tile[i, j], other[j], rest[i * cuda.blockDim.x + j] = x[cuda.blockIdx.z, i, j], -j, i
        cuda.syncthreads()
        mine[j % 2], mine[1 - j % 2] = tile[j, i], other[i]
        y[cuda.blockIdx.z, i, j] = mine[j % 2] + 100 * mine[1 - j % 2] + 1000 * rest[-1] + len(rest) / cuda.gridDim.z

    x, y = np.arange(32.0).reshape(2, TILE, TILE), np.zeros((2, TILE, TILE))
    run(kernel, (1, 1, 2), (TILE, TILE), x, y, shared_bytes=8 * 17)
    np.testing.assert_array_equal(y, x.transpose(0, 2, 1) - 100 * np.arange(TILE)[:, None] + 3008)


def test_a_threads_place_is_no_constant_in_a_branch(run):
    @cuda.jit
    def kernel(y):
        i = cuda.threadIdx.x
        if cuda.threadIdx.x == 0:
            y[i] += 1
        if cuda.laneid:
            y[i] += 10
        if i != 2 and cuda.blockDim.x > TILE - 2:
            y[i] += 100

    run(kernel, 1, 3, y := np.zeros(3))
    assert y.tolist() == [101, 110, 10]


def test_shuffles_and_votes(run):
    @cuda.jit
    def kernel(x, mask, y):
        i, lane = cuda.threadIdx.x, cuda.laneid
        y[0, i], y[1, i] = cuda.shfl_sync(FULL, x[i], 5), cuda.shfl_xor_sync(mask, float32(x[i]), 3)
        y[2, i], y[3, i] = cuda.shfl_up_sync(FULL, i, 2), cuda.shfl_down_sync(FULL, x[i], cuda.warpsize // 2)
        cuda.syncwarp()
        y[4, i] = cuda.popc(cuda.ballot_sync(mask, lane < 3 or i == 40))
        y[5, i] = cuda.any_sync(FULL, i == 3) + 2 * cuda.all_sync(FULL, i > 0) + 4 * cuda.eq_sync(FULL, i == 40)

    x, y, i = np.arange(64) + 0.5, np.zeros((6, 64)), np.arange(64)
    run(kernel, 1, 64, x, FULL, y)
    moved = x[i // 32 * 32 + 5], x[i ^ 3], np.where(i % 32 < 2, i, i - 2), x[np.where(i % 32 < 16, i + 16, i)]
    np.testing.assert_array_equal(y, [*moved, np.where(i < 32, 3, 4), np.where(i < 32, 5, 2)])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_math(run, dtype):
    @cuda.jit
    def kernel(x, y):
        for i in range(cuda.grid(1), x.size, cuda.gridsize(1)):
            v, row = x[i], y[:, i]
            row[0], row[1], row[2], row[3] = math.sqrt(v), math.exp(v), math.expm1(v), math.tanh(v)
            row[4], row[5], row[6], row[7] = math.log(v), math.log2(v), math.log1p(v), math.erf(v)
            row[8], row[9], row[10], row[11] = math.fabs(v), math.floor(v), math.ceil(v), math.trunc(v)
            row[12], row[13], row[14] = math.isnan(v), math.isinf(v), math.isfinite(v)
            row[15], row[16], row[17], row[18] = math.sin(v), math.cos(v), math.tan(v), math.pow(abs(v), float32(0.5))
            row[19], row[20] = math.copysign(2, v), max(v, float32(1))

    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.max, math.inf, math.nan, 1, 1 + limits.eps, 8, 0.25, 0.5]
    x = np.outer([1, -1], [*sizes, *np.geomspace(1e-9, 80, 200)]).ravel().astype(dtype)
    run(kernel, 2, 32, x, y := np.zeros((21, x.size), dtype))
    functions = [np.sqrt, np.exp, np.expm1, np.tanh, np.log, np.log2, np.log1p, np.vectorize(math.erf), np.fabs]
    functions += [np.floor, np.ceil, np.trunc, np.isnan, np.isinf, np.isfinite, np.sin, np.cos, np.tan]
    functions += [lambda v: np.sqrt(abs(v))]
    for got, function in zip(y, [*functions, lambda v: np.copysign(2, v), lambda v: np.fmax(v, 1)], strict=True):
        with np.errstate(all="ignore"):
            wanted = function(x.astype(float)).astype(dtype)
        np.testing.assert_allclose(got, wanted, rtol=6 * limits.eps, atol=limits.tiny, err_msg=str(function))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floats_divide_as_in_python(run, dtype):
    @cuda.jit
    def kernel(pairs, y):
        i = cuda.grid(1)
        a, b = pairs[i, 0], pairs[i, 1]
        y[0, i], y[1, i] = divmod(a, b)
        y[2, i], y[3, i], y[4, i], y[5, i] = a // b, a % 3, math.fmod(a, b), a**b

    pairs = np.array(list(itertools.product([-7.5, 0, 1, 6, 1e18], [-2, 0.1, 0, math.inf])), dtype)
    run(kernel, 1, len(pairs), pairs, y := np.zeros((6, len(pairs)), dtype))
    a, b = pairs.T
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(y[:5], [a // b, a % b, a // b, a % 3, np.fmod(a, b)])
        np.testing.assert_allclose(y[5], a**b, rtol=6 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("whole", "real"), [(np.int32, np.float32), (np.int64, np.float64)])
def test_atomics(run, whole, real):
    @cuda.jit
    def kernel(x, counts, sums, tickets):
        i, mine = cuda.grid(1), cuda.shared.array(1, x.dtype)
        mine[0] = 0
        cuda.syncthreads()
        tickets[i] = cuda.atomic.add(counts, 0, 1)
        cuda.atomic.min(counts, 1, x[i])
        cuda.atomic.or_(counts, 2, 1 << i % 5)
        cuda.atomic.exch(counts, -1, 7)
        cuda.atomic.sub(mine, 0, x[i])
        cuda.atomic.max(sums, (0, i % 2), x[i])
        cuda.atomic.min(sums[1], 0, math.nan if i == 3 else x[i])
        cuda.syncthreads()
        if cuda.threadIdx.x == 0:
            cuda.atomic.add(sums, (1, 1), mine[0])

    x = np.random.default_rng(0).permutation(128).astype(real) - 40
    run(kernel, 2, 64, x, counts := np.zeros(4, whole), sums := np.zeros((2, 2), real), tickets := np.zeros(128))
    assert counts.tolist() == [128, -40, 31, 7] and sorted(tickets) == list(range(128))
    assert sums.tolist() == [[x[::2].max(), x[1::2].max()], [np.delete(x, 3).min(), -x.sum()]]


SCALE = 2


def test_a_changed_value_recompiles_and_an_unchanged_one_does_not(monkeypatch, tmp_path):
    def make(shift):
        @cuda.jit
        def kernel(y):
            y[0] = SCALE * 10 + shift

        return kernel

    def result(kernel):
        emulate(kernel, 1, 1, y := np.zeros(1))
        plan_of(OfflineGpu("sm_75"), kernel, 1, 1, y)
        return y[0], len(list(tmp_path.glob("code/*.bin")))

    monkeypatch.setenv("NUMDNN_CACHE_DIR", str(tmp_path))
    assert [result(first := make(1)), result(make(1)), result(make(2))] == [(21, 1), (21, 1), (22, 2)]
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert result(first) == (31, 3)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((1, 2048), numdnn.ArgumentError, "threads=2048"),
        ((1, (32, 33)), numdnn.ArgumentError, "block of 1 to 1024"),
        (((1, 70000), 1), numdnn.ArgumentError, r"blocks=\(1, 70000\)"),
        ((1.5, 1), numdnn.ArgumentTypeError, "blocks=1.5"),
        ((1, 1, "text"), numdnn.ArgumentTypeError, "not str"),
        ((1, 1, 2**63), numdnn.ArgumentError, "64 bits"),
    ],
)
def test_a_bad_launch_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        emulate(scaled, *arguments, np.zeros(1))
