"""Attention, which tracing has made one op each way."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ....backend import Tensor
from ....backend.problems.attention import Attention
from ..attending import BACKWARD, FORWARD
from ..site import Site, rule


def _call(inputs: tuple[Any, ...], causal: bool, scale: Any, dropout: float, unguarded: bool) -> tuple[Any, ...]:
    return "attention", inputs, causal, scale, None, dropout, None, unguarded


@rule(FORWARD)
def attention(site: Site, *arguments: Any) -> None:
    site.follow("matmul")
    site.call(*_call(arguments[:5], *arguments[5:-1]))
    for place, task in enumerate(site.tasks):
        if isinstance(task.problem, Attention) and (stats := site.wanted(1)):
            site.tasks[place] = task._replace(
                problem=replace(task.problem, stats=stats.reshape(*task.problem.scores[:4], 2))
            )


@rule(BACKWARD)
def attention_backward(site: Site, dy: Tensor, *arguments: Any) -> None:
    site.follow("matmul")
    q, k, v, mask = map(site.wanted, range(4))
    site.pull(*_call(arguments[:5], *arguments[7:-1]), dy=dy, saved=arguments[:7], q=q, k=k, v=v, mask=mask)
