"""Work follows the caller's stream, memory outlives queued kernels, and no op waits for the device.

A stream is held up by a kernel that spins. Each test first runs without it, since loading a kernel waits.
"""

import ctypes
import gc
import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import numdnn
from numdnn._arrays import lifetime

from .kits import GPU, ON_GPU, CuPy, Jax, Own, Torch, load, on

pytestmark = pytest.mark.gpu

COUNT = 1 << 16
DELAYS = (1, 2_000_000_000)  # In cycles: none, and then about a second.
IN_A_ROW = 9  # Calls behind one delay. JAX itself waits once a few dozen results are pending, whoever made them.

libraries = pytest.mark.parametrize("kit", ON_GPU, indirect=True)


@pytest.fixture(autouse=True)
def idle():
    gc.collect()  # Freeing a constant, or Numba's own memory, waits for the device.
    numdnn.synchronize(GPU)


def stream_of(handle):
    cuda = load("torch", GPU).cuda
    return cuda.ExternalStream(handle) if handle else cuda.default_stream()


def hold_up(handle, cycles):
    cuda = load("torch", GPU).cuda
    with cuda.stream(stream_of(handle)):
        cuda._sleep(cycles)


def fill(address, value, handle):
    bits = ctypes.c_uint32(int(np.float32(value).view(np.uint32)))
    arguments = ctypes.c_uint64(address), bits, ctypes.c_size_t(COUNT), ctypes.c_void_p(handle)
    assert ctypes.CDLL("libcuda.so.1").cuMemsetD32Async(*arguments) == 0


def late(kit, value, handle, cycles):
    """An array that gets its value only after a delay."""
    x = kit.make(np.full(COUNT, -1))
    if isinstance(kit, Jax):
        from jax.experimental.buffer_callback import buffer_callback

        def produce(context, out, _):
            hold_up(context.stream, cycles)
            fill(out.__cuda_array_interface__["data"][0], value, context.stream)

        return buffer_callback(produce, kit.lib.ShapeDtypeStruct(x.shape, x.dtype))(x)
    hold_up(handle, cycles)
    fill(kit.address(x), value, handle)
    return x


def overwrite_free_memory(kit):
    """New arrays, which take the place of those just dropped."""
    if isinstance(kit, Jax):
        return [kit.lib.numpy.full(COUNT, 77, "float32") for _ in range(4)]
    if isinstance(kit, Torch):
        return [kit.lib.full((COUNT,), 77.0, device=GPU) for _ in range(4)]
    if isinstance(kit, CuPy):
        return [kit.lib.zeros(COUNT, "float32") for _ in range(4)]
    return [numdnn.zeros(COUNT, device=GPU) for _ in range(4)]


@libraries
def test_a_kernel_follows_the_callers_stream(kit):
    with kit.side_stream() as handle:
        for cycles in DELAYS:
            x = late(kit, 2, handle, cycles)
            y = numdnn.activation(x, "relu")
            assert cycles == 1 or not stream_of(handle).query()
            assert (kit.read(y) == 2).all()
            del x  # While the stream is idle, since Numba may wait for the device when it frees.


@libraries
def test_an_input_may_be_dropped_while_its_kernel_is_queued(kit):
    with kit.side_stream() as handle:
        for cycles in DELAYS:
            x = late(kit, 2, handle, cycles)
            y = numdnn.activation(numdnn.activation(x, "relu"), "relu")
            del x
            overwrite_free_memory(kit)
            assert (kit.read(y) == 2).all()


@libraries
def test_a_view_waits_for_its_source(kit):
    with kit.side_stream() as handle:
        for cycles in DELAYS:
            y = numdnn.activation(numdnn.asarray(late(kit, 2, handle, cycles)), "relu")
            assert (y.to_numpy("cpu") == 2).all()


@pytest.mark.parametrize("kit", on(GPU, Torch, Jax, CuPy), indirect=True)
def test_a_source_is_kept_until_the_kernels_on_its_view_have_run(kit):
    with kit.side_stream():
        for cycles in DELAYS:
            view = numdnn.asarray(kit.make(np.full(COUNT, 2)))
            hold_up(0, cycles)
            y = numdnn.activation(view, "relu")
            del view
            assert cycles == 1 or lifetime._waiting
            overwrite_free_memory(kit)
            assert (y.to_numpy("cpu") == 2).all()
    numdnn.synchronize(GPU)
    assert not lifetime._waiting


