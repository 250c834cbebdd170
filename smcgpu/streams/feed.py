"""The rows of a stream as they come, made alike, and those that it has to remember."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from smcgpu.compiler.graph import Graph
from smcgpu.compiler.site import Site, all_sites, sites_in, weighs
from smcgpu.compiler.stages import is_latent
from smcgpu.errors import ModelError
from smcgpu.inference.observations import shape_of_data


class Table(NamedTuple):
    """Rows as plain arrays, with NaN for missing data."""

    data: dict[str, np.ndarray]
    inputs: dict[str, np.ndarray]
    rows: int

    def followed_by(self, later: "Table") -> "Table":
        """It takes the later table's columns, and the types of its inputs."""
        data = {
            name: np.concatenate([self.data.get(name, _gaps(self.rows, x.shape[1:])), x])
            for name, x in later.data.items()
        }
        inputs = {
            name: np.concatenate([self.inputs[name].astype(x.dtype), x])
            for name, x in later.inputs.items()
        }
        return Table(data, inputs, self.rows + later.rows)

    def last(self, count: int) -> "Table":
        """A copy, since the caller may reuse its arrays."""
        data, inputs = ({n: x[-count:].copy() for n, x in part.items()} for part in self[:2])
        return Table(data, inputs, min(count, self.rows))


@dataclasses.dataclass(frozen=True)
class Columns:
    """What the rows are planned to hold."""

    shapes: Mapping[str, tuple[int, ...]]  # of the sites that may be observed
    missing: frozenset[str]  # those that may have gaps even where that costs something
    inputs: Mapping[str, tuple[tuple[int, ...], np.dtype]]

    @classmethod
    def of(
        cls, graph: Graph, names: Collection[str], missing: Collection[str], inputs: Any
    ) -> Self:
        """A site that the model reads may always have gaps, since those change what is carried."""
        read = {site.name for site in _read_sites(graph)}
        return cls(
            {name: shape_of_data(graph, name) for name in names},
            frozenset({*missing, *read.intersection(names)}),
            {name: (x.shape[1:], x.dtype) for name, x in inputs.items()},
        )

    def fit(self, table: Table) -> bool:
        return table.data.keys() <= self.shapes.keys() and all(
            np.can_cast(x.dtype, self.inputs[name][1], "same_kind")
            for name, x in table.inputs.items()
        )

    def check_inputs(self, table: Table) -> None:
        found = {name: x.shape[1:] for name, x in table.inputs.items()}
        if found != (expected := {name: shape for name, (shape, _) in self.inputs.items()}):
            raise ModelError(f"inputs has the shapes {found}, but the first row's had {expected}.")

    def filled(self, table: Table) -> Table:
        """With every column, and inputs of types that hold the earlier rows' as well."""
        absent = {n: _gaps(table.rows, s) for n, s in self.shapes.items() if n not in table.data}
        inputs = {
            name: x.astype(old, copy=False) if np.can_cast(x.dtype, old, "same_kind") else x
            for name, x in table.inputs.items()
            for _, old in [self.inputs[name]]
        }
        return Table(table.data | absent, inputs, table.rows)


def leaves(graph: Graph) -> set[str]:
    """The latent sites that nothing reads, which are there to be observed."""
    latent = [s for s in all_sites(graph) if is_latent(s)]
    hidden = [*_read_sites(graph), *(s for s in latent if any(not p.length for p in s.passes))]
    hidden += [s for s in all_sites(graph) if s.has_obs]
    return {site.name for site in latent} - {site.name for site in hidden}


def padded(rows: Any, before: int, after: int) -> Any:
    """A pytree of rows, with its first and its last repeated."""
    if not before and not after:
        return rows
    return jax.tree.map(
        lambda x: np.pad(x, [(before, after), *[(0, 0)] * (x.ndim - 1)], "edge"), rows
    )


def _read_sites(graph: Graph) -> list[Site]:
    weighing, found = graph.pruned(weighs), []
    for site, value in sites_in(weighing).items():
        if site.loop:
            found += _read_sites(site.loop.body)
        elif value in weighing.used:
            found.append(site)
    return found


def _gaps(rows: int, shape: tuple[int, ...]) -> np.ndarray:
    return np.full((rows, *shape), np.nan)
