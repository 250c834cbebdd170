"""An instance of every NumPyro distribution, and values at which to compare densities.

Each is built on demand, so that it takes the current precision and validation setting. Arrays
are copied, because JAX may reuse its conversion of a NumPy array under another precision.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import biject_to, constraints, transforms

PROBS = np.array([0.2, 0.5, 0.3])
VECTOR = np.array([0.5, -1.0])
COVARIANCE = np.array([[2.0, -0.6], [-0.6, 1.0]])
CHOLESKY = np.linalg.cholesky(COVARIANCE)
CORRELATION = np.array([[1.0, 0.4], [0.4, 1.0]])
ADJACENCY = np.array([[0.0, 1, 0], [1, 0, 1], [0, 1, 0]])
VALUE_COUNT = 24


def build_ornstein_uhlenbeck():
    return dist.EulerMaruyama(np.array([0, 0.5, 1.5]), lambda x, t: (-x, 0.7), dist.Normal())


def build_sine_bivariate():
    return dist.SineBivariateVonMises(0.3, -0.5, 2.0, 3.0, correlation=0.5)


def build_mixture(*components, **options):
    return dist.MixtureGeneral(dist.Categorical(np.array([0.3, 0.7])), components, **options)


def transform(base, *parts):
    return dist.TransformedDistribution(base, list(parts))


# Class name -> arguments, or a function that returns the instance.
ARGUMENTS = {
    "AsymmetricLaplace": (0.5, 2.0, 0.7),
    "AsymmetricLaplaceQuantile": (0.5, 2.0, 0.3),
    "BernoulliLogits": (1.0,),
    "BernoulliProbs": (0.3,),
    "Beta": (2.0, 5.0),
    "BetaBinomial": (2.0, 3.0, 9),
    "BetaNegativeBinomial": (2.0, 9.0, 4.0),
    "BetaProportion": (0.3, 10.0),
    "BinomialLogits": (1.0, 9),
    "BinomialProbs": (0.3, 9),
    "CAR": (PROBS, 0.6, 2.0, ADJACENCY),
    "CategoricalLogits": (PROBS,),
    "CategoricalProbs": (PROBS,),
    "Cauchy": (1.0, 2.0),
    "Chi2": (3.0,),
    "CirculantNormal": (PROBS, np.array([1.0, 0.3, 0.3])),
    "Dagum": (2.0, 3.0, 1.5),
    "Delta": (2,),
    "Dirichlet": (10 * PROBS,),
    "DirichletMultinomial": (5 * PROBS, 10),
    "DiscreteUniform": (2, 7),
    "DoublyTruncatedPowerLaw": (-1.5, 0.5, 3.0),
    "EulerMaruyama": build_ornstein_uhlenbeck,
    "ExpandedDistribution": lambda: dist.Weibull(2.0, 1.5).expand([2]),
    "Exponential": (2.0,),
    "FoldedDistribution": lambda: dist.FoldedDistribution(dist.Normal(1.0, 2.0)),
    "Gamma": (0.7, 2.0),
    "GammaPoisson": (3.0, 0.5),
    "GaussianCopula": lambda: dist.GaussianCopula(dist.Exponential(0.5), CORRELATION.copy()),
    "GaussianCopulaBeta": (np.array([2.0, 1.5]), np.array([1.5, 2.0]), CORRELATION),
    "GaussianRandomWalk": (0.7, 3),
    "GaussianStateSpace": (3, CORRELATION / 2, COVARIANCE),
    "GeometricLogits": (-1.0,),
    "GeometricProbs": (0.2,),
    "Gompertz": (0.5, 0.4),
    "Gumbel": (1.0, 2.0),
    "HalfCauchy": (2.0,),
    "HalfNormal": (2.0,),
    "HurdleGamma": (0.3, 2.0, 1.0),
    "HurdleLogNormal": (0.3, 0.5, 0.7),
    "HurdleLogits": lambda: dist.HurdleLogits(dist.NegativeBinomial2(3.0, 2.0), -0.5),
    "HurdlePoisson": (0.3, 2.0),
    "HurdleProbs": lambda: dist.HurdleProbs(dist.Weibull(2.0, 1.5), 0.3),
    "ImproperUniform": (constraints.positive, (), ()),
    "Independent": lambda: dist.Weibull(PROBS + 1, 1.5).to_event(1),
    "IntervalCensoredDistribution": lambda: dist.IntervalCensoredDistribution(
        dist.Normal(1.0, 2.0), False, False, validate_args=None
    ),
    "InverseGamma": (3.0, 2.0),
    "InverseWishart": (6.0, COVARIANCE),
    "InverseWishartCholesky": (6.0, COVARIANCE),
    "Kumaraswamy": (2.0, 3.0),
    "LKJ": (3, 2.0),
    "LKJCholesky": (3, 2.0),
    "Laplace": (1.0, 2.0),
    "LeftCensoredDistribution": lambda: dist.LeftCensoredDistribution(dist.Normal(1.0, 2.0), True),
    "LeftTruncatedDistribution": lambda: dist.TruncatedNormal(0.0, 1.5, low=0.5),
    "LeftTruncatedGamma": lambda: dist.TruncatedGamma(2.0, 1.0, low=0.5),
    "Levy": (0.5, 2.0),
    "LogNormal": (0.5, 0.7),
    "LogUniform": (0.5, 3.0),
    "Logistic": (1.0, 2.0),
    "LowRankMultivariateNormal": (VECTOR, CHOLESKY[:, :1], np.array([0.5, 1.0])),
    "LowerTruncatedPowerLaw": (-2.5, 0.5),
    "MaskedDistribution": lambda: dist.Gumbel(VECTOR.copy()).mask(np.array([True, True])),
    "MatrixNormal": (COVARIANCE, CHOLESKY, CHOLESKY),
    "MixtureGeneral": lambda: build_mixture(
        dist.Normal(), dist.Weibull(2.0, 1.5), support=constraints.real
    ),
    "MixtureSameFamily": lambda: dist.MixtureSameFamily(
        dist.Categorical(PROBS.copy()), dist.Gamma(10 * PROBS)
    ),
    "MultinomialLogits": (PROBS, 10),
    "MultinomialProbs": (PROBS, 10),
    "MultivariateNormal": (VECTOR, COVARIANCE),
    "MultivariateStudentT": (5.0, VECTOR, CHOLESKY),
    "NegativeBinomial2": (6.0, 2.0),
    "NegativeBinomialLogits": (3.0, 0.5),
    "NegativeBinomialProbs": (3.0, 0.7),
    "Normal": (1.0, 2.0),
    "OrderedLogistic": (0.5, np.array([-1.0, 0.0, 2.0])),
    "Pareto": (0.5, 3.0),
    "Poisson": (4.0,),
    "ProjectedNormal": (VECTOR,),
    "RelaxedBernoulliLogits": (2.0, 0.5),
    "RightCensoredDistribution": lambda: dist.RightCensoredDistribution(
        dist.Gumbel(1.0, 2.0), True
    ),
    "RightTruncatedDistribution": lambda: dist.TruncatedCauchy(1.0, 2.0, high=0.5),
    "RightTruncatedGamma": lambda: dist.TruncatedGamma(2.0, 1.0, high=3.0),
    "SineBivariateVonMises": build_sine_bivariate,
    "SineSkewed": lambda: dist.SineSkewed(build_sine_bivariate(), np.array([0.3, -0.2])),
    "SoftLaplace": (1.0, 2.0),
    "StudentT": (3.0, 1.0, 2.0),
    "TransformedDistribution": lambda: transform(
        dist.TruncatedNormal(high=0.0), transforms.ExpTransform()
    ),
    "TruncatedPolyaGamma": (),
    "TwoSidedTruncatedDistribution": lambda: dist.TruncatedNormal(2.0, 1.5, low=-1.0, high=0.7),
    "TwoSidedTruncatedGamma": lambda: dist.TruncatedGamma(2.0, 1.0, low=0.5, high=3.0),
    "Uniform": (-1.0, 3.0),
    "VonMises": (0.5, 2.0),
    "Weibull": (2.0, 1.5),
    "Wishart": (6.0, COVARIANCE),
    "WishartCholesky": (6.0, COVARIANCE),
    "ZeroInflatedLogits": lambda: dist.ZeroInflatedDistribution(
        dist.Binomial(9, 0.3), gate_logits=0.5
    ),
    "ZeroInflatedPoisson": (0.3, 4.0),
    "ZeroInflatedProbs": lambda: dist.ZeroInflatedDistribution(dist.Geometric(0.3), gate=0.2),
    "ZeroSumNormal": (0.7, (3,)),
}

VARIANTS = {
    "sparse CAR": lambda: dist.CAR(PROBS.copy(), 0.6, 2.0, ADJACENCY, is_sparse=True),
    "normal by precision": lambda: dist.MultivariateNormal(1.0, precision_matrix=COVARIANCE.copy()),
    "normal by Cholesky factor": lambda: dist.MultivariateNormal(1.0, scale_tril=CHOLESKY.copy()),
    "shifted Weibull": lambda: transform(
        dist.Weibull(2.0, 1.5), transforms.AffineTransform(1.0, -2.0)
    ),
    "shifted exponential of a normal": lambda: transform(
        dist.Normal(), transforms.ExpTransform(), transforms.AffineTransform(1.0, 2.0)
    ),
    "folded truncated normal": lambda: dist.FoldedDistribution(dist.TruncatedNormal(low=-0.5)),
    "truncated logistic": lambda: dist.TruncatedDistribution(dist.Logistic(), low=0.5, high=3.0),
    "truncated Laplace": lambda: dist.TruncatedDistribution(dist.Laplace(), low=-0.5),
    "truncated soft Laplace": lambda: dist.TruncatedDistribution(
        dist.SoftLaplace(0.0, 1.0), high=1.0
    ),
    "truncated Student t": lambda: dist.TruncatedDistribution(dist.StudentT(4.0), low=0.5),
}

UNTESTED_CLASSES = {"Unit": "it is `factor`, which has no values"}
# NumPyro draws the first two only with TensorFlow Probability, and the last two not in their shape.
WITHOUT_REFERENCE_SAMPLER = {
    "GaussianCopulaBeta",
    "truncated Student t",
    "ImproperUniform",
    "IntervalCensoredDistribution",
}


def find_classes(parent=dist.Distribution):
    """NumPyro's public distributions, by name."""
    classes = {}
    for child in parent.__subclasses__():
        if child.__module__.startswith("numpyro.distributions"):
            classes |= {} if child.__name__.startswith("_") else {child.__name__: child}
            classes |= find_classes(child)
    return classes


