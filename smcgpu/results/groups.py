"""A result as groups of named arrays, from which its tables, file and plots are made."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

ROW, SAMPLES = "row", ("chain", "draw")
_MOST_ELEMENTS = 4096
LEVELS = (0.05, 0.5, 0.95)


class Variable(NamedTuple):
    dims: tuple[str, ...]  # of its first axes; the rest are its elements'
    values: np.ndarray

    def elements(self, name: str) -> Iterator[tuple[str, np.ndarray]]:
        """Or none, if they are too many for a table."""
        shape = self.values.shape[len(self.dims) :]
        for index in np.ndindex(shape) if math.prod(shape) <= _MOST_ELEMENTS else ():
            yield f"{name}{list(index) or ''}", self.values[(..., *index)]


Group = dict[str, Variable]


def assign_table_names(group: Group) -> dict[str, str]:
    """Map each name to one whose element labels are distinct from all others in `group`.

    Beside a vector `v`, the scalar `v[0]` becomes `other v[0]`.
    """
    names: dict[str, str] = {}
    used_labels: set[str] = set()
    for name in sorted(group, key=len):
        candidate, variable = name, group[name]
        while not used_labels.isdisjoint(labels := dict(variable.elements(candidate))) or (
            candidate != name and candidate in group
        ):
            candidate = f"other {candidate}"
        names[name] = candidate
        used_labels.update(labels)
    return names


def split_elements(group: Group) -> dict[str, np.ndarray]:
    """Return the values of each element of each variable, under a distinct label."""
    names = assign_table_names(group)
    return dict(item for name, x in group.items() for item in x.elements(names[name]))


def make_unique_name(name: Any, used_names: Collection[Any]) -> Any:
    """Append underscores to `name` until it is not in `used_names`."""
    return make_unique_name(f"{name}_", used_names) if name in used_names else name


class Estimate(NamedTuple):
    """A value's summaries. `bands` are its quantiles, by level."""

    mean: Variable
    sd: Variable
    bands: dict[float, Variable]

    def statistics(self) -> Group:
        bands = {f"q{level:.15g}": band for level, band in self.bands.items()}
        return {"mean": self.mean, "sd": self.sd, **bands}

    @staticmethod
    def of(draws: Variable) -> "Estimate":
        dims, values = draws.dims[2:], draws.values.astype(float)
        values = values.reshape(-1, *values.shape[2:])
        absent = np.isnan(values).any(0) & ~np.isnan(values).all(0)  # in branches not taken
        mean, sd, quantile = (
            (np.nanmean, np.nanstd, np.nanquantile)
            if absent.any()
            else (np.mean, np.std, np.quantile)
        )
        bands = zip(LEVELS, quantile(values, LEVELS, 0), strict=True)
        return Estimate(
            Variable(dims, mean(values, 0)),
            Variable(dims, sd(values, 0)),
            {level: Variable(dims, band) for level, band in bands},
        )


class Contents(NamedTuple):
    groups: dict[str, Group]
    estimates: dict[str, Estimate]
    figures: dict[str, float]
    times: Any = None  # a pandas index


def named(tree: Any, *dims: str, root: str = "state") -> Group:
    """Each numeric leaf by its path. With `SAMPLES` as dims, a leaf has both of those axes."""
    found: Group = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended):
            name = jax.tree_util.keystr(path, simple=True, separator=".") or root
            while name in found:  # even with equal values, so that names depend on paths alone
                name = f"other {name}"
            found[name] = Variable(dims, np.asarray(leaf))
    return found


def one_chain(tree: Any, *dims: str) -> Group:
    """From leaves that have draws first."""
    each = named(tree).items()
    return {name: Variable((*SAMPLES, *dims), x.values[None]) for name, x in each}


def estimates(
    mean: Any, var: Any, quantiles: Mapping[float, Any], *dims: str
) -> dict[str, Estimate]:
    sds = {n: Variable(dims, np.sqrt(x.values)) for n, x in named(var).items()}
    bands = {level: named(tree, *dims) for level, tree in quantiles.items()}
    return {
        name: Estimate(x, sds[name], {level: band[name] for level, band in bands.items()})
        for name, x in named(mean, *dims).items()
    }


def estimated(draws: Group) -> dict[str, Estimate]:
    return {name: Estimate.of(x) for name, x in draws.items()}


def flattened(found: Mapping[str, Estimate]) -> Group:
    return {f"{n}_{kind}": x for n, each in found.items() for kind, x in each.statistics().items()}


def joined(first: Mapping[str, Any], second: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """A name that is in both takes the prefix in the second, unless it is the same thing there."""
    both = dict(first)
    for name, value in second.items():
        while name in both and not _is_same(both[name], value):
            name = f"{prefix} {name}"
        both[name] = value
    return both


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, Estimate):
        # A state and the site that it copies have their sds computed, and rounded, separately.
        return _is_same(one.mean, other.mean) and np.allclose(
            one.sd.values, other.sd.values, rtol=1e-3, atol=0, equal_nan=True
        )
    return one.dims == other.dims and np.array_equal(one.values, other.values, equal_nan=True)
