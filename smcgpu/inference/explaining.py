"""Show what a filter would integrate out, without running it."""

from collections.abc import Collection, Mapping
from typing import Any

from smcgpu.compiler.accounting import by_name, draws_unknowns
from smcgpu.compiler.particle import ParticleModel
from smcgpu.compiler.program import blueprint
from smcgpu.inference import options
from smcgpu.inference.moving import archived_bytes, replays
from smcgpu.inference.precision import (
    select_precision,
)
from smcgpu.inference.problem import Guide, prepare_filter
from smcgpu.kernels.moves import Move
from smcgpu.model import Model
from smcgpu.results.explanation import Explanation


@options.checked
@select_precision
def explain(
    model: Model,
    data: Any,
    params: Mapping[str, Any] | None = None,
    *,
    inputs: Any = None,
    delay: bool = True,
    move: Move | str | None = "auto",
    proposal: Guide | None = None,
    missing: Collection[str] = (),
) -> Explanation:
    """Plan a filter with these arguments: which sites are marginalised, and why the rest are drawn.

    Example:
        >>> import smcgpu
        >>> from smcgpu.models import nile
        >>> plan = smcgpu.explain(nile.plain, {"flow": [1120.0]}, {"sd_level": 38, "sd_flow": 123})
        >>> plan.exact, plan.sites["level"]
        (True, 'marginalised')
    """
    (plan, given, rows), chosen = prepare_filter(
        model, data, params, inputs, missing, delay, move, proposal=proposal
    )
    named, count = by_name(plan), len(rows.number)
    code = blueprint(ParticleModel(plan), given, rows)
    moving = chosen if chosen and chosen.unknowns and draws_unknowns(plan) else None
    return Explanation(
        not any(fate.random for fate in named.values()),
        {name: fate.status for name, fate in named.items()},
        {name: fate.reason for name, fate in named.items() if fate.reason},
        *code.stored_bytes(),
        plan.branches,
        replays(moving, count) if moving else 0.0,
        archived_bytes(code) if moving else 0,
    )
