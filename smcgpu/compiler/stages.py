"""A model's three functions as graphs that fit together, with the state's layout fixed."""

import collections
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from smcgpu.compiler.digests import Hasher, hash_parts
from smcgpu.compiler.graph import Graph, Variable, trace
from smcgpu.compiler.identity import Identity
from smcgpu.compiler.lines import failing_line
from smcgpu.compiler.param_statements import MODULE_SUFFIX
from smcgpu.compiler.primitives import fold_constants
from smcgpu.compiler.side_effects import TracedFunction, refuse_leaked_tracers
from smcgpu.compiler.site import Role, Site, all_sites, named_values
from smcgpu.compiler.skeleton import Skeleton, split
from smcgpu.compiler.snapshots import Snapshot
from smcgpu.compiler.trace_cache import Candidate, load_program
from smcgpu.compiler.tracing import NotConcreteError, recording, trace_sites
from smcgpu.errors import ModelError, nearest, suggest
from smcgpu.kernels.numerics import as_real, count_type, real_type
from smcgpu.model import Model, check_signature

_UNIDENTIFIED = Identity("", "")


class Signature(NamedTuple):
    """How flat arrays become the arguments of `step`."""

    params: Skeleton
    inputs: Skeleton  # with "t"
    max_iterations: int
    derived: Skeleton = split({})[1]  # what `prior` returns
    places: Sequence[int] = ()  # of its arrays among those carried

    def trace(self, function: Callable[..., Any], *examples: Any) -> tuple[Graph, Any]:
        with refuse_leaked_tracers():
            return trace_sites(function, *examples, max_iterations=self.max_iterations)


@dataclasses.dataclass(frozen=True, eq=False)
class Stages:
    """A model as two graphs over flat lists of arrays. `given` are those of the user's `params`.

    The carried arrays are the state's, and then the unknowns and whatever `prior` derives.
    """

    start: Graph  # given -> carried
    step: Graph  # given, carried, inputs -> carried
    state: Any  # the state's pytree of shapes
    unknowns: dict[str, int]  # each one's place among the carried arrays
    labels: dict[Site, str]  # every site in order, with a name that no other shares
    signature: Signature
    of_prior: frozenset[Variable]
    guides: Mapping[str, Graph] = dataclasses.field(default_factory=dict)  # step's inputs, data ->
    guidance: "Guidance | None" = None
    identity: Identity = _UNIDENTIFIED  # with guides, only theirs

    @property
    def unguided(self) -> "Stages":
        return self.guidance.base if self.guidance else self

    @functools.cached_property
    def sites(self) -> list[Site]:
        return list(self.labels)

    def state_of(self, carried: Sequence[Any]) -> Any:
        """The state's pytree, from one thing for each carried array."""
        shapes, structure = jax.tree.flatten(self.state)
        return jax.tree.unflatten(structure, carried[: len(shapes)])

    def unknowns_of(self, carried: Sequence[Any]) -> dict[str, Any]:
        return {name: carried[place] for name, place in self.unknowns.items()}

    def name_inputs(self) -> list[str]:
        """A name for each input of `step`, which unrelated params and inputs do not change."""
        return [
            *(f"params{path}" for path in self.signature.params.list_paths()),
            *(f"carried[{index}]" for index in range(len(self.start.outputs))),
            *(f"inputs{path}" for path in self.signature.inputs.list_paths()),
        ]

    def compute_digest(self, hasher: Hasher) -> str:
        """Of `start` and `step`, without the guides."""
        names = self.name_inputs()
        start = hasher.hash_graph(self.start, names[: len(self.start.inputs)])
        return hash_parts(start, hasher.hash_graph(self.step, names))

    def identify(self) -> Identity:
        """Of the model together with any guides."""
        return self.unguided.identity.combine(self.identity) if self.guidance else self.identity

    def select_used_params(self, arrays: Sequence[Any]) -> dict[str, Any]:
        """Those of the arrays of `params` that any graph reads, by path."""
        graphs = (self.start, self.step, *self.guides.values())
        return {
            path: arrays[index]
            for index, path in enumerate(self.signature.params.list_paths())
            if any(graph.inputs[index] in graph.used for graph in graphs)
        }

    @functools.cached_property
    def read_as_real(self) -> set[int]:
        """The places in `given` of integers that are only ever converted to reals."""
        return {
            place
            for place, variable in enumerate(self.start.inputs)
            if variable.dtype == count_type()
            and all(_only_converts(graph, graph.inputs[place]) for graph in (self.start, self.step))
        }


