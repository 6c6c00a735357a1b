"""numdnn.torch.functional against torch.nn.functional: values, strides, gradients and errors."""

import inspect
import itertools
import threading

import pytest
import torch
from torch.nn import functional as F

import numdnn
from numdnn.torch import functional as N
from numdnn.torch._context import allows_tf32

pytestmark = pytest.mark.usefixtures("reference")

# The function, its tensors' shapes, and its other arguments.
CASES = [
    ("conv1d", [(2, 4, 9), (6, 2, 3), (6,)], {"stride": 2, "padding": 1, "groups": 2}),
    ("conv1d", [(4, 9), (6, 4, 4)], {"padding": "same"}),  # Unbatched, and padded unevenly.
    ("conv2d", [(2, 4, 7, 6), (8, 1, 3, 2), (8,)], {"stride": (2, 1), "dilation": [1, 2], "groups": 4}),
    ("conv2d", [(2, 3, 5, 5), (4, 3, 3, 3)], {"padding": "valid", "stride": (2,)}),
    ("conv2d", [(0, 3, 5, 5), (4, 3, 3, 3), (4,)], {}),
    ("conv3d", [(2, 2, 4, 5, 4), (3, 2, 2, 3, 2), (3,)], {"padding": (1, 0, 1)}),
    ("conv_transpose1d", [(4, 5), (4, 3, 3)], {"stride": 2}),
    (
        "conv_transpose2d",
        [(2, 4, 3, 4), (4, 3, 3, 2), (6,)],
        {"stride": 2, "padding": 1, "output_padding": (1, 0), "groups": 2},
    ),
    ("conv_transpose3d", [(1, 2, 2, 3, 2), (2, 3, 2, 2, 2)], {"dilation": 2}),
    ("linear", [(2, 3, 5), (4, 5), (4,)], {}),
    ("linear", [(2, 3, 4, 5), (4, 5)], {}),
    ("linear", [(5,), (4, 5)], {}),
    ("linear", [(3, 5), (5,)], {}),
    ("matmul", [(2, 1, 3, 5), (4, 5, 2)], {}),
    ("matmul", [(5,), (2, 5, 3)], {}),
    ("matmul", [(3, 0), (0, 2)], {}),
    ("max_pool1d", [(2, 3, 9)], {"kernel_size": 2, "dilation": 2}),
    ("max_pool2d", [(2, 3, 8, 7)], {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
    ("max_pool2d", [(3, 8, 7)], {"kernel_size": (2, 3), "return_indices": True}),
    ("max_pool3d", [(2, 2, 4, 5, 4)], {"kernel_size": 2, "return_indices": True}),
    ("avg_pool1d", [(3, 9)], {"kernel_size": 3, "padding": 1, "count_include_pad": False}),
    ("avg_pool2d", [(2, 3, 7, 7)], {"kernel_size": 2, "padding": 1, "ceil_mode": True}),  # One window is dropped.
    ("avg_pool2d", [(2, 3, 7, 7)], {"kernel_size": 3, "padding": 1, "divisor_override": 2}),
    ("avg_pool3d", [(2, 2, 4, 5, 4)], {"kernel_size": 2, "stride": 1}),
    ("adaptive_max_pool1d", [(2, 3, 7)], {"output_size": 3, "return_indices": True}),
    ("adaptive_max_pool2d", [(2, 3, 7, 5)], {"output_size": (3, None)}),
    ("adaptive_max_pool3d", [(2, 4, 5, 4)], {"output_size": 2}),
    ("adaptive_avg_pool1d", [(3, 7)], {"output_size": 3}),
    ("adaptive_avg_pool2d", [(2, 3, 7, 5)], {"output_size": 1}),
    ("adaptive_avg_pool3d", [(2, 2, 4, 5, 4)], {"output_size": (2, 3, None)}),
    ("group_norm", [(2, 6, 4, 5)], {"num_groups": 3}),
    ("group_norm", [(2, 4, 2, 1, 2, 3)], {"num_groups": 2, "eps": 0.1}),
    ("layer_norm", [(2, 3, 4, 5)], {"normalized_shape": [4, 5]}),
    ("rms_norm", [(3, 4, 5)], {"normalized_shape": (5,)}),
    ("interpolate", [(2, 3, 4, 5)], {"scale_factor": 2}),
    ("interpolate", [(2, 3, 4, 6)], {"scale_factor": (0.5, 1.5), "mode": "bilinear"}),
    ("interpolate", [(2, 3, 7)], {"scale_factor": 1.3, "mode": "linear", "recompute_scale_factor": True}),
    ("interpolate", [(2, 3, 7, 5)], {"scale_factor": 1.5}),
    ("interpolate", [(2, 3, 7, 5)], {"scale_factor": (0.6, 1.7), "mode": "bicubic"}),
    ("interpolate", [(1, 2, 3, 4, 2)], {"size": (4, 3, 5), "mode": "trilinear", "align_corners": True}),
    *[("pad", [(2, 3, 4, 5)], {"pad": (2, 0, 1, 3), "mode": mode}) for mode in ("reflect", "replicate", "circular")],
    *[("pad", [(2, 3, 4, 5)], {"pad": (1, 2, 0, 1, 1, 0)[:n], "value": -2}) for n in (2, 4, 6)],
    ("pad", [(3, 4, 5)], {"pad": (2, 0, 1, 3), "mode": "reflect"}),
    ("grid_sample", [(2, 3, 4, 5), (2, 6, 3, 2)], {"mode": "bicubic", "padding_mode": "border", "align_corners": True}),
    ("grid_sample", [(1, 2, 3, 4, 2), (1, 2, 3, 2, 3)], {"padding_mode": "reflection", "align_corners": False}),
    ("softmax", [(2, 3, 4, 5)], {"dim": 1}),
    ("log_softmax", [(3, 5)], {"dim": -1}),
    ("leaky_relu", [(3, 5)], {"negative_slope": 0.2}),
    ("elu", [(3, 5)], {"alpha": 0.7}),
    ("gelu", [(3, 5)], {"approximate": "tanh"}),
    ("softplus", [(3, 5)], {"beta": 2, "threshold": 3}),
    *[
        (name, [(2, 3, 4, 5)], {})
        for name in ("relu", "relu6", "gelu", "silu", "mish", "hardswish", "hardsigmoid", "sigmoid", "tanh", "softplus")
    ],
]


def random(*shape):
    return (4 * torch.randn(shape, dtype=torch.float64)).requires_grad_()


def last(x):
    return x.detach().to(memory_format=torch.channels_last).requires_grad_() if x.ndim == 4 else x


def moving_strides(x):
    return [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


def both(name):
    return getattr(torch if name == "matmul" else F, name), getattr(N, name)


def assert_agree(name, tensors, options):
    theirs, ours = (function(*tensors, **options) for function in both(name))
    torch.testing.assert_close(ours, theirs)
    theirs, ours = (y[0] if isinstance(y, tuple) else y for y in (theirs, ours))
    assert moving_strides(ours) == moving_strides(theirs)
    dy = torch.randn_like(theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, tensors, dy), torch.autograd.grad(theirs, tensors, dy))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("name", "shapes", "options"), CASES)
def test_matches_pytorch(name, shapes, options):
    x, *others = (random(*shape) for shape in shapes)
    assert_agree(name, [x, *others], options)
    if x.ndim == 4 and not name.endswith("3d"):
        assert_agree(name, [last(x), *others], options)


def test_every_function_has_a_case_and_pytorchs_parameters():
    elsewhere = {"embedding", "batch_norm", "ctc_loss", "scaled_dot_product_attention"}
    assert {name for name, _, _ in CASES} | elsewhere == set(N.__all__)
    for name in N.__all__:
        theirs = both(name)[0]
        if inspect.isfunction(theirs) and "args" not in inspect.signature(theirs).parameters:
            ours = inspect.signature(getattr(N, name)).parameters.values()
            expected = inspect.signature(theirs).parameters.values()
            assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in expected]


