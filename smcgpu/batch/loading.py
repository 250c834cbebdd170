"""What a config refers to: Python objects, files and options that are tables."""

import collections.abc
import importlib
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpyro.distributions import constraints

import smcgpu
from smcgpu.batch import config
from smcgpu.batch.config import ArrayFile, Data
from smcgpu.batch.data import Table, read_array, read_table
from smcgpu.batch.manifests import hash_file
from smcgpu.errors import ModelError, suggest

_MOVES = {"random_walk": smcgpu.RandomWalk, "mala": smcgpu.MALA, "hmc": smcgpu.HMC}
_CONSTRAINTS = ("positive", "real", "unit_interval", "simplex", "positive_definite")


class Loader:
    """It reads each thing once, however many runs use it. Paths are relative to `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._loaded: dict[str, tuple[Any, dict[str, str]]] = {}
        self._digests: dict[str, str] = {}

    def digests(self) -> dict[str, str]:
        """The SHA-256 of each file that was used since this was last asked."""
        found, self._digests = self._digests, {}
        return found

    def code(self, reference: Any, kind: Any) -> Any:
        """The `kind` of object that "file.py:name" or "package.module:name" names."""
        source, _, name = str(reference).rpartition(":")
        if not source:
            raise ModelError(f'Expected "file.py:name" or "module:name", not {reference!r}.')
        module = self._once(source, lambda: self._module(source))
        found = {key: value for key, value in vars(module).items() if isinstance(value, kind)}
        if name not in found:
            noun = "smcgpu.Model" if kind is smcgpu.Model else "function"
            raise ModelError(f"{source} has no {noun} named {name!r}. {suggest(name, found)}")
        return found[name]

    def table(self, data: Data) -> Table:
        path = self.folder / data.file
        return self._once(repr(data), lambda: (read_table(path, data), {data.file: path}))

    def value(self, where: str, value: Any) -> Any:
        """With lists of numbers as arrays, and tables that name a file or a function resolved."""
        if isinstance(value, dict) and "file" in value:
            source = config.validated(ArrayFile, value, where)
            path = self.folder / source.file
            return self._once(repr(source), lambda: (read_array(path, source), {source.file: path}))
        if isinstance(value, dict) and ":" in str(value.get("kind")):
            make = self.code(value["kind"], collections.abc.Callable)
            return self._made(where, {value["kind"].lower(): make}, value)
        if isinstance(value, dict):
            return {key: self.value(f"{where}.{key}", item) for key, item in value.items()}
        if not isinstance(value, list):
            return value
        if any(isinstance(item, str | dict) for item in value):
            return [self.value(f"{where}[{place}]", item) for place, item in enumerate(value)]
        try:
            return np.array(value)
        except ValueError:
            raise ModelError(f"{where} is a list whose rows differ in length.") from None

    def option(self, where: str, name: str, value: Any) -> Any:
        where = f"{where}.{name}"
        if name in ("proposal", "lookahead"):
            return self.code(value, collections.abc.Callable)
        if name == "move" and value not in ("auto", False, None):
            return None if value == "none" else self._made(where, _MOVES, value)
        if name == "optimiser":
            import optax  # slow to load

            kinds = {n: x for n, x in vars(optax).items() if "learning_rate" in _parameters(x)}
            return self._made(where, kinds, value)
        if name == "constraints" and isinstance(value, dict):
            return {key: _constraint(f"{where}.{key}", each) for key, each in value.items()}
        return value

    def _made(self, where: str, kinds: dict[str, Any], value: Any) -> Any:
        arguments = dict(value) if isinstance(value, dict) else {"kind": value}
        if (kind := str(arguments.pop("kind", "")).lower()) not in kinds:
            raise ModelError(f"{where} has no kind {kind!r}. {suggest(kind, kinds)}")
        check_names(where, kinds[kind], arguments)
        return self._once(repr((kind, arguments)), lambda: (kinds[kind](**arguments), {}))

    def _once(self, key: str, load: Any) -> Any:
        if key not in self._loaded:
            value, files = load()
            self._loaded[key] = value, {name: hash_file(path) for name, path in files.items()}
        self._digests |= self._loaded[key][1]
        return self._loaded[key][0]

    def _module(self, source: str) -> tuple[ModuleType, dict[str, Path]]:
        """And its file, with those of the neighbours that it imports."""
        if not source.endswith(".py"):
            try:
                module = importlib.import_module(source)
            except ModuleNotFoundError as error:
                raise ModelError(f"{source!r} cannot be imported: {error}.") from None
            return module, {source: Path(str(module.__file__))}
        file = (self.folder / source).resolve()
        spec: Any = importlib.util.spec_from_file_location(f"_smcgpu_user_{file.stem}", file)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        sys.path.append(str(file.parent))
        # Python would reuse cached bytecode after an edit that keeps the size and the second.
        exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
        own = {
            name: Path(path)
            for name, each in list(sys.modules.items())
            if (path := vars(each).get("__file__") if isinstance(each, ModuleType) else None)
            and not name.startswith(("smcgpu", "__"))
            and path.startswith(str(file.parent / name.partition(".")[0]))
        }
        return module, {source: file} | own


def check_names(where: str, function: Any, options: Any, filled: Any = ()) -> None:
    """That `options` are keywords of `function`, with all that it needs but those `filled`."""
    known = {name: each for name, each in _parameters(function).items() if name not in filled}
    for name in options.keys() & {*filled}:
        raise ModelError(f"{where}: {name!r} is not an option; it has a place of its own.")
    for name in options.keys() - known.keys():
        raise ModelError(f"{where} has no option {name!r}. {suggest(name, known)}")
    for name in known.keys() - options.keys():
        if known[name].default is inspect.Parameter.empty:
            raise ModelError(f"{where} needs {name}.")


def _parameters(function: Any) -> Any:
    plain = inspect.isfunction(function) or function in _MOVES.values()
    return inspect.signature(function).parameters if plain else {}


def _constraint(where: str, value: Any) -> Any:
    if isinstance(value, list) and [type(x) in (int, float) for x in value] == [True, True]:
        return constraints.interval(*value)
    if value not in _CONSTRAINTS:
        raise ModelError(f"{where} must be [low, high], or a name. {suggest(value, _CONSTRAINTS)}")
    return getattr(constraints, value)
