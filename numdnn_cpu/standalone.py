"""Planning with this backend alone, for a variant other than the one in use."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatchcase

from numdnn import UnsupportedError
from numdnn.backend import Backend, Candidate, Device, Plan, Planner, Problem

from . import loader, variants, workers
from .device import ForeignDevice


def compiling_device(variant: variants.Variant) -> Device:
    """Planning for it puts each kernel in the cache, and the thread pool's functions with the first."""
    compiled: set[loader.Code] = set()

    def need(code: loader.Code) -> None:
        for missing in {code, *workers.codes(variant.target)} - compiled:
            loader.image(missing)
            compiled.add(missing)

    return ForeignDevice(variant, need)


class Standalone:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def plan(self, problem: Problem, device: Device, algorithm: str = "*") -> Plan:
        """A plan for a device from the function `device`. Its buffers are the problem's tensors, in order."""
        tensors = {name: replace(tensor, buffer=name, offset=0) for name, tensor in problem.tensors.items()}
        planner = Planner(device, None, self._solve)
        self._solve(problem.with_tensors(tensors), planner, algorithm)
        return planner.finish(list(tensors))

    def compile(self, problems: Iterable[Problem], variant: str, algorithm: str = "*") -> None:
        """Put the kernels for `problems` into the cache. Any variant compiles on any host."""
        for code in (*self._needs(problems, variant, algorithm), *workers.codes(variants.named(variant).target)):
            loader.image(code)

    def assembly(self, problem: Problem, variant: str, algorithm: str = "*") -> list[tuple[str, str]]:
        """The name and the assembly text of each kernel in a problem's plan."""
        return [
            (code.factory, loader.compile_code(code).assembly()) for code in self._needs([problem], variant, algorithm)
        ]

    def _needs(self, problems: Iterable[Problem], variant: str, algorithm: str) -> list[loader.Code]:
        needs: list[loader.Code] = []
        device = ForeignDevice(variants.named(variant), needs.append)
        for problem in problems:
            self.plan(problem, device, algorithm)
        return list(dict.fromkeys(needs))

    def _solve(self, problem: Problem, planner: Planner, algorithm: str = "*") -> None:
        for offer in self._backend.propose(problem, planner.device):
            if isinstance(offer, Candidate) and fnmatchcase(offer.name, algorithm):
                return offer.build(planner)
        raise UnsupportedError(f"no CPU algorithm that matches {algorithm!r} fits `{problem}`")