@pytest.mark.parametrize(("channels", "groups", "size"), [(4, 1, 3), (4, 4, 3), (4, 1, 1), (1, 1, 3)])
def test_a_channels_last_weight_decides_the_order_and_its_gradient_has_its_strides(channels, groups, size):
    x, weight = random(2, channels, 5, 5), last(random(8, channels // groups, size, size))
    y = N.conv2d(x, weight, groups=groups)
    torch.testing.assert_close(y, F.conv2d(x, weight, groups=groups))
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert torch.autograd.grad(y.sum(), weight)[0].stride() == weight.stride()


@pytest.mark.parametrize("padding", [None, -2])
def test_embedding(padding):
    tokens, table = torch.tensor([[3, 0, 3], [4, 3, 1]]).T, random(5, 4)
    results = [library.embedding(tokens, table, padding) for library in (F, N)]
    assert type(results[1].grad_fn).__name__ == "NumdnnBackward"
    torch.testing.assert_close(*((y, torch.autograd.grad(y.sin().sum(), table)) for y in results))


def test_ctc_loss_and_its_layer():
    x, given = random(9, 3, 5), (torch.tensor([1, 1, 3, 4, 2, 2]), (9, 7, 2), (3, 1, 2))
    assert_agree(
        "ctc_loss",
        [x],
        dict(zip(("targets", "input_lengths", "target_lengths"), given, strict=True), zero_infinity=True),
    )
    layer = numdnn.torch.convert(torch.nn.CTCLoss(reduction="none"))
    torch.testing.assert_close(layer(x, *given), F.ctc_loss(x, *given, reduction="none"))
    assert "Numdnn" in layer(x, *given).grad_fn.name()


def test_a_transposed_input_gives_a_contiguous_result_in_one_dimension():
    assert_agree("conv1d", [random(2, 7, 4).detach().transpose(1, 2).requires_grad_(), random(3, 4, 2)], {})


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(5, 3), (2, 3, 4), (2, 3, 4, 2), (2, 3, 2, 2, 2)])
def test_batch_norm(shape, training):
    tensors, dy = (last(random(*shape)), random(3), random(3)), random(*shape)
    outcomes = []
    for library in (F, N):
        running = torch.tensor([[0.5, -1, 2], [1, 2, 3]], dtype=torch.float64)
        y = library.batch_norm(tensors[0], *running, *tensors[1:], training, 0.3, 1e-3)
        outcomes.append((y, y.stride(), running, torch.autograd.grad(y, tensors, dy)))
    torch.testing.assert_close(*outcomes)


