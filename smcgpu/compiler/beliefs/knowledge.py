"""All that one particle holds while a stage runs: concrete values, and beliefs about the rest."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from smcgpu.compiler.beliefs import conjugate, finite, wishart
from smcgpu.compiler.beliefs.gaussian import Affine, Belief, Deviation
from smcgpu.compiler.beliefs.values import Formed, Hyper, Kind, Precision
from smcgpu.compiler.conjugacy import FINITE
from smcgpu.compiler.families.continuous import GAMMA, INVERSE_WISHART
from smcgpu.compiler.forms import Form
from smcgpu.compiler.plan import Plan
from smcgpu.compiler.schedule import Held
from smcgpu.compiler.site import Site
from smcgpu.kernels import random
from smcgpu.kernels.matrices import take_static
from smcgpu.kernels.random import Counter
from smcgpu.kernels.staging import stage
from smcgpu.kernels.weights import CompensatedSum

MAX_COMPENSATED_COUNTS = 16


class Carry(NamedTuple):
    """One particle between rows. Its size is fixed by the plan."""

    arrays: list[Any]  # a value or a Gaussian's mean; a form's `Scaled`; None if in the table
    factors: list[Array]  # the square-root covariances of each carried cluster
    priors: list[Hyper]  # of the plan's lasting nodes
    table: Array | None = None  # log probabilities
    remainders: Sequence[Hyper] = ()  # what rounding has left out of the `_summed` priors


class Hindsight(NamedTuple):
    """What all the rows say of what one particle carries after some row, and one draw of it."""

    deviations: list[Deviation]  # of each carried cluster
    priors: list[Hyper]  # of the plan's lasting nodes
    variables: list[Array]  # a draw from each of those
    shares: Array | None = None  # the probability of each of the table's cells
    cell: Array | None = None


Value = Array | Affine | Formed


class Summary(NamedTuple):
    """A value as one particle sees it. A concrete one has no `variance`."""

    mean: Array
    variance: Array | None = None
    draw: Array | None = None


def kind(form: Form) -> Kind:
    if form.family is FINITE:
        return finite
    return wishart if form.family is INVERSE_WISHART else conjugate


def precision(belief: Belief) -> tuple[Site, Precision] | None:
    """The prior that scales a cluster's noise terms, if one does."""
    if belief.cluster.precision is None:
        return None
    node, index = belief.cluster.precision
    return node, wishart.Precision() if node.family is INVERSE_WISHART else conjugate.Precision(
        node, index
    )