class Guidance(NamedTuple):
    """The arguments of `guided`."""

    base: Stages
    data: Skeleton
    guides: dict[str, Callable[..., Any] | None]


def _only_converts(graph: Graph, variable: Variable) -> bool:
    readers = [operation for operation in graph.operations if variable in operation.inputs]
    return variable not in graph.outputs and all(
        reader.name == "convert_element_type" and reader.outputs[0].dtype == real_type()
        for reader in readers
    )


def is_latent(site: Site) -> bool:
    return site.role is Role.SAMPLE and not site.has_obs


def trace_stages(
    model: Model, params: Skeleton, inputs: Skeleton, x64: bool
) -> Stages | NotConcreteError:
    """The current program of `model`. `x64` only keys the cache, which holds the error too."""
    roots = (model.init, model.step, model.prior, *params.get_objects())
    key = (params, inputs, x64, model.max_iterations)
    return load_program(model, roots, key, lambda: _Tracer(model, params, inputs).trace(key))


class _Tracer:
    def __init__(self, model: Model, params: Skeleton, inputs: Skeleton) -> None:
        self.model, self.params = model, params
        timed = inputs.fill(inputs.shapes()) | {"t": jax.ShapeDtypeStruct((), count_type())}
        self.signature = Signature(params, split(timed)[1], model.max_iterations)
        self.derived = self.signature.derived
        self.fixed: set[str] = set()
        self.param_names: set[str] = set()

    def trace(self, key: Any) -> Candidate:
        given = self.params.shapes()
        prior, derived = self.signature.trace(self.prior, given)
        init, state = self.signature.trace(self.init, given, derived)
        inputs = self.signature.inputs.fill(self.signature.inputs.shapes())
        settled = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), state)
        while True:  # until the types stop widening, so that a real state may start as 0
            state = settled
            examples = (given, derived, state, inputs)
            step, following = self.signature.trace(self.step, *examples)
            settled = _common_layout(self.model.step, state, following)
            if jax.tree.leaves(settled) == jax.tree.leaves(state):
                break
        stages = _joined(prior, init, step, state, self.signature._replace(derived=self.derived))
        self.check_names(stages)
        # Guides are traced with what `prior` returns, which need not be comparable.
        derived_digest = Snapshot(self.derived).compute_digest()
        metadata = (key, derived_digest, jax.tree.structure(state), _list_lines(stages))
        label = f"step ({_definition(self.model.step)})"
        traced = TracedFunction(label, step, self.signature.trace, self.step, examples)
        return Candidate(stages, stages.compute_digest, metadata, [traced])

    def prior(self, given: Sequence[Array]) -> list[Array]:
        if self.model.prior is None:
            return []
        with recording(self.params.fill(given), fixed=self.fixed, param_names=self.param_names):
            derived = self.model.prior()
        if not isinstance(derived, Mapping):
            where = _definition(self.model.prior)
            raise ModelError(f"prior ({where}) must return a dict, not {type(derived).__name__}.")
        arrays, self.derived = split(dict(derived))
        return arrays

    def init(self, given: Sequence[Array], derived: Sequence[Array]) -> Any:
        params = self.params.fill(given) | self.derived.fill(derived)
        with _lookups(params=params), recording(params, param_names=self.param_names):
            return _as_state(self.model.init, self.model.init(params))

    def step(
        self, given: Sequence[Array], derived: Sequence[Array], state: Any, inputs: Any
    ) -> Any:
        params = self.params.fill(given) | self.derived.fill(derived)
        with (
            _lookups(params=params, inputs=inputs),
            recording(params, param_names=self.param_names),
        ):
            return _as_state(self.model.step, self.model.step(params, state, inputs))

    def check_names(self, stages: Stages) -> None:
        """Refuse a name in `params` that was meant to fix something, and does not."""
        count = len(self.params.shapes())
        given, shapes = self.params.fill(range(count)), self.params.fill(self.params.shapes())
        graphs = (stages.start, stages.step)
        read = {i for graph in graphs for i in range(count) if graph.inputs[i] in graph.used}
        unknown = list(stages.unknowns)
        derived = self.derived.fill(self.derived.shapes())
        for name, slots in given.items():
            if name in self.fixed:
                continue
            if name in derived:
                raise ModelError(
                    f"params has {name!r}, which prior also returns, but not as the name of a "
                    f"site. Fix a site instead. {suggest(name, unknown)}"
                )
            if read.isdisjoint(jax.tree.leaves(slots)) and nearest(name, unknown):
                raise ModelError(
                    f"params has {name!r}, which the model never reads. {suggest(name, unknown)}"
                )
            leaves = jax.tree.leaves(slots)
            is_compiled_in = len(leaves) > len(split(shapes[name])[0])
            if read.isdisjoint(leaves) and not is_compiled_in and name not in self.param_names:
                self.check_param_name(name, sorted(self.param_names - given.keys()))

    @staticmethod
    def check_param_name(name: str, unset_names: list[str]) -> None:
        """Refuse an unread `name` that resembles the name of a `numpyro.param` statement."""
        module_name = f"{name}{MODULE_SUFFIX}"
        if match := module_name if module_name in unset_names else nearest(name, unset_names):
            raise ModelError(
                f"params has {name!r}, which the model never reads. Did you mean {match!r}?"
            )


