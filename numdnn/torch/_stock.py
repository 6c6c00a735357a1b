"""PyTorch's own layers: the functional call that each one makes, and whether its code is still PyTorch's."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from . import _layers as layers
from . import _normalising, _pools, _sampling

_HOME = os.path.dirname(torch.__file__) + os.sep
_REPLACED = object()  # Stands for a function that was patched before numdnn came to look.


class Stock(NamedTuple):
    """One of PyTorch's classes. Those with no `translate` are never converted, but can be told to have no effects."""

    methods: tuple[tuple[str, Any], ...]  # Those that its `forward` calls, with PyTorch's function for each.
    functions: tuple[tuple[Any, str, Any], ...]  # Likewise for those of a module, such as `torch.nn.functional`.
    function: str = ""  # Its result is that of this functional call...
    arguments: Any = None  # ...whose arguments this gives for the module and its input, or else a reason to decline.
    translate: Any = None

    def theirs(self, *arguments: Any) -> Any:
        """PyTorch's result for what `arguments` gave."""
        if self.arguments is _conv and len(arguments) == 8:
            input, weight, bias, stride, sides, dilation, groups, mode = arguments
            arguments = F.pad(input, sides, mode), weight, bias, stride, 0, dilation, groups
        return getattr(F, self.function)(*arguments)

    def patch(self, module: nn.Module) -> str | None:
        """The name of a part of the layer's code that is not PyTorch's now."""
        for name, function in self.methods:
            if getattr(type(module), name, None) is not function or name in module.__dict__:
                return name
        for owner, name, function in self.functions:
            if getattr(owner, name) is not function:
                return name
        return None


def genuine(owner: Any, name: str) -> Any:
    """A class's or a module's function, if it is PyTorch's of that name. A wrapper can copy a name, but not code."""
    function = getattr(owner, name)
    if isinstance(function, BuiltinFunctionType):
        is_pytorchs = name in function.__name__
    else:
        code = getattr(function, "__code__", None)
        names = [f"{base.__name__}.{name}" for base in owner.__mro__] if isinstance(owner, type) else [name]
        is_named = getattr(function, "__qualname__" if isinstance(owner, type) else "__name__", None) in names
        is_pytorchs = code is not None and code.co_filename.startswith(_HOME) and is_named
    return function if is_pytorchs else _REPLACED


STOCK: dict[Any, Stock] = {}  # By `forward`, so that a subclass is covered exactly if it inherits that.
CLASSES: set[type] = set()
_PAD = genuine(F, "pad")


def _add(kind: type, function: str, arguments: Any = None, translate: Any = None, methods: str = "") -> None:
    places = (F, function), (torch, function), (torch, f"{function}_")
    functions = [(owner, name, genuine(owner, name)) for owner, name in places if hasattr(owner, name)]
    own = tuple([(name, genuine(kind, name)) for name in methods.split()])
    STOCK[genuine(kind, "forward")] = Stock(own, tuple(functions), function, arguments, translate)
    CLASSES.add(kind)


def _conv(m: Any, input: Tensor) -> Any:
    if m.padding_mode == "zeros":
        return input, m.weight, m.bias, m.stride, m.padding, m.dilation, m.groups
    if F.pad is not _PAD:
        return "pad has been replaced"
    return input, m.weight, m.bias, m.stride, m._reversed_padding_repeated_twice, m.dilation, m.groups, m.padding_mode


def _conv_transpose(spatial: int, m: Any, input: Tensor, output_size: Any = None) -> Any:
    if m.padding_mode != "zeros" or not isinstance(m.padding, tuple):
        return "its padding is not a tuple of zeros' widths"
    extra = m._output_padding(input, output_size, m.stride, m.padding, m.kernel_size, spatial, m.dilation)
    return input, m.weight, m.bias, m.stride, m.padding, extra, m.groups, m.dilation


def _padding(mode: str, m: Any, input: Tensor) -> Any:
    if mode == "circular":
        m._check_input_dim(input)
    return input, m.padding, mode, m.value if mode == "constant" else None


def _batch_norm(m: Any, input: Tensor) -> Any:
    training = m.training
    if m.momentum is None and training and m.track_running_stats:
        return "numdnn has no cumulative average, which momentum=None asks for"
    m._check_input_dim(input)
    mean, variance = (m.running_mean, m.running_var) if not training or m.track_running_stats else (None, None)
    training = bool(training) or (mean is None and variance is None)
    return input, mean, variance, m.weight, m.bias, training, m.momentum or 0.0, m.eps


def counter_of(module: Any, stock: Stock) -> Tensor | None:
    """The count of batches that a call of a layer advances."""
    counts = stock.arguments is _batch_norm and module.training and module.track_running_stats
    return module.num_batches_tracked if counts else None


