"""A record of all that some functions can read, which is far cheaper to check than a trace.

It follows globals, closures, defaults, attributes and containers. A value of any kind that is not
listed here, such as `open` or a random generator, makes the snapshot incomplete: never current.
"""

import collections
import contextlib
import enum
import functools
import hashlib
import itertools
import logging
import operator
import pickle
import sys
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from smcgpu.compiler import libraries
from smcgpu.compiler.bytecode import Path, find_references, hash_code

ATOMIC_TYPES = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented)}
)
_CONTAINER_TYPES = (tuple, list, set, frozenset, dict, collections.OrderedDict)
_INSPECTED_BASES = {
    *(object, typing.Generic, types.SimpleNamespace, functools.partial, int, float, str),
    *_CONTAINER_TYPES,
}
_JITTED_TYPE = type(jax.jit(abs))
# The attributes that hold all that a model can read from an instance of these types.
_STATE_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    logging.Logger: (),
    types.GenericAlias: (),
    types.UnionType: (),
    types.GetSetDescriptorType: (),
    types.MemberDescriptorType: (),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    slice: ("start", "stop", "step"),
    _JITTED_TYPE: ("__wrapped__",),
}
_METADATA = """
    __abstractmethods__ __annotate__ __annotate_func__ __annotations__ __annotations_cache__
    __dataclass_fields__ __dataclass_params__ __doc__ __firstlineno__ __module__ __orig_bases__
    __parameters__ __repr__ __replace__ __signature__ __slotnames__ __static_attributes__
    __type_params__ _abc_impl _retained_traces
"""
_IGNORED_ATTRIBUTES = frozenset(_METADATA.split())
_NAMED_TUPLE_METHODS = {"__new__", "__getnewargs__", "_asdict", "_make", "_replace"}
_MAX_VISITS_WHEN_INCOMPLETE = 1000
_MISSING = object()


