"""The interface of `onnx.backend`, through which ONNX's own tests and tools run a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnx.backend.base import BackendRep, namedtupledict

from .._errors import ArgumentError, Error
from .._runtime.registry import device_name, device_named
from ._model import Model, load

__all__ = ["prepare", "run_model", "supports_device"]


class _Prepared(BackendRep):
    def __init__(self, model: Model) -> None:
        self._model = model
        self._results = namedtupledict("Outputs", [output.name for output in model.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        if not isinstance(inputs, Mapping):
            names = [argument.name for argument in self._model.get_inputs()]
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(arrays) != len(names):
                raise ArgumentError(f"inputs has {len(arrays)} arrays, and the model takes {len(names)}: {names}")
            inputs = dict(zip(names, arrays, strict=True))
        return self._results(*self._model.run(None, inputs))


def prepare(model: Any, device: str = "CPU", **kwargs: Any) -> BackendRep:
    """An object whose `run(inputs)` gives a tuple of the outputs. `inputs` is a list of arrays, or a dictionary.

    model: as in `load`.
    device: "CPU", "CUDA" or "CUDA:1".
    """
    return _Prepared(load(model, device.lower()))


def run_model(model: Any, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    """`prepare(model, device).run(inputs)`."""
    return prepare(model, device).run(inputs) or ()


def supports_device(device: str) -> bool:
    """Whether this machine has such a device."""
    try:
        device_named(device_name(device.lower()))
    except Error:
        return False
    return True
