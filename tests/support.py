"""Small models, exact answers, and comparisons whose tolerance is the Monte Carlo error."""

import math
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.flatten_util import ravel_pytree
from scipy import stats

import smcgpu
from smcgpu.kernels.random import Counter

ROOT = Path(__file__).parent.parent
KEY = jax.random.key(0)
NILE = {"flow": np.loadtxt(ROOT / "configs/nile.csv", delimiter=",", skiprows=1)[:, 1]}
WALK_DATA = {"y": np.array([1.0, 2.0, 3.0])}
UNLIKELY = 1e-5  # the chance that one comparison fails by bad luck


def walk_step(params, x, inputs):
    x = numpyro.sample("x", dist.Normal(x, params.get("sd", 1.0)))
    numpyro.sample("y", dist.Normal(x, 1.0))
    return x


WALK = smcgpu.Model(lambda params: 0.0, walk_step)
HALVED = smcgpu.Model(WALK.init, lambda params, x, inputs: walk_step(params, x / 2, inputs))


def _about_theta(params, state, inputs):
    return walk_step({}, params["theta"], inputs)


THETA = smcgpu.Model(
    lambda params: 0.0, _about_theta, lambda: {"theta": numpyro.sample("theta", dist.Normal())}
)


def memoryless(body, prior=None):
    """A model whose every row runs `body(params, inputs)`, and whose state is what that returns."""

    def step(params, state, inputs):
        result = body(params, inputs)
        return 0.0 if result is None else result

    return smcgpu.Model(lambda params: 0.0, step, prior)


def observing(make):
    """A model that observes "y" from `make(params)`."""

    def body(params, inputs):
        numpyro.sample("y", make(params))

    return memoryless(body)


def replicates(model, data, params=None, *, runs=40, particles=4000, **options):
    """Independent filters, as one result with a leading axis."""
    options = {"delay": False} | options

    def run(key):
        return smcgpu.filter(key, model, data, params, particles=particles, **options)

    return jax.jit(jax.vmap(run))(jax.random.split(KEY, runs)).raise_on_failure()


def inferences(program, *args, runs=30, **options):
    """Independent runs of `infer`, as one result with a leading axis."""
    return repeated(lambda key: smcgpu.infer(key, program, args, **options), runs)


def smoothings(model, data, params=None, *, runs=30, **options):
    return repeated(lambda key: smcgpu.smooth(key, model, data, params, **options), runs)


def repeated(call, runs):
    results = list(map(call, jax.random.split(KEY, runs)))
    return jax.tree.map(lambda *leaves: np.stack(leaves), *results)


def assert_mean(samples, expected, given_to=1e-6):
    """The mean over the first axis is within its own standard error's reach of `expected`.

    `given_to` is the absolute precision of `expected`; float32's rounding is allowed as well.
    """
    samples = np.asarray(samples, float)
    error = samples.std(0, ddof=1) / np.sqrt(len(samples))
    reach = stats.t.isf(UNLIKELY / 2, len(samples) - 1) * error + given_to + 4e-7 * np.abs(expected)
    np.testing.assert_array_less(abs(samples.mean(0) - expected), reach)


def assert_evidence(log_evidences, expected, given_to=1e-6):
    """It is the evidence that is unbiased, not its logarithm."""
    ratios = np.exp(np.asarray(log_evidences, float) - expected)
    assert ratios.std() < 1, "too noisy to show anything"
    assert_mean(ratios, 1.0, given_to + 4e-7 * abs(expected))


def assert_distributed(draws, exact, bins=200):
    """A chi-squared test against a SciPy distribution, with bins of their own for the tails."""
    draws = np.asarray(draws).ravel()
    tails = np.array([30, 300]) / len(draws)
    levels = np.concatenate([tails, np.linspace(0, 1, bins + 1)[1:-1], 1 - tails])
    edges = np.unique(exact.ppf(levels))
    edges = edges[exact.sf(edges) * len(draws) > 5]
    expected = np.diff(exact.cdf(edges), prepend=0, append=1) * len(draws)
    observed = np.bincount(np.searchsorted(edges, draws), minlength=len(expected))
    assert stats.chisquare(observed, expected).pvalue > UNLIKELY


def counter(seed=0):
    return Counter.from_key(jax.random.key(seed))


