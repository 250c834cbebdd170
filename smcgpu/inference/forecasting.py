"""Forecasts: a simulation that goes on from where a run stopped."""

import dataclasses
from typing import Any

from jax import Array

from smcgpu.errors import ModelError
from smcgpu.inference import options
from smcgpu.inference.arrays import is_traced
from smcgpu.inference.precision import (
    convert_to_working_precision,
    inherit_precision,
    select_precision,
)
from smcgpu.inference.problem import prepare
from smcgpu.inference.simulation import run_simulation
from smcgpu.model import Model
from smcgpu.results.labels import Times, labelled
from smcgpu.results.types import Simulation


@options.checked
@select_precision
def forecast(
    key: Array,
    model: Model,
    result: Any,
    *,
    steps: int,
    inputs: Any = None,
    draws: int = 1000,
    delay: bool = True,
) -> Simulation:
    """Simulate the rows after the last, given the data and with the unknowns' uncertainty.

    Args:
        key: A JAX random key.
        model: The model that gave `result`.
        result: A `Stream`, or what `filter`, `smooth` or a parameter method returned. Its `params`
            are used again.
        steps: The number of rows to go on for. `inputs["t"]` counts on from the data's.
        inputs: Covariates for those rows.
        draws: The number of independent futures.
        delay: Makes no difference, since a forecast draws every site.

    Example:
        >>> import jax, smcgpu
        >>> from smcgpu.models import nile
        >>> key, params = jax.random.key(0), {"sd_level": 38.0, "sd_flow": 123.0}
        >>> result = smcgpu.filter(key, nile.plain, {"flow": [1120.0, 1160.0]}, params)
        >>> smcgpu.forecast(key, nile.plain, result, steps=10, draws=500).sites["flow"].shape
        (500, 10)
    """
    options.check_key(key)
    options.check_model(model)
    if (ending := getattr(result, "ending", None)) is None:
        raise ModelError(
            "result must come from filter, smooth or a parameter method, or be a Stream that has "
            f"had a row, not {type(result).__name__}."
        )
    if ending.failure.row.ndim:
        raise ModelError("result is a batch of runs. Forecast from each with jax.vmap.")
    if hasattr(result, "status") and not is_traced(result.status):
        result.raise_on_failure()
    inherit_precision(result)
    params = ending.recipe.params.fill(ending.params)
    problem = prepare(model, params, inputs=inputs, rows=steps, delay=False)
    fitted, bare = ending.recipe.plan_for(model), dataclasses.replace(ending, params=None)
    future = run_simulation(key, problem, draws, fitted, convert_to_working_precision(bare))
    times = getattr(result, "times", None)
    times = times and times.following(steps)
    if times is None and not is_traced(last := ending.failure.row):
        times = Times(range(int(last) + 1, int(last) + 1 + steps))
    return labelled(dataclasses.replace(future, times=times), inputs)
