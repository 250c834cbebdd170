"""Simple functions of a conjugate prior's variable `v` that is not yet drawn.

Such a form is `k * v**power`, or if `v` has few values any function of it, element by element.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from smcgpu.compiler import primitives
from smcgpu.compiler.conjugacy import FINITE, PRIORS, RULES, Rule
from smcgpu.compiler.dependence import numbered
from smcgpu.compiler.families import continuous
from smcgpu.compiler.families.family import Family
from smcgpu.compiler.graph import Graph, Operation, Variable
from smcgpu.compiler.site import Site
from smcgpu.kernels.numerics import Shape

_LARGEST_TABLE = 2**16
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2}


@dataclasses.dataclass(frozen=True, eq=False)
class Form:
    """What is known while planning. k, and which element of `v` stands where, are run-time arrays.

    Attributes:
        node: The site of `v`.
        indices: The flat index in `v` of each element, or None if it depends on a run-time index.
        has_whole_events: Whether the last axes are certain to hold one whole vector or matrix of
            `v`, in order and with one factor.
        is_nullable: Whether an element may be the NaN of a gather out of bounds. Where there is no
            k to hold that NaN, its run-time index is -1.
        flipped: For a beta, whether this is `1 - v`.
        choice: Shared by forms whose elements stand for the same variables.
        single: Whether all elements stand for one variable.
    """

    node: Site
    power: float
    indices: np.ndarray | None
    has_whole_events: bool = True
    is_nullable: bool = False
    flipped: bool = False
    choice: object = dataclasses.field(default_factory=object)
    single: bool = False

    @staticmethod
    def of(node: Site) -> "Form":
        assert node.family is not None
        return Form(node, PRIORS[node.family].power, numbered(node.shape), single=not node.shape)

    @property
    def family(self) -> Family:
        assert self.node.family is not None
        return PRIORS[self.node.family].family

    def alike(self, other: "Form") -> bool:
        return (self.node, self.power, self.flipped) == (other.node, other.power, other.flipped)

    def rule_for(self, child: Family, position: int) -> Rule | None:
        if self.family is continuous.DIRICHLET and not self.has_whole_events:
            return None
        wanted = (self.family, child, position, self.power)
        return next((r for r in RULES if (r.prior, r.child, r.position, r.power) == wanted), None)

    def scales_gaussian(self, child: Family) -> bool:
        """Whether this may be the second parameter of a Gaussian site that stays symbolic."""
        if self.family is continuous.INVERSE_WISHART:
            return child is continuous.MULTIVARIATE_NORMAL_COVARIANCE and self.has_whole_events
        power = -1 if child is continuous.MULTIVARIATE_NORMAL_COVARIANCE else -0.5
        return self.family is continuous.GAMMA and self.indices is not None and self.power == power

    def broadcast_to(self, shape: Shape) -> "Form":
        if self.indices is None:
            return self
        indices = self.indices.flat[0] if self.single else self.indices
        return dataclasses.replace(self, indices=np.broadcast_to(indices, shape))


def after(graph: Graph, operation: Operation, forms: Sequence[Form | None]) -> list[Form] | None:
    """The forms of an operation's outputs, given those of its inputs; None if they have none."""
    form = next(filter(None, forms))
    if form.family is FINITE and (results := _in_each_state(operation, forms)):
        return results
    if operation.shields and forms[0] is None:
        return [form]
    if positions := selected_operands(operation):
        alike = all(each and each.alike(form) for each in (forms[i] for i in positions))
        alike = alike and sum(map(bool, forms)) == len(positions)
        return _selected(graph, operation, forms, positions) if alike else None
    if (
        form.family is FINITE
        or not primitives.is_elementwise(operation)
        or sum(map(bool, forms)) > 1
        or operation.outputs[0].dtype != form.node.dtype
    ):
        return None
    place = forms.index(form)
    constant = primitives.known(graph, operation.inputs[-1 if place == 0 else 0])
    if operation.name in ("convert_element_type", "copy"):
        return [form]
    if form.family is continuous.BETA:
        complement = (
            operation.name == "sub"
            and place == 1
            and constant is not None
            and (constant == 1).all()
        )
        changed = dataclasses.replace(form, flipped=not form.flipped) if complement else None
    elif form.family is continuous.GAMMA and (exponent := _exponent(operation, place, constant)):
        changed = dataclasses.replace(form, power=form.power * exponent)
    elif form.family is continuous.INVERSE_WISHART and operation.name in ("mul", "div"):
        uniform = math.prod(operation.inputs[1 - place].shape[-2:]) == 1
        changed = form if uniform and _exponent(operation, place, constant) == 1 else None
    else:
        changed = None
    return None if changed is None else [changed.broadcast_to(operation.outputs[0].shape)]


def in_step(forms: Sequence[Form]) -> bool:
    """Whether these are finite forms whose matching elements stand for the same variables."""
    return all(form.family is FINITE and form.choice is forms[0].choice for form in forms)


def _in_each_state(operation: Operation, forms: Sequence[Form | None]) -> list[Form] | None:
    form, *others = filter(None, forms)
    small = all(0 < v.size <= _LARGEST_TABLE and v.is_numeric for v in operation.outputs)
    if (
        not in_step([form, *others])
        or not small
        or operation.has_effects
        or operation.name == "name"
    ):
        return None
    if not form.single and not primitives.is_elementwise(operation):
        return None
    return [form.broadcast_to(output.shape) for output in operation.outputs]