class Knowledge:
    def __init__(self, plan: Plan, terms: Sequence[int], counter: Counter) -> None:
        self.plan, self.counter = plan, counter
        self.beliefs = [Belief(*each) for each in zip(plan.clusters, terms, strict=True)]
        self.priors: dict[Site, Hyper] = {}
        self._opened: dict[Site, Hyper] = {}
        self._added: dict[Site, Hyper] = {}  # to those since they were opened, summed apart
        self.drawn: dict[Site, Array] = {}
        self._guesses: dict[Site | Belief, Array] = {}

    def open(self, carry: Carry) -> list[Any]:
        self.priors = dict(zip(self.plan.nodes, carry.priors, strict=True))
        self._added = dict(zip(self._summed(), carry.remainders, strict=True))
        self._opened = dict(self.priors)
        values = dict(enumerate(carry.arrays))
        for belief, factor in zip(self._carried(), carry.factors, strict=True):
            values |= belief.opened(values, factor)
        held = zip(self.plan.layout, values.values(), strict=True)
        return [Formed(form, x) if isinstance(form, Form) else x for form, x in held]

    def close(self, values: Sequence[Any]) -> Carry:
        """`values` are the carried arrays, each already read as the layout holds it."""
        arrays = [
            x.mean() if isinstance(x, Affine) else x.scaled if isinstance(x, Formed) else x
            for x in values
        ]
        factors = [b.closed([values[n] for n in b.cluster.carried]) for b in self._carried()]
        priors, remainders = dict(self.priors), []
        for node in self._summed():
            added = self._added.get(node) or tuple(map(jnp.zeros_like, priors[node]))
            pairs = zip(self._opened.get(node, priors[node]), added, strict=True)
            sums = [CompensatedSum.of(old).plus(more) for old, more in pairs]
            priors[node], remainder = zip(*sums, strict=True)
            remainders.append(remainder)
        return Carry(
            arrays, factors, [priors[node] for node in self.plan.nodes], None, (*remainders,)
        )

    def update(self, node: Site, updated: Callable[[Hyper], Hyper]) -> None:
        """Take in an observation of a prior's child."""
        self.priors[node] = updated(self.priors[node])
        if node in self._added:
            self._added[node] = updated(self._added[node])

    def read(self, value: Any, held: Held) -> Any:
        """As the schedule holds it at some step: None where it has been drawn."""
        if isinstance(value, Affine):
            return value.settled(held) if isinstance(held, np.ndarray) else value.mean()
        if isinstance(value, Formed) and held is None:
            drawn = self.drawn.get(value.form.node)  # if not, no element of it is used
            return self.typical(value) if drawn is None else kind(value.form).value(value, drawn)
        return value

    def typical(self, value: Value) -> Array:
        """A value that it might take, for checking parameters."""
        if isinstance(value, Formed):
            form = value.form
            return kind(form).value(value, kind(form).typical(form, self.priors[form.node]))
        if isinstance(value, Affine):  # NaN if any coefficient is not finite
            return value.offset + (value.leading - value.leading).sum(0)
        return value

    def draw_prior(self, node: Site, counter: Counter) -> Array:
        """Values for its variables, from what is now known. It changes no belief."""
        form = Form.of(node)
        return kind(form).draw(form, counter, self.priors[node])

    def guess(self, value: Any) -> Array:
        """A throwaway draw, jointly with all others from this knowledge."""
        if isinstance(value, Formed):
            return kind(value.form).value(value, self._guess_node(value.form.node))
        if not isinstance(value, Affine):
            return value
        belief = value.belief
        if belief not in self._guesses:
            self._guesses[belief] = belief.sample(self._standard(belief))
        return value.at(self._guesses[belief])

    def revise(self, values: Sequence[Any], later: Hindsight) -> None:
        """Make summaries and guesses agree with `later`. `values` are as for `close`."""
        self.priors.update(zip(self.plan.nodes, later.priors, strict=True))
        self._guesses.update(zip(self.plan.nodes, later.variables, strict=True))
        for belief, deviation in zip(self._carried(), later.deviations, strict=True):
            own = [values[number] for number in belief.cluster.carried]
            self._guesses[belief] = belief.revise(own, deviation, self._standard(belief))

    def hindsight(self, carry: Carry) -> Hindsight:
        """All that is now known of the `carry` that was opened, but for its table."""
        deviations = []
        for belief, factor in zip(self._carried(), carry.factors, strict=True):
            draw = self._guesses.get(belief)
            draw = belief.sample(self._standard(belief)) if draw is None else draw
            deviations.append(belief.deviation(factor, draw))
        nodes = self.plan.nodes
        return Hindsight(
            deviations, [self.priors[n] for n in nodes], [*map(self._guess_node, nodes)]
        )

    def summary(self, value: Any, with_draw: bool) -> Summary:
        moments = None
        if isinstance(value, Formed):
            moments = kind(value.form).moments(value, self.priors[value.form.node])
        elif isinstance(value, Affine):
            moments = value.mean(), self._variance(value)
        if moments is None:
            return Summary(guess := self.guess(value), None, guess if with_draw else None)
        return Summary(*moments, self.guess(value) if with_draw else None)

    def _variance(self, value: Affine) -> Array:
        variance = value.variance()
        if scaling := precision(value.belief):
            factors = scaling[1].variances(self.priors[scaling[0]])
            return jnp.where(
                variance > 0,
                variance * take_static(factors, value.blocks.reshape(variance.shape)),
                0.0,
            )
        return variance

    def _standard(self, belief: Belief) -> Array:
        counter = self.counter.fork(f"guess block {self.beliefs.index(belief)}")
        standard = stage(random.normal(counter, (belief.terms, belief.cluster.count)))
        scaling = precision(belief)
        return scaling[1].scaled(self._guess_node(scaling[0]), standard) if scaling else standard

    def _guess_node(self, node: Site) -> Array:
        if node not in self._guesses:
            self._guesses[node] = self.draw_prior(
                node, self.counter.fork(f"guess {self.plan.stages.labels[node]}")
            )
        return self.drawn.get(node, self._guesses[node])

    def _summed(self) -> list[Site]:
        """The lasting priors whose running sums are compensated: all but large tables of counts."""
        forms = {node: Form.of(node) for node in self.plan.nodes}
        return [
            node
            for node, form in forms.items()
            if kind(form) is not finite
            and (
                form.family in (GAMMA, INVERSE_WISHART)
                or math.prod(node.shape) <= MAX_COMPENSATED_COUNTS
            )
        ]

    def _carried(self) -> list[Belief]:
        return [belief for belief in self.beliefs if belief.cluster.carried]
