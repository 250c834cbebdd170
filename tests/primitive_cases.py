"""Generators of random calls of JAX's primitives, over their parameters, dtypes and shapes."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

GENERATORS = {}

MODES = ["clip", "fill", "promise_in_bounds"]


class Operand(NamedTuple):
    """An array whose elements are uniform on [low, high)."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    low: float = -2
    high: float = 3

    def sample(self, rng, batch_shape=()):
        values = rng.uniform(self.low, self.high, (*batch_shape, *self.shape))
        if self.dtype == "bool":
            return np.asarray(values > 0)
        return np.asarray(np.floor(values) if "int" in self.dtype else values).astype(self.dtype)


class Case(NamedTuple):
    function: Callable
    operands: list[Operand]


def register_generator(generator):
    GENERATORS[generator.__name__.removeprefix("generate_")] = generator
    return generator


def choose_item(rng, items):
    return items[rng.integers(len(items))]


def sample_shape(rng, min_rank=0, max_rank=3):
    return tuple(rng.integers(1, 4, rng.integers(min_rank, max_rank + 1)).tolist())


def sample_axes(rng, rank):
    return tuple(axis for axis in range(rank) if rng.random() < 0.5)


def make_case(function, *operands, **parameters):
    return Case(functools.partial(function, **parameters), list(operands))


@register_generator
def generate_unary(rng):
    names = """
        abs acos acosh asin asinh atan atanh bessel_i0e bessel_i1e cbrt ceil cos cosh digamma erf
        erf_inv erfc exp exp2 expm1 floor is_finite lgamma log log1p logistic neg round rsqrt sign
        sin sinh sqrt square stop_gradient tan tanh
    """
    functions = [getattr(lax, name) for name in names.split()]
    functions += [functools.partial(lax.integer_pow, y=y) for y in (-2, -1, 0, 1, 3)]
    functions += [jnp.round, jnp.copy, jnp.log2, lambda x: (1.5 / x) ** -1]
    return make_case(choose_item(rng, functions), Operand(sample_shape(rng, 0, 2)))


@register_generator
def generate_binary(rng):
    names = "add div eq ge gt le lt max min mul ne rem sub "
    dtype = choose_item(rng, ["float32", "float32", "int32", "int8", "uint8"])
    names += (
        "atan2 nextafter pow"
        if dtype == "float32"
        else "bitwise_and bitwise_or bitwise_xor shift_left shift_right_arithmetic"
    )
    shape = sample_shape(rng, 0, 2)
    shapes = [shape, choose_item(rng, [shape, (), tuple(min(n, 1) for n in shape)])]
    limits = (0, 100) if "int8" in dtype else (-2, 3)
    operands = [Operand(each, dtype, *limits) for each in shapes[:: choose_item(rng, [1, -1])]]
    return make_case(getattr(lax, choose_item(rng, names.split())), *operands)


@register_generator
def generate_selection(rng):
    shape = sample_shape(rng, 0, 2)
    if shape and rng.random() < 0.3:  # `vmap` itself fails on a shared scalar with batched bounds
        bound = Operand(choose_item(rng, [shape, ()]))
        return make_case(lax.clamp, bound, Operand(shape), bound)
    case_count = choose_item(rng, [2, 3, 70])
    dtype = choose_item(rng, ["bool", "int32"]) if case_count == 2 else "int32"
    index = Operand(choose_item(rng, [shape, ()]), dtype, -2 * (dtype == "bool"), case_count)

    def select_case(index, first, second):
        return lax.select_n(index, *([first, second] * case_count)[:case_count])

    return make_case(select_case, index, Operand(shape), Operand(shape))


@register_generator
def generate_conversion(rng):
    shape = sample_shape(rng, 0, 1)
    if rng.random() < 0.25:
        source, target = choose_item(
            rng, [("float32", "uint8"), ("uint8", "int32"), ("int32", "f4")]
        )
        shape += (4,) * (source == "uint8")
        return make_case(lax.bitcast_convert_type, Operand(shape, source, 0, 60), new_dtype=target)
    source = choose_item(rng, ["float32", "float32", "int32", "bool"])
    target = choose_item(rng, ["bool", "int8", "uint8", "int32", "uint32", "float16", "bfloat16"])
    limit = choose_item(rng, [3, 1e3, 1e11 if source == "float32" else 1e9])
    operand = Operand(shape, source, -limit, limit)
    return make_case(lax.convert_element_type, operand, new_dtype=target)


