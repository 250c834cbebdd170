import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import sample
from scipy import special, stats

import smcgpu
from smcgpu.compiler.conjugacy import RULES
from smcgpu.compiler.families import read_family
from tests.support import (
    KEY,
    assert_evidence,
    assert_mean,
    drawn_sites,
    kalman,
    memoryless,
    replicates,
)

BETA, GAMMA, INVERSE = dist.Beta(2.0, 3.0), dist.Gamma(3.0, 2.0), dist.InverseGamma(4.0, 3.0)
DIRICHLET = dist.Dirichlet(np.array([2.0, 3.0]))
COUNTS, REALS = [[0, 1], [1, 1], [3, 0]], [[0.3, 1.2], [2.0, 0.7], [0.1, 0.9]]

CASES = [
    (BETA, dist.Bernoulli, [[0, 1], [1, 1], [1, 0]]),
    (BETA, lambda p: dist.Binomial(4, 1 - p), COUNTS),
    (BETA, dist.Geometric, COUNTS),
    (BETA, lambda p: dist.NegativeBinomialProbs(2.5, p), COUNTS),
    (GAMMA, lambda g: dist.Poisson(g * jnp.array([0.5, 2.0])), COUNTS),
    (GAMMA, lambda g: dist.Exponential(g / 3), REALS),
    (GAMMA, lambda g: dist.Gamma(2.0, 1.5 * g), REALS),
    (INVERSE, lambda scale: dist.Gamma(2.0, 1 / scale), REALS),
    (GAMMA, lambda g: dist.InverseGamma(2.0, g), REALS),
    (GAMMA, lambda g: dist.Normal(0.5, 1 / jnp.sqrt(2 * g)), REALS),
    (INVERSE, lambda v: dist.Normal(0.5, v**0.5), REALS),
    (INVERSE, lambda v: dist.HalfNormal(2 * jnp.sqrt(v)), REALS),
    (GAMMA, lambda g: dist.LogNormal(0.1, jax.lax.rsqrt(g)), REALS),
    (INVERSE, lambda scale: dist.Laplace(0.5, scale), REALS),
    (DIRICHLET, dist.Categorical, [[0, 1], [1, 1], [1, 0]]),
    (
        DIRICHLET,
        lambda p: dist.Multinomial(3, p),
        [[[0, 3], [1, 2]], [[2, 1], [1, 2]], [[3, 0], [0, 3]]],
    ),
]


def test_every_rule_is_covered():
    children = {read_family(child(prior.mean), ())[0] for prior, child, _ in CASES}
    assert children == {rule.child for rule in RULES}


def by_quadrature(prior, child, y):
    """The evidence, and the posterior's mean and variance (of a Dirichlet's first element)."""
    with jax.enable_x64():
        logits = np.linspace(-12, 9, 4001)
        bounded = prior in (BETA, DIRICHLET)
        grid = special.expit(logits) if bounded else np.exp(logits)
        points = np.stack([grid, 1 - grid], -1) if prior is DIRICHLET else grid
        logs = jax.jit(
            jax.vmap(lambda v: prior.log_prob(v) + child(v).log_prob(np.array(y)).sum())
        )(points)
        mass = (
            np.exp(np.asarray(logs))
            * (grid * (1 - grid) if bounded else grid)
            * (logits[1] - logits[0])
        )
    mean = mass @ grid / mass.sum()
    return np.log(mass.sum()), mean, mass @ (grid - mean) ** 2 / mass.sum()


@pytest.mark.parametrize(("prior", "child", "y"), CASES)
def test_each_rule_against_quadrature(prior, child, y):
    def step(params, v, inputs):
        if params["together"]:
            sample("y", child(v).expand([2]))
        else:
            pair = child(v).expand([2])
            for i in range(2):
                sample(f"y{i}", pair.mask(jnp.arange(2) == i)) if child(v).batch_shape else sample(
                    f"y{i}", child(v)
                )
        return v

    model, y = smcgpu.Model(lambda params: sample("v", prior), step), np.array(y)
    apart = {f"y{i}": y if child(prior.mean).batch_shape else y[:, i] for i in range(2)}
    expected = by_quadrature(prior, child, y)
    for together, data in ((True, {"y": y}), (False, apart)):
        result = smcgpu.filter(KEY, model, data, {"together": together}, particles=1)
        found = [result.log_evidence, result.mean[-1].ravel()[0], result.var[-1].ravel()[0]]
        np.testing.assert_allclose(found, expected, rtol=5e-5)