def selected_operands(operation: Operation) -> Sequence[int]:
    """The operands among whose elements the operation only chooses."""
    if primitives.get_rule_name(operation) == "select_n":
        return range(1, len(operation.inputs))
    return primitives.moved_operands(operation)


def _exponent(operation: Operation, place: int, constant: np.ndarray | None) -> float | None:
    """The power of the operand at `place` to which the result is proportional."""
    if operation.name in ("mul", "div"):
        return -1 if (operation.name, place) == ("div", 1) else 1
    if operation.name == "pow" and place == 0 and constant is not None and constant.size == 1:
        return constant.item() if np.isfinite(constant).all() else None
    return operation.params["y"] if operation.name == "integer_pow" else _POWERS.get(operation.name)


def _selected(
    graph: Graph, operation: Operation, forms: Sequence[Form | None], positions: Sequence[int]
) -> list[Form] | None:
    """The forms of the outputs of an operation that chooses among the operands at `positions`."""
    sources = {position: form for position in positions if (form := forms[position])}
    form = next(iter(sources.values()))
    indices = _select_statically(graph, operation, {i: f.indices for i, f in sources.items()})
    may_fill = indices is None and primitives.can_fill(operation)
    # A fill value is a function of a finite variable, but is a multiple of another only as NaN.
    if may_fill and form.family is not FINITE and not np.isnan(operation.params["fill_value"]):
        return None
    has_factors = form.family not in (continuous.BETA, continuous.DIRICHLET)
    is_nullable = (may_fill and not has_factors) or any(f.is_nullable for f in sources.values())
    event_shape = form.node.shape[len(form.node.batch_shape) :]
    if not event_shape:
        whole_events = [True] * len(operation.outputs)
    elif indices is not None and not has_factors:
        whole_events = [_has_whole_events(each, event_shape) for each in indices]
    else:
        whole_events = _propagate_whole_events(graph, operation, sources, event_shape)
    return [
        dataclasses.replace(
            form,
            indices=None if indices is None else indices[number],
            has_whole_events=whole_events[number],
            is_nullable=is_nullable,
            choice=object(),
            single=output.size == 1,
        )
        for number, output in enumerate(operation.outputs)
    ]


def _select_statically(
    graph: Graph, operation: Operation, sources: Mapping[int, np.ndarray | None]
) -> list[np.ndarray] | None:
    """The outputs, given the chosen operands. None if an operand is unknown or a gather fills."""
    operands = [sources.get(i, primitives.known(graph, v)) for i, v in enumerate(operation.inputs)]
    arrays = [operand for operand in operands if operand is not None]
    if len(arrays) < len(operands):
        return None
    if operation.name == "select_n":
        return [primitives.select_cases(*arrays)]
    return primitives.move(operation, arrays)


def _has_whole_events(labels: np.ndarray, event_shape: Shape) -> bool:
    """Whether the last axes always count up from a multiple of the event's size."""
    if labels.shape[-len(event_shape) :] != event_shape:
        return False
    events = labels.reshape(-1, size := math.prod(event_shape))
    return bool(((events >= 0) & (events == events[:, :1] // size * size + np.arange(size))).all())


def _propagate_whole_events(
    graph: Graph, operation: Operation, sources: Mapping[int, Form], event_shape: Shape
) -> list[bool]:
    """`has_whole_events` of each output, whatever the run-time indices and factors are."""
    labels, offset = {}, 0
    for position, form in sources.items():  # each whole event gets labels of its own
        variable = operation.inputs[position]
        if form.has_whole_events:
            labels[position] = offset + numbered(variable.shape)
            offset += variable.size
        else:
            labels[position] = np.full(variable.shape, -1)
    if (outputs := _select_statically(graph, operation, labels)) is not None:
        return [_has_whole_events(each, event_shape) for each in outputs]
    has_whole_rows = len(event_shape) == 1 and all(f.has_whole_events for f in sources.values())
    return [has_whole_rows and _preserves_last_axis(graph, operation)] * len(operation.outputs)


def _preserves_last_axis(graph: Graph, operation: Operation) -> bool:
    """Whether each row of the output is a whole row of an operand, for any run-time index."""
    operand, output = operation.inputs[0], operation.outputs[0]
    if operation.name == "select_n":
        return _is_uniform_along_last_axis(graph, operand)
    if operation.name == "dynamic_slice":
        return output.shape[-1] == operand.shape[-1]
    if operation.name != "gather":
        return False
    numbers, last_axis = operation.params["dimension_numbers"], len(operand.shape) - 1
    return (
        operation.params["slice_sizes"][-1] == operand.shape[-1]
        and last_axis not in (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        and numbers.offset_dims[-1] == len(output.shape) - 1
    )


def _is_uniform_along_last_axis(graph: Graph, variable: Variable) -> bool:
    if variable.shape[-1:] in ((), (1,)):
        return True
    maker = graph.makers.get(variable)
    if maker is None or primitives.get_rule_name(maker) != "broadcast_in_dim":
        return False
    sizes = dict(zip(maker.params["broadcast_dimensions"], maker.inputs[0].shape, strict=True))
    return sizes.get(len(variable.shape) - 1, 1) == 1
