"""An env's own text, made fit for a terminal and a log."""

from __future__ import annotations

import re

LINE_LIMIT, TRACEBACK_LIMIT = 2000, 16_000
# Control characters but for tab and newline, marks that reorder text, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain_text(text: str, limit: int) -> str:
    """`text` with its control characters escaped, and its middle left out if it is longer than `limit`."""
    if len(text) > limit:
        kept = limit // 2
        text = f"{text[:kept]} [{len(text) - 2 * kept:,} characters left out] {text[-kept:]}"
    return escaped(text)


def escaped(text: str) -> str:
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)
