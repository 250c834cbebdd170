"""The library's models that branch, each against an exact or independently simulated answer."""

import itertools

import jax
import numpy as np
import pytest
from scipy import linalg, special, stats

import smcgpu
from smcgpu.models import (
    birth_death,
    braking,
    clustering,
    dengue,
    expressions,
    model_choice,
    open_mixture,
    poll,
    rain,
    sparrows,
    tracking,
)
from tests.support import KEY, assert_evidence, assert_mean, drawn_sites, inferences, replicates


def assert_same_mean(ours, reference):
    """For two independent samples."""
    error = np.std(reference) / len(reference) ** 0.5
    assert error < 0.03 * abs(np.mean(reference))
    assert_mean(ours, np.mean(reference), given_to=4.5 * error)


def test_poll():
    runs = inferences(poll.program, 51)
    assert_evidence(runs.log_evidence, -4.615121)
    assert_mean((runs.draws["share"] > 0.5).mean(1), 0.578809)


def test_rain():
    nodes, weights = np.polynomial.hermite_e.hermegauss(20)
    amounts = np.linspace(0, 12, 4001)[:, None]
    shower = stats.gamma.pdf(amounts, 2, scale=5 + (25 + 2 * nodes) / 25) @ weights / weights.sum()
    wet = 0.9 * np.trapezoid(shower * stats.norm.pdf(1.0, amounts[:, 0]), amounts[:, 0])
    total = wet + 0.1 * stats.norm.pdf(1.0)
    runs = inferences(rain.program, 1.0)
    assert_evidence(runs.log_evidence, np.log(total))
    assert_mean(runs.draws["cloudy"].mean(1), wet / total)
    np.testing.assert_array_equal(np.isnan(runs.draws["shower"]), runs.draws["cloudy"] == 0)


@pytest.mark.parametrize("delay", [True, False])
def test_model_choice(delay):
    counts = np.array([0, 3, 1, 5, 2, 0])
    total, size = counts.sum(), len(counts)
    logs = [
        special.gammaln(2 + total)
        - (2 + total) * np.log(1 + size)
        - special.gammaln(counts + 1).sum(),
        special.betaln(2 + size, 2 + total) - special.betaln(2, 2),
    ]
    runs = inferences(model_choice.program, counts, delay=delay)
    assert runs.exact == delay
    assert_evidence(runs.log_evidence, special.logsumexp(logs) - np.log(2), given_to=1e-5)
    assert_mean(runs.draws["is_poisson"].mean(1), special.softmax(logs)[0])


def partitions(points):
    if not points:
        return [[]]
    first, rest = points[0], partitions(points[1:])
    joined = [[*p[:i], [first, *p[i]], *p[i + 1 :]] for p in rest for i in range(len(p))]
    return [[[first], *p] for p in rest] + joined


def clustered(groups):
    """The density of points in these groups, each with its own unknown mean and variance."""
    return np.prod(
        [stats.multivariate_t(shape=(np.eye(len(g)) + 10) / 3, df=6).pdf(g) for g in groups]
    )


def test_clustering():
    y = [-3.0, -2.5, 0.2, 3.0, 3.3]
    every = partitions(y)
    masses = np.array([clustered(p) * special.gamma(list(map(len, p))).prod() / 120 for p in every])
    params, inputs = clustering.PARAMS | {"capacity": 5}, {"y": y}
    assert drawn_sites(clustering.model, {}, params, inputs=inputs) == {"cluster": "sampled"}
    runs = replicates(clustering.model, {}, params, inputs=inputs, delay=True, particles=500)
    assert_evidence(runs.log_evidence, np.log(masses.sum()))
    assert_mean(runs.site_mean["clusters"][:, -1], masses @ list(map(len, every)) / masses.sum())


