"""The static fields that every result has."""

import dataclasses

from smcgpu.results.labels import Times


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Metadata:
    """What a result records besides its arrays.

    Attributes:
        times: The labels of the rows, if the data came from pandas.
        precision: "float32" or "float64", the type in which the call ran.
        precision_reason: Why the call ran in float64 though JAX is set to float32; otherwise None.
            The arrays of such a result are NumPy's.
    """

    times: Times | None = dataclasses.field(default=None, metadata={"static": True})
    precision: str = dataclasses.field(default="float32", metadata={"static": True})
    precision_reason: str | None = dataclasses.field(default=None, metadata={"static": True})

    def __repr__(self) -> str:
        if self.precision_reason is None:
            return self._format_summary()
        return f"{self._format_summary()}\n  ran in float64: {self.precision_reason}"

    def _format_summary(self) -> str:
        return type(self).__name__
