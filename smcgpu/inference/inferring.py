"""Inference for any NumPyro program that has no time axis."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from smcgpu.compiler import verdict
from smcgpu.compiler.particle import Given, ParticleModel, Row
from smcgpu.compiler.plan import Plan, Purpose
from smcgpu.compiler.planning import replanned
from smcgpu.compiler.timeless import TimelessProgram, weighing_work
from smcgpu.compiler.vectorised import numbered
from smcgpu.errors import NO_ROW, ModelError, Status
from smcgpu.inference import options
from smcgpu.inference.arrays import is_traced
from smcgpu.inference.audit import add_audit
from smcgpu.inference.audited_states import (
    RunRecord,
    select_first_draw,
)
from smcgpu.inference.jobs import job, only
from smcgpu.inference.population import Failure
from smcgpu.inference.precision import (
    select_precision,
)
from smcgpu.inference.problem import Problem, prepare
from smcgpu.inference.reporting import log_evidence, outcome_fields
from smcgpu.inference.sweeps import Sweep
from smcgpu.inference.tempering import MOST_STAGES, Progress, Tempering
from smcgpu.kernels.moves import HMC, MALA, Move, RandomWalk
from smcgpu.kernels.random import Counter
from smcgpu.model import MAX_ITERATIONS, Model
from smcgpu.results.types import Posterior

_USUAL_WEIGHINGS = 200  # of each particle, gradients included
_FEW_COORDINATES = 16


class _Settings(NamedTuple):
    plan: Plan
    size: int
    move: Move | str
    ess_threshold: float
    names: frozenset[str]


@options.checked
@select_precision
def infer(
    key: Array,
    program: Callable[..., Any],
    args: Sequence[Any] = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    particles: int = 4000,
    delay: bool = True,
    move: Move | str = "auto",
    ess_threshold: float = 0.5,
    keep: Collection[str] | None = None,
    max_iterations: int = MAX_ITERATIONS,
) -> Posterior:
    """The posterior and the evidence of a NumPyro program: exact, or else by adaptive tempering.

    Args:
        key: A JAX random key.
        program: Any NumPyro model. Its sites are observed with `obs=`.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        particles: The number of draws.
        delay: Whether to integrate out whatever has a closed form.
        move: `RandomWalk()`, `MALA()` or `HMC()`, for the real-valued draws. "auto" is MALA for
            2 to 16 of them and HMC for more, if the program has a gradient.
        ess_threshold: The share of the particles that stay effective from one stage to the next.
        keep: The sites to return. By default they are the latent sites, and the deterministic ones
            of up to 4,096 elements.
        max_iterations: The most passes that a `while_loop` may take.

    Raises:
        ModelError: For a fault found before running.
        InferenceError: For one found while running. Under `jit` or `vmap`, see `result.status`.

    Example:
        >>> import jax, numpyro, numpyro.distributions as dist, smcgpu
        >>> def poll(votes):
        ...     share = numpyro.sample("share", dist.Beta(1.0, 1.0))
        ...     numpyro.sample("votes", dist.Binomial(100, share), obs=votes)
        >>> result = smcgpu.infer(jax.random.key(0), poll, (51,))
        >>> round(float(result.log_evidence), 3), result.exact
        (-4.615, True)
    """
    options.check_key(key)
    if move is None or ess_threshold in (0, 1):
        raise ModelError("Tempering needs a move, and an ess_threshold above 0 and below 1.")
    if not callable(program) or not isinstance(args, tuple | list):
        raise ModelError("Expected a NumPyro model, and then a tuple of its arguments, as in (y,).")
    plan, given, _ = _prepare(program, tuple(args), dict(kwargs or {}), delay, max_iterations)

    settings = _Settings(plan, particles, move, ess_threshold, options.kept_sites(plan, keep))
    run = job(add_audit(only(_Inferring), _collect_record), settings, _work, _estimate_step_work)
    result = run(1, key, given)
    return result if is_traced(result.status) else result.check()


def _collect_record(
    settings: _Settings, result: Posterior, key: Array, given: Given
) -> tuple[Plan, RunRecord]:
    rows = Row(jnp.zeros(1, np.int32), {}, {})
    return settings.plan, RunRecord(given, rows, select_first_draw(result.draws))


def _prepare(program: Any, args: Any, kwargs: Any, delay: bool, max_iterations: int) -> Problem:
    def planned(function: Any, params: dict[str, Any]) -> Problem:
        model = _as_model(_Identical(function), max_iterations)
        problem = prepare(model, params, rows=1, delay=delay, purpose=Purpose.TEMPERING)
        graph = problem.plan.step.schedule.graph
        constants = [value for variable, value in graph.constants.items() if variable in graph.used]
        gaps = any(map(_may_hold_nan, [*problem.given.params, *constants]))
        return problem._replace(plan=replanned(problem.plan, Purpose.TEMPERING, gaps))

    leaves = jax.tree.leaves((args, kwargs))
    if not any(hasattr(leaf, "columns") for leaf in leaves):
        try:
            return planned(program, {"args": args, "kwargs": kwargs})
        except ModelError:
            if not leaves or any(map(is_traced, leaves)):
                raise
    # The program may need its arguments as they are, for NumPy or pandas, and so compiled in.
    return planned(functools.partial(program, *args, **kwargs), {"args": (), "kwargs": {}})


class _Identical(NamedTuple):
    """Equal only for the very same function, which need not be hashable."""

    function: Callable[..., Any]

    def __hash__(self) -> int:
        return id(self.function)

    def __eq__(self, other: Any) -> bool:
        return self.function is other.function


@functools.lru_cache(maxsize=6)
def _as_model(program: _Identical, max_iterations: int) -> Model:
    def step(params: dict[str, Any], state: Any, inputs: Any) -> None:
        program.function(*params["args"], **params["kwargs"])

    return Model(lambda params: None, step, max_iterations=max_iterations)


def _may_hold_nan(array: Any) -> bool:
    real = jnp.issubdtype(jnp.result_type(array), jnp.floating)
    return real and (is_traced(array) or bool(np.isnan(np.asarray(array)).any()))


class _Inferring(Sweep):
    label, unit, open_ended = "infer", "stage", True

    def __init__(self, settings: _Settings, key: Array, given: Given) -> None:
        self.plan, self.size, move, ess_threshold, self.names = settings
        self.origin = Counter.from_key(key)
        self.counter, self.numbers = self.origin.fork("tempering"), jnp.arange(MOST_STAGES)
        self.program = TimelessProgram(ParticleModel(self.plan), given, self.origin.fork("program"))
        move = move if isinstance(move, Move) else _best_move(self.program)
        self.tempering = Tempering(self.program, move, self.size, ess_threshold)

    def begin(self) -> Progress:
        return self.tempering.begin(self.counter)

    def advance(self, now: Progress, item: None, counter: Counter) -> tuple[Progress, None]:
        return now if self.program.is_exact else self.tempering.stage(counter, now), None

    def halts(self, now: Progress) -> Array:
        return (now.power >= 1) | verdict.failed(now.failure)

    def finish(self, last: Progress, outputs: None) -> Posterior:
        record = jax.tree.map(lambda x: x[-self.size :], last.state.record)
        failure = jnp.where(self.halts(last), last.failure, verdict.encode(0, Status.STALLED))
        outcome = outcome_fields(self.plan.stages, Failure(jnp.int32(NO_ROW), failure))
        readout = numbered(self.origin.fork("readout"), self.size)
        return Posterior(
            log_evidence=log_evidence(outcome["status"], last.log_evidence.rounded),
            draws=self.program.read(record, self.names, readout),
            exact=self.program.is_exact,
            stages=last.stage,
            temperatures=last.powers,
            acceptance=last.acceptance,
            ess=last.least_ess,
            particle_count=self.size,
            **outcome,
        )


def _best_move(program: TimelessProgram) -> Move:
    count = program.count(movable=True)
    if count < 2 or not program.has_gradient():
        return RandomWalk()
    return MALA() if count <= _FEW_COORDINATES else HMC()


def _estimate_step_work(settings: _Settings, key: Array, given: Given) -> float:
    return weighing_work(ParticleModel(settings.plan), given, settings.size)


def _work(*arguments: Any) -> float:
    return _estimate_step_work(*arguments) * _USUAL_WEIGHINGS
