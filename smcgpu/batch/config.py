"""A config file, and the runs that it asks for, validated before anything runs."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pydantic

from smcgpu.batch import config_syntax, limits
from smcgpu.errors import ModelError, suggest

_NOT_SWEPT = ("output", "precision", "devices", "sweep", "plots")

Columns = str | list[str]  # one, or those of a vector
Method = Literal["filter", "simulate", "smooth", "pmmh", "particle_gibbs", "smc2", "fit", "infer"]


class _Table(pydantic.BaseModel, strict=True):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, table: Any) -> Any:
        for key in table if isinstance(table, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"there is no key {key!r}. {suggest(key, cls.model_fields)}")
        return table


class Source(_Table):
    """A file of numbers, and what cannot be told from the file itself."""

    file: str
    sheet: str | None = None
    encoding: str | None = None
    decimal: Literal[".", ","] | None = None
    missing: list[str | float] = []
    empty_rows: Literal["skip", "missing"] | None = None


class ArrayFile(Source):
    columns: Columns | None = None


class Data(Source):
    time: str | None = None
    time_format: str | None = None
    gaps: Literal["refuse", "fill", "ignore"] = "refuse"
    observe: list[str] | dict[str, Columns] = []
    inputs: list[str] | dict[str, Columns] = []


class Config(_Table):
    model: str
    method: Method = "filter"
    seed: int = pydantic.Field(0, ge=0, lt=2**32)
    output: str | None = None
    precision: Literal["float32", "float64"] | None = None
    devices: int | Literal["all"] | None = None
    checkpoint_seconds: float = pydantic.Field(60.0, ge=0)
    plots: bool | None = None
    data: Data | None = None
    params: dict[str, Any] = {}
    options: dict[str, Any] = {}
    start: dict[str, Any] | list[dict[str, Any]] | None = None
    args: dict[str, Any] | list[Any] | None = None
    smooth: dict[str, Any] | None = None
    forecast: dict[str, Any] | None = None


class Variant(NamedTuple):
    """One run of a sweep."""

    config: Config
    swept: dict[str, Any]


def read(path: Path, overrides: Sequence[str] = ()) -> list[Variant]:
    """Each override is KEY=VALUE, with a dotted key and a TOML value or a bare word."""
    table = config_syntax.parse_config(path)
    sweep = _axes(path, table.pop("sweep", {}))
    for override in overrides:
        dotted, value = config_syntax.parse_override(override)
        if dotted.startswith("sweep."):
            sweep |= _axes(path, {dotted.removeprefix("sweep."): value})
        else:
            sweep.pop(dotted, None)
            table = _replace_value(table, dotted, value)
    for key, value in (*table.items(), *sweep.items()):
        config_syntax.check_unambiguous(str(key), value)
    _check_sweep_size(path, table, sweep)
    combinations = (dict(zip(sweep, x, strict=True)) for x in itertools.product(*sweep.values()))
    return [Variant(_with(path, table, swept), swept) for swept in combinations]


def validated(kind: Any, table: Any, where: str) -> Any:
    try:
        return kind.model_validate(table)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        keys = [str(key) for key in first["loc"] if not any(c in str(key) for c in "[]")]
        problem = first["msg"].removeprefix("Value error, ")
        raise ModelError(f"{where}, {'.'.join(keys) or 'top level'}: {problem}") from None


def _check_sweep_size(path: Path, table: dict[str, Any], sweep: dict[str, list[Any]]) -> None:
    if (run_count := math.prod(map(len, sweep.values()))) > limits.MAX_RUNS:
        shown_count = f"{run_count:,}" if run_count < 10**18 else "10^18"
        raise ModelError(
            f"{path} sweeps over {shown_count} runs. The limit is {limits.MAX_RUNS:,}."
        )
    value_count = sum(map(config_syntax.count_values, table.values())) + sum(
        max(map(config_syntax.count_values, values)) for values in sweep.values()
    )
    if run_count * value_count > limits.MAX_SWEEP_VALUES:
        raise ModelError(
            f"{path} sweeps over {run_count:,} runs of {value_count:,} values each, and the limit "
            f"is {limits.MAX_SWEEP_VALUES:,} in all. Move large arrays to files, as in "
            '{ file = "X.npy" }.'
        )


def _axes(path: Path, sweep: Any, prefix: str = "") -> dict[str, list[Any]]:
    """By dotted key, whether or not it was written in quotes."""
    if isinstance(sweep, dict):
        parts = [_axes(path, value, f"{prefix}{key}.") for key, value in sweep.items()]
        return {key: values for part in parts for key, values in part.items()}
    if not isinstance(sweep, list) or not sweep or not prefix:
        raise ModelError(f"{path}, sweep: {prefix[:-1] or 'each key'} needs a list of values.")
    if prefix.partition(".")[0] in _NOT_SWEPT:
        raise ModelError(f"{path}, sweep: {prefix[:-1]} must be the same for all runs.")
    return {prefix[:-1]: sweep}


def _with(path: Path, table: dict[str, Any], swept: dict[str, Any]) -> Config:
    for dotted, value in swept.items():
        table = _replace_value(table, dotted, value)
    return validated(Config, table, str(path))


def _replace_value(table: dict[str, Any], dotted_key: str, value: Any) -> dict[str, Any]:
    """Copy only the tables along `dotted_key`, since runs and YAML aliases share the others."""
    *parent_keys, key = dotted_key.split(".")
    if len(parent_keys) >= limits.MAX_DEPTH:
        raise limits.build_depth_error(f"The key {dotted_key[:40]}...")
    root = parent = dict(table)
    for parent_key in parent_keys:
        if not isinstance(child := parent.get(parent_key, {}), dict):
            raise ModelError(f"{dotted_key} cannot be set, since {parent_key} is no table.")
        parent[parent_key] = parent = dict(child)
    parent[key] = value
    return root
