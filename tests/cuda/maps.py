"""Maps and Reduces in the layouts that networks give, and a check of them on any GPU against the reference."""

import numpy as np

from numdnn._arrays.host import raw_view
from numdnn._numbers import FORMATS, decode, encode
from numdnn._runtime import reference
from numdnn._runtime.choosing import Task, make_plan
from numdnn._runtime.options import Options
from numdnn.backend import Activation, Planner, Tensor, Tensors, expr
from numdnn.backend.problems.elementwise import Map, MapEach, Reduce

LAST, GUARD = (0, 2, 3, 1), 64
A, B, C = (expr.operand(place, "float32") for place in range(3))


def array(shape, dtype="bfloat16", order=None):
    return Planner.scratch(shape, dtype, order)


def over(shape, axes, dtype="float32"):
    """An operand or a sum that differs only along these axes."""
    return array([size if axis in axes else 1 for axis, size in enumerate(shape)], dtype)


def problem(term, inputs, results):
    shape = np.broadcast_shapes(*(tensor.shape for tensor in (*inputs, *results)))
    kind = Map if all(result.shape == shape for result in results) else Reduce
    return kind(expr=term, inputs=Tensors(t.broadcast(shape) for t in inputs), results=Tensors(results))


def scaled(shape, order, axes):
    """A norm in inference, or an excitation."""
    term = expr.activated(Activation("relu"), A * B + C)
    return problem(term, [array(shape, order=order), over(shape, axes), over(shape, axes)], [array(shape, order=order)])


def summed(shape, order, axes, dtype="bfloat16"):
    return problem(A, [array(shape, dtype, order)], [over(shape, axes)])


def excited(shape, order):
    """The gradients of a product with a gate: one of the full shape, and a sum."""
    dy, x, dx = (array(shape, order=order) for _ in range(3))
    gate, total = (over(shape, (0, 1), "bfloat16") for _ in range(2))
    return problem(expr.together(A * C, A * B), [dy, x, gate], [dx, total])


def dropout(shape, order=None):
    keeps = expr.uniform(expr.operand(1, "int64")) < 0.75
    term = expr.together(expr.where(keeps, A * 2.0, 0.0), keeps)
    results = [array(shape, order=order), array(shape, "bool", order)]
    return problem(term, [array(shape, order=order), array((), "int64")], results)


def joined(shape):
    """From one slice of a concatenation to another, with an operand that is not aligned."""
    wide = (shape[0], shape[1] + 16, *shape[2:])
    x, y = (array(wide, order=LAST).slice(1, start, shape[1]) for start in (8, 16))
    return problem(A + B, [x, array(wide, "float32", LAST).slice(1, 3, shape[1])], [y])


def turned(shape):
    results = [array(shape, "float32", LAST), array(shape, "float32")]
    return problem(expr.together(A + B, A - C), [array(shape, order=order) for order in (LAST, None, LAST)], results)


def counted(length):
    is_large = A > 1.0
    term = expr.together(expr.cast(is_large, "int64") * expr.INDEX, is_large)
    return problem(term, [array((length,), "float32")], [array((1,), "int64"), array((1,), "bool")])


def casts(lengths):
    """Every third is not aligned."""
    inputs = (array((n + 1,), "float32").slice(0, int(place % 3 == 2), n) for place, n in enumerate(lengths))
    return MapEach(expr=A, inputs=Tensors(inputs), results=Tensors(array((n,)) for n in lengths))


def counters(count):
    tensors = Tensors(array((1,), "int64") for _ in range(count))
    return MapEach(expr=expr.operand(0, "int64") + 1, inputs=tensors, results=tensors)


def run(device, problem, values, algorithm=None):
    """The results, from the inputs' values by name. Nothing else of any buffer may change."""
    tensors = problem.tensors
    hosts = {t.buffer: np.full(t.buffer.nbytes + GUARD, 0x55, np.uint8) for t in tensors.values()}

    def view(name):
        return raw_view(tensors[name], hosts[tensors[name].buffer].ctypes.data + tensors[name].offset)

    def read(name):
        return (decode(view(name), dtype) if (dtype := tensors[name].dtype) in FORMATS else view(name)).copy()

    for name, value in values.items():
        view(name)[...] = encode(value, tensors[name].dtype)
    values = {name: read(name) for name in values}
    numbers = {buffer: number for number, buffer in enumerate(hosts)}
    named = {
        name: Tensor(t.shape, t.strides, t.dtype, t.alignment, False, numbers[t.buffer], t.offset)
        for name, t in tensors.items()
    }
    plan = make_plan(
        [Task(problem.with_tensors(named), Options(backend=device.name.partition(":")[0], algorithm=algorithm))],
        device,
        range(len(hosts)),
    )
    memories = [device.allocate(size, 0) for size in (*(host.size for host in hosts.values()), plan.workspace + 1)]
    for memory, host in zip(memories, hosts.values(), strict=False):
        device.copy(memory.address, host.ctypes.data, host.size, 0)
    device.run(plan.steps, [memory.address for memory in memories], 0)
    names = [name for name in tensors if problem.writes(name)]
    before, held = {buffer: host.copy() for buffer, host in hosts.items()}, {name: view(name).copy() for name in names}
    for memory, host in zip(memories, hosts.values(), strict=False):
        device.copy(host.ctypes.data, memory.address, host.size, 0)
    results = {name: read(name) for name in names}
    for name in names:
        view(name)[...] = held[name]
    assert all(np.array_equal(hosts[buffer], before[buffer]) for buffer in hosts)
    return values, results


def check(device, problem):
    """The values are small multiples of a half, so that every sum and product is exact in float32."""
    random, tensors = np.random.default_rng(0), problem.tensors
    inputs = {name: t for name, t in tensors.items() if name.startswith("inputs")}
    drawn = {name: random.integers(-4, 5, t.shape) * (0.5 if t.dtype in FORMATS else 1) for name, t in inputs.items()}
    values, results = run(device, problem, drawn)
    for name, exact in reference.solve(problem, values).items():
        dtype = tensors[name].dtype
        np.testing.assert_array_equal(results[name], decode(encode(exact, dtype), dtype), name)
