"""Cutting sizes into blocks."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
