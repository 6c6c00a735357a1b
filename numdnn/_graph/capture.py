"""capture: record a function's numdnn calls once, and replay them as one plan."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from .._errors import ArgumentError, ArgumentTypeError
from .._ops.elementwise.problems import Transform
from .._runtime import registry, state
from .._runtime.calling import execute
from .._runtime.description import Description, Op, carried, relocate
from .._runtime.nesting import form_of, leaves_of, rebuild
from .._runtime.options import current
from ..backend import Problem, Tensor
from ..backend.planner import Scratch, scratch
from ..backend.tensor import MAX_ALIGNMENT, overlaps_itself
from .graph import Graph, Stage
from .passes import optimised
from .recording import Placeholder, Recorder


class Replay:
    """A captured function. Call it with arrays of the shapes and dtypes that it was captured with."""

    def __init__(self, recorder: Recorder, inputs: tuple[Any, ...], results: Any) -> None:
        self._input_form, self._result_form = form_of(inputs), form_of(results)
        count = len(list(leaves_of(inputs)))
        outputs = [None if leaf is None else recorder.locate(leaf).tensor for leaf in leaves_of(results)]
        if len(devices := {facts.device for facts in recorder.facts}) > 1:
            raise ArgumentError(f"capture: the function uses arrays on several devices: {sorted(devices)}")
        self._closed_over = tuple(recorder.arrays[count:])
        self._tasks = recorder.tasks
        names = tuple(str(facts.tensor.buffer) for facts in recorder.facts)
        describe = _replaying(recorder, outputs)
        form = self._result_form
        self._op = Op("replay", describe, names, lambda *leaves: rebuild(form, iter(leaves)), keeps_workspace=True)
        weakref.finalize(self, state.forget, describe).atexit = False  # Its plans hold their workspaces.

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        """Return fresh results, or fill `out`, which is nested as they are."""
        if form_of(inputs) != self._input_form:
            raise ArgumentError("replay: the inputs are not as many, or not nested, as those that were captured")
        if out is not None and form_of(out) != self._result_form:
            raise ArgumentError("replay: out is not as many arrays, or not nested, as the results are")
        outs = None if out is None else [*leaves_of(out)] or None
        return execute(self._op, (*leaves_of(inputs), *self._closed_over), (), outs)

    @property
    def _problems(self) -> list[Problem]:
        return [task.problem for task in self._tasks]


def _replaying(recorder: Recorder, outputs: list[Tensor | None]) -> Callable[..., None]:
    """The `describe` of a replay. An array laid out otherwise than when it was captured goes through a copy."""
    # `describe` lives as long as its plans, so it must not hold the recorder, which holds the captured inputs.
    tasks, limits, written, device = recorder.tasks, recorder.limits, recorder.written, recorder.facts[0].device
    recorded, reusable, shared = (
        [facts.tensor for facts in recorder.facts],
        recorder.finished_with(outputs),
        recorder.shared(),
    )

    def describe(call: Description, *tensors: Tensor | None) -> None:
        homes: dict[Hashable, Tensor] = {}
        copies = []
        for then, now in zip(recorded, tensors, strict=True):
            if now is None or (now.shape, now.dtype) != (then.shape, then.dtype):
                given = None if now is None else f"{now.dtype}{list(now.shape)}"
                raise ArgumentError(f"{then.buffer} is {given}, and was captured as {then.dtype}{list(then.shape)}")
            homes[then.buffer] = now if _fits(now, then) else _stand_in(call, now, then)
            if then.buffer in written:
                call.updates(now)
                copies += [] if _fits(now, then) else [(then, now)]
            if str(then.buffer).startswith("closed"):
                call.unchecked.add(then.buffer)
        for output, may_be in zip(outputs, reusable, strict=True):
            if output is None:
                call.no_result()
                continue
            result, buffer = call.result(output.shape, output.dtype, output.order, may_be), output.buffer
            whole = isinstance(buffer, Scratch) and not output.offset and output.nbytes == buffer.nbytes
            if whole and buffer not in homes and _fits(result, output):
                homes[buffer] = result
            else:
                copies.append((output, result))
        call.limits += [carried(limit, homes, len(call.tasks)) for limit in limits]
        for problem, options in tasks:
            call.run(relocate(problem, homes), options)
        for source, target in copies:
            call.run(replace(relocate(Transform(x=source, y=source), homes), y=target))
        if not any(limit.after for limit in call.limits):  # Such a check stands at a certain turn among the tasks.
            aliases = [{out, other} for out, others in call.written.items() for other in others]
            graph = Graph([Stage(call.tasks)], registry.device_named(device), shared + aliases)
            call.tasks = list(optimised(graph).stages[0].tasks)

    return describe


def _fits(now: Tensor, then: Tensor) -> bool:
    return now.strides == then.strides and now.alignment >= then.alignment


def _stand_in(call: Description, now: Tensor, then: Tensor) -> Tensor:
    """A scratch copy of `now` with the strides of `then`."""
    if overlaps_itself(then):
        raise ArgumentError(f"{then.buffer} was captured as a broadcast view, so its strides must be {then.strides}")
    low, high = then.span
    lead = -low + low % MAX_ALIGNMENT
    room = scratch(((lead + high) // then.itemsize,), then.dtype)
    copy = room.view(then.shape, then.strides, lead // then.itemsize)
    call.run(Transform(x=now, y=copy))
    return copy


def capture(function: Callable[..., Any], *inputs: Any) -> Replay:
    """Record the numdnn calls that `function(*inputs)` makes. Returns `replay(*inputs, out=None)`, which runs them.

    Capturing changes no data. A replay takes arrays of the captured shapes and dtypes. It returns
    fresh results, or fills `out`, and then allocates no buffers after its first run.

    function: it is called once, with placeholders that allow views and raise on anything that would
        need their values. Arrays that it closes over are read again at each replay.
    inputs: arrays, or nested tuples of them, as the results may be.
    """
    leaves = list(leaves_of(inputs))
    if not callable(function) or not leaves:
        raise ArgumentTypeError(f"capture needs a function and at least one input array, not {function!r}")
    recorder = Recorder()
    admitted = [recorder.admit(leaf, f"input {index}") for index, leaf in enumerate(leaves)]
    placeholders = (Placeholder(facts.tensor, facts.device, recorder) for facts in admitted)
    outer, current.recorder = current.recorder, recorder
    try:
        results = function(*rebuild(form_of(inputs), placeholders))
    finally:
        current.recorder = outer
    return Replay(recorder, inputs, results)
