"""Target: the GPU architecture that code is compiled for, and the tiers that it has."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from numdnn import ArgumentError

OLDEST = 60
WARP = 32  # Threads.
WIDEST = 16  # Bytes in one access, and in a unit of the copy engine's strides.

_LEVELS = (OLDEST, 75, 80, 90)  # The instruction sets that the kernels tell apart.
# Bytes of shared memory that one block may ask for. Any other chip has 48 KB, or from sm_80 on at least 99.
_SHARED = {60: 48 << 10, 70: 96 << 10, 75: 64 << 10, 80: 163 << 10, 86: 99 << 10, 87: 163 << 10, 90: 227 << 10}


class Target(NamedTuple):
    capability: int  # The chip's, as 86 for sm_86.
    level: int  # The newest instructions that kernels may use.

    @classmethod
    def of(cls, capability: int) -> Target:
        """The target for a chip, under the ceiling in NUMDNN_CUDA_ARCH."""
        ceiling = os.environ.get("NUMDNN_CUDA_ARCH")
        usable = min(capability, parse_architecture(ceiling, "NUMDNN_CUDA_ARCH")) if ceiling else capability
        return cls(capability, max(level for level in _LEVELS if level <= usable))

    @property
    def has_mma(self) -> bool:
        return self.level >= 80

    @property
    def has_wgmma(self) -> bool:
        return self.level == self.capability == 90  # Later chips dropped it.

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can be scheduled while the one before it still runs."""
        return self.level >= 90

    @property
    def tiers(self) -> list[str]:
        return ["portable", *["mma"] * self.has_mma, *["wgmma"] * self.has_wgmma]

    @property
    def shared_bytes(self) -> int:
        return _SHARED.get(self.capability, (99 if self.capability > 80 else 48) << 10)

    @property
    def virtual(self) -> str:
        """What the PTX is written for."""
        return "sm_90a" if self.has_wgmma else f"sm_{self.level}"

    @property
    def real(self) -> str:
        """What it is assembled for."""
        return "sm_90a" if self.has_wgmma else f"sm_{self.capability}"


def parse_architecture(text: str, name: str = "target") -> int:
    """The compute capability in "sm_80", "sm_90a", "80" or "8.0"."""
    match = re.fullmatch(r"(?:sm_)?([0-9]{1,2})\.?([0-9])a?", text.strip())
    if match is None or int(match[1] + match[2]) < OLDEST:
        raise ArgumentError(f"{name}={text!r} must be an architecture from sm_{OLDEST} on, such as sm_80")
    return int(match[1] + match[2])
