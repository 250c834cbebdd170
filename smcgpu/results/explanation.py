"""What `explain` returns."""

import dataclasses


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """A model's plan for some data.

    Attributes:
        exact: Whether nothing is drawn, so that one particle gives the answer to rounding.
        sites: For each site, "observed", "marginalised", "partly marginalised" or "sampled". A name
            that `prior` or `init` shares with a later function is listed as in "init/x".
        reasons: For each site that is drawn, what forced the draw, with its source line.
        bytes_per_particle: Kept between rows, whatever their number.
        shared_bytes: Kept once for all particles.
        branches: How many times each row is run, to enumerate discrete values.
        replays: How many times, at most, the average row is run again to move the unknowns.
        history_bytes: Kept for that, for each particle and row.
    """

    exact: bool
    sites: dict[str, str]
    reasons: dict[str, str]
    bytes_per_particle: int
    shared_bytes: int
    branches: int
    replays: float
    history_bytes: int

    def __repr__(self) -> str:
        width = max(map(len, self.sites), default=0)
        table = [
            f"  {name:{width}}  {status:19}  {self.reasons.get(name, '')}".rstrip()
            for name, status in self.sites.items()
        ]
        verdict = (
            "Exact: one particle gives the answer."
            if self.exact
            else "Monte Carlo: some sites are drawn."
        )
        own, shared = self.bytes_per_particle, self.shared_bytes
        memory = f"Each particle keeps {own:,} bytes, and all share {shared:,}."
        branches = [f"Each row enumerates {self.branches:,} branches."] * (self.branches > 1)
        moves = (
            f"Moving the unknowns runs each row {self.replays:.0f} more times, and keeps "
            f"{self.history_bytes:,} bytes for each particle and row."
        )
        return "\n".join([verdict, *table, memory, *branches, *[moves] * (self.replays > 0)])
