"""What every generated case draws: sizes, dtypes, layouts, values, and what becomes of the result.

The first of any choices is the plainest, and a failing case shrinks towards it.
"""

import math
from dataclasses import replace

import numpy as np

from numdnn._numbers import FORMATS
from numdnn.testing._case import normal, repeating, whole

# Each side of the widths of vectors, tiles and warps.
AWKWARD = (1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 40, 48, 63, 64, 65, 72, 96, 127, 128, 129)
LONG = (255, 256, 257, 520, 1023, 1025, 2049, 4100)  # For sums that are split, and work that is shared.

ORDERS = ("first", "last")
_ORDERS = ("", *ORDERS, "transposed", *(f"permuted{number}" for number in (1, 3, 8, 14, 33, 58, 101)))
_GAPS = ("", "", "", "sliced", "strided", "gapped", "gapped2", "gapped9", "gapped20")
_FLIPS = ("", "", "", "", "flipped", "flipped1", "flipped2", "flipped12", "flipped21")
_STARTS = ("", "ending", "ending", "offset", "offset2", "offset3", "offset4", "offset7")
_BROADCASTS = ("",) * 12 + ("broadcast", "broadcast1", "broadcast2", "broadcast12", "broadcast21")


def scattered(fill, values):
    """`fill`, with a few of `values` anywhere, and often in the first or the last place."""

    def scatter(random, shape):
        array = np.array(fill(random, shape))
        if array.size:
            places = [0, -1, *random.integers(array.size, size=len(values) + 2)]
            count = random.integers(1, len(values) + 2)
            array.flat[random.choice(places, count)] = random.choice(values, count)
        return array

    return scatter


def thinned(fill):
    """`fill`, with most of its elements zero."""
    return lambda random, shape: fill(random, shape) * (random.random(shape) < random.choice([0.05, 0.3]))


def _extremes(dtype):
    form = FORMATS[dtype]
    sizes = (0.0, form.smallest_normal * form.eps, form.smallest_normal, math.sqrt(form.largest), form.largest)
    return [sign * size for size in (*sizes, 3, 6, 20, 90, 750, math.inf) for sign in (1, -1)] + [math.nan]


# From an array's ordinary fill and its dtype to a special fill.
VALUES = {
    "ties": lambda fill, dtype: whole(-2, 2),
    "constant": lambda fill, dtype: repeating(0.7),
    "distant": lambda fill, dtype: normal(300, 1),
    "zeros": lambda fill, dtype: scattered(repeating(0.0, -0.0), [1, -1]),
    "sparse": lambda fill, dtype: thinned(fill),
    "nan": lambda fill, dtype: scattered(fill, [math.nan]),
    "inf": lambda fill, dtype: scattered(fill, [math.inf, -math.inf, math.nan]),
    "extreme": lambda fill, dtype: scattered(fill, _extremes(dtype)),
}
FINITE = ("ties", "constant", "zeros", "sparse")


class Draw:
    """Reads choices off a string of bytes. Only a `thorough` one asks for many kernels beyond the table's."""

    BYTES = 256  # Enough for any case.

    def __init__(self, data, thorough):
        self._bytes, self.thorough = iter(data), thorough

    def between(self, low, high):
        number = next(self._bytes)
        if high - low > 32:  # One byte would favour the first choices.
            number += next(self._bytes) << 8
        return low + number % (high - low + 1)

    def pick(self, *choices):
        return choices[self.between(0, len(choices) - 1)]

    def flag(self, one_in=2):
        return self.between(1, one_in) == one_in

    def subset(self, *names):
        return tuple(name for name in names if self.flag())

    def each(self, rank, *choices):
        return tuple(self.pick(*choices) for _ in range(rank))

    def dtype(self, *others):
        return self.pick("float32", "float32", *(others or ("float16", "bfloat16", "float64"))[: 3 * self.thorough])

    def activation(self, dtype):
        """A fused one. Each that is not a clamp is another kernel for every tile."""
        others = ["silu", ("leaky_relu", -0.3)] if self.thorough and dtype == "float32" else []
        kind = self.pick(None, None, None, "relu", "relu", "relu6", *others)
        return {"activation": kind} if kind else {}

    def size(self, most):
        return self.pick(*(size for size in AWKWARD + LONG if size <= max(most, 1)))

    def shape(self, rank, elements=3000, empty=()):
        """Short axes but for two, and about so many elements at most. Now and then one of the axes `empty` is."""
        sizes = [self.between(1, 5 if rank < 5 else 4) for _ in range(rank)]
        elements *= 12 if self.thorough and self.flag(25) else 1
        for axis in self.each(2, *range(rank)) if rank else ():
            sizes[axis] = self.size(elements * sizes[axis] // math.prod(sizes))
        if empty and self.flag(30):
            sizes[self.pick(*empty)] = 0
        return tuple(sizes)

    def layout(self, writable=False):
        parts = _ORDERS, _GAPS, _FLIPS, _STARTS, [""] if writable else _BROADCASTS
        return " ".join(filter(None, (self.pick(*words) for words in parts)))

    def varied(self, case, special=None, *, needs=(), in_place=(), written=(), constants=(), accumulates=True):
        """`case` with other layouts and values, and with other ways to receive its results.

        special: the kinds of VALUES that each input, or `dy`, may hold.
        needs: the names of its gradients.
        in_place, written, constants: the inputs that may be `out`, that the op updates, and that may be constants.
        """
        inputs, changes, words = dict(case.inputs), {}, []
        if self.flag(4) and accumulates:
            changes["accumulate"] = True
        elif (aliases := [name for name in in_place if name in inputs or name == "state"]) and self.flag(4):
            changes["in_place"] = self.pick(*aliases)
            written = (*written, "h0", "c0", changes["in_place"])
        if needs and self.flag(3):
            changes["needs"] = self.subset(*needs) or needs[:1]
        if constants and self.flag(3):
            inputs |= {
                name: entry._replace(constant=True) for name, entry in inputs.items() if name.startswith(constants)
            }
            words.append("constant")

        # Odd layouts often go through a copy, so most arrays keep theirs, and reach the fast kernels in place.
        names, ending = (*inputs, "out", "dy"), self.pick("", "ending")
        odd = self.pick(lambda: (), lambda: (), lambda: [self.pick(*names)], lambda: self.subset(*names))()
        words.append(ending)
        for name in names:
            usual = inputs[name].layout if name in inputs else ""
            layout = self.layout(name in ("out", *written)) if name in odd else f"{usual} {ending}".strip()
            words += [f"{name}={layout}"] * (name in odd)
            if name in inputs:
                inputs[name] = inputs[name]._replace(layout=layout)
            else:
                changes[name] = layout

        changes["exact"] = case.exact and self.flag(4)
        if (holders := [name for name in special or () if name in names]) and self.flag():
            for name in dict.fromkeys(self.each(self.pick(1, 1, 2), *holders)):
                kind = self.pick(*special[name])
                words.append(f"{name}={kind}")
                if name == "dy":
                    changes["dy_fill"] = VALUES[kind](normal(), case.dtype)
                else:
                    inputs[name] = inputs[name]._replace(fill=VALUES[kind](inputs[name].fill, inputs[name].dtype))

        words += [f"{key}={changes[key]}" for key in ("accumulate", "in_place", "needs", "exact") if changes.get(key)]
        name = ",".join([case.name, *filter(None, words)]).replace(", ", "+").replace(" ", "+")
        return replace(case, name=name, inputs=inputs, fenced=True, **changes)
