"""Loading whole models that numdnn 0.1.0 pickled. Its `convert` left objects in them whose modules are gone."""

from __future__ import annotations

import sys
from functools import partial
from types import ModuleType
from typing import Any

from torch import nn

from ._conversion import attach, is_convertible


class Method:
    """Was one of a module's methods. It has the module converted anew, once that has its own state."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.module, self.name = state["module"], state["name"]
        if "_modules" in vars(self.module):
            _migrate(self.module, {})
        else:
            vars(self.module)["__setstate__"] = partial(_migrate, self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """For a reference that the model's own code has kept."""
        return getattr(type(self.module), self.name)(self.module, *args, **kwargs)


def _migrate(module: nn.Module, state: dict[str, Any]) -> None:
    own = vars(module)
    if own.pop("__setstate__", None):
        module.__setstate__(state)
    for name, value in list(own.items()):
        if isinstance(value, Method) and getattr(value, "name", name) == name:
            del own[name]
    if is_convertible(module):
        attach(module)


def _ignored(*_: Any) -> None:
    """Stands for the body of a Method."""


_NAMES = {  # No module of this package may take one of these names again.
    "_convert": "_replicate",
    "_fusion": "sequential",
    "_interpolate": "upsample",
    "_modules": "adaptive_avg_pool adaptive_max_pool avg_pool batch_norm conv conv_forward conv_transpose group_norm "
    "layer_norm linear max_pool rms_norm softmax",
    "_norms": "instance_norm",
    "_recurrent": "recurrent",
    "_rewrite": "Rewritten",
}
for _name, _bodies in _NAMES.items():
    _module = sys.modules[f"{__package__}.{_name}"] = ModuleType(f"{__package__}.{_name}")
    vars(_module).update(dict.fromkeys(_bodies.split(), _ignored), Method=Method)
