"""Integer arithmetic that the standard library lacks."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
