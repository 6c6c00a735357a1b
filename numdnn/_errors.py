"""The exceptions that numdnn raises."""


class Error(Exception):
    """The base of every error that numdnn raises."""

    __module__ = "numdnn"


class ArgumentError(Error, ValueError):
    """An argument has a wrong value, shape or device, or overlaps another."""

    __module__ = "numdnn"


class LabelError(ArgumentError):
    """A label is no class. PyTorch must not be left such a call, since it would read outside its array."""


class ArgumentTypeError(Error, TypeError):
    """An argument has a wrong type or dtype."""

    __module__ = "numdnn"


class UnsupportedError(Error, NotImplementedError):
    """No installed backend can run a valid request."""

    __module__ = "numdnn"


class DeviceError(Error, RuntimeError):
    """A device, its driver or its compiler is missing or has failed."""

    __module__ = "numdnn"


class OutOfMemoryError(Error, MemoryError):
    """A device has no room for a result or a workspace."""

    __module__ = "numdnn"
