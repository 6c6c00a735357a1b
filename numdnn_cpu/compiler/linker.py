"""From an ELF object file to a flat image that runs at any page-aligned address.

Linking at compile time spares a warm start from importing LLVM. An image begins with the offset
of its entry point, and refers to nothing outside itself.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from numdnn import DeviceError

ENTRY = "entry"

_ALLOCATED = 2  # A section flag.
_SYMBOLS, _RELOCATIONS, _NO_BITS = 2, 4, 8  # Section types.
_PAGE_BITS = 12

_RELATIVE_WORD = (2, 4, 261)  # R_X86_64_PC32, R_X86_64_PLT32, R_AARCH64_PREL32
_ARM_PAGE = 275  # R_AARCH64_ADR_PREL_PG_HI21
_ARM_BRANCH = (282, 283)  # R_AARCH64_JUMP26, R_AARCH64_CALL26
_ARM_LOW_BITS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}  # R_AARCH64_*_ABS_LO12_NC, and the scale of each


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def link(elf: bytes) -> bytes:
    (table,), (count,) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
    sections = [_Section(*fields) for fields in struct.iter_unpack("<IIQQQQIIQQ", elf[table : table + 64 * count])]
    contents = [bytes(s.size) if s.kind == _NO_BITS else elf[s.offset : s.offset + s.size] for s in sections]

    image, starts = bytearray(8), {}
    for number, section in enumerate(sections):
        if section.flags & _ALLOCATED:
            image += bytes(-len(image) % max(section.alignment, 1))
            starts[number] = len(image)
            image += contents[number]

    symbols: list[tuple[str, int | None]] = []
    (number,) = (number for number, section in enumerate(sections) if section.kind == _SYMBOLS)
    names = contents[sections[number].link]
    for name, _, _, home, value, _ in struct.iter_unpack("<IBBHQQ", contents[number]):
        symbols.append((names[name : names.index(0, name)].decode(), starts[home] + value if home in starts else None))

    for section, entries in zip(sections, contents, strict=True):
        if section.kind == _RELOCATIONS and section.info in starts:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", entries):
                name, address = symbols[symbol]
                if address is None:
                    raise DeviceError(f"a CPU kernel needs the outside symbol {name}")
                _relocate(image, starts[section.info] + offset, kind, address + addend)
    struct.pack_into("<Q", image, 0, dict(symbols)[ENTRY])
    return bytes(image)


def _relocate(image: bytearray, place: int, kind: int, target: int) -> None:
    (word,) = struct.unpack_from("<I", image, place)
    if kind in _RELATIVE_WORD:
        word = (target - place) % 2**32
    elif kind == _ARM_PAGE:
        pages = ((target >> _PAGE_BITS) - (place >> _PAGE_BITS)) % 2**21
        word |= (pages & 3) << 29 | (pages >> 2) << 5
    elif kind in _ARM_BRANCH:
        word |= (target - place) // 4 % 2**26
    elif kind in _ARM_LOW_BITS:
        word |= (target % 2**_PAGE_BITS) >> _ARM_LOW_BITS[kind] << 10
    else:
        raise DeviceError(f"a CPU kernel has a relocation of the unknown type {kind}")
    struct.pack_into("<I", image, place, word)
