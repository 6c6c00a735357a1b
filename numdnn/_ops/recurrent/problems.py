"""The time loop of one recurrent layer in one direction, and its gradient.

The core does the rest with other problems: the input projection and the gradients of `x` and of
both weights are 1×1 convolutions over all `T * N` rows, and those of the biases are channel sums.
A third problem here, ClearPadding, keeps a NaN in the padding of `x` out of a weight's gradient.

There are `T` steps, `N` sequences and `H` hidden units. With `u` a step's row of `inputs`, and
`v = weight @ h + bias`, both cut into `G` gates of `H` values, a step computes:

    cell   G  K  step                                                    its row of `memory`
    lstm   4  5  i, f, o = sigmoid(u + v) of gates 0, 1 and 3            i, f, g, o, the new c
                 g = tanh(u[2] + v[2]); c = f * c + i * g; h = o * tanh(c)
    gru    3  4  r, z = sigmoid(u + v) of gates 0 and 1                  r, z, n, v[2]
                 n = tanh(u[2] + r * v[2]); h = (1 - z) * n + z * h
    tanh   1  1  h = tanh(u + v)                                         the new h
    relu   1  1  h = relu(u + v), which keeps NaN                        the new h

An LSTM may have a `projection`, of `(P, H)`. Its `h` is then `projection @ (o * tanh(c))`, so `h`, `y`, their
gradients and the rows of `weight` have `P` values. What is projected is rounded as `h` is.

Sequence `n` takes the steps `t < lengths[n]`: upwards, or with `reverse` from `lengths[n] - 1` down
to 0. The other steps are its padding, where inputs may hold NaN and outputs receive zeros. `lengths`
is `(N,)`, int32 or int64. A length is clamped to the range from 0 to `T`, and without `lengths` all
are `T`. A sequence of length 0 passes its state, or the state's gradient, through.

Every other tensor has the data's dtype. All are dense except `y` and `dy`, which have unit stride
in `H` and any other strides. None need be aligned beyond its elements. Sums, the running `c` and the
running gradients of the state have the accumulator's type. `h` is rounded to the data's dtype at each
step, and the gradient that `weight` multiplies may be.
"""

from dataclasses import dataclass, field, replace

from ...backend._rules import require
from ...backend.planner import scratch
from ...backend.problem import Problem
from ...backend.tensor import FLOATS, Tensor

GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1, "linear": 1}  # G. "linear" is `h = v`, which only `phases` gives.
REMEMBERED = {"lstm": 5, "gru": 4, "tanh": 1, "relu": 1, "linear": 0}  # K

_LENGTHS = ("int32", "int64")
_LATER = {"since": 2}


@dataclass(frozen=True, kw_only=True)
class Recur(Problem):
    """All the steps of every sequence. `h` may be exactly `h0`, and `c` exactly `c0`.

    An absent bias or initial state is zero. `c` is present for an LSTM and for no other cell.
    `memory` and `previous` are both present, for the gradient, or both absent.
    """

    op = "recur"
    outputs = ("y", "h", "c", "memory", "previous", "unprojected")

    cell: str
    reverse: bool = False
    inputs: Tensor  # (T, N, G * H): the projection of x, with its own bias.
    weight: Tensor  # (G * H, H)
    bias: Tensor | None = None  # (G * H,)
    lengths: Tensor | None = None
    h0: Tensor | None = None  # (N, H), as are c0, h and c.
    c0: Tensor | None = None
    y: Tensor  # (T, N, H): h after each step.
    h: Tensor  # After each sequence's last step.
    c: Tensor | None = None
    memory: Tensor | None = None  # (T, N, K * H)
    previous: Tensor | None = None  # (T, N, H): h before each step.
    precision: str = "default"  # Or "strict", or "tf32".
    projection: Tensor | None = field(default=None, metadata=_LATER)
    unprojected: Tensor | None = field(default=None, metadata=_LATER)  # (T, N, H): what it multiplies at each step.

    def phases(self) -> tuple["Recur", ...]:
        """The products of one step, in order, as loops that each multiply what the other last made."""
        if self.projection is None or self.unprojected is None:
            return (self,)
        plain, final = (
            replace(self, projection=None, unprojected=None),
            scratch(self.unprojected.shape[1:], self.y.dtype),
        )
        return (
            replace(plain, h0=None, y=self.unprojected, h=final, previous=None),
            replace(plain, cell="linear", weight=self.projection, bias=None, c0=None, c=None, memory=None),
        )

    @property
    def flops(self) -> int:
        return _flops(self, self.inputs)

    def _check(self) -> None:
        _check_loop(self, gates="inputs", states="h0 h", cell_state="c c0", strided="y")
        _check_projection(self, "unprojected", self.inputs, 0)
        self._expect("bias", self.weight.shape[:1], [self.weight.dtype], dense=True)
        require((self.memory is None) == (self.previous is None), "memory and previous go together")


