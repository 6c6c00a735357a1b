"""Each rule against eager PyTorch in float64, with its gradient. A row holds many ops, since tracing is slow."""

import math

import pytest
import torch
from torch.nn import functional as F

from .checks import assert_as_eager, compiled, last, left, random

pytestmark = pytest.mark.usefixtures("reference")


def activations(x, slope):
    named = "relu relu6 leaky_relu elu selu celu sigmoid tanh gelu silu hardswish hardsigmoid softplus mish"
    return [
        *(getattr(F, name)(x * 4) for name in named.split()),
        F.gelu(x, approximate="tanh"), F.hardtanh(x, -0.5, 2), F.elu(x + 0, 0.5, inplace=True), F.celu(x, 2.0),
        F.leaky_relu(x + 0, 0.2, inplace=True), F.softplus(x, beta=2), F.threshold(x, 0.3, -1), F.glu(x, 1),
        F.prelu(x, slope), F.softsign(x),
    ]  # fmt: skip


def arithmetic(x, y):
    positive = x.abs() + 0.5
    return [
        torch.add(x, y, alpha=0.25), torch.sub(x, y, alpha=3), 2 - x, x * y, x / y, 2 / y, x / 3, -x, x.sign(),
        *(positive**n for n in (2, 3, -1, 0.5, -0.5, 1.7)), positive**y, 2**x, positive.rsqrt(), positive.log(),
        positive.log1p(), x.exp(), x.expm1(), x.sin(), x.erf(), x.floor(), x.round(), x.trunc(), x.ceil(),
        torch.maximum(x, y), x.clamp(-1, 0.5), x.clamp(min=y), x.clamp_max(0.1), x.clamp(1, -1),
        torch.where(x > y, x, y), x.masked_fill(y < 0, 2), torch.lerp(x, y, 0.7), torch.addcmul(x, x, y, value=2),
        F.mse_loss(x, y.expand_as(x)),
    ]  # fmt: skip


def integers(n, x):
    return [
        n + 2**40, n * 0.5, n / 2, n > 1.5, n.clamp(1, 2), n & 1, ~(n == 2), (n > 0) & (x > 0), (n > 0) + (x > 0),
        n.sum(0), (x > 0).sum(), (x * 9).to(torch.int8), n.to(torch.uint8) - 2, n.bool(), x.isnan(), x * n,
        x.float() + x[0, 0], x.bfloat16() == 0.1, torch.logical_or(n, x), n.int().abs() ** 2,
        torch.add(x, n > 0, alpha=1e9 / 3),
    ]  # fmt: skip


def reductions(x):
    return [
        x.sum(), x.sum((0, -1)), x.sum(1, keepdim=True), x[:, :1].sum(1), x.mean(), x.mean((2, 3), keepdim=True),
        x.var(1), *torch.std_mean(x, (0, 2), correction=0, keepdim=True), x.norm(dim=(2, 3)), x.norm(1, 1),
        F.adaptive_avg_pool2d(x, 1), x.softmax(1), x.log_softmax(-1), F.normalize(x),
    ]  # fmt: skip


def movement(x):
    changed = x * 2
    changed[:, 1] = 0
    changed[:, :, 1::2] += x[:, :, :2]
    views = x.permute(3, 0, 2, 1)[1:, 0].unsqueeze(1), *x.chunk(3, 1), *x.unbind(0), x.flatten(1), x[..., ::2]
    return [
        *(view + 1 for view in views), changed, torch.cat([x, x[:, :1], x[:, :0]], 1), torch.stack([x, -x], -1),
        F.pad(x, (1, 2, 0, 1), value=3), F.pad(x, (-1, 2, 1, -2)), x.flip(1, 3), x.repeat(2, 1, 2, 1, 1),
        F.channel_shuffle(x, 2) + 0, F.pixel_shuffle(x, 2).contiguous(), x.contiguous() + torch.ones_like(x),
        x.new_full((2, 3), math.inf), torch.zeros(3, 0),
    ]  # fmt: skip


def convolutions(x, w, b):
    return [
        F.conv2d(x, w, b, 2, (1, 0)), F.conv2d(x, w[:, :2], None, 1, 2, 2, 2), F.conv2d(x, w[:, :1], groups=4),
        F.conv2d(x, w[:, :, :2, :2], padding="same"), F.conv_transpose2d(x, w, b, 2, 1, 1),
        F.conv_transpose2d(x, w[:, :2], groups=2), F.conv1d(x[:, :, 0], w[:, :, 0], b),
        F.conv3d(x[:, :, None], w[:, :, None], b), F.conv2d(x[0], w),
    ]  # fmt: skip


def products(a, b, c):
    return [
        a @ b, b.T @ a.T, a @ b.T.contiguous().T, F.linear(a, b.T, c), torch.addmm(c, a, b, beta=0.5, alpha=2),
        torch.addmm(a[:, :1] * math.nan, a, b, beta=0).nan_to_num(), F.linear(a.expand(2, 3, 4) * 2, b.T),
        a[:1] @ b[:, :1], a @ b[:, 0], a[0] @ b[:, 0], torch.addmv(a[:, 0], a, b[:, 0]), torch.addmm(a @ b, a, b),
        (stack := a * c[:2, None, None]) @ stack.mT, torch.baddbmm(c[:3], stack, stack.mT),
    ]  # fmt: skip


