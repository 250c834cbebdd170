"""A filter that takes its rows as they come."""

import functools
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from smcgpu import archives
from smcgpu.errors import ModelError
from smcgpu.inference import arrays, options
from smcgpu.inference.precision import is_float64_enabled, run_with_fallback, run_without_fallback
from smcgpu.inference.problem import Guide, narrow_inputs, read_tables
from smcgpu.inference.watching import Settings
from smcgpu.kernels import moves
from smcgpu.kernels.moves import Move
from smcgpu.kernels.numerics import real_type
from smcgpu.model import Model
from smcgpu.results.diagnostics import diagnose_ess, emit_warning
from smcgpu.results.labels import indexes_in, labelled
from smcgpu.results.types import Summaries
from smcgpu.streams import fingerprints
from smcgpu.streams.feed import Table
from smcgpu.streams.position import Position, Terms
from smcgpu.streams.time_history import TimeHistory

_FORMAT = archives.Format("smcgpu stream", 2)
_MAX_REPLAYED_ROWS = 64
_MOVES = {kind.__name__: kind for kind in (moves.RandomWalk, moves.MALA, moves.HMC)}


class Stream:
    """A filter for data that arrives over time, in memory that does not grow with it.

    It takes the options of `filter`, and for the same key gives the same numbers. A call that
    raises leaves it as it was.

    Args:
        observe: The sites that rows may hold. By default they are those of the first row, and any
            others whose value the model does not read.
        move: If an unknown parameter has to be drawn, "auto" is refused. Choose None, which lets it
            degenerate, or a move, which keeps every row.

    Example:
        >>> import jax, smcgpu
        >>> from smcgpu.models import nile
        >>> params = {"sd_level": 38.0, "sd_flow": 123.0}
        >>> stream = smcgpu.Stream(jax.random.key(0), nile.plain, params)
        >>> for flow in (1120.0, 1160.0, 963.0):
        ...     summary = stream.update({"flow": flow})
        >>> round(float(summary.mean["level"])), round(stream.log_evidence, 1)
        (1069, -19.4)
    """

    @options.checked
    def __init__(
        self,
        key: Array,
        model: Model,
        params: Mapping[str, Any] | None = None,
        *,
        particles: int = 1000,
        observe: Collection[str] | None = None,
        delay: bool = True,
        resampler: str = "systematic",
        ess_threshold: float = 0.5,
        move: Move | str | None = "auto",
        proposal: Guide | None = None,
        lookahead: Guide | None = None,
        alive: bool | int = False,
        quantiles: Sequence[float] = (),
        lag: int = 0,
        predict: bool = False,
        missing: Collection[str] = (),
    ) -> None:
        options.check_key(key)
        options.check_model(model)
        scheme = options.scheme(resampler, ess_threshold, alive)
        self._terms = Terms(
            np.asarray(jax.random.key_data(key)),
            model,
            jax.tree.map(_detached, params),
            Settings(None, particles, scheme, tuple(quantiles), lag, predict),
            observe,
            missing,
            delay,
            move,
            {"proposal": proposal, "lookahead": lookahead},
        )
        self._position: Position | None = None
        self._time_history = TimeHistory()
        self._precision_reason: str | None = None
        # The first rows as they were given, to run again if float32 soon proves too coarse.
        self._first_tables: list[Table] | None = []

    def update(self, row: Any, inputs: Any = None) -> Summaries:
        """Take one row: a value for each site that it has. Its summaries are NumPy values."""
        observed, covariates = _one_row("row", row), _one_row("inputs", inputs)
        time_history = self._time_history.append_row(row, inputs)
        summaries = self._take(observed, covariates, 1, single=True)
        self._time_history = time_history
        return summaries

    def extend(self, data: Any, inputs: Any = None) -> Summaries:
        """Take a block of rows, laid out as for `filter`. Its summaries have rows first."""
        observed, covariates, row_count = read_tables(data, inputs)
        index = next(iter(indexes_in(data, inputs)), None)
        time_history = self._time_history.append_block(index, covariates)
        summaries = self._take(observed, covariates, row_count, single=False)
        self._time_history = time_history
        return labelled(summaries, data, inputs)

    @property
    def rows(self) -> int:
        """How many it has taken."""
        return self._position.rows if self._position else 0

    @property
    def log_evidence(self) -> float:
        """Of all rows so far, in double precision."""
        return self._position.log_evidence if self._position else 0.0

    @property
    def precision(self) -> str:
        """The type in which it runs, "float32" or "float64". It may switch once, to float64."""
        return self._position.precision if self._position else real_type().name

    @property
    def precision_reason(self) -> str | None:
        """Why it runs in float64 though JAX is set to float32; otherwise None."""
        if self.precision == "float32" or is_float64_enabled():
            return None
        return self._precision_reason or "its earlier rows ran in float64"

    @property
    def particles(self) -> Any:
        """The latest states, with particles first."""
        return self._final("particles")

    @property
    def log_weights(self) -> Array:
        return self._final("log_weights")

    @property
    def draws(self) -> dict[str, Array]:
        """Equally weighted draws of each unknown parameter."""
        return self._final("draws")

    @property
    def ending(self) -> Any:
        """What `forecast` goes on from."""
        return self._position and self._position.ending()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint. An earlier file there is replaced whole, or left as it was."""
        terms, (_, size, scheme, levels, lag, predict, _) = self._terms, self._terms.settings
        move = terms.move
        content = {
            "model": _name(terms.model),
            "precision": self.precision,
            "precision_reason": self._precision_reason,
            "key": terms.key,
            "params": (terms.params,) if archives.is_storable(terms.params) else None,
            "guides": [name for name, guide in terms.guides.items() if guide],
            "move": (type(move).__name__, vars(move)) if isinstance(move, Move) else move,
            "options": {
                "particles": size,
                "observe": terms.observe,
                "delay": terms.delay,
                "resampler": scheme.resampler,
                "ess_threshold": scheme.ess_threshold,
                "alive": scheme.rounds or False,
                "quantiles": levels,
                "lag": lag,
                "predict": predict,
                "missing": terms.missing,
            },
            "position": self._position
            and run_without_fallback(self._position.stored, self.precision_reason),
            "time_history": self._time_history.serialize(),
        }
        archives.write(Path(path), _FORMAT, content)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        model: Model,
        *,
        params: Mapping[str, Any] | None = None,
        proposal: Guide | None = None,
        lookahead: Guide | None = None,
        check_program: bool = True,
    ) -> Self:
        """Go on from a checkpoint, bit for bit on the same hardware and software.

        The file holds no code, so give again any `proposal` or `lookahead`, and `params` if they
        hold more than numbers, arrays, strings, dicts, lists and tuples. With
        `check_program=False`, a model whose traced program differs is accepted if it reproduces a
        few stored draws, as one that was only rewritten does.

        Raises:
            ModelError: If the file is damaged, or comes from a model that behaves differently.
        """
        saved = archives.read(Path(path), _FORMAT)
        if saved["position"] and not check_program:
            saved["position"]["fingerprint"].pop("identity", None)
        guides: dict[str, Any] = {"proposal": proposal, "lookahead": lookahead}
        needed = [*saved["guides"], *["params"] * (saved["params"] is None and params is None)]
        if needed != (passed := [name for name, guide in guides.items() if guide]):
            raise ModelError(
                f"{path} needs {needed} to be passed to load, which was given {passed}."
            )
        if saved["precision"] == "float32" and is_float64_enabled():
            raise ModelError(
                f"{path} was saved in {saved['precision']}, but JAX is set to {real_type()}. "
                "Change jax_enable_x64."
            )
        move = saved["move"]
        move = _MOVES[move[0]](**move[1]) if isinstance(move, tuple) else move
        params = saved["params"][0] if params is None else params
        stream = cls(jax.random.key(0), model, params, move=move, **guides, **saved["options"])
        stream._terms = stream._terms._replace(key=np.asarray(saved["key"]))
        stream._time_history = TimeHistory.deserialize(saved.get("time_history", {}))
        stream._precision_reason = saved.get("precision_reason")
        is_promoted = saved["precision"] == "float64" and not is_float64_enabled()
        try:
            if saved["position"]:
                restore = functools.partial(Position.restored, stream._terms, saved["position"])
                reason = "it was saved in float64" if is_promoted else None
                stream._position, stream._first_tables = run_without_fallback(restore, reason), None
        except ModelError as error:
            raise ModelError(
                f"{path} was saved from {saved['model']}, and {_name(model)} is a different model "
                f"or has other params: {str(error).rstrip('.')}."
            ) from None
        return stream

    def __repr__(self) -> str:
        precision = f", in float64: {self.precision_reason}" if self.precision_reason else ""
        return f"Stream({self.rows} rows, log_evidence={self.log_evidence}{precision})"

    def _take(self, data: Any, inputs: Any, rows: int, single: bool) -> Summaries:
        if any(map(arrays.is_traced, (*data.values(), *inputs.values()))):
            raise ModelError("A Stream has state, so it cannot be inside jit or vmap. Use filter.")
        table, positions = Table(data, inputs, rows), []
        first_tables = None
        if self._first_tables is not None and self.rows + rows <= _MAX_REPLAYED_ROWS:
            first_tables = [*self._first_tables, table.last(rows)]

        def advance() -> Summaries:
            position, summaries = self._advance_position(self._convert_position(), table, single)
            for name in inputs if first_tables else ():  # one row cannot show its resolution
                narrow_inputs(
                    {name: np.concatenate([each.inputs[name] for each in first_tables or ()])}
                )
            positions.append(position)
            return summaries

        try:
            reason = self.precision_reason
            summaries = (
                run_without_fallback(advance, reason) if reason else run_with_fallback(advance)
            )
        except ModelError as error:
            if self.rows:
                error.add_note(f"This call's row 0 is the stream's row {self.rows}.")
            raise
        for warning in diagnose_ess(np.ravel(summaries.ess), self._terms.settings.size, self.rows):
            emit_warning(warning)
        self._position, self._precision_reason = positions[-1], summaries.precision_reason
        self._first_tables = first_tables
        return summaries

    def _convert_position(self) -> Position | None:
        """Return the position in the precision that JAX is now set to."""
        if self._position is None or self._position.precision == real_type().name:
            return self._position
        with jax.enable_x64(False):
            fingerprints.check_unedited(
                self._terms.model, self._position.planned.engine.settings.plan
            )
        if self._first_tables is None:
            return self._position.widen()
        position = None
        for table in self._first_tables:
            position = self._advance_position(position, table, single=table.rows == 1)[0]
        return position

    def _advance_position(
        self, position: Position | None, table: Table, single: bool
    ) -> tuple[Position, Summaries]:
        table = table._replace(inputs=narrow_inputs(table.inputs))
        return (position or Position.first(self._terms, table)).advanced(table, single)

    def _final(self, name: str) -> Any:
        if self._position is None:
            raise ModelError(f"The stream has no {name} until it has taken a row.")
        position = self._position
        return run_without_fallback(lambda: position.final[name], self.precision_reason)


def _one_row(kind: str, row: Any) -> dict[str, Any]:
    if row is not None and not hasattr(row, "items"):
        raise ModelError(f"{kind} must be a dict or a pandas Series, not {type(row).__name__}.")
    items = () if row is None else row.items()
    return {name: arrays.to_array(f"{kind}[{name!r}]", value)[None] for name, value in items}


def _detached(leaf: Any) -> Any:
    """So that the caller's later changes to an array change nothing here."""
    return np.array(leaf) if isinstance(leaf, np.ndarray) or hasattr(leaf, "iloc") else leaf


def _name(model: Model) -> str:
    step = model.step
    return f"{getattr(step, '__module__', '')}.{getattr(step, '__qualname__', type(step).__name__)}"
