"""Decide, for one graph, what stays symbolic and when the rest is drawn. No array code is run.

Operations that need no draw go first, so that a draw comes as late as it can, after the
observations that inform it.
"""

import collections
import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from smcgpu.compiler import forms
from smcgpu.compiler.affine import AffineValues
from smcgpu.compiler.conjugacy import FINITE, PRIORS
from smcgpu.compiler.constraints import Constraint
from smcgpu.compiler.dependence import PRODUCTS, Dependence, linear_operands
from smcgpu.compiler.families import continuous, delta
from smcgpu.compiler.forms import Form
from smcgpu.compiler.graph import Operation, Variable
from smcgpu.compiler.site import Role, Site, inner_sites, site_of

# How a carried array is held: a flat mask of its Gaussian elements, a form, or None for concrete.
Held = np.ndarray | Form | None

_MOST_STATES = 64  # whatever reads a finite variable runs once for each

GAUSSIANS = (
    continuous.NORMAL,
    continuous.LOG_NORMAL,
    continuous.MULTIVARIATE_NORMAL,
    continuous.MULTIVARIATE_NORMAL_COVARIANCE,
)


class How(enum.Enum):
    PLAIN = "on concrete values"
    LINEAR = "on Gaussian values"
    FORM = "on forms"
    GAUSSIAN = "a site that adds noise terms or conditions them"
    NODE = "a site kept as a conjugate prior"
    CHILD = "a site that updates a conjugate prior"
    UNUSED = "a latent site that nothing reads"


class Apply(NamedTuple):
    operation: Operation
    how: How
    held: tuple[Held, ...]  # how to read each input
    outputs: Sequence[Form] = ()
    gaussian: Variable | None = None  # a Gaussian site's value before any observation


class Draw(NamedTuple):
    """Draw some elements of a Gaussian variable, or a whole conjugate prior."""

    target: Variable | Site
    mask: np.ndarray | None
    reason: str


@dataclasses.dataclass(frozen=True)
class Settings:
    """What holds throughout one attempt at a plan."""

    given: Mapping[Site, bool]  # sites with a value supplied, and whether it may have gaps
    eager: Mapping[Site, str]  # sites that must be drawn at once, and why
    constraints: Mapping[Site, Constraint]
    delay: bool


_Needs = list[tuple[Variable, np.ndarray]]


