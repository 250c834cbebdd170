"""One run: its config resolved into calls of the public functions."""

import collections.abc
import dataclasses
import functools
import hashlib
import inspect
import json
import secrets
from pathlib import Path
from typing import Any

import jax

import smcgpu
from smcgpu.batch.config import Config, Data, validated
from smcgpu.batch.data import Table
from smcgpu.batch.loading import Loader, check_names
from smcgpu.errors import InferenceError, ModelError
from smcgpu.inference import options
from smcgpu.inference.devices import chosen_devices
from smcgpu.inference.identity import Identity, identify_model, identify_program
from smcgpu.inference.precision import run_with_fallback, run_without_fallback
from smcgpu.kernels.numerics import real_type
from smcgpu.results.labels import Times
from smcgpu.results.transfers import copy_to_host

_FILLED = [
    *("key", "model", "program", "data", "params", "inputs", "result"),
    *("start", "args", "kwargs", "devices"),
]
_LEARNING = ("pmmh", "particle_gibbs", "smc2", "fit")
_NO_TABLE = Table(None, {}, {})  # type: ignore[arg-type]
_TABLES = {  # which methods each of a config's tables is for
    "start": ("fit",),
    "args": ("infer",),
    "smooth": ("filter", *_LEARNING),
    "forecast": ("filter", "smooth", *_LEARNING),
    "devices": ("filter", *_LEARNING),
    "data": ("filter", "simulate", "smooth", *_LEARNING),
    "params": ("filter", "simulate", "smooth", *_LEARNING),
}