def kalman(y, transition, noise, reading, error, mean, covariance):
    """The log evidence, means and covariances of a linear Gaussian model. NaN is missing."""
    total, means, covariances = 0.0, [], []
    for row in y:
        mean, covariance = transition @ mean, transition @ covariance @ transition.T + noise
        if (seen := ~np.isnan(row)).any():
            spread = reading[seen] @ covariance @ reading[seen].T + error[np.ix_(seen, seen)]
            total += stats.multivariate_normal(reading[seen] @ mean, spread).logpdf(row[seen])
            gain = covariance @ reading[seen].T @ np.linalg.inv(spread)
            mean = mean + gain @ (row[seen] - reading[seen] @ mean)
            covariance = covariance - gain @ spread @ gain.T
        means.append(mean)
        covariances.append(covariance)
    return total, np.array(means), np.array(covariances)


def dense_gaussian(model, data, params=None, inputs=None):
    """The log evidence and the last state's means and variances, from one joint Gaussian.

    NumPyro alone runs the model, with each site's noise supplied, and JAX differentiates that.
    """
    rows = len(next(iter({**data, **(inputs or {})}.values())))

    def run(supply):
        readings, values = [], []

        def replace(t, site):
            family = site["fn"]
            while hasattr(family, "base_dist"):
                family = family.base_dist
            noise = supply(site["fn"].shape())
            matrix = vars(family).get("covariance_matrix")
            if matrix is None:
                value = family.loc + family.scale * noise
            else:
                sizes, axes = jnp.linalg.eigh(jax.lax.stop_gradient(matrix))
                value = family.loc + noise @ (axes * jnp.sqrt(jnp.maximum(sizes, 0))).T
            if t is None or site["name"] not in data:
                return value
            given = np.asarray(data[site["name"]], float)[t]
            readings.append(value.ravel()[~np.isnan(given.ravel())])
            values.append(given[~np.isnan(given)])
            return value

        def under(t, function, *arguments):
            return numpyro.handlers.substitute(
                function,
                substitute_fn=lambda site: replace(t, site) if site["type"] == "sample" else None,
            )(*arguments)

        state = under(None, model.init, params or {})
        for t in range(rows):
            row = {name: np.asarray(column)[t] for name, column in (inputs or {}).items()}
            state = under(t, model.step, params or {}, state, row | {"t": t})
        return jnp.concatenate([jnp.zeros(0), *readings, ravel_pytree(state)[0]]), np.concatenate(
            [[], *values]
        )

    def affine(noise):
        rest = iter(jnp.split(noise, np.cumsum(sizes)))
        flat = run(lambda shape: next(rest).reshape(shape))[0]
        return flat, flat

    sizes, seen = [], []
    with jax.enable_x64():
        jax.eval_shape(
            lambda: seen.extend(
                run(lambda shape: sizes.append(math.prod(shape)) or jnp.zeros(shape))[1]
            )
        )
        slopes, centre = map(
            np.asarray, jax.jit(jax.jacfwd(affine, has_aux=True))(jnp.zeros(sum(sizes)))
        )
    joint, n = slopes @ slopes.T, len(seen)
    gain = np.linalg.solve(joint[:n, :n], joint[:n, n:]).T
    evidence = stats.multivariate_normal(centre[:n], joint[:n, :n]).logpdf(seen) if n else 0.0
    return (
        evidence,
        centre[n:] + gain @ (seen - centre[:n]),
        np.diag(joint[n:, n:] - gain @ joint[:n, n:]),
    )


def assert_matches_dense_gaussian(model, data, params=None, inputs=None):
    result = smcgpu.filter(KEY, model, data, params, inputs=inputs, particles=1)
    evidence, mean, var = dense_gaussian(model, data, params, inputs)
    found = [
        ravel_pytree(jax.tree.map(lambda x: x[-1], tree))[0] for tree in (result.mean, result.var)
    ]
    np.testing.assert_allclose(result.log_evidence, evidence, rtol=2e-5, atol=1e-5)
    np.testing.assert_allclose(found[0], mean, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(found[1], var, rtol=1e-4, atol=1e-6)


def drawn_sites(model, data, params=None, **options):
    """The plan, as the sites that are neither observed nor marginalised."""
    plan = smcgpu.explain(model, data, params, **options)
    found = {n: s for n, s in plan.sites.items() if s not in ("observed", "marginalised")}
    assert plan.exact == (not plan.reasons)
    return found


def code_of(page, language):
    """All of a page's blocks in that language."""
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
