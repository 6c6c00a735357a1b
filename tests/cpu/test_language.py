"""Tiles under plain Numba: in a user's own code, and in a kernel of each skeleton."""

import numpy as np
from numba import njit

import numdnn.language.cpu
import numdnn_cpu.language
from numdnn.backend import Tensor, Window
from numdnn.language.cpu import Tile, exp, full, load, pointer, splat, store, strided
from numdnn_cpu.ops.conv import depthwise_gradient_kernels, planar_kernels
from numdnn_cpu.ops.conv.geometry import DepthwiseGradient, PlanarGemm
from numdnn_cpu.ops.layer_norm import kernels as layer_norm_kernels
from numdnn_cpu.ops.layer_norm.geometry import RowNorm
from numdnn_cpu.skeletons.blocking import cut, strides_of
from numdnn_cpu.skeletons.epilogue.geometry import Epilogue, Scaling
from numdnn_cpu.skeletons.window import sliding
from numdnn_cpu.variants import Shape

ABSENT = np.empty(0, np.float32)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def tensor(array):
    return Tensor(array.shape, tuple(stride // array.itemsize for stride in array.strides), array.dtype.name)


def test_the_public_name_is_the_backends_package():
    assert numdnn.language.cpu is numdnn_cpu.language
    assert all(hasattr(numdnn.language.cpu, name) for name in numdnn.language.cpu.__all__)


def test_a_users_function_takes_tiles_from_arrays():
    T = Tile(2, 2, 4, "float32")

    @njit
    def product(a, b, c):
        sums = full(T, 0.0)
        for k in range(len(b)):
            sums += load(T, b[k], b.shape[1]) * splat(T, strided(T, a[0, k:], a.shape[1]))
        store(strided(T, c, c.shape[1]), exp(sums), c.shape[1])

    a, b, c = normal(2, 5), normal(5, 7), np.zeros((2, 7), np.float32)
    product(a, b, c)
    np.testing.assert_allclose(c, np.exp(a @ b), rtol=1e-5)


def test_a_contraction():
    kernel = planar_kernels.gemm(Shape(3, 2, 4), "float32", "clamp")

    @njit
    def run(g, x, weights, bias, absent, y, panel):
        none = pointer(absent)
        for item in range(g.pixels.blocks):
            kernel(item, g, pointer(x), pointer(weights), pointer(bias), none, pointer(y), (none, none), pointer(panel))

    x, weights, bias, y = normal(1, 5, 1, 1, 13), normal(7, 5), normal(7), np.zeros((1, 7, 1, 1, 13), np.float32)
    relu = Epilogue(0.0, np.inf, (), False, False, strides_of(None), Scaling())
    g = PlanarGemm(sliding(tensor(x), tensor(y), Window()), relu, 1, 5, cut(7, 7), cut(13, 8, 8), False, 0, 5, 1, 0)
    run(g, x, weights, bias, ABSENT, y, np.empty((5, 8), np.float32))
    np.testing.assert_allclose(y.squeeze(), np.maximum(weights @ x.squeeze() + bias[:, None], 0), atol=1e-5)


def test_a_window():
    kernel = depthwise_gradient_kernels.rows(Shape(3, 1, 4), "float32", 1, 1)
    run = njit(lambda g, dy, x, parts: kernel(0, g, pointer(dy), pointer(x), pointer(parts)))

    x, dy, dweight = normal(11, 6), normal(9, 6), np.zeros((3, 6), np.float32)
    window = sliding(*(tensor(array.T[None, :, None, None]) for array in (x, dy)), Window(size=(1, 1, 3)))
    run(
        DepthwiseGradient(window, channels=cut(6, 6), segments=cut(9, 9), splits=cut(1, 1), fetches=False),
        dy,
        x,
        dweight,
    )
    np.testing.assert_allclose(dweight, [(x[tap : tap + 9] * dy).sum(0) for tap in range(3)], atol=1e-5)


def test_a_reduction_and_a_map():
    kernel = layer_norm_kernels.forward(Shape(1, 2, 4), "float32")

    @njit
    def run(g, x, absent, y, mean, rstd):
        kernel(0, g, pointer(x), pointer(absent), pointer(absent), pointer(y), pointer(mean), pointer(rstd))

    x, y = normal(3, 21), np.zeros((3, 21), np.float32)
    run(RowNorm(rows=cut(3, 3), length=21, ahead=0, eps=0.0), x, ABSENT, y, *np.zeros((2, 3), np.float32))
    np.testing.assert_allclose(y, (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True), atol=1e-5)
