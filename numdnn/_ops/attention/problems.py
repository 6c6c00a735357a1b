"""Attention over `(outer, inner, heads, length, size)`, with any strides. Two batch axes let a mask repeat on either.

    score = scale * q @ k.T + mask        p = softmax(score)        y = dropout(p) @ v

Query head `h` reads key head `h // group`. The mask's axes of size 1 are broadcast, and False in it adds -inf.
A masked pair still takes part, with a weight of 0. A pair outside the band of `left` and `right` takes none, so that
a NaN there spoils nothing.

Dropout multiplies three words of 32 bits, each with its lowest bit set, and keeps a weight if the product's top
`DRAW_BITS` are at least `threshold`. A row's word is the top half of SplitMix64, of the seed and the row's place among
the first four axes. Key `j` has one for `j % KEY_RUN` and one for `j // KEY_RUN + KEY_RUN`: that number times
`KEY_STEP`, mixed by `x = (x ^ x >> shift) * factor` for each of `KEY_MIXING`. So a pair costs one multiplication.
"""

from dataclasses import dataclass

from ...backend._rules import or_wider, require
from ...backend.problem import Problem
from ...backend.tensor import FLOATS, Tensor, accumulator_dtype

ROW_STEP, ROW_MIXING = 0x9E3779B97F4A7C15, ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
KEY_STEP, KEY_MIXING = 0x9E3779B9, ((16, 0x21F0AAAD), (15, 0x735A2D97))
KEY_RUN = 16
DRAW_BITS = 24


@dataclass(frozen=True, kw_only=True)
class _Attending(Problem):
    since = 2

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    seed: Tensor | None = None  # One int64.
    y: Tensor
    # Dense, with two numbers for each row: its largest score, and `log(sum(exp(score - largest)))`. They stay apart
    # because their rounded sum would lose the second. A row without a finite score has 0 for the first.
    stats: Tensor | None = None
    scale: float
    left: int | None = None  # Query `i` sees the keys from `i - left` to `i + right`. Either may be negative.
    right: int | None = None
    dropout: float = 0.0
    seed_offset: int = 0  # It is added to the seed.
    unguarded: bool = False  # A row without a finite score gives NaN, as a plain softmax does, and not zeros.
    precision: str = "default"

    @property
    def scores(self) -> tuple[int, ...]:
        """The shape of the matrix that is never stored."""
        return (*self.q.shape[:4], self.k.shape[3])

    @property
    def group(self) -> int:
        """The query heads that share a key head."""
        return self.q.shape[2] // self.k.shape[2]

    @property
    def band(self) -> tuple[int, int]:
        """`left` and `right`, as numbers no larger than the lengths."""
        queries, keys = self.scores[3:]
        left, right = (queries + keys if side is None else side for side in (self.left, self.right))
        return max(min(left, queries), -keys), max(min(right, keys), -queries)

    @property
    def is_banded(self) -> bool:
        """Whether some query does not see some key."""
        (left, right), (queries, keys) = self.band, self.scores[3:]
        return left < queries - 1 or right < keys - 1

    @property
    def threshold(self) -> int:
        return round(self.dropout * 2**DRAW_BITS)

    @property
    def boost(self) -> float:
        """What dropout multiplies the kept weights by."""
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0

    @property
    def pairs(self) -> int:
        """How many scores lie in the band."""
        (left, right), (outer, inner, heads, queries, keys) = self.band, self.scores

        def beyond(diagonal: int) -> int:
            """The pairs with `j - i > diagonal`: a triangle, less what sticks out of the matrix."""
            corners = ((keys, 1), (keys - queries, -1), (0, -1), (-queries, 1))
            return sum(sign * (side := max(edge - diagonal, 0)) * (side - 1) // 2 for edge, sign in corners)

        return outer * inner * heads * max(beyond(-left - 1) - beyond(right), 0)

    def _check(self) -> None:
        self._expect("q", (None,) * 5, FLOATS)
        (outer, inner, heads, queries, size), dtype = self.q.shape, self.q.dtype
        self._expect("k", (outer, inner, None, None, size), [dtype])
        self._expect("v", (*self.k.shape[:4], None), [dtype])
        self._expect("y", (outer, inner, heads, queries, self.v.shape[4]), [dtype])
        self._expect("mask", (None,) * 5, ["bool", *or_wider(dtype)])
        self._expect("seed", (1,), ["int64"])
        self._expect("stats", (outer, inner, heads, queries, 2), [accumulator_dtype(dtype)], dense=True)
        require(heads % self.k.shape[2] == 0, "the heads of k must divide those of q")
        fits = not self.mask or all(own in (1, size) for own, size in zip(self.mask.shape, self.scores, strict=True))
        require(fits, f"mask={self.mask} must broadcast to the scores")
        require(0 <= self.dropout <= 1, "dropout must be from 0 to 1")
        require(-(2**63) <= self.seed_offset < 2**63, "seed_offset must fit an int64")


@dataclass(frozen=True, kw_only=True)
class Attention(_Attending):
    op = "attention"
    outputs = ("y", "stats")

    @property
    def flops(self) -> int:
        return 2 * self.pairs * (self.q.shape[4] + self.v.shape[4])


@dataclass(frozen=True, kw_only=True)
class AttentionBackward(_Attending):
    """With `p` found again from `stats`, `dscore = p * (dropout(dy @ v.T) - sum(dy * y))`.

    `dk` and `dv` are sums over a group's heads, and `dmask` is `dscore` summed over the mask's axes of size 1.
    """

    op = "attention_backward"
    outputs = ("dq", "dk", "dv", "dmask")

    dy: Tensor
    dq: Tensor | None = None
    dk: Tensor | None = None
    dv: Tensor | None = None
    dmask: Tensor | None = None

    @property
    def flops(self) -> int:
        return 2 * self.pairs * (3 * self.q.shape[4] + 2 * self.v.shape[4])

    def _check(self) -> None:
        super()._check()
        require(self.stats, "it needs stats")
        require(self.dq or self.dk or self.dv or self.dmask, "it needs a gradient to compute")
        require(not self.dmask or (self.mask and self.mask.dtype in FLOATS), "only a mask of floats has a gradient")
        for name in ("y", "q", "k", "v", "mask"):
            if (tensor := getattr(self, name)) is not None:
                self._expect(f"d{name}", tensor.shape, [tensor.dtype])
