"""The results of the public calls. Each is a pytree of arrays."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from smcgpu.results import diagnostics, groups
from smcgpu.results.groups import ROW, Contents
from smcgpu.results.outcome import Outcome
from smcgpu.results.predictions import Predictions
from smcgpu.results.printing import described, is_single, last_row
from smcgpu.results.transfers import copy_to_host, read_run
from smcgpu.results.views import Views


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Summaries(Views):
    """A filter's estimates after each of some rows, rows first, or after just one.

    Attributes:
        log_evidence: The log of an unbiased estimate of the marginal likelihood of all rows so far.
        increments: Each row's share of `log_evidence`.
        ess: The effective sample size after each row's weighting.
        acceptance: The acceptance rate of the moves made after each row; NaN if there were none.
        mean: The state's mean given the rows so far, as a pytree like the state.
        var: Its variance, element by element.
        quantiles: For each level asked for, a pytree like `mean`.
        site_mean: The mean of each `deterministic` site of `step`, by name.
        site_var: Their variances.
        site_quantiles: For each level asked for, a dict like `site_mean`.
        lagged_mean: With `lag`, the mean of the state that many rows earlier; NaN at first.
        lagged_var: Its variance.
        predicted: With `predict`, each row's data as the earlier rows predicted it.
    """

    log_evidence: Array
    increments: Array
    ess: Array
    acceptance: Array
    mean: Any
    var: Any
    quantiles: dict[float, Any]
    site_mean: dict[str, Array]
    site_var: dict[str, Array]
    site_quantiles: dict[float, dict[str, Array]]
    lagged_mean: Any
    lagged_var: Any
    predicted: Predictions | None

    def _format_summary(self) -> str:
        return f"Summaries(log_evidence={self.log_evidence}, mean={self.mean}, ess={self.ess})"

    def _contents(self) -> Contents:
        own = self if np.ndim(self.ess) else jax.tree.map(lambda x: np.asarray(x)[None], self)
        found = groups.estimates(own.mean, own.var, own.quantiles, ROW)
        sites = groups.estimates(own.site_mean, own.site_var, own.site_quantiles, ROW)
        lagged = groups.estimates(own.lagged_mean, own.lagged_var, {}, ROW)
        found = groups.joined(groups.joined(found, sites, "site"), lagged, "lagged")
        by_row = {"ess": own.ess, "log_evidence_increment": own.increments}
        if not np.isnan(np.asarray(own.acceptance)).all():
            by_row["acceptance"] = own.acceptance
        parts = {"diagnostics": groups.named(by_row, ROW)}
        if predicted := own.predicted:
            guesses = groups.estimates(predicted.mean, predicted.var, predicted.quantiles, ROW)
            found = groups.joined(found, guesses, "predicted")
            parts["ranks"] = groups.named(predicted.ranks, ROW)
        return Contents(parts, found, {"log_evidence": float(self.log_evidence)})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class FilterResult(Summaries, Outcome):
    """What `filter` returns. Its `Summaries` are NaN from a failed row on.

    Attributes:
        particles: The last row's states, with particles first.
        log_weights: Their weights' logarithms, normalised to sum to one.
        draws: Equally weighted draws of each unknown parameter, given all rows.
        lineages: If the unknowns move given earlier draws, the effective number of distinct
            ancestors halfway through the rows; otherwise NaN.
        ending: What `forecast` goes on from.
    """

    particles: Any
    log_weights: Array
    draws: dict[str, Array]
    lineages: Array
    ending: Any

    def _format_summary(self) -> str:
        if not is_single(self.status):
            return f"FilterResult(log_evidence={self.log_evidence}, status={self.status})"
        sizes = f"{len(self.ess):,} rows, {len(self.log_weights):,} particles"
        health = "failed" if self.status else f"least ESS {np.min(self.ess):,.0f}"
        lines = last_row(self.mean, self.var) + described(self.draws)
        return f"FilterResult(log_evidence={self.log_evidence:.3f}, {sizes}, {health}){lines}"

    def _diagnose(self, run: tuple[int, ...]) -> Iterator[Warning]:
        particle_count = self.log_weights.shape[-1]
        yield from diagnostics.diagnose_ess(copy_to_host(self.ess)[run], particle_count)
        if self.draws:
            draws, lineage_count = read_run((self.draws, self.lineages), run)
            yield from diagnostics.diagnose_unknowns(draws, lineage_count, particle_count)

    def _contents(self) -> Contents:
        parts, found, figures, _ = super()._contents()
        parts["posterior"] = groups.one_chain(self.draws)
        weights = groups.named({"log_weight": self.log_weights}, "particle")
        parts["particles"] = groups.joined(
            weights, groups.named(self.particles, "particle"), "state"
        )
        found = groups.joined(found, groups.estimated(parts["posterior"]), "unknown")
        return Contents(parts, found, figures | {"least_ess": float(np.min(self.ess))})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Trajectories(Outcome, Views):
    """What `smooth` returns. It is all given every row. After a failure its reals are NaN.

    Attributes:
        states: Equally weighted paths, a pytree like the state with leaves (draws, rows, ...).
        sites: The same paths' latent and deterministic sites, by name.
        draws: Their unknown parameters, shaped (draws, ...).
        mean: The state's mean, rows first. What is marginalised adds no Monte Carlo error to it.
        var: Its variance.
        site_mean: The mean of each of `sites`.
        site_var: Their variances.
        log_evidence: As from `filter`.
        ess: The filter's effective sample size at each row.
        distinct: About how many distinct particles the paths rest on at each row.
        method: "exact", "backward" or "ancestral".
        particle_count: The filter's number of particles.
        draw_count: The number of paths.
        ending: What `forecast` goes on from.
    """

    states: Any
    sites: dict[str, Array]
    draws: dict[str, Array]
    mean: Any
    var: Any
    site_mean: dict[str, Array]
    site_var: dict[str, Array]
    log_evidence: Array
    ess: Array
    distinct: Array
    method: str = dataclasses.field(metadata={"static": True})
    particle_count: int = dataclasses.field(metadata={"static": True})
    draw_count: int = dataclasses.field(metadata={"static": True})
    ending: Any

    def _format_summary(self) -> str:
        shapes = jax.tree.map(np.shape, self.states)
        lines = described(self.draws) if is_single(self.status) else ""
        evidence = f"log_evidence={self.log_evidence!s}"
        return f"Trajectories({self.method}, states={shapes}, {evidence}){lines}"

    def _diagnose(self, run: tuple[int, ...]) -> Iterator[Warning]:
        if self.method == "exact":
            return
        ess, distinct = read_run((self.ess, self.distinct), run)
        is_marginalised = any(not each.startswith("drawn") for each in self.ending.recipe.outline)
        yield from diagnostics.diagnose_ess(ess, self.particle_count)
        yield from diagnostics.diagnose_paths(
            distinct, self.particle_count, self.draw_count, is_marginalised
        )

    def _contents(self) -> Contents:
        unknowns, states = groups.one_chain(self.draws), groups.one_chain(self.states, ROW)
        paths = groups.joined(states, groups.one_chain(self.sites, ROW), "site")
        found = groups.estimates(self.mean, self.var, {}, ROW)
        found = groups.joined(
            found, groups.estimates(self.site_mean, self.site_var, {}, ROW), "site"
        )
        parts = {
            "posterior": groups.joined(paths, unknowns, "unknown"),
            "diagnostics": groups.named({"ess": self.ess, "distinct": self.distinct}, ROW),
        }
        found = groups.joined(found, groups.estimated(unknowns), "unknown")
        return Contents(parts, found, {"log_evidence": float(self.log_evidence)})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Posterior(Outcome, Views):
    """What `infer` returns.

    Attributes:
        log_evidence: The log marginal likelihood, or an estimate of it.
        draws: Equally weighted draws of each latent or deterministic site, draws first. A site in
            a branch that a draw does not take is NaN.
        exact: Whether the evidence is right to rounding, and the draws independent.
        stages: How many temperatures were passed through; 0 if the plan is exact.
        temperatures: The likelihood's power at each stage, padded with NaN.
        acceptance: The acceptance rate of each stage's moves, padded likewise.
        ess: A rough effective sample size at the worst stage, from its weights and from how well
            its chains' log densities mix.
        particle_count: The number of particles.
    """

    log_evidence: Array
    draws: dict[str, Array]
    exact: bool = dataclasses.field(metadata={"static": True})
    stages: Array
    temperatures: Array
    acceptance: Array
    ess: Array
    particle_count: int = dataclasses.field(metadata={"static": True})

    def _format_summary(self) -> str:
        how = "exact" if self.exact else f"{self.stages} stages"
        shown = described(self.draws) if is_single(self.status) else ""
        return f"Posterior(log_evidence={self.log_evidence}, {how}){shown}"

    def _diagnose(self, run: tuple[int, ...]) -> Iterator[Warning]:
        return diagnostics.diagnose_tempering(copy_to_host(self.ess)[run], self.particle_count)

    def _contents(self) -> Contents:
        by_stage = {"temperature": self.temperatures, "acceptance": self.acceptance}
        by_stage = {name: x[: int(self.stages)] for name, x in by_stage.items() if not self.exact}
        draws = groups.one_chain(self.draws)
        parts = {"posterior": draws, "diagnostics": groups.named(by_stage, "stage")}
        return Contents(parts, groups.estimated(draws), {"log_evidence": float(self.log_evidence)})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Simulation(Outcome, Views):
    """What `simulate` and `forecast` return.

    Attributes:
        sites: Each sampled or deterministic site of `step`, shaped (draws, steps, ...).
        states: The state after each step, a pytree with leaves shaped (draws, steps, ...).
        draws: Each unknown parameter, shaped (draws, ...).
    """

    sites: dict[str, Array]
    states: Any
    draws: dict[str, Array]

    def _format_summary(self) -> str:
        shapes = {name: np.shape(value) for name, value in self.sites.items()}
        return f"Simulation(sites={shapes}, status={self.status})"

    def _contents(self) -> Contents:
        states, sites = groups.one_chain(self.states, ROW), groups.one_chain(self.sites, ROW)
        paths = groups.joined(states, sites, "site")
        draws = groups.joined(paths, groups.one_chain(self.draws), "unknown")
        return Contents({"predictions": draws}, groups.estimated(draws), {})