@pytest.mark.parametrize(("prior", "child", "y"), [CASES[i] for i in (0, 1, 4, 10, 14)])
@pytest.mark.parametrize("size", [(), (2,)])
def test_children_drawn_from_the_predictive_leave_the_prior_as_it_was(prior, child, y, size):
    def step(params, state, inputs):
        hidden = sample(
            "hidden",
            child(state["v"]).expand(jnp.broadcast_shapes(size, child(state["v"]).batch_shape)),
        )
        return state | {"sum": state["sum"] + jnp.sin(hidden).sum()}

    model = smcgpu.Model(lambda params: {"v": sample("v", prior), "sum": 0.0}, step)
    rows = {"inputs": {"n": np.zeros(3)}}
    assert drawn_sites(model, {}, **rows) == {"hidden": "sampled"}
    on, off = (replicates(model, {}, delay=delay, **rows) for delay in (True, False))
    assert_mean(on.mean["v"][:, -1], prior.mean)
    assert_mean(
        on.var["v"][:, -1] * 4000 / 3999, prior.variance, float(np.max(prior.variance)) / 4000
    )
    assert_mean(on.var["sum"][:, -1] - np.roll(off.var["sum"][:, -1], 1), 0.0)


@pytest.mark.parametrize("size", [3, 50])
def test_arrays_indexed_by_data_with_repeats_masks_and_gaps(size):
    def step(params, rates, inputs):
        with numpyro.handlers.mask(mask=inputs["open"]):
            sample("y", dist.Poisson(rates[inputs["shop"]]))
        return rates

    rng = np.random.default_rng(0)
    inputs = {"shop": rng.integers(3, size=(6, 4)), "open": rng.uniform(size=(6, 4)) < 0.8}
    y = np.where(rng.uniform(size=(6, 4)) < 0.2, np.nan, rng.poisson(2.0, (6, 4)))
    model = smcgpu.Model(lambda params: sample("rates", GAMMA.expand([size])), step)
    result = smcgpu.filter(KEY, model, {"y": y}, inputs=inputs)
    exact = np.array(
        [
            by_quadrature(GAMMA, dist.Poisson, y[(inputs["shop"] == i) & inputs["open"] & (y == y)])
            for i in range(3)
        ]
    )
    np.testing.assert_allclose(result.log_evidence, exact[:, 0].sum(), rtol=1e-5)
    np.testing.assert_allclose(result.mean[-1, :3], exact[:, 1], rtol=1e-5)


def test_a_prior_that_is_new_in_each_row_is_drawn_after_its_children():
    def body(params, inputs):
        sample("y", dist.Poisson(rate := sample("rate", GAMMA)))
        return jnp.log(rate)

    result = replicates(memoryless(body), {"y": [4]}, delay=True)
    np.testing.assert_allclose(result.log_evidence, stats.nbinom.logpmf(4, 3, 2 / 3), rtol=1e-5)
    assert_mean(result.mean, special.digamma(7) - np.log(3))


def test_a_prior_that_no_rule_covers_is_drawn_and_still_right():
    def child(p):
        return dist.Bernoulli(0.5 * p)

    model = memoryless(
        lambda params, inputs: sample("y", child(params["p"])), lambda: {"p": sample("p", BETA)}
    )
    plan = smcgpu.explain(model, {"y": [1, 1, 0]})
    assert f"mul at {__file__}:{child.__code__.co_firstlineno + 1}" == plan.reasons["p"]
    assert_evidence(
        replicates(model, {"y": [1, 1, 0]}, delay=True).log_evidence,
        by_quadrature(BETA, child, [1, 1, 0])[0],
    )


