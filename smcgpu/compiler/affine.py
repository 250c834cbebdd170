"""The planner's record of Gaussian values: which elements are still random, and from what."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from smcgpu.compiler.dependence import Pattern, broadcasting, links, numbered
from smcgpu.compiler.graph import Variable
from smcgpu.compiler.site import Site


@dataclasses.dataclass
class Record:
    """One array that is affine in Gaussian noise. Masks are flat."""

    parents: list[tuple[Variable, Pattern]]  # only links between elements that were random
    own: np.ndarray  # elements that are random in their own right, and not yet drawn
    born: np.ndarray  # elements that were random when it was made
    live: np.ndarray  # those that still are
    static: bool  # whether it is the same variable in every row
    site: Site | None = None
    noise: bool = False  # whether its site adds a noise term for each element
    ties: np.ndarray | None = None  # for each element, another that must be in its block


class AffineValues:
    def __init__(self) -> None:
        self.records: dict[Variable, Record] = {}

    def live(self, variable: Variable) -> np.ndarray | None:
        record = self.records.get(variable)
        return record.live if record is not None and record.live.any() else None

    def is_static(self, variable: Variable) -> bool:
        return self.records[variable].static

    def add(
        self,
        variable: Variable,
        parents: Sequence[tuple[Variable, Pattern]],
        *,
        own: np.ndarray | None = None,
        used: np.ndarray | bool = True,
        static: bool = False,
    ) -> None:
        if own is None and not parents:
            return
        static = static or (own is None and all(self.is_static(parent) for parent, _ in parents))
        own = np.zeros(variable.size, bool) if own is None else own
        linked, live = [], own
        for parent, pattern in parents:
            if (random := self.live(parent)) is not None:
                rows, columns = pattern.nonzero()
                kept = random[columns] & np.broadcast_to(used, variable.size)[rows]
                linked.append((parent, links(rows[kept], columns[kept], pattern.shape)))
                live = live | (linked[-1][1] @ random)
        if live.any():
            self.records[variable] = Record(linked, own, live, live, static)

    def add_site(
        self, site: Site, variable: Variable, loc: Variable, noise: bool, columns: bool
    ) -> None:
        parents = [(loc, broadcasting(loc.shape, site.shape))]
        self.add(variable, parents, own=np.ones(variable.size, bool))
        record, index = self.records[variable], numbered(site.shape)
        record.site, record.noise = site, noise
        if columns:
            record.ties = index.ravel() % site.shape[-1]
        elif site.shape != site.batch_shape:
            record.ties = np.broadcast_to(index[..., :1], site.shape).ravel()

    def add_copy(self, variable: Variable, source: Variable) -> None:
        self.add(variable, [(source, broadcasting(source.shape, variable.shape))])

    def determine(self, variable: Variable, mask: np.ndarray) -> None:
        """Note that these elements are drawn, and so is whatever depends on nothing else."""
        self.records[variable].live = self.records[variable].live & ~mask
        for record in self.records.values():
            inherited = [pattern @ self.records[parent].live for parent, pattern in record.parents]
            record.live = record.live & np.any([record.own, *inherited], axis=0)

    def origins(
        self, variable: Variable, mask: np.ndarray
    ) -> Iterator[tuple[Variable, np.ndarray]]:
        """What to draw for these elements: each is traced back while it has just one source."""
        wanted = {variable: mask}
        for current in reversed(list(self.records)):
            if (elements := wanted.pop(current, None)) is None:
                continue
            record = self.records[current]
            random = {p: self.records[p].live for p, _ in record.parents}
            sources = sum(
                pattern @ random[parent].astype(int) for parent, pattern in record.parents
            )
            single = elements & ~record.own & (sources == 1)
            for parent, pattern in record.parents:
                if (earlier := (pattern.T @ single) & random[parent]).any():
                    wanted[parent] = earlier | wanted.get(parent, False)
            if (elements & ~single).any():
                yield current, elements & ~single
