"""Definitions of the recurrent time loop and its gradient. A step works on lists of `(N, H)` arrays."""

from __future__ import annotations

import numpy as np

from ..._numbers import Values
from .problems import GATES, REMEMBERED, ClearPadding, Recur, RecurBackward

Arrays = list[np.ndarray]


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def step(cell: str, h: np.ndarray, c: np.ndarray, *sums: np.ndarray) -> Arrays:
    """From the state, the gates of `u` and those of `v`, to the new `h` and `c` and the parts of `memory`."""
    u, v = sums[: GATES[cell]], sums[GATES[cell] :]
    if cell == "lstm":
        i, f, o = (_sigmoid(u[gate] + v[gate]) for gate in (0, 1, 3))
        g = np.tanh(u[2] + v[2])
        c = f * c + i * g
        return [o * np.tanh(c), c, i, f, g, o, c]
    if cell == "gru":
        r, z = (_sigmoid(u[gate] + v[gate]) for gate in (0, 1))
        n = np.tanh(u[2] + r * v[2])
        return [(1 - z) * n + z * h, c, r, z, n, v[2]]
    h = np.tanh(u[0] + v[0]) if cell == "tanh" else np.maximum(u[0] + v[0], 0)
    return [h, c, h]


def step_backward(
    cell: str, dh: np.ndarray, dc: np.ndarray, h: np.ndarray, c: np.ndarray, *memory: np.ndarray
) -> Arrays:
    """The gradients of the earlier `h` (but for its path through `v`) and `c`, and of the gates of `u` and `v`."""
    if cell == "lstm":
        i, f, g, o, squashed = *memory[:4], np.tanh(memory[4])
        dc = dc + dh * o * (1 - squashed**2)
        du = [dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g**2), dh * squashed * o * (1 - o)]
        return [np.zeros_like(dh), dc * f, *du, *du]
    if cell == "gru":
        r, z, n, candidate = memory
        dn = dh * (1 - z) * (1 - n**2)
        dr, dz = dn * candidate * r * (1 - r), dh * (h - n) * z * (1 - z)
        return [dh * z, dc, dr, dz, dn, dr, dz, dn * r]
    dsum = dh * (1 - memory[0] ** 2) if cell == "tanh" else np.where(memory[0] <= 0, 0, dh)
    return [np.zeros_like(dh), dc, dsum, dsum]


def taken(shape: tuple[int, ...], values: Values) -> np.ndarray:
    """`(T, N, 1)`: whether a sequence takes a step."""
    steps, batch, _ = shape
    return (np.arange(steps)[:, None] < values.get("lengths", np.full(batch, steps)))[..., None]


def order(steps: int, reverse: bool) -> range:
    return range(steps)[:: -1 if reverse else 1]


def hidden_of(problem: Recur | RecurBackward) -> int:
    return (problem.projection or problem.weight).shape[1]


def states(problem: Recur | RecurBackward, shape: tuple[int, ...], values: Values, names: str) -> Arrays:
    """Something of `h` and the same of `c`, or zeros."""
    sizes = zip(names.split(), (shape[2], hidden_of(problem)), strict=True)
    return [values.get(name, np.zeros((shape[1], size))) for name, size in sizes]


def recur(problem: Recur, values: Values) -> Values:
    shape, gates = problem.y.shape, GATES[problem.cell]
    active, (h, c) = taken(shape, values), states(problem, shape, values, "h0 c0")
    y, previous, unprojected = np.zeros(shape), np.zeros(shape), np.zeros((shape[0], *c.shape))
    memory = np.tile(unprojected, REMEMBERED[problem.cell])
    for t in order(shape[0], problem.reverse):
        u, v = values["inputs"][t], h @ values["weight"].T + values.get("bias", 0.0)
        unprojected[t], new_c, *kept = step(problem.cell, h, c, *np.split(u, gates, 1), *np.split(v, gates, 1))
        y[t] = unprojected[t] @ values["projection"].T if problem.projection else unprojected[t]
        previous[t], memory[t] = h, np.hstack(kept)
        h, c = np.where(active[t], y[t], h), np.where(active[t], new_c, c)
    sequences = {"y": y, "previous": previous, "memory": memory, "unprojected": unprojected}
    return {"h": h, "c": c} | {name: np.where(active, array, 0) for name, array in sequences.items()}


def _through(values: np.ndarray, matrix: np.ndarray | None) -> np.ndarray:
    return values if matrix is None else values @ matrix


def starting_points(problem: RecurBackward, values: Values) -> list[Arrays]:
    """For each step, the `h` and `c` before it, and the parts of its `memory`."""
    shape = problem.previous.shape
    active, c, points = taken(shape, values), states(problem, shape, values, "h0 c0")[1], {}
    for t in order(shape[0], problem.reverse):
        memory = np.split(values["memory"][t], REMEMBERED[problem.cell], 1)
        points[t] = [values["previous"][t], c, *memory]
        c = np.where(active[t], memory[-1], c) if problem.cell == "lstm" else c
    return [points[t] for t in range(shape[0])]


def recur_backward(problem: RecurBackward, values: Values) -> Values:
    shape, points = problem.previous.shape, starting_points(problem, values)
    active, (dh, dc) = taken(shape, values), states(problem, shape, values, "dh dc")
    dy, (du, dv) = values.get("dy", np.zeros(shape)), np.zeros((2, *problem.dinputs.shape))
    totals, projection = np.zeros(shape), values.get("projection")
    for t in order(shape[0], not problem.reverse):
        totals[t] = dh + dy[t]
        direct, new_dc, *gates = step_backward(problem.cell, _through(totals[t], projection), dc, *points[t])
        direct = direct if projection is None else np.zeros_like(dh)
        du[t], dv[t] = np.split(np.where(active[t], np.hstack(gates), 0), 2, 1)
        dh, dc = np.where(active[t], direct + dv[t] @ values["weight"], dh), np.where(active[t], new_dc, dc)
    return {"dinputs": du, "dhidden": dv, "dh0": dh, "dc0": dc, "dprojected": np.where(active, totals, 0)}


def clear_padding(problem: ClearPadding, values: Values) -> Values:
    return {"y": np.where(taken(problem.y.shape, values), values["y"], 0)}
