"""What a site does to a particle's beliefs, where the schedule keeps something of it symbolic."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from smcgpu.compiler.beliefs import finite
from smcgpu.compiler.beliefs.gaussian import Affine, Belief, Prediction, Reading
from smcgpu.compiler.beliefs.knowledge import Knowledge, kind, precision
from smcgpu.compiler.beliefs.values import Child, Formed, Hyper, Precision
from smcgpu.compiler.conjugacy import FINITE
from smcgpu.compiler.evaluation import Evaluator, Observation
from smcgpu.compiler.families import continuous, delta
from smcgpu.compiler.forms import Form
from smcgpu.compiler.graph import Variable
from smcgpu.compiler.schedule import Apply, How
from smcgpu.compiler.site import Operands, Role, Site, both
from smcgpu.compiler.tape import Key
from smcgpu.errors import Status
from smcgpu.kernels import densities, multivariate_normal, random
from smcgpu.kernels.gradients import score_term
from smcgpu.kernels.matrices import cholesky, diagonal
from smcgpu.kernels.numerics import Shape
from smcgpu.kernels.random import Counter
from smcgpu.kernels.staging import stage


class DelayedSites:
    def __init__(
        self,
        evaluator: Evaluator,
        knowledge: Knowledge,
        beliefs: Mapping[Hashable, Belief],
        terms: Mapping[Variable, np.ndarray],
    ) -> None:
        self.evaluator = evaluator
        self.knowledge = knowledge
        self.beliefs = beliefs
        self.terms = terms
        self.unseen: dict[Variable, Affine] = {}

    def visit(
        self, step: Apply, site: Site, operands: Operands, data: Observation | None, read: bool
    ) -> Any:
        typical = operands._replace(
            parameters=tuple(map(self.knowledge.typical, operands.parameters))
        )
        forms = [each.form for each in operands.parameters if isinstance(each, Formed)]
        is_enumerated = any(form.family is FINITE for form in forms)
        value, seen = self.evaluator.admit(site, typical, data, read, is_enumerated=is_enumerated)
        if step.how is How.NODE:
            form = Form.of(site)
            self.knowledge.priors[site], scaled = kind(form).born(form, operands.parameters)
            return Formed(form, scaled)
        if step.how is How.CHILD:
            return self._child(site, operands, data, value, seen, read)
        if step.how is How.GAUSSIAN:
            return self._gaussian(step, site, operands, data, value, read)
        return None

    def draw_gaussian(self, form: Affine, mask: np.ndarray, counter: Counter, label: str) -> None:
        scaling, priors, tape = precision(form.belief), self.knowledge.priors, self.evaluator.tape

        def standard(counter: Counter, shape: Shape) -> Array:
            if scaling is None:
                return random.normal(counter, shape)
            variables = self.knowledge.draw_prior(scaling[0], counter.fork("precision"))
            return scaling[1].scaled(variables, random.normal(counter, shape))

        def innovations(prediction: Prediction) -> Array:
            _, sds, informative = prediction.gains

            def draw(counter: Counter) -> Array:
                return prediction.values(stage(standard(counter, sds.shape)))

            def score(values: Array) -> Array:
                found = prediction.innovations(values)
                return _log_density(scaling, priors, found, informative) - jnp.log(sds).sum()

            if tape is None:
                drawn = standard(counter, sds.shape)
            else:
                values = tape.settle(Key(label, True), counter, draw, score, informative, 0)
                drawn = prediction.innovations(values)
            self._learn_scale(scaling, drawn, informative)
            return drawn

        form.belief.draw(form, mask, innovations)

    def draw_prior(self, node: Site) -> None:
        form, hyper, evaluator = Form.of(node), self.knowledge.priors[node], self.evaluator
        draw = functools.partial(self.knowledge.draw_prior, node)
        if evaluator.tape is None:
            drawn = draw(evaluator.counter_of(node))
            if form.family is FINITE:
                evaluator.ledger.log_weight += score_term(finite.log_probability, (), hyper, drawn)
        else:
            valid = form.family.valid(*hyper)  # in a branch that is not taken, it may not be
            drawn = evaluator.taped(
                node,
                form.family.support,
                hyper,
                draw,
                lambda value: form.family.log_density(value, *hyper),
                valid,
                valid.ndim,
            )
        self.knowledge.drawn[node] = drawn

    def _child(
        self,
        site: Site,
        operands: Operands,
        data: Observation | None,
        value: Any,
        seen: Any,
        read: bool,
    ) -> Array:
        form = next(each.form for each in operands.parameters if isinstance(each, Formed))
        child = kind(form).child(site, operands.parameters)
        priors = self.knowledge.priors
        node = form.node
        if site.role is Role.PREDICTIVE:
            return child.marginal_log_densities(priors[node], value)
        if data is not None:
            density = child.log_density(priors[node], value, seen)
            self.evaluator.weigh(site, density, operands.guard, None)
            self.knowledge.update(node, lambda hyper: child.updated(hyper, value, seen))
            if data.present is None or not read:
                return value.astype(site.dtype)

        unseen = both(
            None if data is None or data.present is None else ~data.present, operands.guard
        )
        drawn = self._from_predictive(site, child, priors[node], unseen, form.family is FINITE)
        self.knowledge.update(node, lambda hyper: child.updated(hyper, drawn, unseen))
        return drawn if data is None else jnp.where(unseen, drawn, value.astype(site.dtype))  # type: ignore[arg-type]

    def _from_predictive(
        self, site: Site, child: Child, hyper: Hyper, wanted: Array | None, of_finite: bool
    ) -> Array:
        evaluator, family = self.evaluator, site.family
        assert family is not None

        def draw(counter: Counter) -> Array:
            parameters = child.plausible(counter.fork("prior"), hyper)
            drawn = evaluator.checked_draw(site, counter, parameters, wanted)
            return jnp.broadcast_to(drawn, site.shape)

        def score(value: Array) -> Array:
            return child.log_density(hyper, value, wanted)

        if evaluator.tape is not None:
            support = None if family is continuous.UNIFORM else family.support  # its bounds vary
            made = jnp.broadcast_to(True if wanted is None else wanted, site.batch_shape)
            return evaluator.taped(site, support, (), draw, score, made, 0)
        drawn = draw(evaluator.counter_of(site))
        if of_finite or family.discrete:
            drawn = lax.stop_gradient(drawn)
            evaluator.ledger.log_weight += score_term(
                _log_predictive, (), child, hyper, drawn, wanted
            )
        return drawn

    def _gaussian(
        self,
        step: Apply,
        site: Site,
        operands: Operands,
        data: Observation | None,
        value: Any,
        read: bool,
    ) -> Any:
        assert step.gaussian is not None
        loc, spread = operands.parameters
        variable, vector = step.gaussian, len(site.batch_shape) < len(site.shape)
        belief, everything = self.beliefs[variable], np.ones(variable.size, bool)
        scale = spread.scaled.k if isinstance(spread, Formed) else spread
        if isinstance(spread, Formed) and spread.form.family is continuous.INVERSE_WISHART:
            scale, vector = jnp.sqrt(scale[..., 0, :1]), False  # the prior correlates the columns
        elif site.family is continuous.MULTIVARIATE_NORMAL_COVARIANCE:
            scale = cholesky(scale)
        elif site.family is delta.REAL:
            scale = jnp.zeros_like(spread)

        offset, slopes = (
            (loc.offset, loc.coefficients) if isinstance(loc, Affine) else (loc, jnp.zeros(()))
        )
        if variable in self.terms:
            slopes = slopes + belief.noise(self.terms[variable].reshape(site.shape), scale, vector)
        offset = jnp.broadcast_to(offset, site.shape)
        slopes = jnp.broadcast_to(slopes, (belief.terms, *site.shape))
        form = self.unseen[variable] = belief.value(variable, offset, slopes, everything)
        if data is None:
            return form

        seen = jnp.array(True) if data.present is None else data.present
        if operands.mask is not None:
            seen &= operands.mask[..., None] if site.shape != site.batch_shape else operands.mask
        reading, log_slope = value, jnp.zeros(site.shape)
        if site.family is continuous.LOG_NORMAL:
            reading = jnp.log(jnp.where(value > 0, value, 1.0))
            log_slope = jnp.where(value > 0, -reading, -jnp.inf)
        if site.role is Role.PREDICTIVE:
            return _predictive(form, reading, scale, vector) + (0.0 if vector else log_slope)
        noisy = (diagonal(scale) if vector else scale) != 0
        noise = jnp.zeros(()) if variable in self.terms else scale
        found = belief.condition(form, reading, noise, seen, noisy)
        self._weigh(site, belief, found, jnp.where(seen, log_slope, 0.0).sum())

        (output,) = step.operation.outputs
        if output not in self.beliefs:
            return value
        assert data.present is not None
        offset = jnp.where(data.present, value, offset)
        slopes = jnp.where(data.present, 0.0, slopes)
        return belief.value(output, offset, slopes, everything)

    def _weigh(self, site: Site, belief: Belief, found: Reading, log_slope: Array) -> None:
        values, innovations, (_, sds, informative), contradicted = found
        if (scaling := precision(belief)) is None:
            blurred = continuous.blurred(values, values - innovations * sds, sds)
            self.evaluator.flag(site, Status.PRECISION_LOST, blurred, informative)
        too_diffuse = belief.is_ill_conditioned(found, smoothing=self.evaluator.tape is not None)
        self.evaluator.flag(site, Status.PRECISION_LOST, too_diffuse, None)
        density = _log_density(scaling, self.knowledge.priors, innovations, informative)
        self._learn_scale(scaling, innovations, informative)
        total = density - jnp.log(sds).sum() + log_slope
        self.evaluator.weigh(site, jnp.where(contradicted.any(), -jnp.inf, total), None, None)

    def _learn_scale(
        self, scaling: tuple[Site, Precision] | None, innovations: Array, informative: Array
    ) -> None:
        if scaling is not None:
            node, scale = scaling
            self.knowledge.update(node, lambda old: scale.absorb(old, innovations, informative)[1])


def _log_density(
    scaling: tuple[Site, Precision] | None,
    priors: Mapping[Site, Hyper],
    innovations: Array,
    informative: Array,
) -> Array:
    """That of some innovations, whose precision may be unknown."""
    if scaling is None:
        terms = 0.5 * innovations**2 + densities.LOG_SQRT_TWO_PI
        return -jnp.where(informative, terms, 0.0).sum()
    node, scale = scaling
    return scale.absorb(priors[node], innovations, informative)[0]


def _predictive(form: Affine, value: Array, scale: Array, vector: bool) -> Array:
    """Each outcome's density on its own. A vector's form already holds the site's own noise."""
    if not vector:
        return densities.normal(value, form.mean(), jnp.sqrt(form.variance() + scale**2))
    loadings = form.loadings()
    covariance = jnp.einsum(
        "k...i,k...j->...ij", loadings, loadings, precision=lax.Precision.HIGHEST
    )
    return multivariate_normal.log_density(value, form.mean(), cholesky(covariance))


def _log_predictive(child: Child, hyper: Hyper, value: Array, seen: Array | None) -> Array:
    return child.log_density(hyper, value, seen)