@pytest.mark.parametrize("name", ["relu", "relu6", "leaky_relu", "silu"])
def test_in_place_activation(name):
    x = random(3, 5)
    work = x * 1
    assert getattr(N, name)(work, inplace=True) is work
    expected = getattr(F, name)(x)
    torch.testing.assert_close(work, expected)
    torch.testing.assert_close(torch.autograd.grad(work.sum(), x), torch.autograd.grad(expected.sum(), x))


@pytest.mark.parametrize("name", ["relu6", "leaky_relu"])
def test_a_result_may_be_overwritten_where_pytorchs_may(name):
    x = random(3, 5)
    ours, theirs = (torch.autograd.grad(getattr(library, name)(x).mul_(-2).sum(), x) for library in (N, F))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda *tensors: N.conv2d(*tensors, 2, 1, 1, 2), [(2, 2, 4, 3), (2, 1, 3, 2), (2,)]),
        (
            lambda x, weight, bias: N.conv2d(x, weight.to(memory_format=torch.channels_last), bias),
            [(2, 1, 3, 3), (2, 1, 2, 2), (2,)],
        ),
        (lambda *tensors: N.conv_transpose1d(*tensors, 2, 1, 1), [(2, 2, 3), (2, 3, 3), (3,)]),
        (N.linear, [(2, 2, 3), (4, 3), (4,)]),
    ],
)
def test_double_backward(function, shapes):
    tensors = [random(*shape) for shape in shapes]
    assert torch.autograd.gradcheck(function, tensors)
    assert torch.autograd.gradgradcheck(function, tensors)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("name", "shapes", "options"), CASES)
def test_second_derivatives_match_pytorchs(name, shapes, options):
    tensors, outcomes = [last(random(*shape)) for shape in shapes], []
    for function in both(name):
        y = function(*tensors, **options)
        first = torch.autograd.grad((y[0] if isinstance(y, tuple) else y).sin().sum(), tensors, create_graph=True)
        penalty = sum(gradient.square().sum() for gradient in first)
        outcomes.append((first, name == "hardsigmoid" or torch.autograd.grad(penalty, tensors, materialize_grads=True)))
    torch.testing.assert_close(*outcomes)