class Schedule:
    """The steps that run a graph whose inputs from `first` on are held as `carried`."""

    def __init__(
        self,
        dependence: Dependence,
        settings: Settings,
        first: int = 0,
        carried: Sequence[Held] = (),
    ) -> None:
        self.dependence, self.graph, self.settings = dependence, dependence.graph, settings
        self.carried = self.graph.inputs[first : first + len(carried)]
        self._prompt: dict[Variable, list[Draw]] = {}
        self._begin(carried)
        # Work on a value that is then drawn unobserved is wasted, and ties blocks together.
        self._prompt = self._uninformed_draws()
        if self._prompt:
            self._begin(carried)

    def _begin(self, carried: Sequence[Held]) -> None:
        self.steps: list[Apply | Draw] = []
        self.affine = AffineValues()
        self.forms: dict[Variable, Form] = {}
        for variable, held, output in zip(self.carried, carried, self.graph.outputs, strict=False):
            if isinstance(held, Form):
                self.forms[variable] = held
            elif held is not None:
                self.affine.add(variable, [], own=held, static=output is variable)
        self._draw_promptly(self.carried)
        self._run()

    def _uninformed_draws(self) -> dict[Variable, list[Draw]]:
        """The Gaussian draws that no observation came before, since their variable was made."""
        found, fresh = collections.defaultdict(list), set(self.carried)
        for step in self.steps:
            if isinstance(step, Draw):
                if isinstance(step.target, Variable) and step.target in fresh:
                    found[step.target].append(step)
            elif step.gaussian and step.gaussian not in step.operation.outputs:
                fresh.clear()
            else:
                fresh.update(step.operation.outputs)
        return found

    def _draw_promptly(self, variables: Sequence[Variable]) -> None:
        for variable in variables:
            for _, mask, reason in self._prompt.get(variable, ()):
                if mask is not None and self.affine.live(variable) is not None:
                    self.force(variable, mask, reason)

    def held(self, variable: Variable) -> Held:
        return self.forms.get(variable) or self.affine.live(variable)

    def drawn_sites(self) -> list[Apply]:
        """The steps that draw a site's value as they reach it, or may do so inside a loop."""
        given = self.settings.given

        def draws(site: Site, read: bool) -> bool:
            latent = site.role is Role.SAMPLE and (site not in given or (given[site] and read))
            return latent or any(draws(inner, True) for inner in inner_sites(site))

        return [
            step
            for step in self.steps
            if isinstance(step, Apply) and step.how in (How.PLAIN, How.CHILD)
            if (site := site_of(step.operation))
            and draws(site, step.operation.outputs[0] in self.graph.used)
        ]

    def force(self, variable: Variable, mask: np.ndarray, reason: str) -> None:
        if form := self.forms.get(variable):
            self.steps.append(Draw(form.node, None, reason))
            self.forms = {v: f for v, f in self.forms.items() if f.node is not form.node}
            return
        for origin, elements in self.affine.origins(variable, mask):
            if (live := self.affine.live(origin)) is not None and (elements & live).any():
                self.steps.append(Draw(origin, elements & live, reason))
                self.affine.determine(origin, elements)

    def _run(self) -> None:
        waiting, made = list(self.graph.operations), {*self.graph.inputs, *self.graph.constants}
        while waiting:
            blocked: list[Operation] = []
            needy: list[tuple[Operation, _Needs]] = []
            for operation in waiting:
                if not self._is_ready(operation, made, blocked):
                    blocked.append(operation)
                elif needs := self._attempt(operation):
                    blocked.append(operation)
                    needy.append((operation, needs))
                else:
                    made.update(operation.outputs)
                    self._draw_promptly(operation.outputs)
            if len(blocked) == len(waiting):
                operation, needs = needy[0]
                for variable, mask in needs:
                    self.force(variable, mask, _reason(operation))
            waiting = blocked

    def _is_ready(
        self, operation: Operation, made: set[Variable], earlier: list[Operation]
    ) -> bool:
        if (site := site_of(operation)) is None:
            return made.issuperset(operation.inputs)
        constraint = self.settings.constraints.get(site)
        inputs = (*operation.inputs, *(constraint.inputs if constraint else ()))
        return made.issuperset(inputs) and not _must_wait(site, earlier)

    def _attempt(self, operation: Operation) -> _Needs:
        """Schedule an operation, or else give the draws that it needs first."""
        site = site_of(operation)
        return self._for_site(operation, site) if site else self._for_array(operation)

    def _concrete(self, operation: Operation, positions: Sequence[int]) -> _Needs:
        """The draws without which these operands are not concrete, as far as they are used."""
        needs = []
        for position in positions:
            variable = operation.inputs[position]
            if (held := self.held(variable)) is not None:
                used = self.dependence.used_by(operation, position)
                if isinstance(held, Form) or (used := used & held).any():
                    needs.append((variable, used))
        return needs

    def _for_array(self, operation: Operation) -> _Needs:
        held = [self.held(variable) for variable in operation.inputs]
        gaussian = [i for i, each in enumerate(held) if isinstance(each, np.ndarray)]
        shapes = [each if isinstance(each, Form) else None for each in held]
        if any(shapes) and not gaussian and (results := forms.after(self.graph, operation, shapes)):
            self.forms.update(zip(operation.outputs, results, strict=True))
            self.steps.append(Apply(operation, How.FORM, tuple(held), results))
            return []

        allowed = linear_operands(operation) if gaussian else ()
        linear = {
            i: p for i in gaussian if i in allowed and (p := self.dependence.patterns(operation, i))
        }
        needs = self._concrete(operation, [i for i in range(len(held)) if i not in linear])
        if operation.name in PRODUCTS and len(linear) == 2:
            needs += self._one_factor(operation)
        if needs:
            return needs
        for number, output in enumerate(operation.outputs):
            parents = [(operation.inputs[i], patterns[number]) for i, patterns in linear.items()]
            self.affine.add(output, parents, used=self.dependence.used(output))
        symbolic = any(self.affine.live(output) is not None for output in operation.outputs)
        kept = tuple(each if symbolic and i in linear else None for i, each in enumerate(held))
        self.steps.append(Apply(operation, How.LINEAR if symbolic else How.PLAIN, kept))
        return []

    def _one_factor(self, operation: Operation) -> _Needs:
        """Where two Gaussians multiply, draw one: the smaller, but not a static parameter."""
        (output,), sides = operation.outputs, []
        both = self.dependence.used(output)
        for position, variable in enumerate(operation.inputs):
            pattern = (self.dependence.patterns(operation, position) or [])[0]
            both = both & (pattern @ self.affine.live(variable))
            sides.append((variable, pattern))
        needs = [(v, (pattern.T @ both) & self.affine.live(v)) for v, pattern in sides]
        cheapest = min(needs, key=lambda need: (self.affine.is_static(need[0]), need[1].sum()))
        return [cheapest] if both.any() else []

    def _for_site(self, operation: Operation, site: Site) -> _Needs:
        held = [self.held(variable) for variable in operation.inputs]
        value, constraint = operation.outputs[0], self.settings.constraints.get(site)
        how, symbolic = self._treatment(operation, site, held, value in self.graph.used)
        if needs := self._concrete(operation, [i for i in range(len(held)) if i not in symbolic]):
            return needs
        for variable in constraint.inputs if constraint else ():
            if (other := self.held(variable)) is not None:
                return [
                    (variable, self.dependence.used(variable) if isinstance(other, Form) else other)
                ]

        kept = tuple(each if i in symbolic else None for i, each in enumerate(held))
        gaussian = self._add_gaussian(operation, site, kept[1]) if how is How.GAUSSIAN else None
        self.steps.append(Apply(operation, how, kept, gaussian=gaussian))
        if how is How.NODE:
            self.forms[value] = Form.of(site)
        elif gaussian is value and site in self.settings.eager:
            self.force(value, np.ones(value.size, bool), self.settings.eager[site])
        return []

    def _treatment(
        self, operation: Operation, site: Site, held: list[Held], read: bool
    ) -> tuple[How, list[int]]:
        """How to treat a site, and which of its parameters may then stay symbolic."""
        family, parameters = site.family, site.operands(held).parameters
        if family is None or not self.settings.delay or site.is_scaled:
            return How.PLAIN, []
        latent, gaps = site not in self.settings.given, self.settings.given.get(site, False)
        delayed = latent and read and site not in self.settings.eager
        formed = {i: each for i, each in enumerate(parameters) if isinstance(each, Form)}
        # A Delta is a normal with a scale of zero. A latent one is drawn unless some Delta is
        # observed, which no draw could match.
        if family is delta.REAL and isinstance(held[0], np.ndarray):
            observes_delta = any(other.family is delta.REAL for other in self.settings.given)
            if not latent or (delayed and observes_delta):
                return How.GAUSSIAN, [0]
        linear = [0] if family in GAUSSIANS and isinstance(held[0], np.ndarray) else []
        if latent and not read and (formed or linear):
            return How.UNUSED, [*linear, *formed]

        if family in GAUSSIANS:
            scaled = 1 in formed and formed[1].scales_gaussian(family) and site.role is Role.SAMPLE
            if scaled and gaps and formed[1].family is continuous.INVERSE_WISHART:
                scaled = False  # a gap would set one column apart from the others
            stays = delayed or (gaps and read)  # its value is Gaussian afterwards
            useful = stays or linear or (scaled and family.event_rank)
            if useful and not (family is continuous.LOG_NORMAL and (latent or stays)):
                return How.GAUSSIAN, linear + [1] * scaled
        if gaps and family.event_rank:  # a marginal is not conjugate
            return How.PLAIN, []
        by_outcome = not family.ranks or all(form.single for form in formed.values())
        if formed and forms.in_step(list(formed.values())) and by_outcome and not family.opaque:
            return How.CHILD, list(formed)
        for position, form in formed.items():
            if form.rule_for(family, position):
                return How.CHILD, [position]
        return How.NODE if delayed and _can_be_prior(site, operation) else How.PLAIN, []

    def _add_gaussian(self, operation: Operation, site: Site, spread: Held) -> Variable:
        (value,), loc = operation.outputs, operation.inputs[0]
        columns = isinstance(spread, Form) and spread.family is continuous.INVERSE_WISHART
        if site not in self.settings.given:
            self.affine.add_site(site, value, loc, noise=True, columns=columns)
            return value
        # A missing value that is read stays Gaussian. Otherwise a scalar's noise needs no term.
        stays = self.settings.given[site] and value in self.graph.used
        vector = site.shape != site.batch_shape and not columns
        unseen = Variable(site.shape, site.dtype)
        self.affine.add_site(site, unseen, loc, noise=stays or vector, columns=columns)
        if stays:
            self.affine.add_copy(value, unseen)
        return unseen


def _reason(operation: Operation) -> str:
    if site := site_of(operation):
        return f"{site} needs its value"
    return f"{operation.params.get('name', operation.name)} at {operation.line}"


def _can_be_prior(site: Site, operation: Operation) -> bool:
    if site.family not in PRIORS:
        return False
    if PRIORS[site.family].family is FINITE and site.family.ranks:
        return operation.inputs[0].shape[-1] <= _MOST_STATES
    return site.family is not continuous.INVERSE_WISHART or not site.batch_shape


def _must_wait(site: Site, earlier: Sequence[Operation]) -> bool:
    """A predictive density is given the sites written before it, and none written after."""
    waiting = [other.role for other in map(site_of, earlier) if other]
    return Role.PREDICTIVE in waiting or (site.role is Role.PREDICTIVE and bool(waiting))
