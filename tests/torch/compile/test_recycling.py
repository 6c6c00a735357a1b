"""Host memory that the compile backend uses again: never while a tensor has it, and never without bound."""

import gc
import random
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import numdnn
from numdnn.torch._compile import recycling
from numdnn.torch._compile.recycling import HUGE_PAGE, Recycler, recycler


def _take(pool, pages, brief=False):
    return pool.allocator(pages * HUGE_PAGE, "uint8", pytest.fail, brief)()


def test_a_chunk_comes_back_only_when_its_last_view_dies():
    pool = Recycler()
    tensor, address = _take(pool, 1)
    view, tensor = tensor[5:].detach().untyped_storage(), None
    other = _take(pool, 1)
    del view
    assert other[1] != address == _take(pool, 1)[1]


def test_only_a_brief_use_takes_a_far_larger_chunk():
    pool = Recycler()
    address = _take(pool, 8)[1]
    assert _take(pool, 1, brief=True)[1] == address != _take(pool, 1)[1]


def test_growing_sizes_leave_at_most_twice_the_peak():
    pool, draw, peak = Recycler(), random.Random(0), 0
    for most in range(2, 60):
        held = [_take(pool, draw.randint(1, most))[0] for _ in range(3)]
        peak = max(peak, 2 * sum(map(len, held)))  # A chunk may be twice its tensor.
        assert pool.nbytes <= 2 * peak
        del held


def test_only_spare_chunks_are_offered_to_the_system_and_then_the_thread_ends(monkeypatch):
    offered, pool, may_look = [], Recycler(), threading.Event()
    monkeypatch.setattr(recycling, "time", SimpleNamespace(sleep=lambda seconds: may_look.wait()))
    kept, dropped = _take(pool, 11), _take(pool, 13)
    monkeypatch.setattr(recycling, "_advise", lambda chunk, advice: offered.append(len(chunk) // HUGE_PAGE))
    watcher = pool._watcher
    del dropped
    assert 13 not in offered
    may_look.set()
    watcher.join()
    assert 13 in offered and 11 not in offered
    del kept
    assert 11 in offered


def test_a_lack_of_memory_is_left_to_pytorch():
    pool = Recycler()
    _take(pool, 1)
    assert pool.allocator(1 << 60, "uint8", lambda: "refused")() == "refused" and not pool.nbytes


def test_kept_gradients_survive_later_steps_and_a_reset_frees_the_rest():
    torch.compiler.reset()
    model, kept = nn.Linear(1024, 512, bias=False), []
    with numdnn.options(backend="reference"):
        step = torch.compile(model, backend="numdnn")
        for value in (1.0, 2.0, 3.0):
            model.zero_grad()
            step(torch.full((1, 1024), value)).sum().backward()
            kept.append(model.weight.grad)
    pool = weakref.ref(recycler())
    assert pool().nbytes >= 3 * HUGE_PAGE
    del step
    torch.compiler.reset()
    gc.collect()
    assert pool() is None and [gradient.unique().item() for gradient in kept] == [1, 2, 3]
