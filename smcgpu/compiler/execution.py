"""Follow a schedule for one particle, which emits the array code of a stage."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from smcgpu.compiler import eager, primitives
from smcgpu.compiler.beliefs.gaussian import apply_linear
from smcgpu.compiler.beliefs.knowledge import Knowledge
from smcgpu.compiler.beliefs.values import Formed, Scaled
from smcgpu.compiler.conjugacy import FINITE
from smcgpu.compiler.constraints import Constraint
from smcgpu.compiler.delayed_sites import DelayedSites
from smcgpu.compiler.evaluation import Evaluator, Observation
from smcgpu.compiler.families import discrete
from smcgpu.compiler.forms import Form
from smcgpu.compiler.graph import Variable
from smcgpu.compiler.plan import Plan, Stage
from smcgpu.compiler.schedule import Apply, Draw, How
from smcgpu.compiler.site import Operands, Role, Site, site_of
from smcgpu.errors import Status
from smcgpu.kernels.densities import point_mass


class Execution:
    """One run of a stage.

    `data` has the value of each site that is observed, proposed, or enumerated in this branch.
    `wanted` are variables to keep for output, even if the stage does not read them.
    """

    def __init__(
        self,
        plan: Plan,
        stage: Stage,
        evaluator: Evaluator,
        data: Mapping[Site, Observation],
        log_proposals: Mapping[str, Array],
        wanted: set[Variable],
    ) -> None:
        self.log_proposals, self.wanted = log_proposals, wanted
        self.plan, self.stage, self.schedule = plan, stage, stage.schedule
        self.evaluator, self.data = evaluator, data
        layouts = [cluster.terms(self.schedule) for cluster in plan.clusters]
        script = evaluator.tape.script if evaluator.tape else None
        throwaway = script.readout if script and script.readout else evaluator.counter
        self.knowledge = Knowledge(plan, [count for count, _ in layouts], throwaway)
        self.beliefs = {m: each for each in self.knowledge.beliefs for m in each.cluster.blocks}
        terms = {variable: at for _, own in layouts for variable, at in own.items()}
        self.delayed = DelayedSites(evaluator, self.knowledge, self.beliefs, terms)
        self.values: dict[Variable, Any] = {}

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        """The carried arrays' new values, each as the layout holds it."""
        graph = self.schedule.graph
        self.values = graph.constants | dict(zip(graph.inputs, arguments, strict=True))
        for number, step in enumerate(self.schedule.steps):
            if isinstance(step, Draw):
                self._draw(step, f"draw {number}")
                continue
            operands = [
                self.read(*each) for each in zip(step.operation.inputs, step.held, strict=True)
            ]
            with eager.naming(site := site_of(step.operation)):
                results = self._site(step, site, operands) if site else self._array(step, operands)
            found = zip(step.operation.outputs, results, strict=True)
            self.values.update((variable, x) for variable, x in found if x is not None)
        outputs = [self.read(v, self.schedule.held(v)) for v in graph.outputs]
        return [x if isinstance(x, tuple) else jnp.asarray(x) for x in outputs]

    def read(self, variable: Variable, held: Any = None) -> Any:
        return self.knowledge.read(self.values[variable], held)

    def _array(self, step: Apply, operands: Sequence[Any]) -> Sequence[Any]:
        operation = step.operation
        if step.how is How.PLAIN:
            return operation.apply(*self.evaluator.run.jumps.guarded(operation, operands))
        if step.how is How.FORM:
            operands = self.evaluator.run.jumps.guarded(operation, operands)
            return list(map(Formed, step.outputs, _apply_to_forms(step, operands)))
        records = self.schedule.affine.records
        return [
            self.beliefs[v].value(v, offset, coefficients, records[v].born)
            if v in records
            else offset
            for v, (offset, coefficients) in zip(
                operation.outputs, apply_linear(operation, operands), strict=True
            )
        ]

    def _site(self, step: Apply, site: Site, inputs: Sequence[Any]) -> Sequence[Any]:
        """The site's value, or None if nothing in the schedule reads it."""
        used, evaluator = self.schedule.graph.used, self.evaluator
        if site.loop:
            return eager.apply(step.operation, inputs, evaluator, self.data, used | self.wanted)
        inputs = evaluator.run.jumps.guarded(step.operation, inputs)
        operands = site.operands([x if isinstance(x, tuple) else jnp.asarray(x) for x in inputs])
        if constraint := self.schedule.settings.constraints.get(site):
            data: Observation | None = self._solved(site, operands, constraint)
        else:
            data = evaluator.observation(site, operands, self.data)
        if site not in self.plan.observed and site.role is Role.SAMPLE and data is not None:
            operands = operands._replace(mask=None)  # a mask hides no latent value
            if site.name in self.log_proposals:
                evaluator.weigh(site, -self.log_proposals[site.name], operands.guard, None)
            elif operands.guard is not None:  # of the values tried, one stands for "not reached"
                evaluator.weigh(site, point_mass(data.value, jnp.zeros(())), ~operands.guard, None)
        read = step.operation.outputs[0] in used
        if step.how is How.PLAIN:
            value = evaluator.visit(site, operands.guarded(), data, read)
        else:
            value = self.delayed.visit(step, site, operands.guarded(), data, read)
        return [value if read or data is None or data.present is None else None]

    def _draw(self, step: Draw, label: str) -> None:
        if isinstance(target := step.target, Site):
            return self.delayed.draw_prior(target)
        assert step.mask is not None
        value = self.values[target] if target in self.values else self.delayed.unseen[target]
        owner = "prior" if target in self.plan.stages.of_prior else "state"
        counter = self.evaluator.counter.fork(label)
        return self.delayed.draw_gaussian(value, step.mask, counter, f"{owner}/{label}")

    def _solved(self, site: Site, operands: Operands, constraint: Constraint) -> Observation:
        """The count that makes up an observed total."""
        total_site = constraint.total_site
        given = [None, *(jnp.asarray(self.read(v)) for v in constraint.total.inputs[1:])]
        total = self.evaluator.observation(total_site, total_site.operands(given), self.data)
        assert total is not None
        rest = sum(sign * self.read(variable) for sign, variable in constraint.others)
        count = jnp.broadcast_to(constraint.sign * (total.value - rest), site.shape)

        for choice in self.stage.choices:
            if (
                choice.truncated
                and constraint.partner
                and choice.site is site_of(constraint.partner)
            ):
                trials = operands.parameters[0] if site.family in discrete.BOUNDED else np.inf
                room = count if constraint.trades_off else trials - count
                most = self.read(constraint.partner.outputs[0]) + room
                if choice.site.family in discrete.BOUNDED:
                    most = jnp.minimum(most, self.read(constraint.partner.inputs[0]))
                self.evaluator.flag(
                    choice.site, Status.OVER_CAPACITY, most > choice.size - 2, total.present
                )
        return Observation(count, total.present)


def _apply_to_forms(step: Apply, operands: Sequence[Any]) -> list[Scaled]:
    operation = step.operation
    form = next(held for held in step.held if isinstance(held, Form))
    k, index = next(x.scaled for x in operands if isinstance(x, Formed))
    factors, indices = (
        [x.scaled[i] if isinstance(x, Formed) else x for x in operands] for i in (0, 1)
    )
    if form.family is FINITE:
        axes = [0 if isinstance(x, Formed) else None for x in operands]
        ks: Sequence[Any] = jax.vmap(operation.apply, axes)(*factors)
    else:
        ks = [None] * len(operation.outputs) if k is None else operation.apply(*factors)
    if step.outputs[0].choice is not form.choice:
        fill_index = -1 if step.outputs[0].is_nullable else 0
        selection = primitives.replace_fill_value(operation, fill_index)
        return list(map(Scaled, ks, selection.apply(*indices)))
    index = index.ravel()[0] if form.single else index
    return [
        Scaled(k, jnp.broadcast_to(index, v.shape))
        for k, v in zip(ks, operation.outputs, strict=True)
    ]
