"""The families of whole values that have kernels of their own."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from smcgpu.compiler.families.family import Family, Readers, nonnegative, positive
from smcgpu.kernels import continuous, densities, discrete, random
from smcgpu.kernels.numerics import Shape, as_real, count_type
from smcgpu.kernels.random import Counter

_TRIALS = "a whole total_count from 0 to the largest integer"

_Counts = functools.partial(Family, discrete=True)


def _probability(p: Array) -> Array:
    return (p >= 0) & (p <= 1)


def _trials(count: Array) -> Array:
    return densities.is_count(count) & (count < np.iinfo(count_type()).max)


def _logit_vector(logits: Array) -> Array:
    return (logits < jnp.inf).all(-1) & (logits > -jnp.inf).any(-1)


def _log(probs: Array) -> Array:
    """A logarithm whose gradient at zero is not NaN."""
    return jnp.where(probs > 0, jnp.log(jnp.where(probs > 0, probs, 1.0)), -jnp.inf)


def _bernoulli(counter: Counter, shape: Shape, p: Array) -> Array:
    return (random.uniform(counter, shape) < p).astype(count_type())


def _odds(p: Array) -> Array:
    return p / (1 - p)


def _complete_multinomial(
    counter: Counter, value: Array, present: Array, trials: Array, probs: Array
) -> Array:
    rest = jnp.maximum(trials - jnp.where(present, value, 0).sum(-1), 0)
    return discrete.multinomial(counter, value.shape, rest, jnp.where(present, 0.0, probs))


def _dirichlet_multinomial(counter: Counter, shape: Shape, trials: Array, weights: Array) -> Array:
    probs = continuous.dirichlet(counter.fork("probs"), shape, weights)
    return discrete.multinomial(counter, shape, trials, probs)


BERNOULLI = _Counts(
    "Bernoulli",
    "a probability from 0 to 1",
    valid=_probability,
    draw=_bernoulli,
    log_density=densities.bernoulli,
)
BERNOULLI_LOGITS = _Counts(
    "Bernoulli",
    "logits that are not NaN",
    valid=lambda logits: ~jnp.isnan(logits),
    draw=lambda counter, shape, logits: _bernoulli(counter, shape, jax.nn.sigmoid(logits)),
    log_density=densities.bernoulli_logits,
)
BINOMIAL = _Counts(
    "Binomial",
    f"{_TRIALS}, and a probability from 0 to 1",
    valid=lambda n, p: _trials(n) & _probability(p),
    draw=lambda counter, shape, n, p: discrete.binomial(counter, shape, n, p, 1 - p),
    log_density=lambda k, n, p: densities.binomial(k, n, p, 1 - p),
)
BINOMIAL_LOGITS = _Counts(
    "Binomial",
    f"{_TRIALS}, and logits that are not NaN",
    valid=lambda n, logits: _trials(n) & ~jnp.isnan(logits),
    draw=lambda counter, shape, n, logits: discrete.binomial(
        counter, shape, n, jax.nn.sigmoid(logits), jax.nn.sigmoid(-logits)
    ),
    log_density=densities.binomial_logits,
)
BETA_BINOMIAL = _Counts(
    "BetaBinomial",
    f"{_TRIALS}, and positive, finite concentrations",
    valid=lambda n, successes, failures: _trials(n) & positive(successes) & positive(failures),
    draw=discrete.beta_binomial,
    log_density=densities.beta_binomial,
    overflowed=lambda k, n, successes, failures: (
        ((successes == jnp.inf) & positive(failures) & (k != n))
        | ((failures == jnp.inf) & positive(successes) & (k != 0))
    ),
    underflowed=lambda k, n, successes, failures: (
        ((successes == 0) & (failures > 0) & (k != 0))
        | ((failures == 0) & (successes > 0) & (k != n))
    ),
)
POISSON = _Counts(
    "Poisson",
    "a finite rate that is not negative",
    valid=nonnegative,
    draw=discrete.poisson,
    log_density=densities.poisson,
    overflowed=lambda k, rate: rate == jnp.inf,
    can_overflow=True,
)
GEOMETRIC = _Counts(
    "Geometric",
    "a probability above 0 and at most 1",
    valid=lambda p: (p > 0) & (p <= 1),
    draw=lambda counter, shape, p: discrete.geometric(counter, shape, jnp.log1p(-p)),
    log_density=lambda k, p: densities.geometric(
        k, jnp.log(p), jnp.log1p(-jnp.where(k == 0, 0.0, p))
    ),
    underflowed=lambda k, p: p == 0,
    can_overflow=True,
)
GEOMETRIC_LOGITS = _Counts(
    "Geometric",
    "logits above minus infinity",
    valid=lambda logits: logits > -jnp.inf,
    draw=lambda counter, shape, logits: discrete.geometric(
        counter, shape, jax.nn.log_sigmoid(-logits)
    ),
    log_density=lambda k, logits: densities.geometric(
        k, jax.nn.log_sigmoid(logits), jax.nn.log_sigmoid(-logits)
    ),
    overflowed=lambda k, logits: logits == -jnp.inf,
    can_overflow=True,
)
NEGATIVE_BINOMIAL = _Counts(
    "negative binomial",
    "a positive, finite concentration, and a finite mean that is not negative",
    valid=lambda r, odds: positive(r) & nonnegative(odds),
    draw=lambda counter, shape, r, odds: discrete.negative_binomial(counter, shape, r * odds, r),
    log_density=lambda k, r, odds: densities.negative_binomial(k, r * odds, r),
    overflowed=lambda k, r, odds: r * odds == jnp.inf,
    underflowed=lambda k, r, odds: (r == 0) & (k != 0),
    can_overflow=True,
)
NEGATIVE_BINOMIAL_PROBS = _Counts(
    "negative binomial",
    "a positive, finite total_count, and a probability from 0 to below 1",
    valid=lambda r, p: positive(r) & (p >= 0) & (p < 1),
    draw=lambda counter, shape, r, p: NEGATIVE_BINOMIAL.draw(counter, shape, r, _odds(p)),
    log_density=lambda k, r, p: NEGATIVE_BINOMIAL.log_density(k, r, _odds(p)),
    overflowed=lambda k, r, p: (r == jnp.inf) & (p > 0),
    underflowed=lambda k, r, p: ((p == 1) & (r > 0)) | ((r == 0) & (k != 0)),
    can_overflow=True,
)
CATEGORICAL = _Counts(
    "Categorical",
    "probabilities that are not negative and sum to 1",
    valid=densities.is_simplex,
    draw=discrete.categorical,
    log_density=lambda k, probs: densities.categorical(k, _log(probs)),
    ranks=(1,),
)
CATEGORICAL_LOGITS = _Counts(
    "Categorical",
    "logits below infinity, not all minus infinity",
    valid=_logit_vector,
    draw=lambda counter, shape, logits: discrete.categorical(
        counter, shape, jax.nn.softmax(logits)
    ),
    log_density=lambda k, logits: densities.categorical(k, jax.nn.log_softmax(logits)),
    ranks=(1,),
)
MULTINOMIAL = _Counts(
    "Multinomial",
    f"{_TRIALS}, and probabilities that are not negative and sum to 1",
    valid=lambda n, probs: _trials(n) & densities.is_simplex(probs),
    draw=discrete.multinomial,
    log_density=densities.multinomial,
    event_rank=1,
    ranks=(0, 1),
    complete=_complete_multinomial,
)
DIRICHLET_MULTINOMIAL = _Counts(
    "DirichletMultinomial",
    f"{_TRIALS}, and positive, finite concentrations",
    valid=lambda n, concentration: _trials(n) & positive(concentration).all(-1),
    draw=_dirichlet_multinomial,
    log_density=densities.dirichlet_multinomial,
    overflowed=lambda k, n, weights: (
        (weights == jnp.inf).any(-1) & ((weights < jnp.inf) & (k > 0)).any(-1)
    ),
    underflowed=lambda k, n, weights: (weights > 0).any(-1) & ((weights == 0) & (k > 0)).any(-1),
    event_rank=1,
    ranks=(0, 1),
)

BOUNDED = frozenset({BINOMIAL, BINOMIAL_LOGITS, BETA_BINOMIAL})  # by their first parameter


def _total(d: Any) -> Array:
    count = jnp.asarray(d.total_count)
    return as_real(count) if jnp.issubdtype(count.dtype, jnp.floating) else count.astype(int)


def _gamma_poisson(d: Any) -> tuple[Family, tuple[Array, ...]]:
    return NEGATIVE_BINOMIAL, (as_real(d.concentration), jnp.reciprocal(as_real(d.rate)))


READERS: Readers = {
    dist.BernoulliProbs: lambda d: (BERNOULLI, (as_real(d.probs),)),
    dist.BernoulliLogits: lambda d: (BERNOULLI_LOGITS, (as_real(d.logits),)),
    dist.BinomialProbs: lambda d: (BINOMIAL, (_total(d), as_real(d.probs))),
    dist.BinomialLogits: lambda d: (BINOMIAL_LOGITS, (_total(d), as_real(d.logits))),
    dist.BetaBinomial: lambda d: (
        BETA_BINOMIAL,
        (_total(d), as_real(d.concentration1), as_real(d.concentration0)),
    ),
    dist.Poisson: lambda d: (POISSON, (as_real(d.rate),)),
    dist.GeometricProbs: lambda d: (GEOMETRIC, (as_real(d.probs),)),
    dist.GeometricLogits: lambda d: (GEOMETRIC_LOGITS, (as_real(d.logits),)),
    dist.GammaPoisson: _gamma_poisson,
    dist.NegativeBinomial2: _gamma_poisson,
    dist.NegativeBinomialProbs: lambda d: (
        NEGATIVE_BINOMIAL_PROBS,
        (as_real(d.total_count), as_real(d.probs)),
    ),
    dist.NegativeBinomialLogits: lambda d: (
        NEGATIVE_BINOMIAL,
        (as_real(d.total_count), jnp.exp(as_real(d.logits))),
    ),
    dist.CategoricalProbs: lambda d: (CATEGORICAL, (as_real(d.probs),)),
    dist.CategoricalLogits: lambda d: (CATEGORICAL_LOGITS, (as_real(d.logits),)),
    dist.MultinomialProbs: lambda d: (MULTINOMIAL, (_total(d), as_real(d.probs))),
    dist.MultinomialLogits: lambda d: (MULTINOMIAL, (_total(d), jax.nn.softmax(as_real(d.logits)))),
    dist.DirichletMultinomial: lambda d: (
        DIRICHLET_MULTINOMIAL,
        (_total(d), as_real(d.concentration)),
    ),
}
