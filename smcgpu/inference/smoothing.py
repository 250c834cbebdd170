"""Whole paths given all rows, and the choice of how to find them."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

from jax import Array

from smcgpu.compiler.backward import seems_to_forget
from smcgpu.compiler.particle import Given, Row
from smcgpu.compiler.plan import Plan
from smcgpu.compiler.program import Blueprint
from smcgpu.errors import ModelError
from smcgpu.inference import options
from smcgpu.inference.arrays import is_traced
from smcgpu.inference.audit import add_audit
from smcgpu.inference.audited_states import (
    RunRecord,
    build_record,
)
from smcgpu.inference.averaging import over_draws
from smcgpu.inference.compiling import is_outermost
from smcgpu.inference.ending import with_params
from smcgpu.inference.jobs import job
from smcgpu.inference.moving import moves_unknowns, replays
from smcgpu.inference.paths import Settings, smoothed
from smcgpu.inference.precision import (
    inherit_precision,
    select_precision,
)
from smcgpu.inference.problem import Guide, prepare_filter
from smcgpu.inference.size_limits import check_draws
from smcgpu.inference.trails import Archived, Pruned, Rejoined, Stacked
from smcgpu.inference.watching import estimate_step_work
from smcgpu.kernels.moves import Move
from smcgpu.model import Model
from smcgpu.results.labels import labelled
from smcgpu.results.types import Trajectories

_SMALL_STACK = 2**26  # bytes that are not worth pruning
_LARGE_STACK = 2**31  # bytes past which "auto" does without backward simulation
_LARGEST_STACK = 2**34


@options.checked
@select_precision
def smooth(
    key: Array,
    model: Model,
    data: Any,
    params: Any = None,
    *,
    inputs: Any = None,
    particles: int = 1000,
    draws: int = 1000,
    method: str = "auto",
    keep: Collection[str] | None = None,
    capacity: int | None = None,
    delay: bool = True,
    resampler: str = "systematic",
    ess_threshold: float = 0.5,
    move: Move | str | None = "auto",
    proposal: Guide | None = None,
    lookahead: Guide | None = None,
    alive: bool | int = False,
    missing: Collection[str] = (),
) -> Trajectories:
    """Draw whole paths of the state given all rows. The other arguments are those of `filter`.

    Args:
        params: As for `filter`; or the result of `pmmh`, `particle_gibbs`, `smc2` or `fit`, whose
            parameters are then used, with their uncertainty.
        draws: The number of paths.
        method: "ancestral" follows the last particles' own lines back. "backward" lets each path
            choose its parents anew, which keeps early rows diverse. "auto" is the latter where the
            model allows it and it takes under 2 GiB.
        keep: The sites to return. By default they are the latent sites, and the deterministic ones
            of up to 4,096 elements.
        capacity: The room for ancestral paths, in generations. It grows as needed, but not under
            `jit` or `vmap`.
        move: Only unknown parameters are moved.

    Example:
        >>> import jax, smcgpu
        >>> from smcgpu.models import nile
        >>> flows, params = {"flow": [1120.0, 1160.0, 963.0]}, {"sd_level": 38.0, "sd_flow": 123.0}
        >>> paths = smcgpu.smooth(jax.random.key(0), nile.plain, flows, params, draws=200)
        >>> paths.states["level"].shape, round(float(paths.mean["level"][0]))
        ((200, 3), 1081)
    """
    options.check_key(key)
    inherit_precision(params)
    scheme = options.scheme(resampler, ess_threshold, alive)

    def smoother(key: Array, params: Any, draws: int) -> Trajectories:
        (plan, given, rows), chosen = prepare_filter(
            model,
            data,
            params,
            inputs,
            missing,
            delay,
            move,
            True,
            proposal=proposal,
            lookahead=lookahead,
        )
        settings = Settings(
            plan, particles, scheme, draws, options.kept_sites(plan, keep), method, Stacked
        )
        code, count = settings.code(given, rows), len(rows.number)
        check_draws(draws, count, "rows")
        if chosen and moves_unknowns(chosen, code):
            settings = settings._replace(
                scheme=scheme._replace(move=dataclasses.replace(chosen, rows=0))
            )

        settings = _with_trail(settings, code, count, capacity)
        run = job(add_audit(smoothed, _collect_record), settings, _work, estimate_step_work)
        return with_params(run(count, key, given, rows), given.params)

    fitted = hasattr(params, "ending")
    result = over_draws(smoother, key, params, draws) if fitted else smoother(key, params, draws)
    return labelled(result if is_traced(result.status) else result.check(), data, inputs)


def _collect_record(
    settings: Settings, result: Trajectories, key: Array, given: Given, rows: Row
) -> tuple[Plan, RunRecord]:
    return settings.plan, build_record(settings.plan, result, given, rows)


def _with_trail(settings: Settings, code: Blueprint, rows: int, capacity: int | None) -> Settings:
    size, method = settings.size, settings.method
    if not code.weights_vary:
        return settings._replace(method="exact", size=settings.draws)
    stack = (code.stored_bytes()[0] + code.recorded_bytes() + 4) * size * (rows + 1)
    rejoins = not settings.scheme.move and (
        code.forgets() or seems_to_forget(settings.plan, code.varies)
    )
    if method == "backward" and not rejoins:
        raise ModelError(
            "Backward simulation needs a state that a row's own draws fix, whatever came before. "
            "This one has a marginalised part, an unknown parameter or a running total. "
            'Try delay=False, or method="ancestral".'
        )
    if method == "backward" and stack > _LARGEST_STACK:
        raise ModelError(
            f"Backward simulation keeps every particle of every row: {stack / 2**30:.0f} GiB, "
            f'over the limit of {_LARGEST_STACK >> 30}. Use fewer particles, or method="ancestral".'
        )
    if method == "backward" or (method == "auto" and rejoins and stack < _LARGE_STACK):
        return settings._replace(method="backward", trail=Rejoined)

    settings = settings._replace(method="ancestral")
    if settings.scheme.move:
        return settings._replace(trail=Archived)
    if capacity is None and stack < _SMALL_STACK:
        return settings
    scheme, guides = settings.scheme, settings.plan.stages.guides
    skips = is_outermost() and not scheme.rounds and "lookahead" not in guides
    generations = capacity or math.ceil((2.5 if is_outermost() else 32) * math.log2(size + 64))
    if (room := 2 * rows + size * max(generations, 3)) >= size * (rows + 1):
        return settings
    return settings._replace(
        trail=Pruned, tree=(min(room, 2**30), scheme.ess_threshold if skips else None)
    )


def _work(settings: Settings, key: Array, given: Given, rows: Row) -> float:
    if settings.trail is Pruned:  # the host must be at hand to make room
        return math.inf
    code, (*_, rounds, move) = settings.code(given, rows), settings.scheme
    runs = 1 + min(rounds, 1000) + (replays(move, len(rows.number)) if move else 0)
    return runs * code.work(settings.size) + 6 * code.work(settings.draws)
