"""Attention's kernels: emulated, and assembled. A GPU runs the whole table, and `--cases` emulates it."""

from dataclasses import replace

import numpy as np
import pytest

import numdnn
from numdnn import testing
from numdnn._runtime.choosing import Task, make_plan
from numdnn._runtime.options import Options
from numdnn.backend.planner import scratch
from numdnn.backend.problems.attention import Attention, AttentionBackward
from numdnn_cuda.offline import OfflineGpu

from ..ops.test_attention import ANSWERS, memory_of
from .checks import assert_no_local_memory
from .emulator import EmulatedGpu
from .test_assembly import Inspector


class Counter(OfflineGpu):
    """Compiles nothing."""

    def __init__(self, architecture):
        super().__init__(architecture)
        self.kernels = set()

    def recipes(self, kernel, signature):
        return []

    def bind(self, kernel, signature, blocks, arguments):
        assert kernel.shared_bytes <= self.target.shared_bytes
        self.kernels.add((kernel, signature))


def planned(device, dtype, length, size, masked=False, forward_only=False, algorithm=None, **fields):
    q, k, v, y, dy, dq, dk, dv = (scratch((1, 2, 4, length, size), dtype) for _ in range(8))
    mask = scratch((1, 1, 4, length, length), dtype) if masked else None
    stats = scratch((1, 2, 4, length, 2), "float64" if dtype == "float64" else "float32")
    fields |= {"q": q, "k": k, "v": v, "mask": mask, "y": y, "stats": stats, "scale": 0.1}
    problems = [Attention(**fields), AttentionBackward(**fields, dy=dy, dq=dq, dk=dk, dv=dv, dmask=mask)]
    make_plan([Task(problem, Options(algorithm=algorithm)) for problem in problems[: 2 - forward_only]], device, [])
    return device.kernels


def emulated(tier):
    """With multiprocessors enough that a step of decoding is split."""
    device = EmulatedGpu(80 if tier.startswith("mma") else 75)
    device.multiprocessors = 8
    return device


def emulate(as_cuda, pattern, tier, **changes):
    as_cuda(emulated(tier))
    cases = testing.cases(f"attention/{pattern}")
    assert cases
    for case in cases:
        testing.verify(replace(case, **changes), "cuda", backend="cuda", candidates=f"attention/{tier}")


def test_the_mma_tier_in_a_band_with_every_option(as_cuda):
    emulate(as_cuda, "*bfloat16*values=spoilt-[qkvd]*", "mma")


def test_the_portable_tier_in_a_step_of_decoding(as_cuda):
    emulate(as_cuda, "2x6x1x20,*", "portable", gradients=False)


def test_a_whole_head_with_its_masks_gradient(as_cuda):
    emulate(as_cuda, "3x2x2x20x24,*", "mma/whole")


def test_rows(as_cuda):
    emulate(as_cuda, "1x2x20x12,*", "rows")


@pytest.mark.parametrize("tier", ["mma", "portable", "rows"])
@pytest.mark.parametrize("case", testing.cases("attention/*"), ids=lambda case: case.name)
def test_the_whole_table(case, tier, as_cuda, thorough):
    as_cuda(emulated(tier))
    outcomes = testing.run(case, "cuda", backend="cuda", candidates=f"attention/{tier}")
    assert [str(outcome) for outcome in outcomes if outcome.status != "passed"] == []


@pytest.mark.parametrize("check", ANSWERS)
def test_known_answer(check, as_cuda, thorough):
    as_cuda(EmulatedGpu(80))
    check("cuda")


def test_it_assembles_without_local_memory():
    assert_no_local_memory(planned(Inspector("sm_86"), "bfloat16", 1024, 64, forward_only=True))


@pytest.mark.parametrize("layer", [(1024, 64), (512, 64, True), (49, 32, True)], ids=str)
def test_its_gradients_in_halves_assemble_without_local_memory(layer, thorough):
    assert_no_local_memory(planned(Inspector("sm_80"), "bfloat16", *layer))


def test_a_new_length_compiles_nothing():
    kernels = [planned(Counter("sm_80"), "bfloat16", length, 64, right=0) for length in (65, 197, 1024, 40960)]
    assert all(some == kernels[0] for some in kernels)


@pytest.mark.parametrize("size", [8, 40, 96, 128, 160])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_every_head_fits_the_least_shared_memory(dtype, size):
    assert planned(Counter("sm_86"), dtype, 300, size, masked=True, algorithm="attention/mma", right=0, dropout=0.1)


def test_memory_grows_linearly():
    short, long = (memory_of(length, Counter("sm_80"), "float16") for length in (4096, 40960))
    assert short > 4096 * 2 * 64 * 2 and long < 11 * short


@pytest.mark.gpu
def test_a_gpu_gives_memory_in_proportion_to_the_length(gpu, monkeypatch):
    sizes, allocate = [], gpu.allocate
    monkeypatch.setattr(gpu, "allocate", lambda nbytes, stream: sizes.append(nbytes) or allocate(nbytes, stream))

    def step(length):
        """With equal scores, a causal result is a running mean."""
        sizes.clear()
        values = np.broadcast_to((np.arange(length) % 2)[:, None], (2, length, 64))
        q, v = (numdnn.asarray(np.ascontiguousarray(x, "float16"), "cuda") for x in (0 * values, values))
        y, saved = numdnn.attention(q, q, v, causal=True, save=True)
        dv = numdnn.attention_backward(v, saved).v
        counts = np.arange(1, length + 1)[:, None]
        np.testing.assert_allclose(y.to_numpy("cpu"), values.cumsum(1) / counts, rtol=2e-3)
        np.testing.assert_allclose(dv.to_numpy("cpu"), (values / counts)[:, ::-1].cumsum(1)[:, ::-1], rtol=1e-2)
        print(f"{length} tokens take {sum(sizes)} bytes")
        return sum(sizes)

    short, long = step(4096), step(40960)
    assert short >= 6 * 2 * 4096 * 64 * 2 and long < 11 * short