@register_generator
def generate_rearrangement(rng):
    shape = sample_shape(rng, 1)
    operand, rank, axis = Operand(shape), len(shape), int(rng.integers(len(shape)))
    permutation = tuple(rng.permutation(rank).tolist())
    starts = [int(rng.integers(size)) for size in shape]
    strides = rng.integers(1, 3, rank).tolist()
    kept_axes = tuple(np.delete(np.arange(rank + 1), rng.integers(rank + 1)).tolist())
    broadcast_shape = np.full(rank + 1, 2)
    broadcast_shape[list(kept_axes)] = [size if size > 1 else 2 for size in shape]
    cases = [
        make_case(lax.transpose, operand, permutation=permutation),
        make_case(lax.reshape, operand, new_sizes=shape[::-1], dimensions=permutation),
        make_case(lax.rev, operand, dimensions=sample_axes(rng, rank)),
        make_case(lax.slice, operand, start_indices=starts, limit_indices=shape, strides=strides),
        make_case(lax.split, operand, sizes=(1, shape[axis] - 1), axis=axis),
        make_case(jnp.squeeze, operand),
        make_case(jnp.unstack, operand, axis=axis),
        make_case(jnp.tile, operand, reps=rng.integers(1, 3, rng.integers(1, 4)).tolist()),
        make_case(jnp.roll, operand, shift=int(rng.integers(-3, 3)), axis=axis),
        make_case(lambda *xs: jnp.stack(xs, axis), operand, operand),
        make_case(lambda *xs: jnp.concatenate(xs, axis), operand, operand),
        make_case(
            lax.broadcast_in_dim,
            operand,
            shape=tuple(broadcast_shape.tolist()),
            broadcast_dimensions=kept_axes,
        ),
    ]
    return choose_item(rng, cases)


@register_generator
def generate_padding(rng):
    shape = sample_shape(rng, 1, 2)
    config = [(int(rng.integers(-1, 2)), *rng.integers(0, 2, 2).tolist()) for _ in shape]
    return make_case(lax.pad, Operand(shape), Operand(()), padding_config=config)


@register_generator
def generate_dynamic_slice(rng):
    shape = sample_shape(rng, 1)
    sizes = tuple(int(rng.integers(1, size + 1)) for size in shape)
    starts = Operand((), "int32", -4, 5)
    if rng.random() < 0.5:
        operands = [Operand(shape), *[starts] * len(shape)]
        return make_case(lambda x, *starts: lax.dynamic_slice(x, starts, sizes), *operands)
    operands = [Operand(shape), Operand(sizes), *[starts] * len(shape)]
    return make_case(lambda x, y, *starts: lax.dynamic_update_slice(x, y, starts), *operands)


def sample_windows(rng, index_count):
    """The operand, the indices, the slice sizes and the dimension numbers of a gather."""
    shape = sample_shape(rng, 1)
    indexed_axes = tuple(rng.permutation(len(shape))[: rng.integers(1, len(shape) + 1)].tolist())
    sizes = [int(rng.integers(1, size + 1)) for size in shape]
    other_axes = [axis for axis in range(len(shape)) if axis not in indexed_axes]
    batch_axes = tuple(other_axes[: rng.integers(2)])
    index_shape = (*(shape[axis] for axis in batch_axes), index_count, len(indexed_axes))
    collapsed_axes = tuple(a for a in sample_axes(rng, len(shape)) if a not in batch_axes)
    for axis in (*batch_axes, *collapsed_axes):
        sizes[axis] = 1
    window_rank = len(shape) - len(batch_axes) - len(collapsed_axes)
    offset_axes = sorted(rng.permutation(window_rank + len(index_shape) - 1)[:window_rank].tolist())
    numbers = lax.GatherDimensionNumbers(
        tuple(offset_axes), collapsed_axes, indexed_axes, batch_axes, (0,) * len(batch_axes)
    )
    return Operand(shape), Operand(index_shape, "int32", -1, 3), tuple(sizes), numbers


@register_generator
def generate_gather(rng):
    operand, indices, sizes, numbers = sample_windows(rng, int(rng.integers(1, 4)))
    mode = choose_item(rng, [*MODES, "fill"])
    if mode == "promise_in_bounds":
        indices = indices._replace(low=0, high=1)
    fill_value = choose_item(rng, [None, 0.5, 1.5, 0.0, -1.0])
    parameters = {"dimension_numbers": numbers, "slice_sizes": sizes, "fill_value": fill_value}
    return make_case(lax.gather, operand, indices, mode=mode, **parameters)


@register_generator
def generate_scatter(rng):
    name = choose_item(rng, ["", "", "_add", "_add", "_sub", "_mul", "_min", "_max", "_apply"])
    # The order of updates with the same index is unspecified.
    index_count = 1 if name in ("", "_apply") else int(rng.integers(1, 4))
    operand, indices, sizes, gather_numbers = sample_windows(rng, index_count)
    operand = operand._replace(dtype=choose_item(rng, ["float32", "float32", "int32"]))
    mode = choose_item(rng, MODES)
    if mode == "promise_in_bounds":
        indices = indices._replace(low=0, high=1)
    update_shape = jax.eval_shape(
        lambda x, i: lax.gather(x, i, gather_numbers, sizes),
        operand.sample(rng),
        indices.sample(rng),
    ).shape
    parameters = {"dimension_numbers": lax.ScatterDimensionNumbers(*gather_numbers), "mode": mode}
    if name == "_apply":
        parameters |= {"func": lambda x: x * x + 1, "update_shape": update_shape}
        return make_case(lax.scatter_apply, operand, indices, **parameters)
    updates = operand._replace(shape=update_shape)
    return make_case(getattr(lax, "scatter" + name), operand, indices, updates, **parameters)


