"""The results of the methods that learn parameters. Each is a pytree of arrays."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

from smcgpu.results import diagnostics, groups
from smcgpu.results.groups import ROW, SAMPLES, Contents
from smcgpu.results.outcome import Outcome
from smcgpu.results.printing import described, is_single, listed
from smcgpu.results.transfers import read_run
from smcgpu.results.views import Views


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class ChainResult(Outcome, Views):
    """What `pmmh` and `particle_gibbs` return. Counts and rates leave out the warm-up.

    Attributes:
        draws: Each unknown parameter, shaped (chains, draws, ...).
        states: If paths were kept, a pytree like the state with leaves (chains, draws, rows, ...).
        sites: Those paths' latent and deterministic sites.
        acceptance: Each chain's acceptance rate.
        impossible: How many of each chain's proposals were rejected for having no evidence.
        faults: How many of those were for a fault, such as an invalid parameter.
        particles: How many each filter had.
        ending: What `forecast` goes on from.
    """

    draws: dict[str, Array]
    states: Any
    sites: dict[str, Array] | None
    acceptance: Array
    impossible: Array
    faults: Array
    particles: int = dataclasses.field(metadata={"static": True})
    ending: Any

    @property
    def rhat(self) -> dict[str, np.ndarray]:
        """Split R-hat, element by element."""
        return self._diagnosed(split_gelman_rubin)

    @property
    def ess(self) -> dict[str, np.ndarray]:
        """The effective number of draws over all chains, element by element."""
        return self._diagnosed(effective_sample_size)

    def _diagnosed(self, statistic: Callable[[np.ndarray], np.ndarray]) -> dict[str, np.ndarray]:
        with np.errstate(all="ignore"):
            return {
                name: statistic(np.asarray(x, float))
                if x.shape[1] > 3
                else np.full(x.shape[2:], np.nan)
                for name, x in self.draws.items()
            }

    def _format_summary(self) -> str:
        if not is_single(self.status):
            return f"ChainResult({list(self.draws)})"
        ess = self.ess
        notes = {
            n: f", R-hat {np.max(x):.3f}, ESS {np.min(ess[n]):.0f}" for n, x in self.rhat.items()
        }
        lines = described(self.draws, (0, 1), notes)
        return f"ChainResult({np.mean(self.acceptance):.0%} accepted){lines}"

    def _diagnose(self, run: tuple[int, ...]) -> Iterator[Warning]:
        draws, faults, acceptance = read_run((self.draws, self.faults, self.acceptance), run)
        single = dataclasses.replace(self, draws=draws)
        yield from diagnostics.diagnose_faults(faults.sum())
        yield from diagnostics.diagnose_chains(single.rhat, single.ess, acceptance.mean())

    def _contents(self) -> Contents:
        unknowns = groups.named(self.draws, *SAMPLES)
        states = groups.named(self.states, *SAMPLES, ROW)
        paths = groups.joined(states, groups.named(self.sites, *SAMPLES, ROW), "site")
        draws = groups.joined(unknowns, paths, "state")
        by_chain = {name: getattr(self, name) for name in ("acceptance", "impossible", "faults")}
        parts = {
            "posterior": draws,
            "diagnostics": groups.named(by_chain, "chain"),
            "rhat": groups.named(self.rhat),
            "ess": groups.named(self.ess),
        }
        figures = {"acceptance": float(np.mean(self.acceptance)), "particles": self.particles}
        return Contents(parts, groups.estimated(draws), figures)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class SMC2Result(Outcome, Views):
    """What `smc2` returns.

    Attributes:
        draws: Equally weighted draws of each unknown parameter, draws first.
        log_evidence: The log marginal likelihood of all rows, with the unknowns integrated out.
        increments: Each row's share of it. Their running sum is the evidence after every row.
        ess: The effective number of parameter particles after each row.
        acceptance: The acceptance rate of each row's moves; NaN if there were none.
        faults: How many of the last row's proposals met a fault, such as an invalid parameter.
        particles: How many each filter had in the end.
        ending: What `forecast` goes on from.
    """

    draws: dict[str, Array]
    log_evidence: Array
    increments: Array
    ess: Array
    acceptance: Array
    faults: Array
    particles: int = dataclasses.field(metadata={"static": True})
    ending: Any

    def _format_summary(self) -> str:
        lines = described(self.draws) if is_single(self.status) else ""
        return f"SMC2Result(log_evidence={self.log_evidence!s}){lines}"

    def _diagnose(self, run: tuple[int, ...]) -> Iterator[Warning]:
        ess, faults, acceptance = read_run((self.ess, self.faults, self.acceptance), run)
        yield from diagnostics.diagnose_ess(ess, self.ending.verdicts.shape[-1])
        yield from diagnostics.diagnose_faults(faults)
        yield from diagnostics.diagnose_acceptance(acceptance[-1])

    def _contents(self) -> Contents:
        by_row = {"ess": self.ess, "acceptance": self.acceptance}
        by_row["log_evidence_increment"] = self.increments
        draws = groups.one_chain(self.draws)
        parts = {"posterior": draws, "diagnostics": groups.named(by_row, ROW)}
        figures = {"log_evidence": float(self.log_evidence), "particles": self.particles}
        return Contents(parts, groups.estimated(draws), figures)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class FitResult(Outcome, Views):
    """What `fit` returns.

    Attributes:
        params: The estimates of the names in `start`, from the best start.
        log_evidence: The log likelihood there, from fresh filters.
        standard_error: Its Monte Carlo error; 0 with an exact plan.
        ends: Where each start ended, like `params` with the starts first.
        end_evidences: The log likelihood at each of those.
        trace: The log likelihood during the search, shaped (starts, iterations).
        algorithm: "lbfgs", "gradient" or "if2".
        ending: What `forecast` goes on from.
    """

    params: dict[str, Any]
    log_evidence: Array
    standard_error: Array
    ends: dict[str, Any]
    end_evidences: Array
    trace: Array
    algorithm: str = dataclasses.field(metadata={"static": True})
    ending: Any

    def _format_summary(self) -> str:
        if not is_single(self.status):
            return f"FitResult({list(self.params)})"
        score = f"{self.log_evidence:.3f} ± {self.standard_error:.2g}"
        return f"FitResult({self.algorithm}, log_evidence={score}){listed(self.params)}"

    def _contents(self) -> Contents:
        scores = groups.named({"log_evidence": self.end_evidences}, "start")
        parts = {
            "fitted": groups.named(self.params),
            "searches": groups.joined(scores, groups.named(self.ends, "start"), "parameter"),
            "diagnostics": groups.named({"trace": self.trace}, "start", "iteration"),
        }
        names = ("log_evidence", "standard_error")
        return Contents(parts, {}, {name: float(getattr(self, name)) for name in names})
