"""The reference, through the public interface, against float64 PyTorch on the case table's geometries."""

import inspect

import numpy as np
import pytest

import numdnn
from numdnn import testing

pytestmark = pytest.mark.usefixtures("reference")


def each(value, count):
    return value if isinstance(value, tuple) else (value,) * count


def pairs(padding, extent, size, stride, dilation):
    if padding == "same":
        axes = zip(extent, *(each(value, len(extent)) for value in (size, stride, dilation)), strict=True)
        totals = [max((-(-n // s) - 1) * s + (k - 1) * d + 1 - n, 0) for n, k, s, d in axes]
        return [(total // 2, total - total // 2) for total in totals]
    return [each(entry, 2) for entry in each(0 if padding == "valid" else padding, len(extent))]


class Torch:
    """numdnn's ops, with channels on axis 1, in terms of PyTorch's."""

    def __init__(self, torch):
        self.functional = torch.nn.functional

    def __getattr__(self, op):
        """Without a method here, an op is PyTorch's function of its name, where `axis` is called `dim`."""

        def function(**arguments):
            bound = inspect.signature(getattr(numdnn, op)).bind(**arguments)
            first = arguments.pop(next(iter(bound.arguments)))
            if axis := bound.signature.parameters.get("axis"):
                arguments["dim"] = arguments.pop("axis", axis.default)
            return getattr(self.functional, op)(first, **arguments)

        return function

    def _spatial(self, name, x):
        return getattr(self.functional, f"{name}{x.ndim - 2}d")

    def _padded(self, x, sides, value=0.0, mode="constant"):
        return self.functional.pad(x, [side for pair in reversed(sides) for side in pair], mode, value)

    def pad(self, x, padding, **options):
        return self._padded(x, pairs(padding, x.shape[2:], 1, 1, 1), **options)

    def _finish(self, y, residual=None, activation=None):
        y = y if residual is None else y + residual
        return y if activation is None else self.activation(y, activation)

    def activation(self, x, kind):
        kind, *parameter = each(kind, 1)
        if kind == "gelu_tanh":
            return self.functional.gelu(x, approximate="tanh")
        if kind == "hardsigmoid":  # Its own gradient multiplies by a float32 sixth.
            return (self.functional.relu6(x + 3) / 6).where(~x.isnan(), x.detach())
        return getattr(self.functional, kind)(x, *parameter)

    def conv(
        self, x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, padding_mode="constant", **epilogue
    ):
        x = self._padded(x, pairs(padding, x.shape[2:], tuple(weight.shape[2:]), stride, dilation), mode=padding_mode)
        return self._finish(self._spatial("conv", x)(x, weight, bias, stride, 0, dilation, groups), **epilogue)

    def conv_transpose(self, x, weight, bias=None, stride=1, padding=0, output_padding=0, dilation=1, groups=1):
        transposed = self._spatial("conv_transpose", x)
        if padding != "same":
            return transposed(x, weight, bias, stride, padding, output_padding, groups, dilation)
        sides = pairs(padding, [n * stride for n in x.shape[2:]], tuple(weight.shape[2:]), stride, dilation)
        return self._padded(transposed(x, weight, bias, stride, 0, 0, groups, dilation), [(-a, -b) for a, b in sides])

    def linear(self, x, weight, bias=None, **epilogue):
        return self._finish(self.functional.linear(x, weight, bias), **epilogue)

    def matmul(self, a, b, bias=0.0, **epilogue):
        return self._finish(a @ b + bias, **epilogue)

    def take(self, x, indices, axis=0):
        return x[(*[slice(None)] * (axis % x.ndim), indices)].clone()

    def batch_norm(self, x, running_mean, running_var, residual=None, activation=None, **options):
        return self._finish(self.functional.batch_norm(x, running_mean, running_var, **options), residual, activation)

    def group_norm(self, x, activation=None, weight=None, **options):
        weight = x.new_ones(x.shape[1]) if weight is None else weight
        return self._finish(self.functional.group_norm(x.contiguous(), weight=weight, **options), None, activation)

    def _norm(self, name, x, normalized_shape, axis=None, **options):
        last = tuple(range(-len(normalized_shape), 0))
        axes = last if axis is None else tuple(axis + k for k in range(len(last)))
        return getattr(self.functional, name)(x.movedim(axes, last), normalized_shape, **options).movedim(last, axes)

    def layer_norm(self, x, **options):
        return self._norm("layer_norm", x, **options)

    def rms_norm(self, x, eps=1e-6, **options):
        return self._norm("rms_norm", x, eps=eps, **options)

    def add(self, a, b, alpha=1):
        return a.add(b, alpha=alpha)

    def multiply(self, a, b):
        return a * b

    def sum(self, x, axis):
        return x.sum(axis)

    def interpolate(self, x, mode="nearest", **options):
        mode = mode if mode == "nearest" else ("", "bi", "tri")[x.ndim - 3] + mode
        return self.functional.interpolate(x, mode=mode, **options)

    def grid_sample(self, x, grid, mode="linear", padding_mode="zeros", align_corners=False):
        return self.functional.grid_sample(
            x, grid, mode if mode == "nearest" else f"bi{mode}", padding_mode, align_corners
        )

    def ctc_loss(self, log_probs, targets, input_lengths, target_lengths, **options):
        targets = targets if targets.numel() else targets.new_ones(len(targets), 1)
        if not len(targets):
            return log_probs.sum((0, 2))
        return self.functional.ctc_loss(log_probs, targets, input_lengths, target_lengths, reduction="none", **options)

    def _pool(self, name, filler, x, kernel_size, stride=None, padding=0, **options):
        sides = pairs(padding, x.shape[2:], kernel_size, stride or kernel_size, 1)
        if any(before != after for before, after in sides):
            x, sides = self._padded(x, sides, filler), [(0, 0)] * len(sides)
        return self._spatial(name, x)(x, kernel_size, stride, [before for before, _ in sides], **options)

    def max_pool(self, x, **options):
        return self._pool("max_pool", -np.inf, x, **options)

    def avg_pool(self, x, **options):
        return self._pool("avg_pool", 0.0, x, **options)

    def adaptive_max_pool(self, x, **options):
        return self._spatial("adaptive_max_pool", x)(x, **options)

    def adaptive_avg_pool(self, x, output_size):
        return self._spatial("adaptive_avg_pool", x)(x, output_size)

    def attention(self, q, k, v, mask=None, causal=False, scale=None, window=(None, None)):
        (queries, _), (keys, _), (left, right) = q.shape[-2:], k.shape[-2:], window
        ahead = np.arange(keys) - np.arange(queries)[:, None] - (keys - queries) * (causal == "lower_right")
        right = 0 if causal else right
        hidden = (ahead < -(np.inf if left is None else left)) | (ahead > (np.inf if right is None else right))
        band = q.new_tensor(np.where(hidden, -np.inf, 0))
        grouped = q.ndim > 2 and k.shape[-3] != q.shape[-3]
        return self.functional.scaled_dot_product_attention(
            q, k, v, band if mask is None else band + mask, scale=scale, enable_gqa=grouped
        )

    def transform(self, x, scale=1.0, order=None):
        return x * scale


def assert_close(actual, expected):
    expected = expected.detach().numpy()
    scale = abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-10 * min(scale, 100), strict=True)


INTEGERS = {"indices", "targets", "input_lengths", "target_lengths"}
# The ops that take nested arguments or functions have comparisons of their own, in ops/.
FLOAT_CASES = [case for case in testing.cases() if case.tiny and not case.calls and "quantize" not in case.op]
FLOAT_CASES = [case for case in FLOAT_CASES if not any(map(callable, case.attributes.values()))]
# PyTorch draws other numbers, and lets a NaN through a band. ops/test_attention.py has these.
FLOAT_CASES = [case for case in FLOAT_CASES if "dropout" not in case.attributes and "=spoilt-" not in case.name]


@pytest.mark.parametrize("case", FLOAT_CASES, ids=lambda case: case.name)
def test_values_and_gradients(case, torch):
    random = np.random.default_rng(0)
    arrays = {name: np.asarray(entry.fill(random, entry.shape)) for name, entry in case.inputs.items()}
    arrays |= {name: arrays[name].astype("int64") for name in arrays.keys() & INTEGERS}
    fixed = ("running_mean", "running_var", *INTEGERS)
    tensors = {name: torch.tensor(array, requires_grad=name not in fixed) for name, array in arrays.items()}
    attributes = {name: value for name, value in case.attributes.items() if name != "dtype"}
    ours, saved = getattr(numdnn, case.op)(**arrays, **attributes, save=True)

    last = attributes.pop("channel_axis", 1) == -1
    moved = {name: t.movedim(-1, 1) if last and name in ("x", "residual") else t for name, t in tensors.items()}
    theirs = [y.movedim(1, -1) if last else y for y in each(getattr(Torch(torch), case.op)(**moved, **attributes), 1)]
    for actual, expected in zip(each(ours, 1), theirs, strict=True):
        assert_close(actual, expected)
    for name, array in arrays.items():  # The running statistics have moved, and nothing else has.
        assert_close(array, tensors[name])

    if case.gradients:
        dy = np.asarray(random.standard_normal(theirs[0].shape))
        if attributes.get("kind") in ("relu6", "hardswish"):  # Its vector and scalar loops differ on the slope at NaN.
            tensors["x"].register_hook(lambda slope: slope.where(~tensors["x"].isnan(), 0))
            dy[np.isnan(arrays["x"])] = 0
        theirs[0].backward(torch.tensor(dy))
        for name, gradient in getattr(numdnn, f"{case.op}_backward")(dy, saved)._asdict().items():
            assert (gradient is None) == (name not in tensors)
            if gradient is not None:
                assert_close(gradient, tensors[name].grad)


def test_gradients_of_a_plain_convolution(torch, normal):
    x, weight, dy = (normal(*shape, dtype="float64") for shape in ((2, 4, 8, 9), (6, 2, 3, 2), (2, 6, 4, 7)))
    options = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2), "groups": 2}
    tx, tweight, tdy = map(torch.tensor, (x, weight, dy))
    dx = numdnn.conv_backward_input(dy, weight, x.shape, **options)
    dweight = numdnn.conv_backward_weight(dy, x, weight.shape, **options)
    assert_close(dx, torch.nn.grad.conv2d_input(x.shape, tweight, tdy, **options))
    assert_close(dweight, torch.nn.grad.conv2d_weight(tx, weight.shape, tdy, **options))


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("op", ["max_pool", "avg_pool"])
def test_small_pools_are_accepted_and_refused_alike(op, ceil_mode, torch, normal):
    for n, size, stride, padding in np.ndindex(6, 4, 3, 3):
        x, options = normal(1, 1, n + 1, dtype="float64"), {"stride": stride + 1, "padding": padding}
        try:
            expected = getattr(torch.nn.functional, f"{op}1d")(
                torch.tensor(x), size + 1, **options, ceil_mode=ceil_mode
            )
        except RuntimeError:
            with pytest.raises(numdnn.ArgumentError):
                getattr(numdnn, op)(x, size + 1, **options, ceil_mode=ceil_mode)
        else:
            assert_close(getattr(numdnn, op)(x, size + 1, **options, ceil_mode=ceil_mode), expected)
