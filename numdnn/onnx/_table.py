"""The table of operators, and the form in which a model is kept."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from ..backend import Tensor

OLDEST, NEWEST = 9, 29  # The opsets whose rules the table knows.

F = TypeVar("F", bound=Callable[..., Any])


class Node(NamedTuple):
    op: str
    name: str
    inputs: Sequence[str]  # An absent one is "".
    outputs: Sequence[str]
    attributes: Mapping[str, Any]
    function: Callable[..., Any]
    types: Sequence[tuple[str, Collection[str]]] = ()  # Each input's type variable, and the dtypes that it allows.


class Body(NamedTuple):
    """A graph, a branch or a function."""

    inputs: Sequence[str]
    constants: Mapping[str, Tensor]
    nodes: Sequence[Node]
    outputs: Sequence[str]


class Rule(NamedTuple):
    since: int
    function: Callable[..., Any]
    defaults: Mapping[str, Any]  # Of each parameter.
    only: Mapping[str, Collection[Any]]
    without: Collection[str]

    def refusals(self, attributes: Mapping[str, Any], inputs: Collection[str]) -> list[str]:
        """The attributes and the inputs, by ONNX's names, that it cannot honour."""
        refused = [name for name in attributes if name not in self.defaults]
        refused += [f"the input {name}" for name in self.without if name in inputs]
        for name, allowed in self.only.items():
            value = attributes.get(name, self.defaults[name])
            if any(each not in allowed for each in (value if isinstance(value, tuple) else (value,))):
                refused.append(f"{name}={value}")
        return refused


RULES: dict[str, list[Rule]] = defaultdict(list)


def operator(
    name: str | None = None, since: int = 1, without: Collection[str] = (), **only: Collection[Any]
) -> Callable[[F], F]:
    """Registers a function under its own name, for the opsets from `since` on.

    It takes the node's inputs in order, and its attributes as keywords, so one parameter serves for an attribute that
    later became an input. A node is refused if it has another attribute, a value that `only` does not list, or an
    input that `without` does.
    """

    def register(function: F) -> F:
        defaults = {key: parameter.default for key, parameter in inspect.signature(function).parameters.items()}
        RULES[name or function.__name__].append(Rule(since, function, defaults, only, without))
        return function

    return register


def rule_for(op: str, opset: int) -> Rule | None:
    return max((rule for rule in RULES.get(op, ()) if rule.since <= opset), key=lambda rule: rule.since, default=None)


# ONNX defines these as functions of others, and numdnn runs them so unless a rule serves. One that does not, for the
# shapes that it is given, returns NotImplemented.
EXPANDED = frozenset(
    """
    AffineGrid Attention BlackmanWindow CausalConvWithState CenterCropPad DynamicQuantizeLinear GeGLU HammingWindow
    HannWindow MeanVarianceNormalization NegativeLogLikelihoodLoss RotaryEmbedding SoftmaxCrossEntropyLoss SwiGLU
    """.split()  # noqa: SIM905
)