def _instance_norm(m: Any, input: Tensor) -> Any:
    m._check_input_dim(input)
    if input.ndim == m._get_no_batch_dim() or input.shape[1] != m.num_features:
        return "its input has no batch, or other than num_features channels"
    own_statistics = m.training or not m.track_running_stats
    return input, m.running_mean, m.running_var, m.weight, m.bias, own_statistics, m.momentum or 0.0, m.eps


def _ctc_loss(m: Any, log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any) -> Any:
    return log_probs, targets, input_lengths, target_lengths, m.blank, m.reduction, m.zero_infinity


def _reading(names: str) -> Callable[..., Any]:
    """For a layer that passes on its input, and then these attributes."""
    attributes = names.split()
    return lambda m, input: (input, *[getattr(m, name) for name in attributes])


for _n in (1, 2, 3):
    for _class, _name, _arguments, _methods in (
        ("Conv", "conv", _conv, "_conv_forward"),
        ("ConvTranspose", "conv_transpose", partial(_conv_transpose, _n), ""),
        ("MaxPool", "max_pool", _reading("kernel_size stride padding dilation ceil_mode return_indices"), ""),
        (
            "AvgPool",
            "avg_pool",
            _reading("kernel_size stride padding ceil_mode count_include_pad" + " divisor_override" * (_n > 1)),
            "",
        ),
        ("AdaptiveMaxPool", "adaptive_max_pool", _reading("output_size return_indices"), ""),
        ("AdaptiveAvgPool", "adaptive_avg_pool", _reading("output_size"), ""),
    ):
        _translate = partial(
            getattr(_pools if "pool" in _name else layers, "conv_layer" if _name == "conv" else _name), _n
        )
        _add(getattr(nn, f"{_class}{_n}d"), f"{_name}{_n}d", _arguments, _translate, _methods)
    for _class, _mode in ("Reflection", "reflect"), ("Replication", "replicate"), ("Circular", "circular"):
        _add(getattr(nn, f"{_class}Pad{_n}d"), "pad", partial(_padding, _mode), layers.pad)
    for _class in "Constant", "Zero":
        _add(getattr(nn, f"{_class}Pad{_n}d"), "pad", partial(_padding, "constant"), layers.pad)
    _add(getattr(nn, f"BatchNorm{_n}d"), "batch_norm", _batch_norm, _normalising.batch_norm)
    _add(
        getattr(nn, f"InstanceNorm{_n}d"),
        "instance_norm",
        _instance_norm,
        _normalising.instance_norm,
        "_apply_instance_norm",
    )
_add(nn.Linear, "linear", _reading("weight bias"), layers.linear)
_add(nn.GroupNorm, "group_norm", _reading("num_groups weight bias eps"), _normalising.group_norm)
_add(nn.LayerNorm, "layer_norm", _reading("normalized_shape weight bias eps"), _normalising.layer_norm)
_add(nn.RMSNorm, "rms_norm", _reading("normalized_shape weight eps"), _normalising.rms_norm)
_add(nn.CTCLoss, "ctc_loss", _ctc_loss, _sampling.ctc_loss)
_add(nn.Softmax, "softmax", _reading("dim"), partial(layers.softmax, False))
_add(nn.LogSoftmax, "log_softmax", _reading("dim"), partial(layers.softmax, True))
_add(
    nn.Upsample,
    "interpolate",
    _reading("size scale_factor mode align_corners recompute_scale_factor"),
    _sampling.interpolate,
)

_ACTIVATIONS: dict[type, str] = {
    nn.ReLU: "relu", nn.ReLU6: "hardtanh", nn.LeakyReLU: "leaky_relu", nn.ELU: "elu", nn.GELU: "gelu", nn.SiLU: "silu",
    nn.Mish: "mish", nn.Sigmoid: "sigmoid", nn.Tanh: "tanh", nn.Hardswish: "hardswish", nn.Hardsigmoid: "hardsigmoid",
}  # fmt: skip
for _kind, _name in (_ACTIVATIONS | {nn.Identity: "", nn.Flatten: "", nn.Dropout: "dropout"}).items():
    _add(_kind, _name)


def activation_of(module: Any) -> Any:
    """The core's name for an activation module, or None."""
    kind = _ACTIVATIONS.get(type(module))
    if kind == "hardtanh":
        return "relu6" if (module.min_val, module.max_val) == (0, 6) else None
    if kind == "gelu":
        return {"none": "gelu", "tanh": "gelu_tanh"}.get(module.approximate)
    if kind in ("leaky_relu", "elu"):
        parameter = module.alpha if kind == "elu" else module.negative_slope
        return (kind, parameter) if parameter > 0 else None
    return kind