def ones(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def edges():
    """For each function, some values of each argument. Every combination is tried."""
    for n in (1, 2, 3):
        images = [
            ones(*shape, *[size] * n) for shape, size in [((1, 2), 3), ((2,), 1), ((0, 2), 3), ((1, 0), 3), ((1, 2), 0)]
        ]
        filters = [ones(2, 2, *[2] * n), ones(0, 2, *[1] * n), ones(2, 2, *[2] * n, dtype=torch.float64)]
        yield f"conv{n}d", images, filters, [None, ones(1)], [1, 0, True], [1, -1, "same", ((0, 1),) * n]
        yield f"conv_transpose{n}d", images, filters, [None], [1, (2,)], [0, 2, "same"], [0, 1]
        yield f"max_pool{n}d", images, [2, 4], [None, 0, []], [0, 1, 2], [1, 3], [True, 0]
        yield f"avg_pool{n}d", images, [2, (4,)], [None, 2.0], [0, 1, 2], [True, False], [True, None]
        for kind in ("max", "avg"):
            yield f"adaptive_{kind}_pool{n}d", images, [0, 2, 5, (2,), None, (None,) * n, -1]
        sides = [(), (1,), (0, 0) * n, (1, 2) * n, (3, 0) * n, (0, 4) * n, (-1, 0) * n]
        yield "pad", images, sides, ["constant", "reflect", "replicate", "circular", "zeros"], [None, 0, 1, 1e39]
        modes = ["nearest", "linear", "bilinear", "area"]
        yield "interpolate", images[:3], [None, 0, 2, (2,)], [None, 2, 0.4], modes, [None, False], [None, True]
    filters = ["nearest", "bilinear", "bicubic"], [None, True], [None], [False, True]
    yield "interpolate", [ones(1, 2, 1, 6), ones(1, 2, 6)], [None, 1, 4], [None, 1.1, 2.1, 2.5], *filters
    grids = [ones(1, 2, 2, 2), ones(1, 0, 2, 2), ones(1, 2, 2, 2).double(), ones(2, 2, 2, 2), ones(1, 1, 2, 2, 3)]
    modes = ["bilinear", "bicubic", "linear"], ["zeros", "wrap"], [None, True, 1]
    yield "grid_sample", [ones(1, 2, 3, 3), ones(1, 2, 0, 3), ones(1, 1, 2, 2, 2), ones(1, 2, 3)], grids, *modes
    labels, scores = torch.tensor([[1, 2], [2, 2]]), [ones(4, 2, 3), ones(4, 3), ones(4, 2, 3).bfloat16()]
    lengths = (
        [(4, 2), (5, 1), (4,), torch.tensor([4, 3]), torch.tensor(3)],
        [(2, 2), (3, 1), (2,), labels[0], labels[1, 1]],
    )
    targets = [labels, labels.int().flatten(), labels[0], labels.float()]
    yield "ctc_loss", scores, targets, *lengths, [0, 3], ["none", "mean", "sum"], [True]
    yield "avg_pool2d", [ones(1, 1, 3, 3)], [2], [2], [0], [True, False], [True], [3, 0, -1]
    rows = [ones(2, 2), ones(1, 2), ones(1, 2, 0), ones(2, 0), ones(2), ones(), ones(2, 2, dtype=torch.bfloat16)]
    vectors, eps = [None, ones(2).abs(), ones(2, dtype=torch.bfloat16).abs(), ones(1, 2).abs()], [0.1, 0, -0.001]
    yield "linear", rows, [ones(3, 2), ones(3, 0), ones(0, 2), ones(2), ones(2, 2).bfloat16()], vectors
    yield "matmul", rows, [*rows, ones(2, 2).long(), ones(3, 2, 1)]
    tokens = [torch.tensor(values) for values in (1, [[0, 1]], [2], [-1], [True], [0.0])]
    yield "embedding", [*tokens, tokens[1].int(), tokens[1][:0]], rows, [None, -2, 2], [None, 0.5]
    yield "batch_norm", rows, vectors[:3], vectors[:2], vectors, [None], [True, False], [0.1], eps[:2]
    yield "group_norm", rows, [1, 2, 0], vectors, vectors[:2], eps
    yield "layer_norm", rows, [2, (2,), (), (0,)], vectors, vectors[:2], eps[:2]
    yield "rms_norm", rows, [2, (2,), ()], vectors, [None, 0]
    yield "softmax", [*rows, ones(2).long()], [0, -1, 2, True], [3], [None, torch.float64, torch.int32]
    yield "leaky_relu", [*rows, ones(2).long()], [0, -1, float("inf"), None]
    yield "relu", [ones(2).long(), ones(2).to_sparse(), ones(2).cfloat()]


def outcome(function, arguments):
    try:
        return function(*(x.clone() if isinstance(x, torch.Tensor) else x for x in arguments))
    except Exception:
        return None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("edge", list(edges()), ids=lambda edge: edge[0])
def test_accepts_and_refuses_as_pytorch_does(edge):
    name, *choices = edge
    for arguments in itertools.product(*choices):
        theirs, ours = (outcome(function, arguments) for function in both(name))
        tolerances = {"rtol": 0.02, "atol": 0.02} if arguments[0].dtype is torch.bfloat16 else {}
        assert (ours is None) == (theirs is None), arguments
        torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerances, msg=repr(arguments))


