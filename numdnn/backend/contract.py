"""What a backend implements: Backend, Device, and the candidates that it proposes."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from .._errors import ArgumentError
from .plan import Step
from .problem import Problem

if TYPE_CHECKING:
    from pathlib import Path

    from .planner import Planner

ENTRY_POINT_GROUP = "numdnn.backends.v1"  # The suffix is this contract's version.


class Candidate(NamedTuple):
    """One way to solve a problem. Proposing is cheap; only `build` may compile."""

    name: str  # `family/layout or tier/tile`, such as "depthwise/nhwc/7x2".
    build: Callable[[Planner], None]


class Refusal(NamedTuple):
    """Why the algorithms whose names begin with `name` do not fit a problem."""

    name: str
    reason: str


Proposals = Iterable[Candidate | Refusal]


class Memory(Protocol):
    """An allocation, which is freed when the last reference to it goes."""

    @property
    def address(self) -> int: ...


class Device(ABC):
    """Memory, streams and launching. A stream is an integer handle; 0 is the default one."""

    name: str  # "cpu" or "cuda:0".
    model: str  # The product's name.

    @property
    def identity(self) -> str:
        """What a tuning record calls it: the model, and any setting that gives it other kernels."""
        return self.model

    @abstractmethod
    def allocate(self, nbytes: int, stream: int | None) -> Memory:
        """Memory aligned to 64 bytes or more, whose use and release are ordered on `stream`.

        With None, any stream may use it, and its release waits for all of them.
        """

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        """Copy bytes after the work queued on `stream`, and wait. One side may be the host or a peer."""

    def run(self, steps: Sequence[Step], addresses: Sequence[int], stream: int) -> None:
        """Launch the steps in order."""
        for launch, places in steps:
            launch(stream, *[addresses[buffer] + offset for buffer, offset in places])

    def prepare(self, steps: Sequence[Step]) -> Callable[[Sequence[int], int], None]:
        """`run` for steps that will be launched many times, as a function of the addresses and the stream."""
        return partial(self.run, steps)

    def synchronize(self, stream: int | None = None) -> None:  # noqa: B027 (the CPU has nothing queued)
        """Wait for one stream, or for all."""

    def order(self, first: int, then: int) -> None:  # noqa: B027
        """Make what is queued on `then` from now on wait for what `first` holds now."""

    def mark(self, stream: int) -> Callable[[], bool]:
        """A test, which does not wait, of whether what `stream` holds now has finished. A finaliser may ask for one."""
        self.synchronize(stream)
        return lambda: True

    def retire(self, stream: int) -> bool:
        """Make later marks and releases on the default stream follow what `stream` holds now. False if it cannot yet.

        A finaliser calls this, at any moment and on any thread.
        """
        if self.is_capturing(stream):
            return False
        self.order(stream, 0)
        return True

    def stream_identity(self, stream: int) -> int:
        """A number that no other stream ever has. A handle may be reused, or name another stream in each thread."""
        return stream

    def owner_of(self, address: int) -> str:
        """The name of the device of this kind whose memory holds `address`."""
        return self.name

    def is_capturing(self, stream: int) -> bool:
        """Whether work on `stream` is being recorded into a graph instead of run."""
        return False

    def measure(self, work: Callable[[int], None], repeats: int) -> list[float]:
        """The device's seconds for each of `repeats` runs of `work(stream)`, which only launches."""
        work(0)
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            work(0)
            times.append(time.perf_counter() - start)
        return times

    def __repr__(self) -> str:
        return f"<numdnn device {self.name}: {self.model}>"


class Backend(ABC):
    """The class that an entry point names. Importing and constructing it must start no driver."""

    kinds: ClassVar[Collection[str]]  # The devices that it serves: "cpu", "cuda".
    priority: ClassVar[int] = 0  # Higher is asked first. The first-party backends have 0.
    # For each op, the Problem fields that it knows, separated by spaces. It is never offered a
    # problem that uses another.
    understands: ClassVar[Mapping[str, str]]
    # Raise it when a change could alter which candidate is fastest. What was tuned under another number is ignored.
    kernel_version: ClassVar[int] = 0
    tuning_record: ClassVar[Path | None] = None  # One that comes with the backend, and is read after the user's.

    def devices(self) -> Sequence[Device]:
        """The devices that it can own, the same objects every time. Raises DeviceError to say why it cannot run."""
        return ()

    @abstractmethod
    def propose(self, problem: Problem, device: Device) -> Proposals:
        """Candidates, best guess first, and reasons why other algorithms do not fit."""

    def targets(self) -> Mapping[str, str]:
        """What `numdnn compile --list` shows: each target's name, and the architecture that it belongs to."""
        return {}

    def offline_device(self, target: str) -> Device | None:
        """A device for which planning only compiles, on any host. None if the target is not this backend's."""
        return None

    def describe(self) -> Mapping[str, str]:
        """Facts for `numdnn info`."""
        return {}

    def functions(self) -> Mapping[str, Callable[..., Any]]:
        """What it offers beyond the contract, by name."""
        return {}

    def function(self, name: str) -> Callable[..., Any]:
        """Look up one of `functions`, so that a program need not import the backend."""
        functions = self.functions()
        if name not in functions:
            raise ArgumentError(f"name={name!r}: this backend's functions are {sorted(functions)}")
        return functions[name]