def _joined(prior: Graph, init: Graph, step: Graph, state: Any, signature: Signature) -> Stages:
    shapes, given = jax.tree.leaves(state), len(prior.inputs)
    latent = {site.name for site in all_sites(prior) if is_latent(site)}
    unknowns = {name: value for name, value in named_values(prior).items() if name in latent}
    fixed = list(dict.fromkeys([*prior.outputs, *unknowns.values()]))
    held = {variable: Variable(variable.shape, variable.dtype) for variable in fixed}

    def widened(graph: Graph, kept: Iterable[Variable]) -> Graph:
        def widen(*leaves: Array) -> list[Array]:
            pairs = zip(leaves, shapes, strict=True)
            return [x if x.dtype == wide.dtype else x.astype(wide.dtype) for x, wide in pairs]

        examples = [variable.example for variable in graph.outputs]
        graph = graph.then(trace(widen, *examples)[0].fed(graph.outputs))
        return fold_constants(dataclasses.replace(graph, outputs=(*graph.outputs, *kept)))

    start = prior.then(init.fed([*prior.inputs, *prior.outputs]))
    own = step.inputs[given + len(prior.outputs) :]
    fed = step.fed([*step.inputs[:given], *(held[variable] for variable in prior.outputs), *own])
    inputs = (*step.inputs[:given], *own[: len(shapes)], *held.values(), *own[len(shapes) :])
    graphs = {"prior": prior, "init": init, "step": step}
    return Stages(
        widened(start, fixed),
        widened(dataclasses.replace(fed, inputs=inputs), held.values()),
        state,
        {name: len(shapes) + fixed.index(variable) for name, variable in unknowns.items()},
        _labels(graphs),
        signature._replace(places=[len(shapes) + fixed.index(v) for v in prior.outputs]),
        frozenset(prior.makers),
    )


def _labels(graphs: Mapping[str, Graph]) -> dict[Site, str]:
    labels, uses = {}, collections.Counter[str]()
    for function, graph in graphs.items():
        for site in all_sites(graph):
            label = f"{function}/{site.name}"
            labels[site] = f"{label} #{uses[label]}" if uses[label] else label
            uses[label] += 1
    return labels


