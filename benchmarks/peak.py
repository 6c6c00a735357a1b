"""The peak rate of `mma.sync`, which is the limit of that tier. On Hopper it is well below cuBLAS's."""

from __future__ import annotations

import torch
from numba import cuda

from numdnn._bench.torch_timing import graph_seconds, torch_dtype
from numdnn._runtime.registry import device_named
from numdnn.backend import Planner, Tensor
from numdnn.language.cuda import (
    ACCUMULATOR,
    FRAGMENT,
    WARP,
    Array,
    address,
    launch,
    load,
    multiply_add,
    recast,
    registers,
    store,
    unroll,
    zeros,
)

SIDE, ROUNDS = 4, 2048  # A warp has a square of accumulators, and adds to each so many times.
THREADS, BLOCKS = 128, 2  # The latter for each multiprocessor.

Totals, Fragments = registers(ACCUMULATOR, SIDE, SIDE), registers(FRAGMENT, 2, SIDE)


@cuda.jit
def multiply(operands: Array, sums: Array) -> None:
    """Nothing but products of registers. Their values are random, since zeros would draw less power."""
    totals, fragments = zeros(Totals), zeros(Fragments)
    for k in unroll(2 * SIDE):
        fragments[k // SIDE, k % SIDE] = load(FRAGMENT, recast("int32", address(operands, k, cuda.threadIdx.x)))
    for _ in range(ROUNDS):
        for k in unroll(SIDE * SIDE):
            i, j = k // SIDE, k % SIDE
            totals[i, j] = multiply_add(operands.dtype, totals[i, j], fragments[0, i], fragments[1, j])
    for k in unroll(SIDE * SIDE):
        store(address(sums, k, cuda.grid(1)), totals[k // SIDE, k % SIDE])


def mma_flops_per_second(device: str, dtype: str) -> float:
    kind, blocks = torch_dtype(dtype), BLOCKS * torch.cuda.get_device_properties(device).multi_processor_count
    operands = torch.randn(2 * SIDE, THREADS, 16 // kind.itemsize, dtype=kind, device=device)
    arrays = operands, torch.empty(SIDE * SIDE, blocks * THREADS, ACCUMULATOR.lanes, device=device)
    planner = Planner(gpu := device_named(device), None, lambda *_: None)
    tensors = (
        Tensor(tuple(array.shape), array.stride(), str(array.dtype).removeprefix("torch."), buffer=number)
        for number, array in enumerate(arrays)
    )
    launch(planner, multiply, blocks, THREADS, *tensors)
    steps, addresses = planner.finish(range(len(arrays))).steps, [array.data_ptr() for array in arrays]
    seconds = graph_seconds([lambda: gpu.run(steps, addresses, torch.cuda.current_stream().cuda_stream)] * 4)
    each = 2 * 16 * 16 * 32 // kind.itemsize  # A fragment is 32 bytes deep.
    return blocks * THREADS // WARP * ROUNDS * SIDE * SIDE * each / seconds
