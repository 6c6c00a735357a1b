"""Model: a loaded file, and its plans."""

from __future__ import annotations

import itertools
import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from .._arrays.adapters import LIBRARIES
from .._arrays.array import Own
from .._errors import ArgumentError, ArgumentTypeError, Error, OutOfMemoryError
from .._runtime import state
from .._runtime.options import current
from .._runtime.registry import device_name, device_named
from .._runtime.transfer import device_of, moved, view
from ..backend import Tensor
from ._files import dtype_named, parse
from ._planning import Program
from ._reading import Argument, Source, read

MOST_PLANS = 64  # Of one model. The one that was used longest ago makes room.

_NOTHING = np.empty(0, np.uint8)  # Stands for the inputs of a model that has none.


class Model:
    """What `load` returns. Its methods are those of ONNX Runtime's session, and threads may share it."""

    __module__ = "numdnn.onnx"

    def __init__(self, source: Source, device: str | None) -> None:
        self._source, self._device = source, device
        self._inputs = {argument.name: argument for argument in source.inputs}
        self._required = [name for name in self._inputs if name not in source.body.constants]
        self._programs: dict[Hashable, Program] = {}
        self._runs = itertools.count()
        self._latest: Program | None = None
        self._peeked: frozenset[str] = frozenset()  # The inputs whose values choose the plan.

    def get_inputs(self) -> list[Argument]:
        """The inputs that `run` needs."""
        return [self._inputs[name] for name in self._required]

    def get_outputs(self) -> list[Argument]:
        """The outputs, in the order in which `run` gives them."""
        return list(self._source.outputs)

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """A list of new arrays, of the first input's library and on its device. The first run of each shape plans.

        output_names: the outputs to compute, or None for all.
        input_feed: an array of any library for each input, by name.
        """
        program, arrays, addresses, home = self._prepared(output_names, input_feed)
        if (latest := self._latest) is not program:
            self._latest = program
            if latest is not None:
                latest.launcher.release()  # So that the model keeps one workspace, and not one for each shape.
        results = program.run(arrays, addresses)
        return results if home is None else [_like(home, result) for result in results]

    def _prepared(self, output_names: Any, feed: Any) -> tuple[Program, list[Any], list[int], Any]:
        """The plan, its arguments, and the first input if that had to be copied to the model's device."""
        outputs, names = self._outputs(output_names), self._names(feed)
        given = [np.asarray(x) if isinstance(x := feed[name], np.generic) else x for name in names] or [_NOTHING]
        names = names or [""]
        placed = given if self._device is None else [*map(self._placed, names, given)]
        addresses, signatures, arrays = map(list, zip(*(LIBRARIES[type(x)].borrow(x) for x in placed), strict=True))
        layouts = (outputs, current.options, *names, *signatures)
        if (program := self._programs.get(self._key(layouts, names, given))) is None:
            with state.lock:
                program = self._programs.get(self._key(layouts, names, given)) or self._plan(names, arrays, outputs)
                self._keep(self._key(layouts, names, given), program)
        program.used = next(self._runs)
        return program, arrays, addresses, None if placed[0] is given[0] else given[0]

    def _key(self, layouts: tuple[Any, ...], names: list[str], given: list[Any]) -> Hashable:
        peeked = self._peeked
        pairs = [(name, x) for name, x in zip(names, given, strict=True) if name in peeked] if peeked else ()
        return layouts, *((name, view(x, name).to_numpy("cpu").tobytes()) for name, x in pairs)

    def _plan(self, names: list[str], arrays: list[Any], outputs: tuple[str, ...]) -> Program:
        facts = [LIBRARIES[type(x)].inspect(x, f"the input {name!r}") for name, x in zip(names, arrays, strict=True)]
        for name, (tensor, device, _) in zip(filter(None, names), facts, strict=False):
            _check(self._inputs[name], tensor)
            if device != facts[0].device:
                raise ArgumentError(f"the input {name!r} is on {device}, and {names[0]!r} is on {facts[0].device}")
        try:
            program = Program(self._source.body, names, arrays, outputs)
        except MemoryError as error:
            raise OutOfMemoryError(str(error) or "the host is out of memory") from None
        self._peeked |= program.peeked
        return program

    def _keep(self, key: Hashable, program: Program) -> None:
        if not program.launcher.awaits_tuning:
            program.used, self._programs[key] = next(self._runs), program
        if len(self._programs) > MOST_PLANS:
            del self._programs[min(self._programs, key=lambda key: self._programs[key].used)]

    def _placed(self, name: str, x: Any) -> Any:
        if self._device == ("cpu" if type(x) is np.ndarray else device_of(x, f"the input {name!r}")):
            return x
        return moved(view(x, f"the input {name!r}"), self._device)

    def _outputs(self, names: Any) -> tuple[str, ...]:
        outputs = self._source.body.outputs
        if names is not None and not isinstance(names, list | tuple):
            raise ArgumentTypeError(f"output_names must be a list of names or None, not {type(names).__name__}")
        for name in (name for name in names or () if name not in outputs):
            raise ArgumentError(f"the model has no output {name!r}; its outputs are {list(outputs)}")
        return tuple(names or outputs)

    def _names(self, feed: Any) -> list[str]:
        if not isinstance(feed, Mapping):
            raise ArgumentTypeError(f"input_feed must be a dictionary of arrays by name, not {type(feed).__name__}")
        for name in (name for name in feed if name not in self._inputs):
            raise ArgumentError(f"the model has no input {name!r}; its inputs are {self._required}")
        if missing := [name for name in self._required if name not in feed]:
            raise ArgumentError(f"the model also needs the input{'s' * bool(missing[1:])} {str(missing)[1:-1]}")
        return [name for name in self._inputs if name in feed]


def _check(argument: Argument, x: Tensor) -> None:
    dtype = dtype_named(argument.type)
    if dtype not in (x.dtype, "undefined"):
        raise ArgumentTypeError(f"the input {argument.name!r} is {x.dtype}, and must be {dtype}")
    if (shape := argument.shape) is not None:
        fits = all(size == own or not isinstance(size, int) for size, own in zip(shape, x.shape, strict=False))
        if not fits or len(shape) != x.ndim:
            raise ArgumentError(f"the input {argument.name!r} has shape {list(x.shape)}, and must have {shape}")


def _like(home: Any, result: Any) -> Any:
    """A copy in the library and on the device of `home`."""
    library, copy = LIBRARIES[type(home)], moved(result, device_of(home, "the first input"), row_major=True)
    return copy if isinstance(library, Own) else library.view_of(copy)


def load(model: Any, device: Any = None) -> Model:
    """Read an ONNX model. One UnsupportedError names all that it uses and numdnn lacks.

    model: a path, the bytes of a file, or an `onnx.ModelProto`. Weights in other files need the path.
    device: "cpu", "cuda" or "cuda:1", to which inputs are copied. By default it runs where its inputs are.
    """
    place = None if device is None else device_named(device_name(device)).name
    try:
        return Model(read(*parse(model)), place)
    except Error as error:
        subject = os.fspath(model) if isinstance(model, str | os.PathLike) else "the model"
        raise type(error)(f"cannot load {subject}: {error}") from None
