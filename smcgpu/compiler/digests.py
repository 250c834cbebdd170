"""Digests of traced programs, with the values of their constants.

A variable's digest covers the expression that computes it. So a program's digest is the same in
every process, and ignores line numbers, unused code and the order of independent arithmetic.
"""

import dataclasses
import enum
import functools
import hashlib
import inspect
import types
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from numpyro.distributions import Distribution

from smcgpu.compiler import families
from smcgpu.compiler.bytecode import hash_code
from smcgpu.compiler.families.family import Family
from smcgpu.compiler.graph import Graph, Operation, _graph_of, trace
from smcgpu.compiler.site import Site
from smcgpu.compiler.snapshots import ATOMIC_TYPES, Snapshot, hash_content, is_readable

_COMMUTATIVE = ("add", "mul", "and", "or", "eq", "ne")
_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
# Parameters that affect no value, and differ between versions of JAX.
_IGNORED_PARAMETERS = ("sharding", "out_sharding", "weak_type")
_NO_DEFAULT = object()


class Hasher:
    """It computes digests, and records what they could not cover.

    Attributes:
        has_callbacks: Whether a program calls Python when it runs.
        has_nested_arrays: Whether a nested jaxpr has a NumPy constant, which is not a copy.
        is_complete: Whether equal digests imply equal programs in different processes.
    """

    def __init__(self) -> None:
        self.has_callbacks, self.has_nested_arrays, self.is_complete = False, False, True
        self._digests: dict[int, tuple[str, Any]] = {}  # with the value, which keeps its id unique
        self._is_in_derivative = False

    def hash_graph(self, graph: Graph, input_names: Sequence[str] | None = None) -> str:
        """Inputs are identified by `input_names`, or else by position."""
        names = input_names or range(len(graph.inputs))
        digests = {
            variable: hash_parts("input", name, variable.shape, str(variable.dtype))
            for variable, name in zip(graph.inputs, names, strict=True)
        }
        for variable in graph.used & graph.constants.keys():
            value = graph.constants[variable]
            if variable.is_numeric and not isinstance(value, jax.Array):
                value = np.asarray(value, variable.dtype)
            digests[variable] = self.hash_value(value)
        effects = ""  # the digest of the latest site or effect, which covers the earlier ones
        for operation in graph.operations:
            operands = [digests[variable] for variable in operation.inputs]
            if _is_identity(operation):
                digests[operation.outputs[0]] = operands[0]
                continue
            operands = sorted(operands) if operation.name in _COMMUTATIVE else operands
            digest = hash_parts(operation.name, self._hash_parameters(operation), operands)
            if operation.has_effects or operation.name == "site":
                effects = digest = hash_parts(effects, digest)
            digests |= {v: f"{digest}[{index}]" for index, v in enumerate(operation.outputs)}
        return hash_parts(effects, [digests[variable] for variable in graph.outputs])

    def hash_value(self, value: Any) -> str:
        if isinstance(value, enum.Enum):
            return f"{type(value).__name__}.{value.name}"
        if type(value) in ATOMIC_TYPES or isinstance(value, np.dtype):
            return repr(value)
        if isinstance(value, np.integer):
            return repr(int(value))
        if id(value) not in self._digests:
            self._digests[id(value)] = "cycle", value
            self._digests[id(value)] = self._hash_object(value), value
        return self._digests[id(value)][0]

    def _hash_object(self, value: Any) -> str:
        if isinstance(value, jax.Array) and not is_readable(value):
            self.is_complete = False
            return f"array {id(value)}"
        if isinstance(value, jax.Array | np.ndarray | np.generic):
            return hash_content(value).hex()
        if graph := _as_graph(value):
            arrays = (x for x in graph.constants.values() if isinstance(x, np.ndarray) and x.ndim)
            self.has_nested_arrays |= graph is not value and next(arrays, None) is not None
            return self.hash_graph(graph)
        if isinstance(value, Site):
            slots = value.operands(range(value.layout.num_leaves))
            return self._hash_fields(value, line=None, layout=slots)
        if isinstance(value, Family):
            return _get_family_names().get(value) or self._hash_fields(value)
        if isinstance(value, tuple) and hasattr(value, "_field_defaults"):
            return self._hash_mapping(_drop_defaults(value._asdict(), value._field_defaults))  # type: ignore[attr-defined]
        if isinstance(value, tuple | list):
            return hash_parts(*map(self.hash_value, value))
        if isinstance(value, frozenset | set):
            return hash_parts(*sorted(map(self.hash_value, value)))
        if isinstance(value, Mapping):
            return self._hash_mapping(value)
        if isinstance(value, type):
            return value.__name__
        if isinstance(value, Distribution | Exception):  # an opaque family's graphs stand for them
            return type(value).__name__
        if isinstance(value, functools.partial):
            return self.hash_value((value.func, value.args, value.keywords))
        if isinstance(value, types.FunctionType) and _is_engine_code(value.__globals__["__name__"]):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return self.hash_value((hash_code(value.__code__), cells, value.__defaults__))
        if _is_engine_code(type(value).__module__):
            return self._hash_mapping(vars(value))
        if type(value).__module__.startswith("jax.") and hasattr(value, "params"):
            return self.hash_value((type(value), value.params))  # a high-level primitive
        if not callable(value) and " at 0x" not in (text := repr(value)):
            return text  # JAX prints its programs with these
        snapshot = Snapshot(value)
        self.has_callbacks = True
        self.is_complete &= snapshot.is_complete
        return snapshot.compute_digest()

    def _hash_mapping(self, mapping: Mapping[Any, Any]) -> str:
        return hash_parts(*sorted((repr(k), self.hash_value(v)) for k, v in mapping.items()))

    def _hash_fields(self, instance: Any, **replacements: Any) -> str:
        """A field that has its default is left out, so that adding one changes no digest."""
        fields = dataclasses.fields(instance)
        values = {field.name: getattr(instance, field.name) for field in fields} | replacements
        return self._hash_mapping(_drop_defaults(values, {x.name: x.default for x in fields}))

    def _hash_parameters(self, operation: Operation) -> str:
        parameters = {
            name: value
            for name, value in operation.params.items()
            if value is not None and name not in _IGNORED_PARAMETERS
        }
        if operation.name in _CUSTOM_DERIVATIVES:
            parameters = {"call": parameters["call_jaxpr"], "rule": self._hash_rule(operation)}
        elif operation.name == "debug_callback":  # it returns nothing, and may collect its inputs
            self.has_callbacks, parameters = True, {}
        return self._hash_mapping(parameters)

    def _hash_rule(self, operation: Operation) -> str | None:
        """The digest of a custom derivative, which JAX traces only when it is first used."""
        if self._is_in_derivative:  # a rule may call its own function
            return None
        self._is_in_derivative = True
        try:
            examples = [variable.example for variable in operation.inputs]
            return self.hash_graph(trace(functools.partial(_apply_rule, operation), *examples)[0])
        except Exception as error:  # a fault only for a call that differentiates the model
            return type(error).__name__
        finally:
            self._is_in_derivative = False