def pools(x):
    volume = x[:, :, None].repeat(1, 1, 2, 1, 1).cumsum(2)
    return [
        F.max_pool2d(x, 3, 2, 1), *F.max_pool2d(x, 2, 1, 0, 2, True, True), F.max_pool1d(x[0], 2),
        F.max_pool3d(volume, 2),
        F.adaptive_max_pool2d(x, (2, 3)), F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2, None, 1, True, False),
        F.avg_pool3d(volume, 2), F.adaptive_avg_pool2d(x, (3, 2)), F.adaptive_avg_pool3d(volume, 2),
    ]  # fmt: skip


def upsampling(x):
    return [
        F.interpolate(x, scale_factor=2), F.interpolate(x, (7, 3)), F.interpolate(x, scale_factor=2, mode="bilinear"),
        F.interpolate(x, scale_factor=1.3, mode="bilinear", align_corners=True), F.interpolate(x[0], 9, mode="linear"),
        F.interpolate(x[:, :, None], (2, 3, 8), mode="trilinear"), F.interpolate(x, scale_factor=1.5),
        F.interpolate(x, scale_factor=1.7, mode="bicubic"), F.interpolate(x, (2, 7), mode="bilinear", antialias=True),
        F.interpolate(x, scale_factor=0.7, mode="bicubic", antialias=True),
    ]  # fmt: skip


def sampling(x):
    """PyTorch traces padding in another memory order than it runs it."""
    padded = (
        F.pad(x, (1, 2, 0, 3), "reflect"), F.pad(x[0], (4, 0), "replicate"), F.pad(x, (1, 1) * 3, "replicate"),
        F.pad(x, (2, 0, 1, 1), "circular"),
    )  # fmt: skip
    return [y.flatten() for y in padded]


def warps(x, grid):
    volume, points = x.unflatten(1, (2, 2)), torch.cat([grid, grid[..., :1] * 0.5], -1)[:, None]
    return [
        F.grid_sample(x, grid, align_corners=True), F.grid_sample(x.detach(), grid, "bicubic", "reflection", False),
        F.grid_sample(x, grid.detach(), "nearest", "border", False), F.grid_sample(volume, points, align_corners=False),
    ]  # fmt: skip


def norms(x, w, b):
    mean, variance = w.detach() * 0.1, b.detach().exp()
    return [
        F.batch_norm(x, None, None, w, b, True), F.batch_norm(x, mean, variance, w, b),
        F.batch_norm(x[:, :, 0, 0], None, None, training=True), F.group_norm(x, 2, w, b), F.group_norm(x, 1),
        F.instance_norm(x, weight=w, bias=b), F.layer_norm(x.movedim(1, -1), (4,), w, b), F.layer_norm(x, x.shape[2:]),
        F.rms_norm(x.movedim(1, -1), (4,), w), torch._weight_norm(x, x[:, :1, :1, :1], 0),
        torch._weight_norm(x.mT, w.new_ones(1, 1, 1, 5), 3), torch._weight_norm(x, w.view(4, 1, 1), 1),
    ]  # fmt: skip


IMAGES = (2, 4, 5, 6)
ROWS = {
    activations: [IMAGES, (4,)],
    arithmetic: [(3, 4), (4,)],
    reductions: [IMAGES],
    movement: [IMAGES],
    convolutions: [IMAGES, (4, 4, 3, 3), (4,)],
    products: [(3, 4), (4, 5), (5,)],
    pools: [IMAGES],
    upsampling: [IMAGES],
    sampling: [IMAGES],
    warps: [IMAGES, (2, 3, 4, 2)],
    norms: [IMAGES, (4,), (4,)],
}
STAYS = {pools: ["cumsum"], products: ["nan_to_num"], movement: ["slice", "slice_backward", "zeros"]}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("function", ROWS, ids=lambda function: function.__name__)
def test_a_row_is_as_in_pytorch(function):
    inputs = [random(*shape) for shape in ROWS[function]]
    assert_as_eager(function, *[last(x) if x.ndim == 4 else x for x in inputs], stays=STAYS.get(function, ()))


def test_integers_and_promotion():
    assert_as_eager(integers, torch.arange(-2, 4).view(2, 3), random(2, 3))


@pytest.mark.parametrize(
    ("function", "op", "reason"),
    [
        (lambda x: F.interpolate(x, scale_factor=1.1), "upsample_nearest2d", "scale_factor"),
        (lambda x: F.avg_pool2d(x, 2, divisor_override=3), "avg_pool2d", "divisor_override"),
        (lambda x: F.max_pool2d(x[0], 2), "max_pool2d_with_indices", "no batch axis"),
        (lambda x: (x * 1j).abs(), "mul", "complex"),
        (lambda x: x[:0].sum(0), "sum", "empty"),
        (lambda x: F.softplus(x, beta=0.0), "softplus", "by zero"),
        (lambda x: x.long().relu(), "relu", "only for floats"),
    ],
)
def test_what_a_rule_refuses_runs_in_pytorch(function, op, reason):
    x, ours = random(*IMAGES), compiled(lambda x: function(x * 2) + 1)
    torch.testing.assert_close(ours(x), function(x * 2) + 1)
    assert reason in left(ours, x)[f"aten.{op}"]