@pytest.mark.parametrize("kit", on(GPU, Torch, Jax, CuPy), indirect=True)
def test_an_exported_array_is_ready_for_its_library_and_kept_for_it(kit):
    with kit.side_stream() as handle:
        for cycles in DELAYS:
            x = getattr(late(Own(GPU), 2, 0, cycles), f"to_{kit.module}")()
            hold_up(handle, cycles)
            y = x + x if isinstance(kit, Jax) else x.clone() if isinstance(kit, Torch) else x.copy()
            del x
            overwrite_free_memory(Own(GPU))
            assert (kit.read(y) == (4 if isinstance(kit, Jax) else 2)).all()


@libraries
def test_libraries_on_different_streams_mix(kit):
    other = (CuPy if isinstance(kit, Torch) else Torch)(GPU)
    with kit.side_stream() as handle, other.side_stream():
        for cycles in DELAYS:
            out = other.make(np.zeros(COUNT))
            x = late(kit, 2, handle, cycles)
            assert (other.read(numdnn.activation(x, "relu", out=out)) == 2).all()


def test_the_stream_that_an_interface_names():
    kit = Torch(GPU)
    with kit.side_stream() as handle:
        for cycles in DELAYS:
            x = late(kit, 2, handle, cycles)
            interface = x.__cuda_array_interface__ | {"version": 3, "stream": handle}
            producer = SimpleNamespace(__cuda_array_interface__=interface)
            hold_up(0, 2 * cycles)
            numdnn.transform(producer, scale=3.0, out=producer)
            assert (kit.read(x) == 6).all()


@pytest.mark.parametrize("kit", on(GPU, Torch, CuPy), indirect=True)
def test_two_streams_share_no_workspace(kit):
    def chain(x):
        for _ in range(8):
            x = numdnn.activation(x, "relu")
        return x

    inputs = {value: kit.make(np.full(64 * COUNT, value)) for value in (1, 2)}
    replay, results, streams = numdnn.capture(chain, inputs[1]), [], []
    replay(inputs[1])
    numdnn.synchronize(GPU)
    hold_up(0, DELAYS[1])
    for value, x in inputs.items():
        with kit.side_stream() as handle:
            streams.append(kit.lib.cuda.get_current_stream() if isinstance(kit, CuPy) else None)  # Keep it.
            stream_of(handle).wait_stream(stream_of(0))  # Both start at the same moment.
            results += [(value, replay(x)) for _ in range(4)]
    numdnn.synchronize(GPU)
    assert all((kit.read(y) == value).all() for value, y in results)


def every_op(x, weight, matrix, mean, variance):
    """Forwards and backwards. It yields the name of each after the call."""
    calls = {
        "conv": (x, weight),
        "conv_transpose": (x, weight),
        "linear": (x, matrix),
        "batch_norm": (x, mean, variance),
        "activation": (x, "relu"),
        "transform": (x,),
        **dict.fromkeys(("softmax", "log_softmax"), (x,)),
        **{f"{a}{b}_pool": (x, 2) for a, b in itertools.product(("", "adaptive_"), ("max", "avg"))},
    }
    for name, arguments in calls.items():
        y, saved = getattr(numdnn, name)(*arguments, save=True)
        yield name
        getattr(numdnn, f"{name}_backward")(y, saved)
        yield f"{name}_backward"
    numdnn.batch_norm(x, None, None, training=True)
    yield "batch_norm in training"


@pytest.mark.parametrize("held", ["its own stream", "another stream"])
@libraries
def test_no_op_waits_for_the_device(kit, held):
    bystander = load("torch", GPU).cuda.Stream()
    with kit.side_stream() as handle:
        arrays = [kit.make(np.ones(shape)) for shape in ((2, 8, 8, 8), (8, 8, 3, 3), (8, 8), 8, 8)]
        busy = handle if held == "its own stream" else bystander.cuda_stream
        for cycles in (1, 1, DELAYS[1]):
            idle_after = []
            for number, name in enumerate(itertools.chain([None], every_op(*arrays))):
                idle_after += [name] if name and stream_of(busy).query() else []
                if number % IN_A_ROW == 0:
                    numdnn.synchronize(GPU)
                    hold_up(busy, cycles)
        assert not idle_after, f"{idle_after[0]} waited"
        numdnn.synchronize(GPU)
