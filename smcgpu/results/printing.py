"""The lines in which results print themselves."""

from typing import Any

import jax
import numpy as np

from smcgpu.results.groups import named

_MOST_LINES = 12


def is_single(status: Any) -> bool:
    """Whether a result is concrete, and not a batch."""
    return not isinstance(status, jax.core.Tracer) and getattr(status, "ndim", None) == 0


def described(draws: Any, axes: Any = 0, notes: Any = None) -> str:
    """A line for each name, with the mean and the sd over `axes`."""
    masked = {n: np.ma.masked_invalid(np.asarray(x, float)) for n, x in draws.items()}
    return _lines(
        {
            n: _spread(x.mean(axes), x.std(axes)) + (notes or {}).get(n, "")
            for n, x in masked.items()
        }
    )


def last_row(mean: Any, var: Any) -> str:
    pairs = zip(named(mean).items(), named(var).values(), strict=True)
    return _lines({f"last {n}": _spread(m.values[-1], v.values[-1] ** 0.5) for (n, m), v in pairs})


def listed(values: Any) -> str:
    return _lines({name: _short(x.values) for name, x in named(values).items()})


def _lines(texts: dict[str, str]) -> str:
    lines = [f"\n  {name}: {text}" for name, text in list(texts.items())[:_MOST_LINES]]
    return "".join(lines) + f"\n  and {len(texts) - len(lines)} more" * (len(texts) > len(lines))


def _spread(mean: Any, sd: Any) -> str:
    return f"{_short(mean)} ± {_short(sd)}"


def _short(values: Any) -> str:
    values = np.ma.filled(values, np.nan)
    style: Any = {"all": lambda x: f"{x:.5g}"}
    return np.array2string(values.ravel() if values.ndim else values, threshold=6, formatter=style)
