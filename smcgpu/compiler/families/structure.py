"""What a distribution is built from, and which of its methods describe the same distribution."""

from collections.abc import Iterator
from typing import Any

import numpyro.distributions as dist
from numpyro.distributions import Distribution

from smcgpu.compiler.families.censored import CENSORED_TYPES
from smcgpu.compiler.families.family import has_instance_methods

WRAPPER_TYPES = (dist.Independent, dist.ExpandedDistribution, dist.MaskedDistribution)
HURDLE_TYPES = getattr(dist, "HurdleProbs", ())  # absent from NumPyro 0.21


def get_parts(distribution: Distribution) -> list[Distribution]:
    """The distributions among its attributes."""
    return list(_find_distributions(list(vars(distribution).values())))


def walk_parts(distribution: Distribution) -> Iterator[Distribution]:
    """`distribution`, and its parts at any depth."""
    yield distribution
    for part in get_parts(distribution):
        yield from walk_parts(part)


def is_from_numpyro(kind: type) -> bool:
    return kind.__module__.startswith("numpyro.")


def find_sampler_class(distribution: Distribution) -> Any:
    """If only `log_prob` is overridden, the base class whose `log_prob` describes the draws."""
    owner = _find_superseded_class(type(distribution), inherited="sample", overridden="log_prob")
    # A direct subclass of this supplies its own transforms, which need not be invertible.
    return None if owner is dist.TransformedDistribution else owner


def has_stale_density(distribution: Distribution) -> bool:
    """Whether only `sample` is overridden, so that the inherited `log_prob` is wrong."""
    if has_instance_methods(distribution):
        return "log_prob" not in vars(distribution)
    kind = type(distribution)
    return _find_superseded_class(kind, inherited="log_prob", overridden="sample") is not None


def has_singular_density(distribution: Distribution) -> bool:
    """Whether `log_prob` is not a Lebesgue density of the real values that `sample` draws."""
    return any(map(_is_singular, walk_parts(distribution)))


def _is_singular(part: Any) -> bool:
    if isinstance(part, (dist.Delta, HURDLE_TYPES, CENSORED_TYPES)):
        return True
    if isinstance(part, dist.TransformedDistribution):
        return _is_discrete(part.base_dist)
    if isinstance(part, dist.MixtureGeneral):
        return any(map(_is_discrete, part.component_distributions))
    return False


def _is_discrete(distribution: Distribution) -> bool:
    support = distribution.support
    return (
        support is not None and not dist.constraints.is_dependent(support) and support.is_discrete
    )


def _find_superseded_class(kind: type, *, inherited: str, overridden: str) -> type | None:
    """The base class that has both methods, if a subclass overrides one and inherits the other."""
    owner = next(base for base in kind.__mro__ if inherited in vars(base) or is_from_numpyro(base))
    has_both = all(
        getattr(owner, name, None) not in (None, getattr(Distribution, name))
        for name in (inherited, overridden)
    )
    if not has_both:
        return None
    subclasses = kind.__mro__[: kind.__mro__.index(owner)]
    return owner if any(overridden in vars(base) for base in subclasses) else None


def _find_distributions(holder: Any) -> Iterator[Distribution]:
    if isinstance(holder, Distribution):
        yield holder
    elif type(holder) in (list, tuple, dict):
        for item in holder.values() if isinstance(holder, dict) else holder:
            yield from _find_distributions(item)