@dataclass(frozen=True, kw_only=True)
class RecurBackward(Problem):
    """The gradient of the Recur that had these `reverse`, `weight`, `lengths` and `c0`.

    It takes each sequence's steps in the opposite order, starting from `dh` and `dc`. An absent
    `dy`, `dh`, `dc` or `c0` is zero. The `c` that a step started from is in the `memory` of the
    step before it, or in `c0` for a sequence's first. `dinputs` is the gradient of `u`, and of `v`
    too except in a GRU, which alone has `dhidden` for that. Only an LSTM has `dc0`, and always.
    No output overlaps an input.
    """

    op = "recur_backward"
    outputs = ("dinputs", "dhidden", "dh0", "dc0", "dprojected")

    cell: str
    reverse: bool = False
    dy: Tensor | None = None  # (T, N, H)
    dh: Tensor | None = None  # (N, H), as are dc, c0, dh0 and dc0.
    dc: Tensor | None = None
    weight: Tensor
    lengths: Tensor | None = None
    memory: Tensor
    previous: Tensor
    c0: Tensor | None = None
    dinputs: Tensor  # (T, N, G * H), as is dhidden.
    dhidden: Tensor | None = None
    dh0: Tensor
    dc0: Tensor | None = None
    precision: str = "default"
    projection: Tensor | None = field(default=None, metadata=_LATER)
    dprojected: Tensor | None = field(default=None, metadata=_LATER)  # (T, N, P): the gradient of each step's `h`.

    def phases(self) -> tuple["RecurBackward", ...]:
        """As those of a Recur. `previous` gives each one's extent."""
        if self.projection is None or self.dprojected is None:
            return (self,)
        plain, cells = (
            replace(self, projection=None, dprojected=None),
            self.memory.slice(2, 0, self.projection.shape[1]),
        )
        unused = scratch(cells.shape[1:], cells.dtype)
        return (
            replace(plain, cell="linear", dc=None, c0=None, dinputs=self.dprojected, dc0=None),
            replace(plain, dy=None, dh=None, weight=self.projection, previous=cells, dh0=unused),
        )

    @property
    def flops(self) -> int:
        return _flops(self, self.dinputs)

    def _check(self) -> None:
        _check_loop(self, gates="dinputs dhidden", states="dh dh0", cell_state="dc0 dc c0", strided="dy")
        _check_projection(self, "dprojected", self.dinputs, 1)
        require((self.dhidden is not None) == (self.cell == "gru"), "a GRU has dhidden, and no other cell")


@dataclass(frozen=True, kw_only=True)
class ClearPadding(Problem):
    """`y[t, n] = 0` for `t >= lengths[n]`, in place. `y` is `(T, N, features)`, dense, of a float dtype."""

    op = "clear_padding"
    outputs = ("y",)

    y: Tensor
    lengths: Tensor

    def _check(self) -> None:
        self._expect("y", (None,) * 3, FLOATS, dense=True)
        self._expect("lengths", self.y.shape[1:2], _LENGTHS, dense=True)


def _flops(problem: Recur | RecurBackward, gates: Tensor) -> int:
    return (
        2
        * gates.shape[0]
        * gates.shape[1]
        * (problem.weight.size + (problem.projection.size if problem.projection else 0))
    )


def _check_projection(problem: Recur | RecurBackward, series: str, gates: Tensor, is_projected: int) -> None:
    require((series in problem.tensors) == (problem.projection is not None), f"projection and {series} go together")
    if problem.projection is not None:
        require(problem.cell == "lstm", "only an LSTM has a projection")
        sizes, dtypes = (gates.shape[2] // GATES["lstm"], problem.weight.shape[1]), [gates.dtype]
        problem._expect("projection", sizes[::-1], dtypes, dense=True)
        problem._expect(series, (*gates.shape[:2], sizes[is_projected]), dtypes, dense=True)


def _check_loop(problem: Recur | RecurBackward, gates: str, states: str, cell_state: str, strided: str) -> None:
    """Each argument names the tensors of one form."""
    cells = [cell for cell in GATES if REMEMBERED[cell]]
    require(problem.cell in cells, f"cell={problem.cell} must be one of {', '.join(cells)}")
    problem._expect("weight", (None, None), FLOATS, dense=True)
    problem._expect(gates, (None,) * 3, FLOATS)
    problem._expect("projection", (None, None), FLOATS)
    tensors, width, dtypes = problem.tensors, problem.weight.shape[1], [problem.weight.dtype]
    hidden = (problem.projection or problem.weight).shape[1]
    (steps, batch, _), rows = tensors[gates.split()[0]].shape, GATES[problem.cell] * hidden
    problem._expect("weight", (rows, width), dtypes)
    problem._expect(gates, (steps, batch, rows), dtypes, dense=True)
    problem._expect(states, (batch, width), dtypes, dense=True)
    problem._expect(cell_state, (batch, hidden), dtypes, dense=True)
    problem._expect("memory", (steps, batch, REMEMBERED[problem.cell] * hidden), dtypes, dense=True)
    problem._expect("previous", (steps, batch, width), dtypes, dense=True)
    problem._expect("lengths", (batch,), _LENGTHS, dense=True)
    problem._expect(strided, (steps, batch, width), dtypes)
    if strided in tensors and width > 1:
        require(tensors[strided].strides[2] == 1, f"{strided} must have unit stride in its last axis")
    present = [name in tensors for name in cell_state.split()]
    require(present[0] if problem.cell == "lstm" else not any(present), "an LSTM has a cell state, and no other cell")