def test_open_mixture():
    y, sizes = [-2.0, -1.6, 2.5], np.arange(1, 80)
    masses = stats.geom.pmf(sizes, 0.25) * sum(
        clustered(p) * special.perm(sizes, len(p)) / sizes**3 for p in partitions(y)
    )
    runs = inferences(open_mixture.program, np.array(y), runs=12, particles=2000)
    assert_evidence(runs.log_evidence, np.log(masses.sum()))
    assert_mean(runs.draws["components"].mean(1), masses @ sizes / masses.sum())


def test_expressions():
    x = np.array([-1.0, 0.5, 2.0])
    y = x * x + 2

    def every(depth):
        """Each tree's chance, its values, and the kind of its root."""
        leaf = 0.3 if depth else 0.5
        found = [*((leaf / 3, value + 0 * x, 0) for value in (1, 2, 3)), (leaf, x, 1)]
        for (p, left, _), (q, right, _) in itertools.product(
            every(depth - 1) if depth else [], repeat=2
        ):
            found += [(0.2 * p * q, left + right, 2), (0.2 * p * q, left * right, 3)]
        return found

    chances, values, roots = map(np.array, zip(*every(2), strict=True))
    masses = chances * stats.norm.pdf(y, values, 0.5).prod(1)
    runs = inferences(expressions.program, x, y, runs=20)
    assert_evidence(runs.log_evidence, np.log(masses.sum()))
    assert_mean((runs.draws["node"] == 2).mean(1), masses @ (roots == 2) / masses.sum())


def test_birth_and_death():
    counts, alive, p = [14, 19, 11, 9], np.arange(200), birth_death.PARAMS
    rates = np.diag(p["arrival"] + p["birth"] * alive[:-1], 1) + np.diag(p["death"] * alive[1:], -1)
    transition, masses = linalg.expm(rates - np.diag(rates.sum(1))), alive == p["first"]
    for count in counts:
        masses = masses @ transition * stats.poisson.pmf(count, p["seen"] * alive + 0.1)
    runs = replicates(birth_death.model, {"count": counts}, p, delay=True, particles=2000)
    assert_evidence(runs.log_evidence, np.log(masses.sum()))
    assert_mean(runs.mean["alive"][:, -1], masses @ alive / masses.sum())


def test_braking_agrees_with_plain_simulation_in_a_milder_setting():
    params, ticks = braking.PARAMS | {"speed": 4.6}, braking.TICKS
    gaps = smcgpu.simulate(
        KEY, braking.model, params, steps=len(ticks["left"]), inputs=ticks, draws=200_000
    ).states["gap"]
    runs = replicates(braking.model, {}, params, inputs=ticks, delay=True, runs=20)
    assert_same_mean(np.exp(runs.log_evidence), np.asarray(gaps[:, -1] <= 0))


def test_braking_reaches_one_in_a_million():
    runs = replicates(braking.model, {}, braking.PARAMS, inputs=braking.TICKS, runs=10)
    assert 3e-7 < np.exp(runs.log_evidence).mean() < 3e-6
    assert runs.log_evidence.std() < 0.5


def test_sparrows():
    y, rng, size = np.array([30.0, 41.0, 35.0]), np.random.default_rng(0), 2_000_000
    q, r = 2.5 / rng.gamma(2.5, size=(2, size))
    b, c = rng.normal(1, q**0.5, (2, size)), rng.normal(1, 2**0.5, size)
    x, weights = rng.normal(3.5, 0.1**0.5, size), np.ones(size)
    for reading in y:  # exp(x) is drawn about the reading, which cancels the likelihood
        level = abs(rng.normal(reading, r**0.5))
        mean, x = x + b[0] + b[1] * np.exp(c * x), np.log(level)
        weights *= stats.norm.pdf(x, mean, q**0.5) / level
    assert smcgpu.explain(sparrows.model, {"y": y}).sites["b"] == "marginalised"
    runs = replicates(
        sparrows.model, {"y": y}, delay=True, move=smcgpu.MALA(), runs=12, particles=20_000
    )
    evidence = np.exp(np.asarray(runs.log_evidence, float))
    assert_same_mean(evidence, weights)
    assert_same_mean(evidence * runs.draws["c"].mean(1), weights * c)


