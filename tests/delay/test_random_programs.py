"""Random programs, with delayed sampling, against importance sampling in NumPyro."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax import lax
from numpyro import handlers, sample
from scipy import stats

import smcgpu
from tests.primitive_cases import choose_item
from tests.support import UNLIKELY, assert_mean, replicates

ROW_COUNT = 3
REFERENCE_DRAW_COUNT = 400_000
REALS = [0.1, 0.6, 1.4]
INDEX_PROBABILITIES = np.array([0.1, 0.2, 0.4, 0.3])
MASK = np.array([True, False, True])


def select_rows(mask, x, y):
    return jnp.where(mask.reshape(3, *[1] * (x.ndim - 1)), x, y)


# Each rearranges the first axis of `x`, of length 3, by an index `k` from 0 to 3. `c` is a scalar.
SELECTIONS = [
    lambda x, k, c: x[::-1],
    lambda x, k, c: jnp.flip(x),
    lambda x, k, c: x[np.array([0, 0, 2])],
    lambda x, k, c: x[(jnp.arange(3) * k) % 3],
    lambda x, k, c: jnp.broadcast_to(x[k % 3], x.shape),
    lambda x, k, c: jnp.roll(x, k, 0),
    lambda x, k, c: jnp.roll(x, k // 2, -1),
    lambda x, k, c: jnp.stack([x, x, jnp.flip(x), x[::-1]])[k],
    lambda x, k, c: jnp.take(x, jnp.arange(3) + k, 0, mode="clip"),
    lambda x, k, c: jnp.take(x, jnp.arange(3) + k // 2, 0, fill_value=c),
    lambda x, k, c: x.at[np.array([0, 5, 1])].get(mode="fill", fill_value=c),
    lambda x, k, c: select_rows(jnp.arange(3) + k < 3, jnp.take(x, jnp.arange(3) + k, 0), x),
    lambda x, k, c: select_rows(MASK, x, x[::-1]),
    lambda x, k, c: select_rows(jnp.arange(3) < k, x, jnp.full_like(x, c)),
    lambda x, k, c: x.at[k].set(x[0]),
    lambda x, k, c: x.at[1].set(x[k % 3]),
    lambda x, k, c: x.at[k].apply(lambda v: jnp.full_like(v, c)),
    lambda x, k, c: lax.dynamic_update_slice_in_dim(x, x[:2], k, 0),
    lambda x, k, c: lax.switch(k, [lambda: x, lambda: x[::-1], lambda: jnp.roll(x, 1, 0)]),
    lambda x, k, c: lax.scan(lambda last, row: (row, last), x[1], x, reverse=True)[1],
]


class Prior(NamedTuple):
    distribution: dist.Distribution
    draw: Callable  # of a NumPy generator, the distribution and a batch shape
    constant: float  # a valid value for an element
    transforms: list[Callable]  # of `x` and `k`; each keeps `x` a valid parameter
    likelihoods: list[tuple[Callable, list]]  # each with the values that an outcome is chosen from


PRIORS = {
    "beta": Prior(
        dist.Beta(np.array([2.0, 6.0, 1.0]), np.array([5.0, 2.0, 1.5])),
        lambda rng, d, shape: rng.beta(d.concentration1, d.concentration0, (*shape, 3)),
        0.9,
        [
            lambda x, k: 1 - x,
            lambda x, k: 1 - x[::-1],
            lambda x, k: (np.array([1.0, 2.0, 1.0]) - x) / 2,
            lambda x, k: jnp.where(MASK, x, 1 - x),
            lambda x, k: x * x[0],
        ],
        [(dist.Bernoulli, [0, 1]), (lambda x: dist.Binomial(2, x), [0, 1, 1, 2])],
    ),
    "gamma": Prior(
        dist.Gamma(np.array([8.0, 12.0, 10.0]), np.array([12.0, 6.0, 10.0])),
        lambda rng, d, shape: rng.gamma(d.concentration, 1 / d.rate, (*shape, 3)),
        1.5,
        [
            lambda x, k: x * (1 + k) / 2,
            lambda x, k: 2 / x,
            lambda x, k: jnp.sqrt(x * x[::-1]),
            lambda x, k: (0.5 * x) ** -0.5,
            lambda x, k: jnp.where(MASK, 2 * x, x),
            lambda x, k: x.at[k].multiply(2.0),
        ],
        [
            (dist.Poisson, [0, 1, 2]),
            (dist.Exponential, REALS),
            (lambda x: dist.Normal(0.0, lax.rsqrt(x)), REALS),
        ],
    ),
    "dirichlet": Prior(
        dist.Dirichlet(np.array([[4.0, 1.0, 1.0], [1.0, 2.0, 5.0], [2.0, 2.0, 1.0]])),
        lambda rng, d, shape: np.stack([rng.dirichlet(a, shape) for a in d.concentration], -2),
        1 / 3,
        [
            lambda x, k: x.T.T,
            lambda x, k: (x + x[::-1]) / 2,
            lambda x, k: x[:, (np.arange(3) + k) % 3],
        ],
        [(dist.Categorical, [0, 1, 2]), (lambda x: dist.Multinomial(1, x), np.eye(3, dtype=int))],
    ),
    "categorical": Prior(
        dist.Categorical(np.array([[0.6, 0.3, 0.1], [0.2, 0.2, 0.6], [0.3, 0.4, 0.3]])),
        lambda rng, d, shape: np.stack([rng.choice(3, shape, p=p) for p in d.probs], -1),
        2,
        [
            lambda x, k: (x + k) % 3,
            lambda x, k: jnp.maximum(x, x[::-1]),
            lambda x, k: jnp.where(x > 0, x, k),
            lambda x, k: jnp.array([2, 0, 1])[x % 3],
            lambda x, k: jnp.full(3, x[1] * x[1] % 3),
            lambda x, k: jnp.sort(x),
        ],
        [(lambda x: dist.Normal(x / 2, 1.0), REALS), (lambda x: dist.Poisson(1.0 + x), [1, 2, 3])],
    ),
    "normal": Prior(
        dist.Normal(np.array([-0.5, 0.2, 1.0]), np.array([0.4, 0.6, 0.3])),
        lambda rng, d, shape: rng.normal(d.loc, d.scale, (*shape, 3)),
        0.5,
        [
            lambda x, k: jnp.cumsum(x) / 2 - k / 3,
            lambda x, k: np.tril(np.full((3, 3), 0.5)) @ x,
            lambda x, k: x.at[jnp.array([k, 0])].add(x[1:] / 2),
            lambda x, k: x.at[np.array([2, 2, 7])].add(x / 2),
            lambda x, k: x.at[1].apply(jnp.tanh),
            lambda x, k: x.at[0].set(jnp.sin(x[2])),
            lambda x, k: x * jnp.array([1.0, x[0], 0.0]),
            lambda x, k: jnp.convolve(x, np.array([0.5, -0.5]))[1:],
            lambda x, k: jnp.linalg.solve(jnp.eye(3) + k / 4, x),
            lambda x, k: lax.pad(x[:2], x[2], [(0, 0, 1)]),
            lambda x, k: lax.cond(x[0] > 0, lambda: x / 2, lambda: x[::-1]),
        ],
        [
            (lambda x: dist.Normal(x, 1.0), REALS),
            (lambda x: dist.MultivariateNormal(x, np.eye(3) + 0.3), REALS),
        ],
    ),
}

INDEX_SOURCES = [
    lambda inputs: inputs["k"],
    lambda inputs: inputs["k"],
    lambda inputs: sample("k", dist.Categorical(INDEX_PROBABILITIES)),
    lambda inputs: sample("k", dist.Categorical(INDEX_PROBABILITIES), infer={"delay": False}),
]


def generate_model(prior, make_likelihood, rng):
    """A model whose state is the latest value of `prior`, which is static or new in each row."""
    selections = [choose_item(rng, SELECTIONS) for _ in range(2)]
    operations = [lambda x, k, f=f: f(x, k, prior.constant) for f in selections]
    operations += [choose_item(rng, prior.transforms) for _ in range(rng.integers(3))]
    operations = [operations[i] for i in rng.permutation(len(operations))]
    get_index = choose_item(rng, INDEX_SOURCES)
    is_static = rng.random() < 0.6

    def step(params, state, inputs):
        if not is_static and isinstance(prior.distribution, dist.Normal):
            state = 0.5 * state[::-1] + sample("x", prior.distribution)
        elif not is_static:
            state = sample("x", prior.distribution)
        x, k = state, get_index(inputs)
        for operation in operations:
            x = operation(x, k)
        sample("y", make_likelihood(x))
        return state

    return smcgpu.Model(lambda params: sample("x0", prior.distribution), step)


def run_numpyro(model, y, indices, initial_value, latent_values):
    """The final state and the log likelihood of `y`, given a value for every latent site."""

    def run_row(state, row):
        values, k = row
        with handlers.trace() as sites:
            state = handlers.condition(model.step, values)({}, state, {"k": k})
        return state, sites["y"]["fn"].log_prob(values["y"]).sum()

    state, log_likelihoods = lax.scan(run_row, initial_value, (latent_values | {"y": y}, indices))
    return state, log_likelihoods.sum()


def weigh_states(log_weights, states, log_offset):
    """For each draw, its weight and then its weight times each element of its state."""
    states = np.asarray(states, float).reshape(len(states), -1)
    weights = np.exp(np.asarray(log_weights, float) - log_offset)
    return weights[:, None] * np.column_stack([np.ones(len(states)), states])


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 7))]
)
@pytest.mark.parametrize("name", PRIORS)
def test_evidence_and_means_match_numpyro(name, seed):
    rng = np.random.default_rng([seed, *name.encode()])
    prior = PRIORS[name]
    make_likelihood, outcomes = choose_item(rng, prior.likelihoods)
    model = generate_model(prior, make_likelihood, rng)
    y, indices = rng.choice(outcomes, (ROW_COUNT, 3)), rng.permutation(4)[:ROW_COUNT]

    shape = (REFERENCE_DRAW_COUNT, ROW_COUNT)
    initial_values = prior.draw(rng, prior.distribution, shape[:1])
    latent_values = {
        "x": prior.draw(rng, prior.distribution, shape),
        "k": rng.choice(4, shape, p=INDEX_PROBABILITIES),
    }
    run_reference = jax.jit(jax.vmap(functools.partial(run_numpyro, model, y, indices)))
    states, log_likelihoods = run_reference(initial_values, latent_values)
    log_offset = np.log(np.exp(np.asarray(log_likelihoods, float)).mean())
    reference = weigh_states(log_likelihoods, states, log_offset)
    reference_error = stats.norm.isf(UNLIKELY / 2) * stats.sem(reference)
    assert reference_error[0] < 0.15, "the reference is too noisy to show anything"

    result = replicates(model, {"y": y}, inputs={"k": indices}, particles=1000, delay=True)
    estimates = weigh_states(result.log_evidence, result.mean[:, -1], log_offset)
    assert_mean(estimates, reference.mean(0), reference_error + 1e-6)
