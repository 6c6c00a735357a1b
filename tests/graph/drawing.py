"""Random programs over the public ops, with views, broadcasts, shared values, writes in place and gradients."""

import numpy as np

import numdnn

ACTIVATIONS = ("relu", "relu", "relu6", "silu", ("leaky_relu", 0.25), "tanh")


class Program:
    """Calling it makes the same calls each time, on arrays or on placeholders."""

    def __init__(self, seed, dtype, activations=ACTIVATIONS):
        self._seed, self._dtype, self._activations = seed, dtype, activations
        self._parameters = []

    def inputs(self, device):
        """The first run must be on the CPU. It notes the parameters, since a capture cannot copy them to a device."""
        self._placed = [numdnn.asarray(values.copy(), device) for values in self._parameters]
        random = np.random.default_rng(self._seed)
        arrays = [random.normal(size=(2, 4, 4, 8)).astype(self._dtype).transpose(0, 3, 1, 2) for _ in range(2)]
        return [numdnn.asarray(x if random.integers(2) else np.ascontiguousarray(x), device) for x in arrays]

    def __call__(self, *inputs):
        self._random, self._values, self._tape = np.random.default_rng(self._seed), list(inputs), []
        self._results, self.state = [], []
        steps = [self._conv, self._norm, self._activation, self._add] * 3 + [self._concat] * 2
        steps += [self._multiply, self._view, self._pool, self._copy, self._overwrite, self._sum]
        for _ in range(self._random.integers(4, 16)):
            self._values.append(self._pick(steps)(self._recent()))
        self._results += [self._values[-1], self._pick(self._values)]
        if self._random.integers(2):
            self._backward()
        return tuple(self._results)

    def _pick(self, choices):
        return choices[self._random.integers(len(choices))]

    def _recent(self):
        return self._values[-1] if self._random.integers(4) else self._pick(self._values)

    def _array(self, *shape, scale=1.0):
        return self._parameter((self._random.normal(size=shape) * scale).astype(self._dtype))

    def _parameter(self, values):
        if self._placed:
            return self._placed.pop(0)
        self._parameters.append(values.copy())
        return numdnn.asarray(values)

    def _like(self, x, axis=None):
        """An earlier value of its shape, on all axes but `axis`."""
        others = [y for y in self._values if all(x.shape[a] == y.shape[a] for a in range(4) if a != axis)]
        return self._pick(others)

    def _taped(self, op, sources, *arguments, **options):
        y, saved = getattr(numdnn, op)(*arguments, **options, save=True)
        self._tape.append((op, sources, y, saved))
        return y

    def _conv(self, x):
        size, groups = self._pick([(1, 1), (3, 1), (3, x.shape[1])])
        weight = self._array(x.shape[1] if groups > 1 else 8, x.shape[1] // groups, size, size, scale=0.2)
        return self._taped("conv", [x], x, weight, padding=size // 2, groups=groups)

    def _norm(self, x):
        mean, weight, bias = (self._array(x.shape[1]) for _ in range(3))
        self.state += [mean, variance := self._parameter(np.ones(x.shape[1], self._dtype))]
        return self._taped("batch_norm", [x], x, mean, variance, weight, bias, training=self._pick([True, True, False]))

    def _activation(self, x):
        return self._taped("activation", [x], x, self._pick(self._activations))

    def _add(self, x):
        other = self._like(x) if self._random.integers(4) else self._array(x.shape[1], 1, 1)
        return self._taped("add", [x, other], x, other, alpha=self._pick([1.0, 1.0, 1.0, 0.25]))

    def _multiply(self, x):
        gate = self._taped("adaptive_avg_pool", [x], x, 1) if self._random.integers(2) else self._like(x)
        return self._taped("multiply", [x, gate], x, gate)

    def _concat(self, x):
        parts = [self._like(x, 1), x, self._like(x, 1)][: self._random.integers(2, 4)]
        return numdnn.concat(parts, 1) if sum(part.shape[1] for part in parts) <= 40 else x

    def _view(self, x):
        half = x.shape[1] // 2
        return self._pick([x[:, :half], x[:, half:], x[:, ::-1], x[::-1], x.transpose(0, 1, 3, 2)]) if half > 1 else x

    def _pool(self, x):
        return self._taped("max_pool", [x], x, 3, stride=1, padding=1)

    def _copy(self, x):
        return numdnn.transform(x, order=self._pick(["channels_first", "channels_last"]), scale=self._pick([1.0, 0.5]))

    def _overwrite(self, x):
        """A copy is read, then changed, and then read again."""
        copy = numdnn.transform(x)
        before = numdnn.activation(copy, "relu")
        numdnn.activation(self._like(x)[:1], "relu6", out=copy[1:], accumulate=self._pick([False, True]))
        return numdnn.add(before, copy, out=self._pick([None, copy]))

    def _sum(self, x):
        self._results.append(numdnn.sum(x, self._pick([(0, 2, 3), (2, 3), 1])))
        return x

    def _backward(self):
        """Where a value has several readers, their gradients are summed."""
        gradients = {id(y): y for _, _, y, _ in self._tape[-2:]}
        for op, sources, y, saved in reversed(self._tape):
            if id(y) in gradients:
                found = getattr(numdnn, f"{op}_backward")(gradients.pop(id(y)), saved)
                self._results += [g for g in found[len(sources) :] if g is not None and self._random.integers(2)]
                for source, g in zip(sources, found, strict=False):
                    gradients[id(source)] = numdnn.add(g, gradients[id(source)]) if id(source) in gradients else g
        self._results += gradients.values()
