"""Checks on the keyword options of the public calls."""

import functools
import inspect
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from smcgpu.compiler.plan import Plan
from smcgpu.compiler.site import Role, all_sites, named_values
from smcgpu.errors import ModelError, suggest
from smcgpu.inference.alive import DEFAULT_ROUNDS
from smcgpu.inference.population import Scheme
from smcgpu.inference.size_limits import check_option_sizes
from smcgpu.kernels.moves import Move
from smcgpu.kernels.resampling import RESAMPLERS
from smcgpu.model import Model

MAX_PARTICLES = 2**30  # resampling numbers them in 32 bits
_LARGEST_KEPT = 4096  # elements of a deterministic site that is kept unasked

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def checked(call: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Have a public call's keywords go through `read` first."""

    @functools.wraps(call)
    def checked_call(*args: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        return call(*args, **read(call, options))

    return checked_call


def read(call: Callable[..., Any], options: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Each in its one form. A name means the same in every call, and a default is always right."""
    defaults, found = _defaults(call), dict(options)
    for name, value in options.items():
        if name not in defaults:
            called = call.__qualname__.removesuffix(".__init__")
            raise ModelError(f"{called} has no option {name!r}. {suggest(name, defaults)}")
        is_default = type(value) is type(defaults[name]) and value == defaults[name]
        if name in _READERS and not is_default:
            found[name] = _READERS[name](prefix + name, value)
    check_option_sizes(defaults | found, prefix)
    return found


def check_key(key: Any) -> None:
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    typed = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if shape != (() if typed else (2,)) or not (typed or dtype == np.uint32):
        found = type(key).__name__ if shape is None else f"an array of {dtype} with shape {shape}"
        raise ModelError(
            f"key must be one JAX key, such as jax.random.key(0), not {found}. "
            "For several keys, use jax.vmap."
        )


def check_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise ModelError(f"model must be a smcgpu.Model, not {type(model).__name__}.")


def count(name: str, value: Any, least: int = 1) -> int:
    whole = isinstance(value, numbers.Real) and not isinstance(value, bool) and value % 1 == 0
    if not whole or not least <= value <= MAX_PARTICLES:
        raise ModelError(f"{name} must be a whole number from {least} to 2**30, not {value!r}.")
    return int(value)


def scheme(resampler: str, ess_threshold: float, alive: bool | int) -> Scheme:
    return Scheme(resampler, ess_threshold, DEFAULT_ROUNDS if alive is True else int(alive))


def kept_sites(plan: Plan, keep: Collection[str] | None) -> frozenset[str]:
    """By default the latent sites of the step, and its deterministic ones that are not large."""
    values = named_values(plan.stages.step)
    sites = [site for site in all_sites(plan.stages.step) if site.name in values]
    latent = {s.name for s in sites if s.role is Role.SAMPLE and s not in plan.observed}
    derived = {s.name for s in sites if s.role is Role.DETERMINISTIC}
    if keep is None:
        return frozenset(latent | {name for name in derived if values[name].size <= _LARGEST_KEPT})
    choices = {site.name for site in sites if site.role is Role.SAMPLE} | derived
    for name in set(keep) - choices:
        raise ModelError(f"keep has {name!r}, which is no site. {suggest(name, sorted(choices))}")
    return frozenset(keep)


@functools.cache
def _defaults(call: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(call).parameters
    return {name: each.default for name, each in parameters.items() if name != "self"}


def _names(name: str, value: Any) -> tuple[str, ...]:
    if not isinstance(value, Iterable):
        raise ModelError(f"{name} must be the names of sites, not {value!r}.")
    return (value,) if isinstance(value, str) else tuple(value)


def _fraction(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ModelError(f"{name} must be a number from 0 to 1, not {value!r}.")
    return float(value)


def _fractions(name: str, values: Any) -> tuple[float, ...]:
    return tuple(_fraction(f"Each of {name}", value) for value in np.ravel(values).tolist())


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ModelError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def _flag_or_count(name: str, value: Any) -> bool | int:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    return count(f"{name}, unless it is True or False,", value)


def _move(name: str, value: Any) -> Move | str | None:
    if value is None or value is False:
        return None
    if not isinstance(value, Move) and not (isinstance(value, str) and value == "auto"):
        raise ModelError(
            f'{name} must be "auto", None, or one of smcgpu.RandomWalk(), smcgpu.MALA() and '
            f"smcgpu.HMC(), not {value!r}."
        )
    return value


def _choice(choices: Collection[str], name: str, value: Any) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ModelError(f"There is no {name} {value!r}. {suggest(value, choices)}")
    return value


_READERS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("particles", "param_particles", "max_particles", "capacity", "chunk"), count),
    **dict.fromkeys(("chains", "draws", "steps", "iterations"), count),
    **dict.fromkeys(("lag", "warmup"), functools.partial(count, least=0)),
    **dict.fromkeys(("delay", "paths", "predict"), _flag),
    **dict.fromkeys(("keep", "missing", "observe"), _names),
    "algorithm": functools.partial(_choice, ("auto", "lbfgs", "gradient", "if2")),
    "alive": _flag_or_count,
    "ess_threshold": _fraction,
    "method": functools.partial(_choice, ("auto", "backward", "ancestral")),
    "move": _move,
    "quantiles": _fractions,
    "resampler": functools.partial(_choice, RESAMPLERS),
}
