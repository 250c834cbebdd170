"""Whether a gamma or an inverse Wishart can stay marginalised as the scale of a cluster."""

import numpy as np

from smcgpu.compiler.blocks import Cluster
from smcgpu.compiler.families import continuous
from smcgpu.compiler.forms import Form
from smcgpu.compiler.schedule import Apply, Draw, How

# Linear operations that treat every column of a matrix alike, as long as they keep the columns.
_ALIKE = """
    add add_any broadcast_in_dim concatenate convert_element_type copy neg reduce_sum reshape slice
    squeeze stack sub
"""


def precision_of(step: Apply) -> Form | None:
    """The form in the second parameter of a Gaussian site."""
    return step.held[1] if isinstance(step.held[1], Form) else None


def element_of_each_block(cluster: Cluster, steps: list[Apply | Draw]) -> np.ndarray | None:
    """None unless one prior scales every term, and each block has just one of its variables."""
    forms = [form for form in map(precision_of, cluster.sites) if form]
    if len(forms) < len(cluster.sites) or len({form.node for form in forms}) > 1:
        return None
    if forms[0].family is continuous.INVERSE_WISHART:
        return (
            np.arange(cluster.count)
            if _columns_are_alike(cluster, steps, forms[0].node.shape[-1])
            else None
        )
    pairs = []
    for step, form in zip(cluster.sites, forms, strict=True):
        assert step.gaussian is not None
        assert form.indices is not None
        blocks = cluster.blocks[step.gaussian].reshape(step.gaussian.shape)
        blocks = blocks[..., None] if form.indices.ndim > blocks.ndim else blocks
        pairs.append(np.stack(np.broadcast_arrays(blocks, form.indices)).reshape(2, -1))
    blocks, elements = np.concatenate(pairs, axis=1)
    index = np.zeros(cluster.count, int)
    index[blocks] = elements
    return index if (index[blocks] == elements).all() else None


def _columns_are_alike(cluster: Cluster, steps: list[Apply | Draw], columns: int) -> bool:
    """Whether each block is a column, and would have the same coefficients as every other."""

    def by_column(flat: np.ndarray) -> np.ndarray:
        return flat.reshape(-1, columns) if flat.size % columns == 0 else np.full((1, columns), -1)

    if cluster.count != columns or any(
        (by_column(b) != np.arange(columns)).any() for b in cluster.blocks.values()
    ):
        return False
    masks = [s.mask for s in steps if isinstance(s, Draw) and s.target in cluster.blocks]
    linear = [s for s in steps if isinstance(s, Apply) and s.how is How.LINEAR]
    return not any(
        np.ptp(by_column(np.asarray(mask, int)), axis=1).any() for mask in masks
    ) and all(
        _treats_columns_alike(step, columns)
        for step in linear
        if step.operation.outputs[0] in cluster.blocks
    )


def _treats_columns_alike(step: Apply, columns: int) -> bool:
    operation = step.operation
    gaussians = [v for v, held in zip(operation.inputs, step.held, strict=True) if held is not None]
    # Once the columns leave the last axis, a strided slice can take each from a different row.
    # Axes of length 1 do not count: NumPyro appends one to the mean of a MultivariateNormal.
    shapes = [[n for n in v.shape if n != 1] for v in (*gaussians, *operation.outputs)]
    if columns > 1 and any(shape[-1:] != [columns] for shape in shapes):
        return False
    if operation.name in _ALIKE.split() or operation.shields:
        return True
    others = [v for v in operation.inputs if v not in gaussians]
    if operation.outputs[0].shape[-1:] != (columns,) or not others:
        return False
    if operation.name == "dot_general":
        (_, inner), (_, batch) = operation.params["dimension_numbers"]
        return step.held[0] is None and len(operation.inputs[1].shape) - 1 not in (*inner, *batch)
    return operation.name in ("mul", "div") and others[0].shape[-1:] in ((), (1,))