CLASSES = find_classes()
CASE_NAMES = [*(name for name in ARGUMENTS if name in CLASSES), *VARIANTS]


def build_distribution(name):
    arguments = (ARGUMENTS | VARIANTS)[name]
    if callable(arguments):
        return arguments()
    return CLASSES[name](*(x.copy() if isinstance(x, np.ndarray) else x for x in arguments))


def generate_values(distribution):
    """Seeded values, of which some are in the support, and some outside it if any can be."""
    random, support = np.random.default_rng(0), distribution.support
    shape, half = distribution.shape(), VALUE_COUNT // 2
    if isinstance(support, constraints.multinomial):
        totals = [10] * half + [9, 11] * (half // 2)
        return jnp.asarray(random.multinomial(totals, PROBS), float)
    if support.is_discrete or isinstance(distribution, dist.Delta):
        return jnp.append(jnp.arange(-2.0, VALUE_COUNT - 3), 1.5)
    anywhere = 2 * random.normal(size=(half, *shape))
    if isinstance(distribution, dist.IntervalCensoredDistribution):
        inside = np.sort(anywhere)
    elif support is constraints.sphere:
        inside = anywhere / np.linalg.norm(anywhere, axis=-1, keepdims=True)
    else:
        bijection = biject_to(support)
        inside = bijection(jnp.asarray(random.normal(size=bijection.inverse_shape((half, *shape)))))
    values = jnp.concatenate([inside, anywhere])
    if len(shape) == 2:  # a matrix that is wrong only above its diagonal
        values = values.at[0, 0, -1].add(0.1)
    return values.at[-1].set(0.0) if type(distribution).__name__.startswith("Hurdle") else values


def compute_reference(name):
    """Values, and NumPyro's validated log densities there. Call it with 64-bit types enabled."""
    with dist.distribution.validation_enabled():
        distribution = build_distribution(name)
        values = generate_values(distribution)
        is_discrete = distribution.support.is_discrete
        densities = jax.vmap(distribution.log_prob)(values.astype(int) if is_discrete else values)
    if distribution.support is constraints.sphere:  # NumPyro never validates this one
        densities = jnp.where(distribution.support(values), densities, -jnp.inf)
    if is_discrete:
        is_integer = (values % 1 == 0).reshape(VALUE_COUNT, -1).all(-1)
        densities = jnp.where(is_integer, densities, -jnp.inf)
    # Outside the support of a part, NumPyro may add a NaN Jacobian to minus infinity.
    return values, jnp.where(jnp.isnan(densities), -jnp.inf, densities)