def scaled_walk(params, x, inputs):
    sd = jnp.sqrt(params["v"])
    x = sample(
        "x",
        dist.MultivariateNormal(x, params["v"] * jnp.eye(1))
        if params["joint"]
        else dist.Normal(x, sd),
    )
    sample("y", dist.Normal(x, sd if params["scaled"] else 1.0))
    return smcgpu.value(x) if params["drawn"] else x


@pytest.mark.parametrize(
    ("joint", "scaled", "drawn", "plan"),
    [
        (False, True, False, []),
        (True, True, False, []),
        (False, True, True, ["x"]),
        (False, False, False, ["v"]),
    ],
)
def test_a_variance_stays_marginalised_where_it_scales_every_term(joint, scaled, drawn, plan):
    model = smcgpu.Model(
        lambda params: jnp.zeros(1), scaled_walk, lambda: {"v": sample("v", INVERSE)}
    )
    params, data, one = (
        {"joint": joint, "scaled": scaled, "drawn": drawn},
        {"y": np.array([[1.0], [np.nan], [3.0], [2.0]])},
        np.eye(1),
    )
    assert list(drawn_sites(model, data, params)) == plan
    grid = np.geomspace(0.02, 300, 600)
    runs = [
        kalman(data["y"], one, v * one, one, v**scaled * one, np.zeros(1), 0 * one) for v in grid
    ]
    mass = (
        np.exp([run[0] for run in runs])
        * stats.invgamma(4, scale=3).pdf(grid)
        * grid
        * np.log(grid[1] / grid[0])
    )
    means, variances = (np.array([run[i][-1].item() for run in runs]) for i in (1, 2))
    mean = np.average(means, weights=mass)

    result = replicates(model, data, params, delay=True, particles=20_000)
    assert_evidence(result.log_evidence, np.log(mass.sum()))
    assert_mean(result.mean[:, -1], mean)
    assert_mean(result.var[:, -1], np.average(variances + (means - mean) ** 2, weights=mass))
    squares = (np.exp(result.log_weights) * (result.particles[..., 0] - mean) ** 2).sum(-1)
    assert_mean(squares, np.average(variances + (means - mean) ** 2, weights=mass))
    assert_mean(result.draws["v"].mean(-1), np.average(grid, weights=mass))


def test_each_unit_of_a_plate_may_have_its_own_mean_and_variance():
    def prior():
        with numpyro.plate("units", 3):
            sd = jnp.sqrt(sample("v", INVERSE))
            return {"sd": sd, "mean": sample("mean", dist.Normal(0.0, 2 * sd))}

    def body(params, inputs):
        sample("y", dist.Normal(params["mean"], params["sd"]))

    y = np.random.default_rng(0).normal(size=(5, 3))
    exact = stats.multivariate_t(np.zeros(5), 0.75 * (np.eye(5) + 4), 8).logpdf(y.T).sum()
    np.testing.assert_allclose(
        smcgpu.log_density(memoryless(body, prior), {"y": y}), exact, rtol=1e-5
    )


def test_an_impossible_value_of_a_conjugate_child_is_no_survivors():
    model = memoryless(
        lambda params, inputs: sample("y", dist.Binomial(10, params["p"])),
        lambda: {"p": sample("p", BETA)},
    )
    for bad in (11, -4, 1.5):
        with pytest.raises(smcgpu.InferenceError, match=r"row 1.*no particle survives"):
            smcgpu.filter(KEY, model, {"y": [2, bad]})


SCALE = np.array([[2.0, 0.5], [0.5, 1.0]])


