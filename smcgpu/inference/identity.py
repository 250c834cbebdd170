"""The identity of a call's model, by which stored results are told apart."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from smcgpu.compiler.identity import Identity
from smcgpu.compiler.skeleton import split
from smcgpu.compiler.stages import guided
from smcgpu.inference import inferring, problem
from smcgpu.kernels.numerics import real_type
from smcgpu.model import MAX_ITERATIONS, Model

__all__ = ["Identity", "identify_model", "identify_program"]


def identify_model(
    model: Model,
    params: Mapping[str, Any] | None = None,
    *,
    data: Any = None,
    inputs: Any = None,
    proposal: problem.Guide | None = None,
    lookahead: problem.Guide | None = None,
) -> Identity:
    """It covers the values of `params`, but only the shapes of `data` and `inputs`."""
    _, param_arrays, stages = problem._traced(model, params, problem.columns("inputs", inputs))
    if proposal or lookahead:
        observed = problem.columns("data", data)
        row = {name: jax.ShapeDtypeStruct(x.shape[1:], real_type()) for name, x in observed.items()}
        stages = guided(stages, split(row)[1], proposal=proposal, lookahead=lookahead)
    return stages.identify().bind_values(stages.select_used_params(param_arrays))


def identify_program(
    program: Callable[..., Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
) -> Identity:
    """The same for a program of `infer`, with the values of its arguments."""
    prepared = inferring._prepare(program, tuple(args), dict(kwargs or {}), False, MAX_ITERATIONS)
    stages = prepared.plan.stages
    return stages.identify().bind_values(stages.select_used_params(prepared.given.params))
