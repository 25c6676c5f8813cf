"""Reading a YAML file as people save and type it, safely and within limits."""

from __future__ import annotations

import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

import yaml

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 1 << 20, 20, 100_000
_TAG = "tag:yaml.org,2002:"
_TYPOGRAPHIC = re.compile("^[\u2018\u2019\u201c\u201d\u201e]|^\u00a0|(^-|:)\u00a0|\u00a0$|\u200b")
_BLANKS_TO_LINE_END = re.compile(r"[ \t]+(?=[\r\n\0#])")
_BAD_BLANKS = {"\t": "tabs", "\u00a0": "no-break spaces"}


class _Loader(yaml.SafeLoader):
    """YAML 1.2's numbers: `1e3` is a number, `010` is ten, and `1:30` and dates are text."""

    yaml_implicit_resolvers = {
        first: [rule for rule in rules if rule[0].removeprefix(_TAG) not in ("int", "float", "timestamp")]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def scan_to_next_token(self) -> None:
        """YAML allows tabs after a line's last value, but PyYAML does not."""
        super().scan_to_next_token()
        while blanks := _BLANKS_TO_LINE_END.match(self.buffer, self.pointer):
            self.forward(len(blanks[0]))
            super().scan_to_next_token()


def _number(loader: _Loader, node: yaml.ScalarNode) -> int | float:
    text = node.value.replace("_", "").lower()
    if text.endswith((".inf", ".nan")):
        return float(text.replace(".", ""))
    if text.startswith("0x"):
        return int(text, 16)
    number = Decimal(text)
    whole = "." not in text and number.adjusted() < 100 and number == number.to_integral_value()
    return int(number) if whole else float(number)


_NUMBER = r"[-+]?(\d+(_\d{3})*(\.\d*)?|\.\d+)([eE][-+]?\d{1,4})?|0x[0-9a-fA-F]+|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)"
_Loader.add_implicit_resolver("!number", re.compile(f"(?:{_NUMBER})$", re.ASCII), list("-+.0123456789"))
_Loader.add_constructor("!number", _number)


def read_yaml(path: Path, verbatim: str) -> Any:
    """The file's one document. Values under the top-level key `verbatim` stay text.

    Every problem is a `ValueError`, with the line where there is one.
    """
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"it cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ValueError("it is larger than the 1 MiB that a config may be")
    # Bytes of another encoding do no harm in a comment. In a value they are refused later.
    text = data.decode(json.detect_encoding(data), errors="replace")
    try:
        _check_nesting(text)
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None:
            return None
        _check_nodes(root)
        for key, value in root.value if isinstance(root, yaml.MappingNode) else ():
            for _, entry in (
                value.value if key.value == verbatim and isinstance(value, yaml.MappingNode) else ()
            ):
                entry.tag = _TAG + "str" if isinstance(entry, yaml.ScalarNode) else entry.tag
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        nearby = "".join(text.splitlines()[max(line - 1, 0) : line + 1])
        blanks = " or ".join(name for blank, name in _BAD_BLANKS.items() if blank in nearby)
        hint = f" (YAML does not allow {blanks} here: use plain spaces)" if blanks else ""
        raise ValueError(f"line {line + 1}: {error.problem or error.context}{hint}") from None
    except (yaml.YAMLError, ArithmeticError, LookupError, AttributeError, TypeError) as error:
        raise ValueError(f"it is not YAML: {str(error).splitlines()[0]}") from None


def _check_nesting(text: str) -> None:
    """Before anything recursive sees the text."""
    depth = 0
    for count, event in enumerate(yaml.parse(text, _Loader)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        _check_limits(depth, count)


def _check_limits(depth: int, count: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    if count > MAX_VALUES:
        raise ValueError(f"it holds more than {MAX_VALUES} values")


def _check_nodes(root: yaml.Node) -> None:
    """With aliases expanded, which can make a few lines endless."""
    waiting, count = [(root, 0)], 0
    while waiting:
        node, depth = waiting.pop()
        _check_limits(depth, count := count + 1)
        line = f"line {node.start_mark.line + 1}"
        if isinstance(node, yaml.SequenceNode):
            waiting += [(entry, depth + 1) for entry in node.value]
        elif isinstance(node, yaml.MappingNode):
            seen: dict[str, int] = {}
            for key, value in node.value:
                here = key.start_mark.line + 1
                if isinstance(key, yaml.ScalarNode):
                    if key.value in seen:
                        raise ValueError(
                            f"line {here}: the key {key.value!r} is repeated from line {seen[key.value]}"
                        )
                    seen[key.value] = here
                waiting += [(key, depth + 1), (value, depth + 1)]
        elif "\ufffd" in node.value:
            raise ValueError(f"{line}: {node.value!r} is not UTF-8 or UTF-16: save the file as UTF-8")
        elif getattr(node, "style", None) is None and _TYPOGRAPHIC.search(node.value):
            raise ValueError(
                f"{line}: {node.value!a} has typographic quotes or invisible spaces: type it again"
            )
