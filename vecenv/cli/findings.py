"""What one of `vecenv doctor`'s checks found."""

from __future__ import annotations

from typing import NamedTuple


class Finding(NamedTuple):
    """The result of one check."""

    check: str
    status: str  # "ok", "warning" or "error"
    detail: str
    remedy: str = ""


def judge(check: str, detail: str, remedy: str, bad: object, status: str = "warning") -> Finding:
    return Finding(check, status, detail, remedy) if bad else Finding(check, "ok", detail)
