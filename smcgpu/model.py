"""The model: plain NumPyro functions, written for one particle and one row of data."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import smcgpu.compiler.trace_context  # noqa: F401  (must precede the user's first jit)
from smcgpu.errors import ModelError

MAX_ITERATIONS = 100_000

_ARGUMENTS = {"init": ("params",), "step": ("params", "state", "inputs"), "prior": ()}


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A state-space model. Which sites are observed is decided by the data it is run on.

    Args:
        init: `init(params)` returns the state before the first row, which may be any pytree.
        step: `step(params, state, inputs)` returns the next state. `inputs` holds this row's
            covariates and "t", the row's index from 0.
        prior: `prior()` returns a dict that is merged into `params`. Its sites are unknown
            parameters, except those that `params` gives a value.
        max_iterations: The most passes that a `while_loop` may take before it is an error.

    Example:
        >>> import numpyro, numpyro.distributions as dist, smcgpu
        >>> def step(params, state, inputs):
        ...     x = numpyro.sample("x", dist.Normal(state, 1.0))
        ...     numpyro.sample("y", dist.Normal(x, 1.0))
        ...     return x
        >>> walk = smcgpu.Model(lambda params: 0.0, step)
    """

    init: Callable[[dict[str, Any]], Any]
    step: Callable[[dict[str, Any], Any, dict[str, Any]], Any]
    prior: Callable[[], dict[str, Any]] | None = None
    max_iterations: int = dataclasses.field(default=MAX_ITERATIONS, kw_only=True)

    # Models made of the same functions are equal. The functions need not be hashable.
    def __hash__(self) -> int:
        return hash((id(self.init), id(self.step), id(self.prior)))

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, Model) and self.max_iterations == other.max_iterations
        return same and all(getattr(self, name) is getattr(other, name) for name in _ARGUMENTS)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __post_init__(self) -> None:
        vars(self)["_retained_traces"] = {}  # compiled programs live as long as the model
        if not isinstance(self.max_iterations, int) or not 0 < self.max_iterations < 2**31:
            raise ModelError(
                f"max_iterations must be a whole number from 1 to 2**31 - 1, "
                f"not {self.max_iterations!r}."
            )
        for name, arguments in _ARGUMENTS.items():
            if name != "prior" or self.prior is not None:
                check_signature(name, getattr(self, name), arguments)


def check_signature(name: str, function: Any, arguments: tuple[str, ...]) -> None:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError as error:
        expected = f"{name}({', '.join(arguments)})"
        raise ModelError(f"{name} must be callable as {expected}: {error}.") from None