def hash_parts(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _as_graph(value: Any) -> Graph | None:
    if isinstance(value, core.ClosedJaxpr):
        return _graph_of(value)
    if isinstance(value, core.Jaxpr):  # the values of its constants are another parameter
        return _graph_of(types.SimpleNamespace(jaxpr=value, consts=range(len(value.constvars))))
    return value if isinstance(value, Graph) else None


def _apply_rule(operation: Operation, *operands: Any) -> Any:
    constant_count = operation.params["num_consts"]

    def apply(*arguments: Any) -> list[Any]:
        outputs = operation.apply(*operands[:constant_count], *arguments)
        return [x for x in outputs if jnp.issubdtype(x.dtype, jnp.inexact)]

    outputs, pull_back = jax.vjp(apply, *operands[constant_count:])
    return outputs, [x for x in pull_back(outputs) if x.dtype != jax.dtypes.float0]


def _is_identity(operation: Operation) -> bool:
    is_conversion = operation.name == "convert_element_type"
    return is_conversion and operation.inputs[0].dtype == operation.outputs[0].dtype


def _is_engine_code(module: str) -> bool:
    return module.startswith(("smcgpu.compiler.", "smcgpu.kernels."))


def _drop_defaults(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in values.items() if x is not defaults.get(name, _NO_DEFAULT)}


@functools.cache
def _get_family_names() -> dict[Family, str]:
    """Those of the constants that hold the built-in families."""
    modules = [module for _, module in inspect.getmembers(families, inspect.ismodule)]
    members = [member for module in modules for member in vars(module).items()]
    return {value: name for name, value in members if isinstance(value, Family)}
