"""The particle filter."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jax import Array

from smcgpu.compiler.particle import Given, Row
from smcgpu.compiler.plan import Plan
from smcgpu.errors import ModelError
from smcgpu.inference import options
from smcgpu.inference.arrays import is_traced
from smcgpu.inference.audit import add_audit
from smcgpu.inference.audited_states import (
    RunRecord,
    build_record,
)
from smcgpu.inference.compiling import is_outermost
from smcgpu.inference.devices import Devices, spread_of
from smcgpu.inference.ending import with_params
from smcgpu.inference.integer_wraps import WrapCheckingFilter
from smcgpu.inference.jobs import job, only
from smcgpu.inference.precision import (
    is_float64_enabled,
    select_precision,
)
from smcgpu.inference.problem import Guide
from smcgpu.inference.watching import Settings, Watching, estimate_step_work, row_work
from smcgpu.kernels.moves import Move
from smcgpu.model import Model
from smcgpu.results.labels import labelled
from smcgpu.results.types import FilterResult


@options.checked
@select_precision
def filter(
    key: Array,
    model: Model,
    data: Any,
    params: Mapping[str, Any] | None = None,
    *,
    inputs: Any = None,
    particles: int = 1000,
    delay: bool = True,
    resampler: str = "systematic",
    ess_threshold: float = 0.5,
    move: Move | str | None = "auto",
    proposal: Guide | None = None,
    lookahead: Guide | None = None,
    alive: bool | int = False,
    quantiles: Sequence[float] = (),
    lag: int = 0,
    predict: bool = False,
    missing: Collection[str] = (),
    devices: Devices = None,
    chunk: int | None = None,
) -> FilterResult:
    """Estimate the state after each row of data, and the evidence for the model.

    Args:
        key: A JAX random key.
        model: The model.
        data: The observed sites: a dict of arrays with time first, or a pandas frame.
            NaN is a missing value.
        params: Anything fixed for the run. A name that is a site of `prior` fixes that site.
        inputs: Covariates, laid out like `data`. `step` gets one row of them at a time.
        particles: The population's size.
        delay: Whether to integrate out whatever has a closed form. `explain` shows what does.
        resampler: "systematic", "stratified", "multinomial", "residual", or the approximate
            "metropolis".
        ess_threshold: Resample when the effective sample size is below this share of `particles`;
            1 resamples at every row, and 0 never.
        move: `RandomWalk()`, `MALA()` or `HMC()` moves the unknown parameters and the latest rows'
            draws. "auto" moves just the unknowns that have to be drawn, and None nothing.
        proposal: `proposal(params, state, inputs, data)` is NumPyro code that draws some of the
            step's latent sites, by name, knowing the row's data.
        lookahead: With the same arguments, it returns a guess at the row's log likelihood, by which
            ancestors are chosen.
        alive: Whether to retry until every particle survives, for at most 10,000 times as many
            tries as particles, or the multiple given.
        quantiles: Levels from 0 to 1 at which to summarise each row.
        lag: After each row, also estimate the state this many rows earlier.
        predict: Whether to predict each row's data from the earlier rows, to check the model.
        missing: Sites that later calls may find gaps in, so that those calls compile nothing.
        devices: Those that share the particles: a number, "all", or a list of them.
        chunk: The most particles that a device propagates at a time, to bound its working memory.

    Raises:
        ModelError: For a fault found before running.
        InferenceError: For one found while running. Under `jit` or `vmap`, see `result.status`.

    Example:
        >>> import jax, smcgpu
        >>> from smcgpu.models import nile
        >>> flows = {"flow": [1120.0, 1160.0, 963.0]}
        >>> params = {"sd_level": 38.0, "sd_flow": 123.0}
        >>> result = smcgpu.filter(jax.random.key(0), nile.plain, flows, params, particles=100_000)
        >>> round(float(result.log_evidence), 1)
        -19.4
    """
    options.check_key(key)
    scheme = options.scheme(resampler, ess_threshold, alive)
    spread = spread_of(devices, "particles", particles, chunk)
    if scheme.rounds and spread.mesh:
        raise ModelError("The alive filter runs on one device. Leave out devices.")
    settings = Settings(None, particles, scheme, tuple(quantiles), lag, predict, spread)
    settings, (_, given, rows) = settings.planned(
        model, data, params, inputs, missing, delay, move, proposal=proposal, lookahead=lookahead
    )
    sweep_type = Watching if is_outermost() or is_float64_enabled() else WrapCheckingFilter
    run = job(add_audit(only(sweep_type), _collect_record), settings, row_work, estimate_step_work)
    result = with_params(run(len(rows.number), key, given, rows), given.params)
    result = labelled(result, data, inputs)
    return result if is_traced(result.status) else result.check()


def _collect_record(
    settings: Settings, result: FilterResult, key: Array, given: Given, rows: Row
) -> tuple[Plan, RunRecord]:
    return settings.plan, build_record(settings.plan, result, given, rows)
