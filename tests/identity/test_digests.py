"""Programs have equal digests if and only if they compute the same."""

import collections
import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax

import smcgpu
from smcgpu.compiler.digests import Hasher
from smcgpu.compiler.graph import trace
from smcgpu.inference.identity import identify_model, identify_program
from smcgpu.models import nile, poll
from tests.distributions import catalog
from tests.primitive_cases import GENERATORS
from tests.stored.cases import init_zero
from tests.support import ROOT


def identify_step(step):
    identity = identify_model(smcgpu.Model(init_zero, step))
    assert identity.is_complete
    return identity


def identify_mean(compute_mean):
    return identify_step(lambda p, x, i: numpyro.sample("x", dist.Normal(compute_mean(x))))


def sample_in_loop(x, c):
    return lax.scan(lambda x, _: (numpyro.sample("z", dist.Normal(c * x)), None), x, length=99)[0]


def observe(distribution):
    numpyro.sample("y", distribution, obs=1.0)
    return 0.0


# Each is compared with c = 1 and c = 2.
VARIANTS = {
    "literal": lambda x, c: x + c,
    "last bit": lambda x, c: x * (1 + c * 2.0**-23),
    "operand order": lambda x, c: x - 3 if c == 1 else 3 - x,
    "primitive": lambda x, c: jnp.sin(x) if c == 1 else jnp.cos(x),
    "parameter": lambda x, c: x ** (c + 1),
    "large constant": lambda x, c: (x * np.where(np.arange(9999) == 5000, c, 0)).sum(),
    "slice": lambda x, c: jnp.cumsum(x * jnp.ones(50))[c],
    "scatter": lambda x, c: jnp.full(3, x).at[x.astype(int)].apply(lambda v: v + c).sum(),
    "branch": lambda x, c: lax.cond(x > 9, lambda: jnp.sort(jnp.array([x, c]))[0], lambda: x),
    "while loop": lambda x, c: lax.while_loop(lambda v: v < 9, lambda v: v + c, x),
    "site in a loop": sample_in_loop,
    "checkpoint": lambda x, c: jax.checkpoint(lambda v: v * c)(x),
    "solve": lambda x, c: jnp.linalg.solve(c * jnp.eye(2), jnp.full(2, x))[0],
    "nonzero": lambda x, c: jnp.nonzero(jnp.full(3, x), size=c)[0].sum(),
    "key": lambda x, c: jax.random.normal(jax.random.key(c)),
    "callback": lambda x, c: jax.pure_callback(lambda v: v * c, jax.typeof(x), x),
    "site name": lambda x, c: numpyro.sample(f"z{c}", dist.Normal()),
    "infer": lambda x, c: numpyro.sample("z", dist.Normal(), infer={"delay": [None, False][c - 1]}),
    "family": lambda x, c: observe(dist.Bernoulli(**{["probs", "logits"][c - 1]: x})),
    "covariance": lambda x, c: observe(
        dist.MultivariateNormal(**{["scale_tril", "covariance_matrix"][c - 1]: 4 * jnp.eye(1)})
    ),
    "opaque family": lambda x, c: observe([dist.Gumbel, dist.Cauchy][c - 1](x, 1.0)),
    "opaque constant": lambda x, c: observe(dist.Weibull(1.0, float(c))),
    "truncation": lambda x, c: observe(dist.TruncatedNormal(x, **{["low", "high"][c - 1]: 0.0})),
    "transform": lambda x, c: observe(
        dist.TransformedDistribution(dist.Normal(x), dist.transforms.AffineTransform(0.0, c))
    ),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_digest_changes_with_the_program_and_only_then(name):
    first, repeated, second = (
        identify_mean(lambda x, c=c: VARIANTS[name](x, c)) for c in (1, 1, 2)
    )
    assert first.program == repeated.program
    assert not first.matches(second)


def test_digest_ignores_a_refactoring():
    def compute_mean(x):
        cosine, _ = jnp.cos(x), jnp.exp(x)
        return jax.jit(jnp.add)(cosine, jnp.sin(x) * 2)

    expected = identify_mean(lambda x: 2 * jnp.sin(x) + jnp.cos(x))
    assert identify_mean(compute_mean).program == expected.program


def test_random_expressions_with_equal_digests_have_equal_values():
    generator, operations = np.random.default_rng(0), [jnp.add, jnp.subtract, jnp.multiply]
    values_by_digest, expression_count = {}, 120
    for codes in generator.integers([3, 3, 3, 3, 3], size=(expression_count, 5)):

        def evaluate(x, operations=operations, codes=codes):
            terms = [x, 2.5, 0.75]
            inner = operations[codes[0]](terms[codes[1]], x)
            return operations[codes[2]](*[inner, terms[codes[3]]][:: 1 if codes[4] else -1])

        value = evaluate(1.25, [np.add, np.subtract, np.multiply])
        assert values_by_digest.setdefault(identify_mean(evaluate).program, value) == value
    assert len(values_by_digest) < expression_count


@pytest.mark.parametrize("name", GENERATORS)
def test_primitives_have_repeatable_digests(name):
    hasher, generator = Hasher(), np.random.default_rng(0)
    for case in (GENERATORS[name](generator) for _ in range(3)):
        operands = [operand.sample(generator) for operand in case.operands]
        graphs = [trace(functools.partial(case.function), *operands)[0] for _ in range(2)]
        assert hasher.hash_graph(graphs[0]) == Hasher().hash_graph(graphs[1])
    assert not hasher.has_callbacks


@pytest.mark.slow
def test_distributions_have_repeatable_and_distinct_digests():
    names_by_digest = collections.defaultdict(set)
    for name in catalog.CASE_NAMES:

        def step(params, state, inputs, name=name):
            numpyro.sample("x", catalog.build_distribution(name))
            return state

        first, second = (identify_step(functools.partial(step)).program for _ in range(2))
        assert first == second, name
        names_by_digest[first].add(name)
    assert [names for names in names_by_digest.values() if len(names) > 1] == []


def list_identities():
    sds = {"sd_level": 38.0, "sd_flow": 123.0}
    return [
        identify_model(nile.plain, sds),
        identify_program(poll.program, (51,)),
        *(identify_mean(lambda x, name=name: VARIANTS[name](x, 1)) for name in VARIANTS),
    ]


def test_digests_are_equal_in_another_process():
    script = f"from {__name__} import list_identities; print(list_identities())"
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment)
    assert output.decode().strip() == str(list_identities())


def test_identity_covers_the_values_of_arguments():
    assert not identify_program(poll.program, (51,)).matches(identify_program(poll.program, (52,)))
    first, second = (identify_model(nile.plain, {"sd_flow": sd}) for sd in (123.0, 124.0))
    assert not first.matches(second)
