"""Draw a latent site or score an observed one, for one particle, and check for faults."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from smcgpu.compiler.families.family import Family
from smcgpu.compiler.jumps import Jumps
from smcgpu.compiler.site import Operands, Role, Site, both
from smcgpu.compiler.tape import Key, Tape
from smcgpu.compiler.verdict import Ledger
from smcgpu.errors import Status
from smcgpu.kernels.discrete import OVERFLOW
from smcgpu.kernels.gradients import score_term
from smcgpu.kernels.numerics import as_real, count_type
from smcgpu.kernels.random import Counter
from smcgpu.kernels.supports import Support

_FAR = 80.0  # a coordinate whose exponential is still a normal float32


class Observation(NamedTuple):
    """Data for one site. `present` is None where gaps are ruled out."""

    value: Array
    present: Array | None

    @staticmethod
    def of(raw: Array) -> "Observation":
        """NaN means missing."""
        return Observation(raw, raw == raw if jnp.issubdtype(raw.dtype, jnp.floating) else None)

    def with_gaps(self) -> Array:
        """As reals, with NaN where a value is missing."""
        value = as_real(self.value)
        return value if self.present is None else jnp.where(self.present, value, jnp.nan)

    def part_for(self, site: Site) -> "Observation":
        """From the data for a name, that for one pass of each unrolled loop around `site`."""
        index = tuple(slice(None) if each.number is None else each.number for each in site.passes)
        return jax.tree.map(lambda x: x[index], self) if index else self


class Run(NamedTuple):
    """What holds for every site of one run of a model."""

    labels: Mapping[Site, str]
    gaps: Mapping[Site, bool]  # for each observed site, whether it may have any
    weighted: bool = True  # false to simulate
    tempering: bool = False
    jumps: Jumps = Jumps({}, frozenset())


class Evaluator:
    """Visits sites whose parameters are concrete."""

    def __init__(self, run: Run, counter: Counter, log_weight: Array, tape: Tape | None = None):
        self.run, self.counter, self.tape, self.weighted = run, counter, tape, run.weighted
        self.numbers = {site: number for number, site in enumerate(run.labels)}
        self.ledger = Ledger(log_weight)

    def counter_of(self, site: Site) -> Counter:
        return self.counter.fork(self.run.labels[site])

    def observation(
        self, site: Site, operands: Operands, data: Mapping[Site, Observation]
    ) -> Observation | None:
        if operands.value is not None and site.family is not None:
            raw = jnp.broadcast_to(operands.value, site.shape)
            return Observation.of(raw) if self.run.gaps.get(site) else Observation(raw, None)
        return data.get(site)

    def visit(self, site: Site, operands: Operands, data: Observation | None, read: bool) -> Array:
        """The site's value. Missing elements are filled in only if it is `read`."""
        if site.family is None:
            if operands.value is None:
                return jnp.stack(self.counter_of(site).words(site.shape[:-1]), axis=-1)
            value = jnp.broadcast_to(operands.value, site.shape)
            if site.role is Role.FACTOR:
                self.weigh(site, value, operands.mask, operands.scale)
            elif site.role is Role.CHECK:
                self.flag(site, site.fault, value != 0, operands.mask)
            return value

        family, parameters, mask = site.family, operands.parameters, operands.mask
        value, seen = self.admit(site, operands, data, read)
        if data is None:
            value = self.sample(site, parameters, mask, operands.guard)
            if operands.scale is not None:
                self.weigh(site, family.log_density(value, *parameters), mask, operands.scale - 1)
            return value
        if site.role is Role.PREDICTIVE:
            return jnp.broadcast_to(family.log_density(value, *parameters), site.batch_shape)

        present = data.present
        if self.weighted:
            if family.blurred is not None:
                self.flag(site, Status.PRECISION_LOST, family.blurred(value, *parameters), seen)
            marginal = (present,) if present is not None and family.complete else ()
            density = family.log_density(value, *parameters, *marginal)
            if family.valid_for_scoring is not None:
                at_limit = ~family.valid(*parameters) & (density == -jnp.inf)
                self.kill(site, at_limit, seen, Status.INVALID_PARAMETER)
            self.weigh(site, density, seen, operands.scale)
        value = value.astype(site.dtype)
        if present is None or not read:
            return value
        if family.complete is None:
            absent = both(_per_event(family, ~present), operands.guard)
            return jnp.where(present, value, self.sample(site, parameters, absent, absent))
        whole = jnp.where(
            present, value, family.complete(self.counter_of(site), value, present, *parameters)
        )
        if family.discrete and self.weighted and self.tape is None:
            conditional = functools.partial(_log_conditional, family)
            self.ledger.log_weight += score_term(conditional, (), whole, present, *parameters)
        return whole

    def admit(
        self,
        site: Site,
        operands: Operands,
        data: Observation | None,
        read: bool,
        *,
        is_enumerated: bool = False,
    ) -> tuple[Any, Array | None]:
        """Check a site's parameters and data. Give the data without NaN, and what counts.

        If `is_enumerated`, the parameters are those of one state among several, so a density of
        zero there does not end the particle.
        """
        assert site.family is not None
        family, mask = site.family, operands.mask
        invalid = ~family.valid(*operands.parameters)
        if data is None:
            self.flag(site, Status.INVALID_PARAMETER, invalid, mask)
            return None, None
        value, seen = data.value if family.discrete else data.value.astype(site.dtype), mask
        if data.present is not None:
            value = jnp.where(
                data.present, value, jnp.asarray(0 if family.discrete else 0.5, value.dtype)
            )
            some = _per_event(family, data.present)
            seen = some if mask is None else some & mask
            if family.event_rank and family.complete is None:
                self.flag(site, Status.PARTLY_MISSING, _per_event(family, ~data.present), seen)
        if family.valid_for_scoring is not None:
            unscorable = ~family.valid_for_scoring(*operands.parameters)
        elif is_enumerated:
            unscorable = invalid & ~family.has_zero_limit(value, *operands.parameters)
        else:
            unscorable = invalid
            self._kill_at_limits(site, value, operands.parameters, invalid, seen)
        self.flag(site, Status.INVALID_PARAMETER, unscorable, seen)
        if read and data.present is not None:  # a missing value needs valid parameters to be drawn
            self.flag(site, Status.INVALID_PARAMETER, invalid & ~some, mask)
        if not family.allows_infinite_data:
            self.flag(site, Status.INFINITE_DATA, _per_event(family, jnp.isinf(value)), seen)
        return value, seen

    def _kill_at_limits(
        self,
        site: Site,
        value: Array,
        parameters: tuple[Array, ...],
        invalid: Array,
        seen: Array | None,
    ) -> None:
        """Give weight zero where a parameter has overflowed or underflowed."""
        family = site.family
        assert family is not None
        if family.overflowed is not None:
            self.kill(site, family.overflowed(value, *parameters), seen)
        if family.underflowed is not None:  # in every particle at once, it is a fault of the model
            self.kill(site, family.underflowed(value, *parameters), seen, Status.INVALID_PARAMETER)
        # Tempering starts from the prior, under which any parameter may overflow.
        for index, parameter in enumerate(parameters if self.run.tempering else ()):
            event = range(-family.ranks[index] if family.ranks else 0, 0)
            self.kill(site, invalid & jnp.isinf(parameter).any(event), seen)

    def sample(
        self, site: Site, parameters: tuple[Array, ...], mask: Array | None, matters: Array | None
    ) -> Array:
        """Draw a site that is read only where it `matters`. Faults count only under `mask`."""
        assert site.family is not None
        family = site.family
        pathwise = family.pathwise and not family.discrete and site not in self.run.jumps.scored
        frozen = parameters if pathwise else lax.stop_gradient(parameters)

        def draw(counter: Counter) -> Array:
            return jnp.broadcast_to(self.checked_draw(site, counter, frozen, mask), site.shape)

        if self.tape is not None and family.scorable and (family.discrete or family.support):
            value = self._taped_sample(site, parameters, draw, mask, matters)
        else:
            value = draw(self.counter_of(site))
        if not pathwise and self.weighted and self.tape is None:
            log_probability = functools.partial(_log_probability, family)
            # Outside a branch that is taken, the parameters have no slope.
            self.ledger.log_weight += score_term(log_probability, (), value, *parameters)
        if family.sampler_log_density is not None:
            sampled = family.sampler_log_density(value, *parameters)
            log_ratio = family.log_density(value, *parameters) - sampled
            self.weigh(site, jnp.where(sampled == -jnp.inf, sampled, log_ratio), mask, None)
        return value

    def checked_draw(
        self, site: Site, counter: Counter, parameters: tuple[Array, ...], mask: Array | None
    ) -> Array:
        assert site.family is not None
        family, value = site.family, site.family.draw(counter, site.shape, *parameters)
        if family.can_overflow:
            self.flag(site, Status.COUNT_OVERFLOW, value == OVERFLOW, mask)
        if family.opaque and not family.discrete:
            self.flag(site, Status.INVALID_PARAMETER, _per_event(family, jnp.isnan(value)), mask)
        return value

    def taped(
        self,
        site: Site,
        support: Support | None,
        parameters: tuple[Array, ...],
        draw: Callable[[Counter], Array],
        score: Callable[[Array], Array],
        made: Any,
        rank: int,
    ) -> Array:
        """Make a draw through the tape, as `Tape.settle` does, in the coordinates of `support`."""
        assert self.tape is not None
        key, counter = Key(self.run.labels[site], support is not None), self.counter_of(site)
        if support is None:
            wide = count_type() if jnp.dtype(site.dtype).kind in "biu" else site.dtype

            def widened(counter: Counter) -> Array:
                return draw(counter).astype(wide)

            return self.tape.settle(key, counter, widened, score, made, rank).astype(site.dtype)

        def coordinates(counter: Counter) -> Array:  # rounding can put a draw on the boundary
            point = support.coordinates(draw(counter), *parameters)
            return jnp.nan_to_num(point, posinf=_FAR, neginf=-_FAR)

        def log_density(point: Array) -> Array:
            slopes = support.log_slope(point, *parameters)
            if not rank:
                slopes = jnp.where(made, slopes, 0.0).sum()
            return score(support.value(point, *parameters)) + slopes

        point = self.tape.settle(key, counter, coordinates, log_density, made, rank)
        return support.value(point, *parameters)

    def _taped_sample(
        self,
        site: Site,
        parameters: tuple[Array, ...],
        draw: Callable[[Counter], Array],
        mask: Array | None,
        matters: Array | None,
    ) -> Array:
        family = site.family
        assert family is not None
        proper = family.has_density and family.has_density(*parameters)
        if self.run.tempering and family.event_rank:  # as in NumPyro, a vector is never singular
            proper = None
        made = both(mask, proper)
        value = self.taped(
            site,
            family.support,
            parameters,
            draw,
            lambda value: (family.sampler_log_density or family.log_density)(value, *parameters),
            True if made is None else jnp.broadcast_to(made, site.batch_shape),
            len(site.batch_shape),
        )
        if made is None or (mask is matters and proper is None):
            return value
        # The rest come from the counter. A scalar with no density is certain, and needs none.
        certain = mask is matters and not family.event_rank
        rest = draw(Counter(*[jnp.uint32(0)] * 3) if certain else self.counter_of(site))
        return jnp.where(made[(..., *[None] * family.event_rank)], value, rest)

    def weigh(self, site: Site, terms: Array, mask: Array | None, scale: Array | None) -> None:
        if self.weighted:
            terms = terms if scale is None else scale * terms
            total = jnp.sum(terms if mask is None else jnp.where(mask, terms, 0.0))
            self.ledger.weigh(total, self.numbers[site])

    def kill(
        self,
        site: Site,
        impossible: Array,
        mask: Array | None,
        status: Status = Status.NO_SURVIVORS,
    ) -> None:
        if self.weighted and site.role is Role.SAMPLE:
            impossible = jnp.any(impossible if mask is None else impossible & mask)
            self.ledger.kill(impossible, self.numbers[site], status)

    def flag(self, site: Site, status: Status, faulty: Array, mask: Array | None) -> None:
        faulty = jnp.any(faulty if mask is None else faulty & mask)
        self.ledger.flag(faulty, self.numbers[site], status)


def _per_event(family: Family, elements: Array) -> Array:
    return elements.any(tuple(range(-family.event_rank, 0)))


def _log_probability(family: Family, value: Array, *parameters: Array) -> Array:
    return as_real((family.sampler_log_density or family.log_density)(value, *parameters).sum())


def _log_conditional(family: Family, value: Array, present: Array, *parameters: Array) -> Array:
    return _log_probability(family, value, *parameters) - _log_probability(
        family, value, *parameters, present
    )
