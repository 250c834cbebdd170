"""A traced function as a flat list of operations. All knowledge of jaxprs is in this module."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.extend import core

from smcgpu.compiler.lines import user_line
from smcgpu.compiler.numpy_constants import register_constant
from smcgpu.kernels.numerics import Shape


@dataclasses.dataclass(frozen=True, eq=False)
class Variable:
    shape: Shape
    dtype: Any

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def example(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    @property
    def is_numeric(self) -> bool:
        """False for keys, tokens and the like."""
        return isinstance(self.dtype, np.dtype) and self.dtype.kind in "biufc"


@dataclasses.dataclass(frozen=True, eq=False)
class Operation:
    primitive: core.Primitive
    params: dict[str, Any]
    inputs: tuple[Variable, ...]
    outputs: tuple[Variable, ...]
    has_effects: bool = False
    traceback: Any = None
    shields: bool = False  # a selection whose other case matters only in an untaken branch

    @property
    def line(self) -> str:
        """Where in the model's own code it was written."""
        frames = self.traceback.frames if self.traceback else []
        return user_line((frame.file_name, frame.line_num) for frame in frames)

    @property
    def name(self) -> str:
        return self.primitive.name

    def apply(self, *values: Any) -> Sequence[Array]:
        result = self.primitive.bind(*values, **self.primitive.get_bind_params(self.params))
        return result if self.primitive.multiple_results else [result]

    def nested(self) -> Iterator["Operation"]:
        """Every operation inside this one's branches or body, with no inputs or outputs."""
        for jaxpr in core.jaxprs_in_params(self.params):
            for equation in jaxpr.eqns:
                inner = Operation(
                    equation.primitive, equation.params, (), (), bool(equation.effects)
                )
                yield inner
                yield from inner.nested()

    def branches(self) -> list["Graph"] | None:
        """Those of a `cond`, whose first input picks one, and whose others are theirs."""
        if self.primitive is not lax.cond_p or "branches_platforms" in self.params:
            return None
        return list(map(_graph_of, self.params["branches"]))

    def bodies(self) -> list["Graph"]:
        """Those of a `cond`, a loop or a `jax.checkpoint`, which take its last inputs."""
        if self.primitive is core.primitives.remat_p:
            return [_graph_of(core.ClosedJaxpr(self.params["jaxpr"], ()))]
        return [loop.body] if (loop := self.loop()) else self.branches() or []

    def loop(self) -> "Loop | None":
        params = self.params
        if self.primitive is lax.scan_p:
            if "ft_in" in params:
                fixed, carried, _ = (len(list(part)) for part in params["ft_in"].unpack())
            else:
                fixed, carried = params["num_consts"], params["num_carry"]
            body = _graph_of(params["jaxpr"])
            return Loop(body, None, fixed, carried, params["length"], params["reverse"])
        if self.primitive is not lax.while_p:
            return None
        test, body = _graph_of(params["cond_jaxpr"]), _graph_of(params["body_jaxpr"])
        own, other = params["cond_nconsts"], params["body_nconsts"]
        inputs = (*test.inputs[:own], *body.inputs)
        test = test.fed([*test.inputs[:own], *body.inputs[other:]])
        test, body = (dataclasses.replace(each, inputs=inputs) for each in (test, body))
        return Loop(body, test, own + other, len(body.outputs), None, False)