class Snapshot:
    """The state that is reachable from `roots`.

    Attributes:
        is_complete: Whether every reachable value is of a kind whose changes can be detected.
        containers: The dicts, lists, cells and classes that were reached, each with the names
            that are read of it if not all are.
    """

    def __init__(self, *roots: Any) -> None:
        self.is_complete = True
        self.containers: list[tuple[Any, Sequence[str]]] = []
        self._readers: list[Callable[[], Iterable[Any]]] = []  # compared by identity
        self._namespaces: list[dict[str, Any]] = []  # in which `_names` are looked up
        self._names: list[str] = []
        self._hashed: list[tuple[Any, bytes]] = []  # compared by content
        self._tokens: list[Any] = []
        self._visited: dict[int, tuple[int, Any]] = {}
        self._pending = collections.deque(roots)
        remaining_visits = _MAX_VISITS_WHEN_INCOMPLETE
        while self._pending and remaining_visits:
            self._visit(self._pending.popleft())
            remaining_visits -= not self.is_complete
        self._references = self._read_references()

    def is_current(self) -> bool:
        """Whether nothing that the roots can read has changed."""
        if not self.is_complete:
            return False
        references = self._read_references()
        return (
            len(references) == len(self._references)
            and all(map(operator.is_, references, self._references))
            and all(hash_content(value) == digest for value, digest in self._hashed)
        )

    def compute_digest(self) -> str:
        """Of the bytecode and values that were reached. It is the same in every process."""
        tokens = [hash_content(x) if isinstance(x, jax.Array) else x for x in self._tokens]
        return hashlib.sha256(repr(tokens).encode()).hexdigest()

    def list_arrays(self) -> list[np.ndarray]:
        return [value for value, _ in self._hashed if isinstance(value, np.ndarray)]

    def _read_references(self) -> list[Any]:
        variables = map(dict.get, self._namespaces, self._names, itertools.repeat(_MISSING))
        return [*variables, *itertools.chain.from_iterable(map(operator.call, self._readers))]

    def _mark_unknown(self) -> None:
        self.is_complete = False
        self._tokens.append("unknown")

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind in ATOMIC_TYPES or isinstance(value, np.number | np.bool_ | np.dtype):
            self._tokens.append(repr(value))
            return
        if id(value) in self._visited:
            self._tokens.append(self._visited[id(value)][0])
            return
        self._visited[id(value)] = len(self._visited), value
        if isinstance(value, jax.Array):
            if is_readable(value):
                self._tokens.append(value)
            else:
                self._mark_unknown()
        elif (kind is np.ndarray and not value.dtype.hasobject) or _is_pandas_data(value):
            self._hashed.append((value, digest := hash_content(value)))
            self._tokens.append(digest)
        elif isinstance(value, types.ModuleType):
            self._visit_module(value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif callable(value) and (name := libraries.get_exported_name(value)):
            self._tokens.append(name)
        elif kind is types.FunctionType:
            self._visit_function(value)
        elif kind is jax.tree_util.PyTreeDef:
            self._enqueue("treedef", [value.node_data(), *value.children()])
        elif kind in _STATE_ATTRIBUTES:
            self._enqueue(kind.__name__, [getattr(value, name) for name in _STATE_ATTRIBUTES[kind]])
        elif all(x in _INSPECTED_BASES or libraries.is_python_class(x) for x in kind.__mro__):
            self._visit_instance(value)
        else:
            self._mark_unknown()

    def _enqueue(self, label: Any, values: Iterable[Any]) -> None:
        values = list(values)
        if ATOMIC_TYPES.issuperset(map(type, values)):
            self._tokens.append((label, repr(values)))
        else:
            self._tokens.append((label, len(values)))
            self._pending.extend(values)

    def _visit_module(self, module: types.ModuleType) -> None:
        """A module that is used as a value, so that any of its attributes may be read."""
        has_impure_parts = module.__name__ in ("builtins", "numpy", "scipy")
        if libraries.is_pure_module(module.__name__) and not has_impure_parts:
            self._tokens.append(module.__name__)
        else:
            self._mark_unknown()
            self._pending.extend(x for x in vars(module).values() if type(x) is np.ndarray)

    def _visit_class(self, cls: type) -> None:
        if libraries.is_pure_class(cls):
            self._tokens.append(cls.__name__)
        elif libraries.is_user_module(cls.__module__) or libraries.is_pure_module(cls.__module__):
            generated = set[str]()
            if issubclass(cls, tuple) and "_fields" in vars(cls):
                generated = {*_NAMED_TUPLE_METHODS, *vars(cls)["_fields"]}
            elif issubclass(cls, enum.Enum):
                generated = {name for name in vars(cls) if name[0] == name[-1] == "_"}
            self.containers.append((cls, [*vars(cls).keys() - _IGNORED_ATTRIBUTES]))
            self._enqueue("class", [type(cls), *cls.__bases__])
            self._visit_attributes(vars(cls), generated)
        else:
            self._mark_unknown()

    def _visit_attributes(self, attributes: Mapping[str, Any], ignored: Iterable[str] = ()) -> None:
        names = sorted(attributes.keys() - _IGNORED_ATTRIBUTES - {*ignored}, key=str)
        self._readers.append(lambda: (*attributes, *attributes.values(), _MISSING))
        self._enqueue(names, [attributes[name] for name in names])

    def _visit_instance(self, value: Any) -> None:
        self._enqueue("instance", [type(value)])
        if isinstance(value, dict):
            self.containers.append((value, ()))
            self._readers.append(lambda: (*dict.keys(value), *dict.values(value), _MISSING))
            self._enqueue("items", [*dict.keys(value), *dict.values(value)])
        elif base := next((x for x in _CONTAINER_TYPES if isinstance(value, x)), None):
            if base in (list, set):
                self._readers.append(lambda: (*base.__iter__(value), _MISSING))
            if base is list:
                self.containers.append((value, ()))
            items = base.__iter__(value)
            self._enqueue("items", sorted(items, key=repr) if base in (set, frozenset) else items)
        elif isinstance(value, functools.partial):
            self._enqueue("partial", [value.func, value.args, value.keywords])
        elif isinstance(value, int | float | str):
            self._tokens.append(repr(value))
        if type(value).__dictoffset__:
            self.containers.append((vars(value), ()))
            self._readers.append(lambda: (type(value), vars(value)))
            self._visit_attributes(vars(value))
        classes = filter(libraries.is_python_class, type(value).__mro__)
        members = [member for cls in classes for member in vars(cls).values()]
        if slots := [x for x in members if isinstance(x, types.MemberDescriptorType)]:
            self.containers.append((value, [slot.__name__ for slot in slots]))
            self._readers.append(lambda: [getattr(value, x.__name__, None) for x in slots])
            self._enqueue("slots", self._readers[-1]())

    def _visit_function(self, function: types.FunctionType) -> None:
        code, module = function.__code__, function.__globals__.get("__name__")
        references = find_references(code)
        self._readers.append(lambda: (function.__code__, function.__defaults__))
        if vars(function):
            self._visit_attributes(vars(function))
        self._enqueue("defaults", [function.__defaults__, function.__kwdefaults__])
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self.containers.append((cell, ["cell_contents"]))
            self._readers.append(functools.partial(_read_cell, cell))
            for path in [x for x in references.cell_paths if x[0] == name] or [(name,)]:
                self._visit_path(*_read_cell(cell), path[1:])
        if libraries.is_pure_module(module):  # a wrapper, such as what `jax.vmap` returns
            self._tokens.append(code.co_qualname)
            return
        if not libraries.is_user_module(module):
            self._mark_unknown()
            return
        self._tokens.append(hash_code(code))
        if not references.names.isdisjoint(libraries.IMPURE_NAMES):
            self._mark_unknown()
        self._enqueue("imports", [sys.modules.get(name, sys) for name in references.imports])
        for name, *attributes in references.global_paths:
            if (value := self._read_variable(function.__globals__, name)) is not _MISSING:
                self._visit_path(value, tuple(attributes))
            elif not libraries.is_pure_builtin(name):
                self._mark_unknown()

    def _visit_path(self, value: Any, attributes: Path) -> None:
        """Visit only the given `attributes` of a module, and the whole of any other value."""
        if value is _MISSING:  # an empty cell
            self._tokens.append("unbound")
        elif not isinstance(value, types.ModuleType) or not attributes:
            self._pending.append(value)
        elif libraries.is_pure_module(value.__name__):
            member = self._read_variable(vars(value), attributes[0])
            self._tokens.append(value.__name__)
            if isinstance(member, types.ModuleType):
                self._visit_path(member, attributes[1:])
        elif libraries.is_user_module(value.__name__) and attributes[0] in vars(value):
            self._visit_path(self._read_variable(vars(value), attributes[0]), attributes[1:])
        else:
            self._mark_unknown()

    def _read_variable(self, namespace: dict[str, Any], name: str) -> Any:
        self.containers.append((namespace, [name]))
        self._namespaces.append(namespace)
        self._names.append(name)
        return namespace.get(name, _MISSING)


def is_readable(array: Any) -> bool:
    """Whether this process has all the values of a JAX array."""
    if isinstance(array, jax.core.Tracer) or array.is_deleted():
        return False
    return array.is_fully_addressable or array.is_fully_replicated


def hash_content(value: Any) -> bytes:
    """The digest of a pandas object, or of an array's shape, dtype and values."""
    if _is_pandas_data(value):
        return hashlib.sha256(pickle.dumps(value)).digest()
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        with jax.ensure_compile_time_eval():
            value = jax.random.key_data(value)
    array = np.asarray(value, order="C")
    digest = hashlib.sha256(f"{array.dtype.str}{array.shape}".encode())
    digest.update(array.reshape(-1).view(np.uint8))
    return digest.digest()


def _is_pandas_data(value: Any) -> bool:
    kind = type(value)
    if kind.__name__ not in ("DataFrame", "Series") or not kind.__module__.startswith("pandas"):
        return False
    dtypes = value.dtypes if value.ndim > 1 else [value.dtype]
    return not any(isinstance(dtype, np.dtypes.ObjectDType) for dtype in dtypes)


def _read_cell(cell: types.CellType) -> tuple[Any]:
    with contextlib.suppress(ValueError):
        return (cell.cell_contents,)
    return (_MISSING,)