def guided(stages: Stages, data: Skeleton, **guides: Callable[..., Any] | None) -> Stages:
    """With a `proposal` and a `lookahead`, which take the step's arguments and a row of data."""
    params, derived = stages.signature.params, stages.signature.derived
    roots = (*guides.values(), *params.get_objects(), *derived.get_objects())
    trace_guides = functools.partial(_trace_guides, stages, data, guides)
    program = load_program(stages, roots, (data, *guides), trace_guides, base=stages)
    if isinstance(program, NotConcreteError):
        raise program
    return program


def _trace_guides(stages: Stages, data: Skeleton, guides: dict[str, Any]) -> Candidate:
    signature, graphs, traced = stages.signature, {}, []
    given, carried = len(stages.start.inputs), len(stages.start.outputs)

    def run(name: str, guide: Any, flat: Sequence[Array], row: Sequence[Array]) -> Any:
        values = flat[given : given + carried]
        params = signature.params.fill(flat[:given])
        params |= signature.derived.fill([values[place] for place in signature.places])
        inputs, observed = signature.inputs.fill(flat[given + carried :]), data.fill(row)
        with _lookups(params=params, inputs=inputs, data=observed), recording(params):
            score = guide(params, stages.state_of(values), inputs, observed)
        if name == "lookahead" and (score is None or jnp.shape(score)):
            raise ModelError(f"lookahead ({_definition(guide)}) must return one log score.")
        return as_real(score) if name == "lookahead" else None

    for name, guide in guides.items():
        if guide is not None:
            check_signature(name, guide, ("params", "state", "inputs", "data"))
            examples = [variable.example for variable in stages.step.inputs], data.shapes()
            function, label = functools.partial(run, name, guide), f"{name} ({_definition(guide)})"
            graph, _ = signature.trace(function, *examples)
            graphs[name] = fold_constants(graph)
            traced.append(TracedFunction(label, graph, signature.trace, function, examples))
    labels, guidance = stages.labels | _labels(graphs), Guidance(stages, data, guides)
    start = dataclasses.replace(stages.start)  # a copy, on which this program's caches are stored
    program = dataclasses.replace(
        stages, start=start, labels=labels, guides=graphs, guidance=guidance
    )
    metadata = (stages, data, _list_lines(program))
    return Candidate(program, lambda hasher: hasher.hash_value(graphs), metadata, traced)


def _list_lines(stages: Stages) -> list[str]:
    """Messages cite them, so programs from different lines are not interchangeable."""
    return [site.line for site in stages.labels]


@contextlib.contextmanager
def _lookups(**dictionaries: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        held = "; ".join(f"{name} has {sorted(keys)}" for name, keys in dictionaries.items())
        raise ModelError(f"At {failing_line(error)}, {error} was not found: {held}.") from error


def _as_state(function: Callable[..., Any], state: Any) -> Any:
    try:
        return jax.tree.map(jnp.asarray, state)
    except TypeError as error:
        where = _definition(function)
        raise ModelError(f"The state returned at {where} must hold only arrays: {error}") from None


def _common_layout(step: Callable[..., Any], state: Any, following: Any) -> Any:
    fix = "The state must keep one layout: have init return the same, with zeros as placeholders."
    found: Any = jax.tree.structure(following)
    if found != (expected := jax.tree.structure(state)):
        raise ModelError(
            f"step ({_definition(step)}) returns {found} but was given {expected}. {fix}"
        )

    def widen(path: Any, before: Any, after: Any) -> jax.ShapeDtypeStruct:
        if before.shape != after.shape:
            raise ModelError(
                f"step ({_definition(step)}) changes the shape of state"
                f"{jax.tree_util.keystr(path)} from {before.shape} to {after.shape}. {fix}"
            )
        same = before.dtype == after.dtype
        dtype = before.dtype if same else jnp.result_type(before.dtype, after.dtype)
        return jax.ShapeDtypeStruct(before.shape, dtype)

    return jax.tree.map_with_path(widen, state, following)


def _definition(function: Callable[..., Any]) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return repr(function) if code is None else f"{code.co_filename}:{code.co_firstlineno}"
