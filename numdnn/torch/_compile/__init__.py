"""The backend of `torch.compile(model, backend="numdnn")`.

Dynamo and AOTAutograd give graphs of ATen ops (`tracing`). For each set of sizes and options a `Region` lowers them to
the core's problems by a table of rules (`lowering`, `rules`), has the core fuse those, and keeps a `Program` to run.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from .settings import given
from .tracing import compiled


def backend(
    module: GraphModule, inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """What the entry point names. `options` are the keywords of `numdnn.options`."""
    return compiled(module, inputs, given(mode, options or {}))
