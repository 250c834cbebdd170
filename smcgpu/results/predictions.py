"""One-step predictions of the data, and how well they are calibrated."""

import dataclasses

import jax
import numpy as np
from jax import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Predictions:
    """For each observed site by name, its distribution given the earlier rows, with rows first.

    Attributes:
        mean: Its mean.
        var: Its variance.
        quantiles: For each level, a dict like `mean`.
        ranks: The chance of a value below the one observed, or NaN where that is missing. If the
            model is right, they are uniform on (0, 1) and independent from row to row.
    """

    mean: dict[str, Array]
    var: dict[str, Array]
    quantiles: dict[float, dict[str, Array]]
    ranks: dict[str, Array]

    def coverage(self, level: float = 0.9) -> dict[str, float]:
        """The share of each site's data that lies in its central interval of this probability."""
        return {name: float(np.mean(abs(2 * x - 1) <= level)) for name, x in self._seen().items()}

    def calibration(self) -> dict[str, float]:
        """A p-value for each site, which is small if its ranks are not uniform.

        It is the Kolmogorov-Smirnov test of the site's worst element, with Bonferroni's correction.
        """
        from scipy import stats  # slow to load

        found = {}
        for name in self._seen():
            ranks = np.atleast_1d(self.ranks[name])
            series = [x[~np.isnan(x)] for x in ranks.reshape(len(ranks), -1).T]
            chances = [stats.ks_1samp(x, stats.uniform.cdf).pvalue for x in series if len(x)]
            found[name] = min(float(min(chances) * len(chances)), 1.0)
        return found

    def _seen(self) -> dict[str, np.ndarray]:
        ranks = {name: np.asarray(x) for name, x in self.ranks.items()}
        return {name: x[~np.isnan(x)] for name, x in ranks.items() if not np.isnan(x).all()}

    def __repr__(self) -> str:
        if any(isinstance(x, jax.core.Tracer) for x in self.ranks.values()):
            return f"Predictions({list(self.ranks)})"
        shares = ", ".join(f"{name}: {share:.0%}" for name, share in self.coverage().items())
        return f"Predictions(inside the 90% intervals: {shares})"
