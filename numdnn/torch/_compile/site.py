"""Site: one ATen op as its rule sees it, and the table of rules."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.fx import Node

from ..._arrays.library import Facts
from ..._errors import UnsupportedError
from ..._graph.builder import Builder
from ..._ops import registry
from ..._runtime.description import Description, Op, describe
from ...backend import Tensor
from .settings import Settings
from .sizes import Sizes
from .traced import Traced

Rule = Callable[..., Any]

RULES: dict[Any, Rule] = {}


def rule(ops: str | OpOverload) -> Callable[[Rule], Rule]:
    """Registers `function(site, *arguments)` for one op, or for ATen's by names such as `relu` and `sum.dim_IntList`.

    It gets all the schema's arguments in order, and adds problems that write `site.results`, whose entries it may
    replace. If it raises one of the core's errors, the op is left to PyTorch.
    """

    def register(function: Rule) -> Rule:
        keys = [operator.attrgetter(name)(torch.ops.aten) for name in ops.split()] if isinstance(ops, str) else [ops]
        RULES.update(dict.fromkeys(keys, function))
        return function

    return register


class Context(NamedTuple):
    """What the sites of one graph share."""

    traced: Traced
    sizes: Sizes
    settings: Settings
    originals: dict[Hashable, Tensor]  # For the buffer of a norm's result, what that was cast from.


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


class Site(Builder):
    def __init__(self, node: Node, results: list[Any], context: Context) -> None:
        self.node, self.results = node, results  # They are scratch, laid out as eager PyTorch would have them.
        self.traced, self.sizes, self._settings, self._originals = context
        super().__init__(self._settings.options)

    @property
    def result(self) -> Tensor:
        return self.results[0]

    def users(self, place: int) -> list[Node]:
        """The ops that read one of several results."""
        parts = [user for user in self.node.users if user.args[1] == place]
        return [user for part in parts for user in self.traced.users(part)]

    def wanted(self, place: int) -> Tensor | None:
        return self.results[place] if self.users(place) else None

    def follow(self, flag: str) -> None:
        """Heed PyTorch's TF32 flag for "conv" or "matmul"."""
        applies = self.traced.device.type == "cuda" and any(t and t.dtype == "float32" for t in self.results)
        if applies and self._options.precision == "default" and getattr(self._settings, flag) == "tf32":
            self._options = self._options._replace(precision="tf32")

    def recast(self, original: Tensor, result: Tensor) -> None:
        """Fill a whole result that PyTorch traces in another dtype. A rule that wants the first can go back to it."""
        self._originals[self.copy(original, result).buffer] = original

    def original(self, x: Tensor, dtype: str) -> Tensor:
        """What `x` was recast from, if that has this dtype and the same layout."""
        original = self._originals.get(x.buffer)
        if original is None or original.dtype != dtype or x.offset or x.size != original.size:
            return x
        return original.view(x.shape, x.strides)

    def call(self, name: str, inputs: Sequence[Tensor | None], *attributes: Any, out: Tensor | None = None) -> None:
        """One of the core's ops, by default into the first result."""
        self.tasks += self._describe(registry.entry(name).op, [*inputs, out or self.result], attributes).tasks

    def pull(self, name: str, inputs: Sequence[Any], *attributes: Any, dy: Tensor, saved: Any, **wanted: Any) -> None:
        """Gradients of that call, into the tensors in `wanted`. Of `inputs` only the layouts matter."""
        pullback = self._describe(registry.entry(name).op, inputs, attributes, save=True).pullback
        assert pullback is not None
        needs = tuple(field for field, tensor in wanted.items() if tensor is not None)
        tensors = [dy, *saved, *map(wanted.get, pullback.op.fields)]
        self.tasks += self._describe(pullback.op, tensors, (needs, *pullback.attributes)).tasks

    def _describe(self, op: Op, tensors: Sequence[Tensor | None], attributes: Any, save: bool = False) -> Description:
        facts = [tensor and Facts(tensor, "", True) for tensor in tensors]
        return describe(op, facts, attributes, False, save, self._options)