def test_dengue():
    reports, rng, size = np.array([2, np.nan, 1, 0]), np.random.default_rng(0), 300_000
    bites, stings, rho = rng.random((3, size))
    onset, recovery, ripening = (rng.beta(1 + 2 / m, 3 - 2 / m, size) for m in (4.4, 4.5, 6.5))
    e, i = rng.poisson(5, size), 1 + rng.poisson(5, size)
    people = np.array([rng.integers(0, 7371 - e - i), e, i])
    swarm = np.array([7370 * 10 ** rng.uniform(-1, 2, size), 0 * e, 0 * e], int)
    waiting, weights = i, np.ones(size)

    def day(own, others_ill, chance, speed):
        exposed = rng.binomial(own[0], chance * -np.expm1(-others_ill / 7370))
        onsets = rng.binomial(own[1], speed)
        return own + np.array([-exposed, exposed - onsets, onsets]), onsets

    for count in reports:
        ill = people[2]
        people, onsets = day(people, swarm[2], bites, onset)
        people[2] -= rng.binomial(ill, recovery)
        born = rng.binomial(swarm.sum(0), 1 / 7)
        swarm = rng.binomial(day(swarm, ill, stings, ripening)[0], 6 / 7)
        swarm[0] += born
        waiting = waiting + onsets
        if not np.isnan(count):
            weights, waiting = weights * stats.binom.pmf(count, waiting, rho), 0

    data, inputs = {"reports": reports}, {"reported": ~np.isnan(reports)}
    plan = smcgpu.explain(dengue.model, data, dengue.PARAMS, inputs=inputs)
    assert list(plan.sites.values()).count("marginalised") == 6
    runs = replicates(
        dengue.model, data, dengue.PARAMS, inputs=inputs, delay=True, alive=True, runs=12
    )
    evidence = np.exp(runs.log_evidence)
    assert_same_mean(evidence, weights)
    assert_same_mean(evidence * runs.draws["rho"].mean(1), weights * rho)


def test_tracking():
    """Objects are a Poisson process, so two scans are a sum over ways to explain each point."""
    first = np.array([[0.0, 0.0], [1.0, -0.5], [-1.0, 0.5]])
    second = np.array([[0.2, 0.1], [0.9, -0.9]])
    births, detection, clutter, area = 1.0, 0.9, 1.0, 400.0
    stays = stats.poisson.sf(0, 2.0)
    only_first = births * detection * (1 - stays * detection) / area
    only_second = births * detection * (1 + (1 - detection) * stays) / area
    steps = stats.norm.pdf(second - first[:, None], 0, 0.3025**0.5).prod(-1)
    both = births * detection**2 * stays * steps / area
    expected_seen = births * (1 - (1 - detection) * (1 - stays * detection) + detection)

    def unpaired(count, lone):
        k = np.arange(count + 1)
        noise = special.factorial(k) * stats.poisson.pmf(k - 1, clutter) / area**k
        return special.comb(count, k) @ (noise * lone ** (count - k))

    total = sum(
        both[list(these), list(those)].prod()
        * unpaired(3 - pairs, only_first)
        * unpaired(2 - pairs, only_second)
        for pairs in range(3)
        for these in itertools.combinations(range(3), pairs)
        for those in itertools.permutations(range(2), pairs)
    )
    params = tracking.PARAMS | {"births": births, "clutter": clutter, "lifetime": 2.0}
    params |= {"capacity": 14}
    inputs = {"points": [first, np.vstack([second, [np.nan] * 2])]}
    plan = smcgpu.explain(tracking.model, {}, params, inputs=inputs)
    assert plan.sites["x"] == "marginalised"
    evidences = [
        smcgpu.filter(key, tracking.model, {}, params, inputs=inputs, particles=8000).log_evidence
        for key in jax.random.split(KEY, 12)
    ]
    assert_evidence(evidences, np.log(total / 12) - expected_seen, given_to=1e-3)