class Loop(NamedTuple):
    """A scan or, with a `test`, a while loop. Inputs are fixed, then carried, then scanned."""

    body: "Graph"
    test: "Graph | None"
    fixed: int
    carried: int
    length: int | None
    reverse: bool

    def split(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        end = self.fixed + self.carried
        return list(inputs[: self.fixed]), list(inputs[self.fixed : end]), list(inputs[end:])


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Variable, ...]
    constants: dict[Variable, Any]
    operations: tuple[Operation, ...]
    outputs: tuple[Variable, ...]

    def evaluate(
        self,
        arguments: Sequence[Any],
        apply: Callable[..., Sequence[Array]] = Operation.apply,
    ) -> list[Array]:
        """Run the graph, computing each operation by `apply(operation, *inputs)`."""
        values = self.constants | dict(zip(self.inputs, arguments, strict=True))
        for operation in self.operations:
            results = apply(operation, *(values[variable] for variable in operation.inputs))
            values.update(zip(operation.outputs, results, strict=True))
        return [values[variable] for variable in self.outputs]

    @functools.cached_property
    def used(self) -> set[Variable]:
        """The variables that something reads."""
        return {*self.outputs, *(v for operation in self.operations for v in operation.inputs)}

    @functools.cached_property
    def makers(self) -> dict[Variable, Operation]:
        return {v: operation for operation in self.operations for v in operation.outputs}

    def fed(self, arguments: Sequence[Variable]) -> "Graph":
        """The same operations, reading `arguments` in place of the inputs."""
        names = dict(zip(self.inputs, arguments, strict=True))

        def renamed(variables: Iterable[Variable]) -> tuple[Variable, ...]:
            return tuple(names.get(variable, variable) for variable in variables)

        operations = tuple(
            dataclasses.replace(o, inputs=renamed(o.inputs)) for o in self.operations
        )
        return Graph(tuple(arguments), self.constants, operations, renamed(self.outputs))

    def then(self, later: "Graph") -> "Graph":
        """Followed by a graph that is fed this one's variables, and whose outputs it takes."""
        operations = self.operations + later.operations
        return Graph(self.inputs, self.constants | later.constants, operations, later.outputs)

    def downstream_of(self, sources: Iterable[Variable]) -> set[Variable]:
        reached = set(sources)
        for operation in self.operations:
            if not reached.isdisjoint(operation.inputs):
                reached.update(operation.outputs)
        return reached

    def everything(self) -> list[Operation]:
        """Its operations, and those nested in them."""
        return [each for outer in self.operations for each in (outer, *outer.nested())]

    def has_loop(self) -> bool:
        """Whether any loop's length is unknown until it runs."""
        return any(operation.primitive is lax.while_p for operation in self.everything())

    def pruned(self, keep: Callable[[Operation], bool] = lambda _: False) -> "Graph":
        """Without the operations on which no output, effect or kept operation depends."""
        needed, kept = set(self.outputs), []
        for operation in reversed(self.operations):
            if operation.has_effects or keep(operation) or not needed.isdisjoint(operation.outputs):
                needed.update(operation.inputs)
                kept.append(operation)
        return dataclasses.replace(self, operations=tuple(reversed(kept)))

    def opened(self) -> tuple["Graph", list[Any]]:
        """The graph with its constants as leading inputs, and their values."""
        captured = {v: value for v, value in self.constants.items() if isinstance(value, jax.Array)}
        literals = {v: value for v, value in self.constants.items() if v not in captured}
        graph = dataclasses.replace(self, inputs=(*captured, *self.inputs), constants=literals)
        return graph, list(captured.values())


def trace(function: Callable[..., Any], *arguments: Any) -> tuple[Graph, Any]:
    """Trace `function` on pytrees of shapes, with `jit` inlined. Also give its output's shapes."""
    closed, output = jax.make_jaxpr(function, return_shape=True)(*arguments)
    return _graph_of(closed), output


def _graph_of(closed: Any) -> Graph:
    builder = _Builder()
    inputs = [_variable(var) for var in closed.jaxpr.invars]
    outputs = builder.inline(closed, inputs)
    return Graph(tuple(inputs), builder.constants, tuple(builder.operations), tuple(outputs))


class _Builder:
    def __init__(self) -> None:
        self.constants: dict[Variable, Any] = {}
        self.operations: list[Operation] = []
        self.quotients: dict[Variable, Operation] = {}

    def inline(self, closed: Any, inputs: Sequence[Variable], called: Any = None) -> list[Variable]:
        names = dict(zip(closed.jaxpr.invars, inputs, strict=True))
        for var, value in zip(closed.jaxpr.constvars, closed.consts, strict=True):
            names[var] = self.constant(var, value)

        def read(atom: Any) -> Variable:
            return self.constant(atom, atom.val) if isinstance(atom, core.Literal) else names[atom]

        for equation in closed.jaxpr.eqns:
            operands = tuple(map(read, equation.invars))
            traceback = called or equation.source_info.traceback
            if equation.primitive is core.primitives.jit_p:
                results: Sequence[Variable] = self.inline(
                    equation.params["jaxpr"], operands, traceback
                )
            else:
                results = tuple(map(_variable, equation.outvars))
                effects = bool(equation.effects)
                self.add(
                    Operation(
                        equation.primitive, equation.params, operands, results, effects, traceback
                    )
                )
            names.update(zip(equation.outvars, results, strict=True))
        return list(map(read, closed.jaxpr.outvars))

    def constant(self, atom: Any, value: Any) -> Variable:
        variable = _variable(atom)
        # A copy, so that the caller's later writes to its array do not change a cached graph.
        register_constant(value)
        self.constants[variable] = value.copy() if isinstance(value, np.ndarray) else value
        return variable

    def add(self, operation: Operation) -> None:
        if operation.primitive is lax.div_p:
            self.quotients[operation.outputs[0]] = operation
        # 1 / (a / b) is b / a. NumPyro keeps a negative binomial's mean only as such a quotient,
        # through which a mean of zero would have no gradient.
        reciprocal = operation.primitive is lax.integer_pow_p and operation.params["y"] == -1
        if reciprocal and (quotient := self.quotients.get(operation.inputs[0])):
            swapped = quotient.inputs[::-1]
            operation = dataclasses.replace(quotient, inputs=swapped, outputs=operation.outputs)
        self.operations.append(operation)


def _variable(atom: Any) -> Variable:
    return Variable(getattr(atom.aval, "shape", ()), getattr(atom.aval, "dtype", None))
