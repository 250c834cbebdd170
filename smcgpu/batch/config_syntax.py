"""TOML, YAML, JSON and `--set` values as Python values, within limits on nesting and expansion."""

import collections
import json
import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.nodes import MappingNode, SequenceNode
from ruamel.yaml.scanner import Scanner

from smcgpu.batch import limits
from smcgpu.batch.text import read_text
from smcgpu.errors import ModelError

_AMBIGUOUS_WORDS = {
    **dict.fromkeys(("yes", "on", "true"), "true"),
    **dict.fromkeys(("no", "off", "false"), "false"),
    **dict.fromkeys(("none", "null"), "null in YAML or JSON"),
}
_MODEL_ARGUMENT_KEYS = ("params", "args", "start")  # whose strings nothing else validates
# tomllib takes quadratic time and memory in the number of parts of a dotted key.
_LONG_DOTTED_KEY = re.compile(
    rf"""\.(?:[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.){{{limits.MAX_DEPTH}}}"""
)


class _AmbiguousWord(str):
    """An unquoted string that other formats read as a boolean or as null."""


class _Scanner(Scanner):
    """Stops at the depth limit, since lookahead takes quadratic time in the open brackets."""

    def fetch_more_tokens(self) -> Any:
        if self.flow_level > limits.MAX_DEPTH:
            raise RecursionError
        return super().fetch_more_tokens()


class _Constructor(SafeConstructor):
    def construct_string(self, node: Any) -> str:
        text = self.construct_scalar(node)
        return text if node.style else _mark_if_ambiguous(text)


_Constructor.add_constructor("tag:yaml.org,2002:str", _Constructor.construct_string)


def parse_config(path: Path) -> dict[str, Any]:
    """Return the top-level table of a config file, in the format that its suffix names."""
    if (suffix := path.suffix.lower()) not in _PARSERS:
        raise ModelError(f"{path} is no config: its name must end in one of {list(_PARSERS)}.")
    if (byte_count := limits.get_file_size(path)) > limits.MAX_CONFIG_BYTES:
        raise ModelError(
            f"{path} has {byte_count:,} bytes, and the limit for a config is "
            f'{limits.MAX_CONFIG_BYTES:,}. Move large arrays to files, as in {{ file = "X.npy" }}.'
        )
    text = read_text(path)
    try:
        table = _PARSERS[suffix](text)
        count_values(table)
    except RecursionError:
        raise limits.build_depth_error(path) from None
    except (ValueError, TypeError, YAMLError) as error:
        cause = " ".join(str(error).split())
        raise ModelError(f"{path} cannot be read as {suffix[1:].upper()}: {cause}") from None
    if not isinstance(table, dict):
        raise ModelError(f"{path} must hold keys and values, such as model and data.")
    return table


def parse_override(override: str) -> tuple[str, Any]:
    """Return the dotted key and the value of KEY=VALUE: TOML, a Python scalar or a bare word."""
    key, separator, text = (part.strip() for part in override.partition("="))
    if not separator:
        raise ModelError(f"--set takes KEY=VALUE, such as options.particles=100, not {override!r}.")
    try:
        value = _parse_toml(f"value = {text.lower() if _is_boolean(text) else text}")["value"]
        count_values(value)
    except RecursionError:
        raise limits.build_depth_error(f"--set {key}") from None
    except ValueError as error:
        if text.startswith(("[", "{")):
            raise ModelError(
                f"--set {key}: {text!r} is not valid TOML: {error}. Write strings in double "
                "quotes, and booleans as true or false."
            ) from None
        value = _mark_if_ambiguous(text)
        if re.fullmatch(r"[+-]?(\.\d+|\d+\.)([eE][+-]?\d+)?", text):
            value = float(text)
    return key, value


def check_unambiguous(key: str, value: Any) -> None:
    """Reject an unquoted `no` and the like in a model's arguments, where it would be truthy."""
    if key.partition(".")[0] not in _MODEL_ARGUMENT_KEYS:
        return
    if isinstance(value, _AmbiguousWord):
        raise ModelError(
            f"{key}: the unquoted word {value} may or may not be a string. "
            f'Write {_AMBIGUOUS_WORDS[value.lower()]}, or "{value}" in quotes.'
        )
    if isinstance(value, dict):
        for name, child in value.items():
            check_unambiguous(f"{key}.{name}", child)
    elif isinstance(value, list):
        for child in value:
            check_unambiguous(key, child)


def count_values(value: Any) -> int:
    """Count scalars and containers. Raise `RecursionError` past `MAX_DEPTH` levels."""
    return _count_nodes(value, _get_children, {}, 0)


def _count_nodes(
    node: Any, get_children: Callable[[Any], Iterable[Any]], counts: dict[int, int], depth: int
) -> int:
    """A shared node counts once for each reference, but is visited only once."""
    if depth > limits.MAX_DEPTH:
        raise RecursionError
    if id(node) not in counts:
        if not (children := get_children(node)):
            return 1
        counts[id(node)] = 1 + sum(
            _count_nodes(child, get_children, counts, depth + 1) for child in children
        )
    return counts[id(node)]


def _get_children(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()


def _get_yaml_children(node: Any) -> Iterable[Any]:
    if isinstance(node, MappingNode):
        return [child for pair in node.value for child in pair]
    return node.value if isinstance(node, SequenceNode) else ()


def _parse_yaml(text: str) -> Any:
    """Aliases are counted on the node graph, since merge keys expand during construction."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner, yaml.Constructor = _Scanner, _Constructor
    if (root := yaml.compose(text)) is None:
        return None
    if _count_nodes(root, _get_yaml_children, {}, 0) > len(text) + limits.MAX_ALIAS_VALUES:
        raise ValueError(
            f"its aliases add more than the limit of {limits.MAX_ALIAS_VALUES:,} values."
        )
    return yaml.constructor.construct_document(root)


def _parse_toml(text: str) -> dict[str, Any]:
    if _LONG_DOTTED_KEY.search(text):
        raise RecursionError
    return tomllib.loads(text)


def _parse_json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_build_unique_dict)


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(table := dict(pairs)) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is repeated")
    return table


def _is_boolean(text: str) -> bool:
    return text.lower() in ("true", "false")


def _mark_if_ambiguous(text: str) -> str:
    is_ambiguous = text.lower() in _AMBIGUOUS_WORDS and text != "none"  # null in no format
    return _AmbiguousWord(text) if is_ambiguous else text


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".toml": _parse_toml,
    ".json": _parse_json,
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
}