@register_generator
def generate_reduction(rng):
    shape = sample_shape(rng, 1)
    name = choose_item(rng, ["sum", "sum", "prod", "max", "min", "and", "or", "xor"])
    dtypes = ["bool", "int32"] if name in ("and", "or", "xor") else ["float32", "int32"]
    operand = Operand(shape, choose_item(rng, dtypes))
    return make_case(getattr(lax, "reduce_" + name), operand, axes=sample_axes(rng, len(shape)))


@register_generator
def generate_axis_operation(rng):
    shape = sample_shape(rng, 1, 2)
    operand, axis = Operand(shape), int(rng.integers(len(shape)))
    cumulative = [lax.cumsum, lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp]
    window = tuple(min(size, 2) for size in shape)
    cases = [make_case(f, operand, axis=axis, reverse=bool(rng.integers(2))) for f in cumulative]
    cases += [
        make_case(lax.argmax, operand, axis=axis, index_dtype="int32"),
        make_case(lax.top_k, operand, k=1),
        make_case(lambda *xs: lax.sort(xs, axis), operand, Operand(shape, "int32")),
        make_case(
            lambda x: lax.reduce_window(x, 0.0, lax.add, window, (1,) * x.ndim, "SAME"), operand
        ),
    ]
    return choose_item(rng, cases)


@register_generator
def generate_dot_general(rng):
    batch, contracted = sample_shape(rng, 0, 1), sample_shape(rng, 0, 2)
    dtype, output_dtype = choose_item(
        rng, [("float32", None)] * 3 + [("int32", None), ("int8", "int32"), ("float16", "float32")]
    )
    operands, batch_axes, contracted_axes = [], [], []
    for _ in range(2):
        sizes = np.array([*batch, *contracted, *sample_shape(rng, 0, 1)], int)
        permutation = rng.permutation(len(sizes))
        axes = np.argsort(permutation).tolist()
        limits = (-100, 100) if dtype == "int8" else (-2, 3)
        operands.append(Operand(tuple(sizes[permutation].tolist()), dtype, *limits))
        batch_axes.append(tuple(axes[: len(batch)]))
        contracted_axes.append(tuple(axes[len(batch) : len(batch) + len(contracted)]))
    return make_case(
        lax.dot_general,
        *operands,
        dimension_numbers=(tuple(contracted_axes), tuple(batch_axes)),
        precision="highest",
        preferred_element_type=output_dtype,
    )


@register_generator
def generate_derivative(rng):
    @jax.custom_jvp
    def multiply_sine(x, y):
        return jnp.sin(x) * y

    multiply_sine.defjvps(lambda dx, _, x, y: 2 * dx * y, lambda dy, _, x, y: dy * x)
    functions = [
        lambda x, y: x**4 + y * x,
        lambda x, y: multiply_sine(x, y) + x,
        lambda x, y: jax.nn.softplus(x * y) - jax.nn.relu(y),
        lambda x, y: jax.checkpoint(jnp.tanh)(x) * x + jnp.flip(x) * y,
        lambda x, y: jnp.where(x > y, x * x, jnp.cumsum(x * y)),
    ]
    function = choose_item(rng, functions)
    operand = Operand((int(rng.integers(1, 4)),))
    if rng.random() < 0.5:
        return make_case(
            jax.value_and_grad(lambda *xs: function(*xs).sum(), (0, 1)), *[operand] * 2
        )
    return make_case(lambda x, y, dx: jax.jvp(function, (x, y), (dx, x)), *[operand] * 3)


@register_generator
def generate_control_flow(rng):
    shape, reverse = sample_shape(rng, 0, 1), bool(rng.integers(2))
    operand, count = Operand(shape), Operand((), "int32", 0, 4)

    def run_scan(first, second, third, rows):
        def rotate_carry(carry, row):
            return (carry[1], jnp.sin(carry[2]), carry[0] + row), (carry[0], third)

        return lax.scan(rotate_carry, (first, second, third), rows, reverse=reverse)

    def run_while(limit, first, second):
        def update_carry(carry):
            return carry[0] + 1, carry[2], jnp.cos(carry[1]) + carry[0]

        return lax.while_loop(lambda carry: carry[0] < limit, update_carry, (0, first, second))

    def run_nested_loops(limit, x, y):
        def run_inner_loop(i, x):
            return lax.fori_loop(0, i, lambda j, x: jnp.tanh(x + j * y), x)

        return lax.fori_loop(0, limit, run_inner_loop, x)

    def run_switch(index, x, y):
        return lax.switch(index - 1, [lambda: (x, y), lambda: (jnp.exp(y), y)])

    cases = [
        make_case(run_scan, operand, operand, operand, Operand((int(rng.integers(4)), *shape))),
        make_case(run_while, count, operand, operand),
        make_case(run_nested_loops, count, operand, operand),
        make_case(run_switch, count, operand, operand),
    ]
    return choose_item(rng, cases)
