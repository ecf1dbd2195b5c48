"""Sizes, times and tables, as people type and read them."""

import argparse
import math
import re
from collections.abc import Sequence


def read_size(text: str) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([kmgt]?)i?b?\s*", text.lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"expected a size such as 512M or 8G, got {text!r}")
    return int(float(match[1]) * 2 ** (10 * " kmgt".index(match[2] or " ")))


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.{0 if unit == 'B' else 1}f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def rate(bytes_per_second: float) -> str:
    return f"{size(bytes_per_second)}/s"


def milliseconds(seconds: float) -> str:
    """With at least three significant digits."""
    decimals = 2 - math.floor(math.log10(1000 * seconds)) if seconds > 0 else 0
    return f"{1000 * seconds:.{max(0, decimals)}f} ms"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """`text` on one line, with nothing that a terminal would act on."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def table(rows: Sequence[Sequence[object]], indent: str = "") -> list[str]:
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [indent + "  ".join(map(str.rjust, row, widths)) for row in cells]
