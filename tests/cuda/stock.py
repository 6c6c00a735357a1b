"""The plain kernels, unchanged, under stock Numba: `python -m tests.cuda.stock` checks each against the reference.

With NUMBA_ENABLE_CUDASIM=1 that is Numba's simulator, and otherwise it needs numba-cuda and a GPU.
"""

import contextlib
import importlib
import warnings

import numpy as np
from numba import cuda

import numdnn
from numdnn.backend import Window
from numdnn.backend.problems.interpolate import Ruler
from numdnn_cuda.ops.conv import plain_kernels as conv
from numdnn_cuda.ops.interpolate import plain_kernels as interpolate
from numdnn_cuda.ops.interpolate.geometry import Table
from numdnn_cuda.ops.pool import plain_kernels as pool
from numdnn_cuda.ops.pool.geometry import axes_of

RANDOM = np.random.default_rng(0)


def run(kernel, *arguments):
    """The arrays among the arguments, after a launch in which each thread makes several results."""
    passed = [cuda.to_device(value) if isinstance(value, np.ndarray) else value for value in arguments]
    kernel[2, 3](*passed)
    return [array.copy_to_host() for array, value in zip(passed, arguments, strict=True) if array is not value]


def agree(got, wanted):
    tolerance = 64 * np.finfo(wanted.dtype).eps
    np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)


def normal(shape, dtype):
    return RANDOM.standard_normal(shape).astype(dtype)


def blank(like):
    return np.full(like.shape, np.nan, like.dtype)


def check_conv(dtype):
    window = Window((2, 2, 3), (1, 2, 1), (1, 1, 2), (0, 1, 1), (0, 1, 1))
    for groups, filters, channels in ((1, 2, 2), (2, 1, 1)):  # Dense, and depthwise.
        x, weight = normal((2, 2, 2, 3, 4), dtype), normal((groups, filters, channels, *window.size), dtype)
        options = {"stride": window.stride, "dilation": window.dilation, "padding": window.before, "groups": groups}
        y, saved = numdnn.conv(x, weight.reshape(-1, *weight.shape[2:]), **options, save=True)
        dx, dweight, *_ = numdnn.conv_backward(dy := normal(y.shape, dtype), saved)
        agree(run(conv.convolve, x, weight, blank(y), window)[-1], y)
        agree(run(conv.input_gradient, dy, weight, blank(x), window)[-1], dx)
        parts = run(conv.weight_gradient, dy, x, blank(np.stack([weight] * 3)), window)[-1]
        agree(parts.sum(0).reshape(dweight.shape), dweight)


def check_pool(dtype):
    x = normal((1, 2, 2, 4, 5), dtype)
    window, fixed = Window((1, 3, 3), (1, 2, 2), before=(0, 1, 1), after=(0, 1, 1)), {"stride": (1, 2, 2)}
    for prefix, size, options in (("", window.size, fixed | {"padding": window.before}), ("adaptive_", (1, 3, 2), {})):
        for op in ("max_pool", "avg_pool"):
            y, saved = getattr(numdnn, prefix + op)(x, size, **options, save=True)
            (dx,) = getattr(numdnn, f"{prefix}{op}_backward")(dy := normal(y.shape, dtype), saved)
            axes = axes_of(None if prefix else window, x.shape, y.shape)
            if op == "max_pool":
                names = np.zeros(y.shape, "int64" if prefix else "uint8")
                _, got, indices = run(pool.maximum, x, blank(y), names, axes)
                agree(run(pool.maximum_backward, dy, blank(x), indices, axes)[1], dx)
            else:
                _, got = run(pool.average, x, blank(y), not prefix, axes)
                agree(run(pool.average_backward, dy, blank(x), not prefix, axes)[1], dx)
            agree(got, y)


def check_interpolate(dtype):
    x, size = normal((1, 2, 2, 5, 3), dtype), (2, 3, 7)
    for mode in ("nearest", "linear"):
        y, saved = numdnn.interpolate(x, size, mode=mode, save=True)
        (dx,) = numdnn.interpolate_backward(dy := normal(y.shape, dtype), saved)
        rulers = [Ruler.of(*sizes, mode == "linear", False) for sizes in zip(x.shape[2:], size, strict=True)]
        shapes = ((7, 2), "int32"), (7, "int32"), ((7, 2), "float64")
        tables = tuple(Table(ruler, *(cuda.to_device(np.zeros(*each)) for each in shapes)) for ruler in rulers)
        for source, target, backward in ((x, y, False), (dy, dx, True)):
            run(interpolate.tabulate, tables, backward)
            agree(run(interpolate.resample, source, blank(target), tables, backward)[-1], target)


def main():
    warnings.filterwarnings("ignore", message=".*Grid size")
    if not hasattr(np, "row_stack"):  # numba-cuda 0.30 compiles nothing without it, and NumPy 2.5 dropped it.
        np.row_stack = lambda arrays: np.vstack(arrays)
        with contextlib.suppress(ImportError):
            importlib.import_module("numba.cuda.np.arrayobj")
        del np.row_stack
    with numdnn.options(backend="reference"):
        for check in (check_conv, check_pool, check_interpolate):
            for dtype in ("float32", "float64"):
                check(dtype)
    print("agreed")


if __name__ == "__main__":
    main()
