"""Memory sizes, to and from text."""

from __future__ import annotations

import math
import numbers
import re

Size = int | float | str

_SIZE = re.compile(r"\s*((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(%|b|[kmgt]i?b?)?\s*", re.IGNORECASE)


def parse_size(size: Size, machine: int = 0) -> int:
    """Bytes in `size`. A percentage is a share of `machine` bytes."""
    if isinstance(size, bool) or not isinstance(size, numbers.Real | str):
        raise TypeError(f"a size is a number of bytes or text such as '2GiB', not {size!r}")
    match = _SIZE.fullmatch(str(size).replace("_", ""))
    if match is None or not math.isfinite(float(match[1])):
        raise ValueError(f"{size!r} is not a size: give bytes, or text such as '2GiB', '512 MB' or '5%'")
    number, unit = float(match[1]), (match[2] or "b").lower()
    if unit == "%":
        if number > 100:
            raise ValueError(f"{size!r} is more than all of the memory")
        return int(machine * number / 100)
    if unit == "b" and not number.is_integer():
        raise ValueError(f"{size!r} is not a whole number of bytes: add a unit, as in '1.5GiB' or '5%'")
    return int(number * (1024 if "i" in unit else 1000) ** "bkmgt".index(unit[0]))


def format_size(size: float) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if abs(size) >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"
