"""Each library model's plan, which nothing else would show to have changed, and its answer."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

import smcgpu
from smcgpu.models import (
    coin,
    gaussian_gaussian,
    hold_first,
    influenza,
    kalman,
    late_fix,
    linear_gaussian,
    mixed,
    nile,
    outlier,
    poisson_gaussian,
    random_walk,
    regression,
    robot,
    sir,
    slam,
    topics,
    tree,
    volatility,
    wheels,
)
from tests.support import (
    KEY,
    assert_evidence,
    assert_matches_dense_gaussian,
    assert_mean,
    drawn_sites,
    replicates,
)

DRIVING = {"command": np.sin(np.arange(8.0)), "lag": np.array([2, 2, 3, 5, 4, 2, 5, 3])}


def simulated(model, names, params=None, steps=8, inputs=None):
    sites = smcgpu.simulate(KEY, model, params, steps=steps, inputs=inputs).sites
    return {name: np.array(sites[name][0], float) for name in names}


@pytest.mark.parametrize(
    ("module", "observed"),
    [
        (linear_gaussian, ["y"]),
        (kalman, ["y"]),
        (hold_first, ["y"]),
        (random_walk, []),
        (tree, ["y_a", "y_b"]),
        (wheels, ["left", "right"]),
        (robot, ["acceleration", "fix"]),
        (late_fix, ["acceleration", "fix"]),
    ],
    ids=lambda each: getattr(each, "__name__", "").rpartition(".")[2],
)
def test_the_gaussian_models_are_exact(module, observed):
    data = simulated(module.model, observed, inputs=DRIVING)
    if "fix" in data:
        data["fix"][np.arange(8) % 3 > 0] = np.nan
    assert smcgpu.explain(module.model, data, inputs=DRIVING).exact
    assert_matches_dense_gaussian(module.model, data, inputs=DRIVING)


@pytest.mark.parametrize(
    ("model", "observed", "params", "drawn"),
    [
        (nile.plain, "flow", None, {"sd_level", "sd_flow"}),
        (volatility.model, "y", volatility.PARAMS, {"first", "x"}),
        (sir.model, "reports", sir.PARAMS, {"infections", "recoveries"}),
    ],
)
def test_what_has_no_closed_form_is_drawn(model, observed, params, drawn):
    assert drawn_sites(model, {observed: [1.0]}, params) == dict.fromkeys(drawn, "sampled")


def test_regression():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 9)) @ rng.normal(size=(9, 12)) / 3  # of deficient rank
    y = x @ rng.normal(0, 0.4, 12) + rng.normal(0, 0.4, 200)
    result = smcgpu.filter(KEY, regression.model, {"y": y}, {"regressors": 12}, inputs={"x": x})
    exact = stats.multivariate_t(np.zeros(200), 0.4 / 3 * (np.eye(200) + x @ x.T), 6).logpdf(y)
    np.testing.assert_allclose(result.log_evidence, exact, rtol=1e-5)
    np.testing.assert_allclose(
        result.mean["slopes"][-1], np.linalg.solve(np.eye(12) + x.T @ x, x.T @ y), atol=1e-4
    )


def test_coin():
    y = np.random.default_rng(0).uniform(size=100_000) < 0.3
    result = smcgpu.filter(KEY, coin.model, {"y": y})
    np.testing.assert_allclose(
        result.log_evidence, special.betaln(1 + y.sum(), 1 + (~y).sum()), rtol=1e-6
    )
    np.testing.assert_allclose(result.mean["p"][-1], (1 + y.sum()) / (2 + len(y)), rtol=1e-6)


def test_poisson_gaussian():
    data = {"count": [1, 0, 4, 2]}
    assert drawn_sites(poisson_gaussian.model, data) == {"z": "sampled"}
    grid, (nodes, weights) = np.linspace(-9, 9, 900), np.polynomial.hermite_e.hermegauss(9)
    mass = stats.norm.pdf(grid) * (grid[1] - grid[0])
    for count in data["count"]:
        likelihood = (
            stats.poisson.pmf(count, np.exp(grid[:, None] + 0.01 * nodes)) @ weights / weights.sum()
        )
        mass = mass @ stats.norm.pdf(grid, 0.8 * grid[:, None]) * (grid[1] - grid[0]) * likelihood
    assert_evidence(
        replicates(poisson_gaussian.model, data, delay=True).log_evidence, np.log(mass.sum())
    )


def test_mixed():
    data = simulated(mixed.model, ["y_n", "y_l"])
    assert drawn_sites(mixed.model, data) == {"first_u": "sampled", "u": "sampled"}
    on, off = (
        replicates(mixed.model, data, delay=delay, particles=20_000) for delay in (True, False)
    )
    evidences = [np.exp(each.log_evidence - on.log_evidence.mean()) for each in (on, off)]
    assert_mean(evidences[0] - np.roll(evidences[1], 1), 0.0)
    assert on.log_evidence.std() < off.log_evidence.std() / 2


def test_influenza():
    data = {"in_bed": influenza.IN_BED}
    assert set(drawn_sites(influenza.model, data)) == {"contacts", "infections", "recoveries"}
    result = replicates(influenza.model, data, delay=True, particles=2000, runs=20)
    assert_evidence(result.log_evidence, -65.5873, 5e-5)
    assert_mean(result.draws["delta"].mean(-1), 0.3955, 5e-5)
    assert_mean(result.draws["gamma"].mean(-1), 0.4798, 5e-5)


def test_topics():
    params, document, word = (
        {"documents": 2, "topics": 2, "words": 3},
        np.array([0, 0, 1, 1, 0, 1]),
        np.array([0, 1, 2, 2, 0, 1]),
    )
    options = {"inputs": {"document": document}}
    assert drawn_sites(topics.model, {"word": word}, params, **options) == {"topic": "sampled"}

    def log_flat_dirichlet(rows, columns, shape):
        counts = np.zeros(shape)
        np.add.at(counts, (rows, columns), 1)
        return (
            special.gammaln(1 + counts).sum(1)
            - special.gammaln(shape[1] + counts.sum(1))
            + special.gammaln(shape[1])
        ).sum()

    paths = [
        log_flat_dirichlet(document, z, (2, 2)) + log_flat_dirichlet(z, word, (2, 3))
        for z in itertools.product(range(2), repeat=6)
    ]
    assert_evidence(
        replicates(topics.model, {"word": word}, params, delay=True, **options).log_evidence,
        special.logsumexp(paths),
    )


def test_gaussian_gaussian():
    y, grid = np.array([1.0, 2.2, 0.4]), np.linspace(0.01, 7, 700)
    assert drawn_sites(gaussian_gaussian.model, {"y": y}) == {"s": "sampled"}
    joint = [
        stats.halfnorm.pdf(s) * stats.multivariate_normal(np.zeros(3), s**2 * np.eye(3) + 10).pdf(y)
        for s in grid
    ]
    assert_evidence(
        replicates(gaussian_gaussian.model, {"y": y}, delay=True).log_evidence,
        np.log(np.trapezoid(joint, grid)),
    )


def test_outlier():
    y, walk = (
        np.array([0.5, 1.0, 14.0, 0.2, -0.4]),
        100 + np.minimum.outer(range(1, 6), range(1, 6)),
    )
    assert drawn_sites(outlier.model, {"y": y}) == {"flag": "sampled"}
    paths = [
        special.betaln(100 + f.sum(), 1005 - f.sum())
        - special.betaln(100, 1000)
        + stats.multivariate_normal(
            np.zeros(5), walk * np.outer(1 - f, 1 - f) + np.diag(1 + 99 * f)
        ).logpdf(y)
        for f in map(np.array, itertools.product(range(2), repeat=5))
    ]
    assert_evidence(
        replicates(outlier.model, {"y": y}, delay=True).log_evidence, special.logsumexp(paths)
    )


def test_slam():
    colour, total, first = np.array([1, 1, 0, 1, 0, 0]), 0.0, 0.0
    assert drawn_sites(slam.model, {"colour": colour}) == {"moved": "sampled"}
    for moves in itertools.product(range(2), repeat=6):
        seen = np.cumsum(moves)[:, None] == np.arange(7)
        black, white = (
            np.where(seen, np.where(colour == c, 0.9, 0.1)[:, None], 1).prod(0) for c in (1, 0)
        )
        chance = ((black + white) / 2).prod() / 64
        total, first = total + chance, first + chance * black[1] / (black[1] + white[1])
    result = replicates(slam.model, {"colour": colour}, delay=True, runs=20)
    assert_evidence(result.log_evidence, np.log(total))
    assert_mean(result.mean["map"][:, -1, 1], first / total)