def matrix_t(y, rows, df):
    """The density of y ~ MatrixNormal(0, rows, Sigma), with Sigma ~ InverseWishart(df, SCALE)."""
    n, later = len(y), SCALE + y.T @ np.linalg.solve(rows, y)
    logs = [np.linalg.slogdet(each)[1] for each in (rows, SCALE, later)]
    gammas = special.multigammaln((df + n) / 2, 2) - special.multigammaln(df / 2, 2)
    return gammas - n * np.log(np.pi) - logs[0] + df / 2 * logs[1] - (df + n) / 2 * logs[2], later


def matrix_regression(predict):
    def init(params):
        sigma = sample("sigma", dist.InverseWishart(7.0, SCALE))
        with numpyro.plate("regressors", 3):
            return {
                "sigma": sigma,
                "slopes": sample("slopes", dist.MultivariateNormal(jnp.zeros(2), sigma / 4)),
            }

    def step(params, state, inputs):
        sample(
            "y", dist.MultivariateNormal(predict(inputs["x"], state["slopes"]), 2 * state["sigma"])
        )
        return state

    return smcgpu.Model(init, step)


@pytest.mark.parametrize("together", [(), (2,)])
def test_normal_inverse_wishart_regression(together):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(6, 3)), rng.normal(size=(6, 2))
    data, inputs = {"y": y.reshape(-1, *together, 2)}, {"x": x.reshape(-1, *together, 3)}
    result = smcgpu.filter(
        KEY, matrix_regression(jnp.matmul), data, inputs=inputs, particles=50_000
    )
    evidence, later = matrix_t(y, 2 * np.eye(6) + x @ x.T / 4, 7)
    spread, sigma = np.linalg.inv(4 * np.eye(3) + x.T @ x / 2), stats.invwishart(13, later)
    slopes = spread @ x.T @ y / 2
    np.testing.assert_allclose(result.log_evidence, evidence, rtol=1e-5)
    np.testing.assert_allclose(
        [result.mean["sigma"][-1], result.var["sigma"][-1]], [sigma.mean(), sigma.var()], rtol=1e-4
    )
    np.testing.assert_allclose(result.mean["slopes"][-1], slopes, atol=1e-5)
    np.testing.assert_allclose(
        result.var["slopes"][-1], np.outer(np.diag(spread), np.diag(sigma.mean())), rtol=1e-4
    )
    assert_mean(result.particles["sigma"], sigma.mean())
    assert_mean(
        (result.particles["slopes"] - slopes).prod(-1), np.diag(spread) * sigma.mean()[0, 1]
    )


def test_a_vector_walk_with_an_unknown_covariance():
    def step(params, x, inputs):
        x = sample("x", dist.MultivariateNormal(x, params["sigma"]))
        sample("y", dist.MultivariateNormal(x, params["sigma"]))
        return smcgpu.value(x) if params["drawn"] else x

    model = smcgpu.Model(
        lambda params: jnp.zeros(2),
        step,
        lambda: {"sigma": sample("sigma", dist.InverseWishart(7.0, SCALE))},
    )
    y = np.random.default_rng(0).normal(size=(4, 2))
    exact = matrix_t(y, np.eye(4) + np.minimum.outer(range(1, 5), range(1, 5)), 7)[0]
    np.testing.assert_allclose(
        smcgpu.log_density(model, {"y": y}, {"drawn": False}), exact, rtol=1e-5
    )
    assert drawn_sites(model, {"y": y}, {"drawn": True}) == {"x": "sampled"}
    for delay in (True, False):
        assert_evidence(
            replicates(
                model, {"y": y}, {"drawn": True}, delay=delay, particles=20_000
            ).log_evidence,
            exact,
        )


@pytest.mark.parametrize(
    "predict",
    [
        lambda x, b: x @ b * jnp.array([1.0, 2.0]),
        lambda x, b: (x @ b)[::-1],
        lambda x, b: x @ b @ np.diag([1.0, 2.0]),
    ],
)
def test_a_covariance_is_drawn_where_the_columns_are_not_treated_alike(predict):
    found = drawn_sites(
        matrix_regression(predict), {"y": np.ones((1, 2))}, inputs={"x": np.ones((1, 3))}
    )
    assert found == {"sigma": "sampled"}