@dataclasses.dataclass(frozen=True)
class Run:
    config: Config
    model: Any
    table: Table
    params: dict[str, Any]
    options: dict[str, dict[str, Any]]  # for "result", and for "smooth" and "forecast" if asked for
    future: Table  # the inputs of a forecast
    provenance: dict[str, Any]
    inputs: list[Path]  # the files of data
    _identities: dict[bool, Identity] = dataclasses.field(default_factory=dict, init=False)

    @staticmethod
    def of(config: Config, loader: Loader) -> "Run":
        method = config.method
        for name, methods in _TABLES.items():
            if getattr(config, name) != Config.model_fields[name].default and method not in methods:
                raise ModelError(f"{name} is for the methods {list(methods)}, not for {method}.")
        if config.data is None and method not in ("simulate", "infer"):
            raise ModelError(f"{method} needs data, with a file and the columns to observe.")
        kind = collections.abc.Callable if method == "infer" else smcgpu.Model
        model, models = loader.code(config.model, kind), loader.digests()
        table = loader.table(config.data) if config.data else _NO_TABLE
        ahead, future = dict(config.forecast or {}), _NO_TABLE
        if "data" in ahead:
            future = loader.table(validated(Data, ahead.pop("data"), "forecast.data"))
        calls = {"result": _options("options", method, config.options, table, loader)}
        calls["result"] |= _own_arguments(config, loader)
        if config.smooth is not None:
            calls["smooth"] = _options("smooth", "smooth", config.smooth, table, loader)
        if config.forecast is not None:
            calls["forecast"] = _options("forecast", "forecast", ahead, future, loader)
            if future.inputs.keys() != table.inputs.keys():
                raise ModelError(f"forecast.data must give the inputs {list(table.inputs)}.")
        params = loader.value("params", config.params)
        provenance: dict[str, Any] = {
            "config": config.model_dump(exclude={"output", "checkpoint_seconds", "precision"}),
            "precision": real_type().name,
            "model_sha256": models,
            "data_sha256": loader.digests(),
        }
        inputs = [loader.folder / name for name in provenance["data_sha256"]]
        return Run(config, model, table, params, calls, future, provenance, inputs)

    @functools.cached_property
    def fingerprint(self) -> str:
        """The digest of the config, the source files and the data. Defaults count as not given."""
        counted = self.provenance["config"].keys() - {"plots"}
        given = self.config.model_dump(include=counted, exclude_defaults=True)
        text = json.dumps(self.provenance | {"config": given}, sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()

    def identify(self, is_promoted: bool = False) -> Identity:
        """It covers what `fingerprint` cannot: the modules and files that the model's code uses.

        Results that were promoted to float64 also depend on digits that a 32-bit trace drops.
        """
        if is_promoted not in self._identities:
            try:
                self._identities[is_promoted] = (
                    run_without_fallback(self._identify_calls, "the results are in float64")
                    if is_promoted
                    else run_with_fallback(self._identify_calls)
                )
            except Exception:  # the run itself reports the error; no stored result matches
                self._identities[is_promoted] = Identity(secrets.token_hex(32), "")
        return self._identities[is_promoted]

    def _identify_calls(self) -> Identity:
        options = self.options["result"]
        if self.config.method == "infer":
            return identify_program(self.model, options.get("args", ()), options.get("kwargs"))
        starts = options.get("start", {})
        guides = [
            {name: call[name] for name in ("proposal", "lookahead") if name in call}
            for call in self.options.values()
        ]
        tables: dict[str, Any] = {"data": self.table.observed, "inputs": self.table.inputs}
        identities = [
            identify_model(self.model, self.params | start, **tables, **guide)
            for start in (starts if isinstance(starts, list) else [starts])
            for guide in [each for each in guides if each] or [{}]
        ]
        return functools.reduce(Identity.combine, identities)

    def explain(self) -> smcgpu.Explanation:
        if self.config.method in ("infer", "simulate"):
            raise ModelError(f"explain is for the methods that filter, not {self.config.method}.")
        known, params = inspect.signature(smcgpu.explain).parameters, self.params
        chosen = {name: x for name, x in self.options["result"].items() if name in known}
        if self.config.method in _LEARNING:  # their filters have the unknowns fixed
            chosen.pop("move", None)
            start = self.options["result"].get("start", {})
            params = params | (start[0] if isinstance(start, list) else start)
            one = {name: x[:1] for name, x in self.table.inputs.items()}
            drawn = smcgpu.simulate(
                jax.random.key(0), self.model, params, steps=1, inputs=one
            ).draws
            params = params | {name: x[0] for name, x in drawn.items()}
        return smcgpu.explain(
            self.model, self.table.observed, params, inputs=self.table.inputs, **chosen
        )

    def call(self, name: str, fitted: Any = None) -> Any:
        """The "result", or from that the "smooth" or the "forecast"."""
        method = self.config.method if name == "result" else name
        table = self.future if name == "forecast" else self.table
        key = jax.random.key(self.config.seed)
        key = key if name == "result" else jax.random.fold_in(key, 1 + (name == "forecast"))
        learnt = name == "smooth" and self.config.method in _LEARNING
        arguments = {"infer": (), "simulate": (self.params,), "forecast": (fitted,)}.get(
            method, (table.observed, fitted if learnt else self.params)
        )
        inputs = {} if method == "infer" else {"inputs": table.inputs}
        try:
            result = getattr(smcgpu, method)(
                key, self.model, *arguments, **inputs, **self.options[name]
            )
        except InferenceError as error:
            if name != "forecast" and self.config.data and self.config.data.time and error.row >= 0:
                error.add_note(f"That row's {table.times.name} is {table.times[error.row]}.")
            raise
        result = jax.tree.map(
            lambda x: x if getattr(x, "is_fully_addressable", True) else copy_to_host(x), result
        )
        labelled = table.times is not None and (name != "forecast" or table.times.name != "row")
        return dataclasses.replace(result, times=Times(table.times)) if labelled else result


def _options(where: str, method: str, given: Any, table: Table, loader: Loader) -> dict[str, Any]:
    if method in ("simulate", "forecast") and table.times is not None:
        given = {"steps": len(table.times)} | given
    call = getattr(smcgpu, method)
    check_names(where, call, given, _FILLED)
    loaded = {name: loader.option(where, name, value) for name, value in given.items()}
    return options.read(call, loaded, f"{where}.")


def _own_arguments(config: Config, loader: Loader) -> dict[str, Any]:
    """Those that have a place of their own in a config."""
    found: dict[str, Any] = {"devices": config.devices} if chosen_devices(config.devices) else {}
    if config.method == "fit":
        if not config.start:
            raise ModelError("fit needs start, a table of first values.")
        found["start"] = loader.value("start", config.start)
    if isinstance(config.args, dict):
        found["kwargs"] = {name: loader.value(f"args.{name}", x) for name, x in config.args.items()}
    elif config.args:
        found["args"] = [loader.value(f"args[{at}]", x) for at, x in enumerate(config.args)]
    return found