def test_autograd_sees_what_is_saved():
    x, weight = random(1, 2, 4) * 1, random(3, 2, 2)
    packed = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t.shape) or t, lambda t: t):
        N.conv1d(x, weight)
    assert packed == [x.shape, weight.shape]
    y = N.conv1d(x, weight)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_backward_on_another_thread_has_the_forwards_options(monkeypatch):
    backends, make_plan = [], numdnn._runtime.calling.make_plan

    def spy(tasks, *arguments, **keywords):
        backends.extend(task.options.backend for task in tasks)
        return make_plan(tasks, *arguments, **keywords)

    numdnn._runtime.state.calls.clear()
    monkeypatch.setattr(numdnn._runtime.calling, "make_plan", spy)
    thread = threading.Thread(target=N.silu(random(3)).sum().backward)
    thread.start()
    thread.join()
    assert backends == ["reference", "reference"]


@pytest.mark.parametrize(("flag", "owner"), [("conv", torch.backends.cudnn), ("matmul", torch.backends.cuda.matmul)])
def test_tf32_flags(flag, owner):
    before = owner.allow_tf32
    try:
        for allowed in (True, False):
            owner.allow_tf32 = allowed
            assert allows_tf32(flag) is allowed
            if hasattr(torch.backends, "fp32_precision"):
                (owner.conv if flag == "conv" else owner).fp32_precision = "ieee" if allowed else "tf32"
                assert allows_tf32(flag) is not allowed
    finally:
        owner.allow_tf32 = before


@pytest.mark.parametrize(("name", "shapes", "options"), CASES)
def test_autocast_gives_pytorchs_dtypes(name, shapes, options):
    x, *others = (torch.randn(shape, requires_grad=True) for shape in shapes)
    with torch.autocast("cpu", torch.bfloat16):
        theirs, ours = (function(x.bfloat16(), *others, **options) for function in both(name))
    theirs, ours = (y[0] if isinstance(y, tuple) else y for y in (theirs, ours))
    assert ours.dtype == theirs.dtype
    assert (ours - theirs).norm() <= 2 * torch.finfo(torch.bfloat16).eps * theirs.norm()
    assert all(gradient.dtype == torch.float32 for gradient in torch.autograd.grad(ours.sum(), [x, *others]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: N.conv2d(x[0, 0], x), "must have 4 axes, or 3"),
        (lambda x: N.conv2d(x.numpy(), x), "conv2d: it was given a ndarray"),
        (lambda x: N.conv2d(x, x, stride=2, padding="same"), "needs stride 1"),
        (lambda x: N.conv2d(x, x, padding="full"), "padding='full'"),
        (lambda x: N.conv2d(x, x[:, :1]), "has 2 channels"),
        (lambda x: N.conv2d(x, x.double()), "weight is float64"),
        (lambda x: N.gelu(x, "fast"), "approximate='fast'"),
        (lambda x: N.batch_norm(x, None, None, training=True, eps=-1), "eps=-1 is not positive"),
        (lambda x: N.softmax(x, 1, dtype="half"), "dtype='half' is not a torch.dtype"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(numdnn.Error, match=message):
        call(torch.ones(2, 2, 3, 3))


def test_each_function_has_a_docstring_and_code_of_its_own():
    functions = [getattr(N, name) for name in N.__all__]
    assert all(function.__doc__ for function in functions)
    assert len({id(function.__code__) for function in functions}) == len(functions)  # Or they share a compile limit.
