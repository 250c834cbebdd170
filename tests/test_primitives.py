"""The compiler's rules for primitives, against JAX itself on random calls."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from smcgpu.compiler import batching, primitives
from smcgpu.compiler.dependence import Dependence, linear_operands
from smcgpu.compiler.graph import trace
from tests.primitive_cases import GENERATORS

PARTICLE_COUNT = 5
CASES_PER_SEED = 8
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))]
CONSTANT, SHARED, BATCHED = range(3)


def trace_with_constants(function, values, constant_positions):
    """The folded graph of `function`, whose inputs are the operands that are not constants."""

    def call_function(*arguments):
        return function(
            *(values[i] if i in constant_positions else x for i, x in enumerate(arguments))
        )

    return primitives.fold_constants(trace(call_function, *values)[0])


def make_comparison(case, rng):
    """Arguments, and a function of them that gives the outputs of `vmap` and of the vectorizer."""
    kinds = rng.integers(3, size=len(case.operands))
    if rng.random() < 0.8:
        kinds[rng.integers(len(kinds))] = BATCHED
    pairs = list(zip(case.operands, kinds, strict=True))
    values = [x.sample(rng, (PARTICLE_COUNT,) * int(kind == BATCHED)) for x, kind in pairs]
    examples = [x[0] if kind == BATCHED else x for x, kind in zip(values, kinds, strict=True)]
    graph = trace_with_constants(case.function, examples, np.flatnonzero(kinds == CONSTANT))

    def compute_outputs(arrays):
        axes = tuple(0 if kind == BATCHED else None for kind in kinds)
        expected = jax.vmap(case.function, axes, axis_size=PARTICLE_COUNT)(*arrays)
        arguments = [
            batching.Batch([array], operand.shape, split=False) if kind == BATCHED else array
            for array, (operand, kind) in zip(arrays, pairs, strict=True)
        ]
        varying = [True] * len(graph.outputs)
        actual = [
            [x.stacked() for x in batching.run(graph, arguments, varying, PARTICLE_COUNT, width)]
            for width in (1, batching.WIDEST)
        ]
        return jax.tree.leaves(expected), actual

    return values, compute_outputs


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", GENERATORS)
def test_the_vectorizer_matches_vmap(name, seed):
    rng = np.random.default_rng([seed, *name.encode()])
    cases = [GENERATORS[name](rng) for _ in range(CASES_PER_SEED)]
    values, functions = zip(*(make_comparison(case, rng) for case in cases), strict=True)
    run_all = jax.jit(lambda values: [f(x) for f, x in zip(functions, values, strict=True)])
    for case, (expected_outputs, outputs_by_width) in zip(cases, run_all(values), strict=True):
        for outputs in outputs_by_width:
            for actual, expected in zip(outputs, expected_outputs, strict=True):
                assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), case
                rtol = 1e-4 if expected.dtype == np.float32 else 0
                np.testing.assert_allclose(
                    np.asarray(actual, float), np.asarray(expected, float), rtol, 1e-5, err_msg=case
                )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "name", ["selection", "rearrangement", "padding", "dynamic_slice", "gather", "scatter"]
)
def test_linearity_and_dependence_patterns_hold(name, seed):
    rng = np.random.default_rng([seed, *name.encode()])
    for case in (GENERATORS[name](rng) for _ in range(CASES_PER_SEED)):
        values = [operand.sample(rng) for operand in case.operands]
        constant_positions = [i for i, x in enumerate(values) if x.dtype.kind != "f"]
        graph = trace_with_constants(case.function, values, constant_positions[: rng.integers(4)])
        dependence = Dependence(graph)

        def check_operation(operation, *operands, dependence=dependence):
            for position in list(linear_operands(operation))[:3]:
                assert_affine(
                    operation, operands, position, dependence.patterns(operation, position)
                )
            return operation.apply(*operands)

        graph.evaluate(values, check_operation)


def assert_affine(operation, operands, position, patterns):
    """Each output is affine in that operand, with no nonzero slope outside its pattern."""
    operand = np.asarray(operands[position])
    if operand.dtype == bool:
        return

    def apply_operation(x):
        arguments = [*operands[:position], x.reshape(operand.shape), *operands[position + 1 :]]
        return [output.ravel() for output in operation.apply(*arguments)]

    points = [np.zeros(operand.size), operand.ravel(), *np.eye(operand.size)]
    outputs = jax.jit(jax.vmap(apply_operation))(np.array(points, operand.dtype))
    for output, pattern in zip(outputs, patterns, strict=True):
        output = np.nan_to_num(output)
        slopes = (output[2:] - output[0]).T
        np.testing.assert_allclose(output[1], output[0] + slopes @ operand.ravel(), atol=1e-4)
        assert not slopes[~pattern.toarray()].any()


def test_an_unlisted_parameter_selects_the_general_path():
    (operation,) = trace(lambda x: lax.rev(x, [0]), np.ones(3))[0].operations
    assert list(linear_operands(operation)) == [0]
    extended = dataclasses.replace(operation, params=operation.params | {"unlisted": 1})
    assert not primitives.moved_operands(extended)
    assert not linear_operands(extended)


def test_a_conversion_out_of_range_is_not_folded():
    graph = trace(lambda: lax.convert_element_type(jnp.full(2, 1e10) * 2, np.int32))[0]
    np.testing.assert_array_equal(primitives.fold_constants(graph).evaluate([])[0], 2**31 - 1)
