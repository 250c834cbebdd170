"""Run sweeps: at once or, for a long call, a stretch at a time.

Between stretches the host can show progress, take a Ctrl-C, save a checkpoint and make more room.
"""

import contextlib
import contextvars
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from tqdm.auto import tqdm

from smcgpu.compiler.caches import cache_per_program
from smcgpu.inference.checkpoints import Keeper
from smcgpu.inference.compiling import is_outermost, outermost_jit
from smcgpu.inference.devices import get_default_device, least_anywhere, spans_processes
from smcgpu.inference.memory import check_fits
from smcgpu.inference.placement import select_device, use_device
from smcgpu.inference.sweeps import Stretch, Sweep
from smcgpu.kernels.spreading import TOGETHER

_STRETCH = 0.4  # seconds
_PATIENCE = 1.0  # seconds before a bar shows
_FASTEST_GROWTH = 16  # from one stretch to the next
_LARGE = 1e9  # operations, fewer than which cannot fill a device
_LONG = {"cpu": 1e10}  # operations on one number that may take a second
_LONG_ON_AN_ACCELERATOR = 3e11
_MAX_CACHED_SHAPES = 12  # for each job; an executable takes about 4 MiB

# run(kind, settings, *arguments) makes that kind of `Sweep`, and gives its result.
Run = Callable[..., Any]


# What is to run jobs in place of `Job.alone`.
intercepted = contextvars.ContextVar[Callable[..., Any] | None]("intercepted", default=None)


class Job:
    """`algorithm(run, settings, *arguments)`, compiled.

    `work(settings, *arguments)` is roughly how many operations on one number it takes for a row.
    If a row has several sequential steps, `step_work` is the same for one of those.
    """

    def __init__(
        self,
        algorithm: Callable[..., Any],
        settings: Any,
        work: Callable[..., float],
        step_work: Callable[..., float] | None = None,
    ) -> None:
        self._algorithm, self._settings = algorithm, settings
        self._estimators = (work, step_work or work)
        self._spread = getattr(settings, "spread", TOGETHER)
        self._get_programs = functools.lru_cache(_MAX_CACHED_SHAPES)(
            lambda shapes: _Programs(algorithm, settings)
        )

    def __call__(self, rows: int, *arguments: Any) -> Any:
        if not is_outermost():
            return self._find_programs(arguments).nested(*arguments)
        return (intercepted.get() or Job.alone)(self, rows, arguments)

    def alone(self, rows: int, arguments: tuple[Any, ...]) -> Any:
        programs = self._find_programs(arguments)
        row_work, step_work = self._estimate_work(programs, arguments)
        with use_device(select_device(step_work, self._spread)):
            arguments = self._commit_arguments(arguments)
            if row_work * rows > _get_max_work():
                run = functools.partial(_in_stretches, programs.get_pieces, itertools.count())
                return self._algorithm(run, self._settings, *jax.device_put(arguments))
            if row_work * rows > _LARGE:
                check_fits(programs.whole, *arguments)
            return programs.whole(*arguments)

    def run_batched(self, call_count: int, example: tuple[Any, ...], stacked: Any) -> Any:
        """Run `call_count` calls, whose arguments are shaped like `example` and then stacked."""
        programs = self._find_programs(example)
        step_work = self._estimate_work(programs, example)[1]
        with use_device(select_device(call_count * step_work, self._spread)):
            return programs.batched(*self._commit_arguments(stacked))

    def how_many_fit(self, rows: int, arguments: tuple[Any, ...]) -> int:
        """In a call that is too short to need stretches."""
        row_work, step_work = self._estimate_work(self._find_programs(arguments), arguments)
        with use_device(select_device(step_work, self._spread)):
            return int(_get_max_work() / max(row_work * rows, 1))

    def _commit_arguments(self, arguments: Any) -> Any:
        """Move them to a device that the caller named, even if they are committed to another."""
        return jax.device_put(arguments, self._spread.device) if self._spread.device else arguments

    def _find_programs(self, arguments: tuple[Any, ...]) -> "_Programs":
        return self._get_programs(tuple(map(np.shape, jax.tree.leaves(arguments))))

    def _estimate_work(self, programs: "_Programs", arguments: tuple[Any, ...]) -> list[float]:
        """Return the work in a row and in a step."""
        if not programs.work:
            programs.work = [estimate(self._settings, *arguments) for estimate in self._estimators]
        return programs.work


class _Programs:
    """A job's compiled forms for one set of argument shapes. JAX frees them with this object."""

    def __init__(self, algorithm: Callable[..., Any], settings: Any) -> None:
        whole = functools.partial(algorithm, _at_once, settings)
        self.whole, self.nested = outermost_jit(whole), jax.jit(whole)
        self.batched = outermost_jit(jax.vmap(whole))
        self.get_pieces = functools.cache(_Pieces)
        self.work: list[float] = []


job = cache_per_program(Job)


def _get_max_work() -> float:
    """Return the most operations that a call runs without returning to the host."""
    return _LONG.get(get_default_device().platform, _LONG_ON_AN_ACCELERATOR)


@functools.cache
def only(kind: type[Sweep]) -> Callable[..., Any]:
    """The algorithm that is just one sweep."""
    return lambda run, settings, *arguments: run(kind, settings, *arguments)


def _at_once(kind: Callable[..., Sweep], settings: Any, *arguments: Any) -> Any:
    return kind(settings, *arguments).whole()


def _in_stretches(
    get_pieces: Callable[..., "_Pieces"],
    places: Iterator[int],
    kind: type[Sweep],
    settings: Any,
    *arguments: Any,
) -> Any:
    """`places` number a job's sweeps, two of which may differ only in their settings."""
    pieces, unused = get_pieces(kind, settings), np.int32(0)
    check_fits(pieces.begin, arguments)
    stretch, total = pieces.begin(arguments)
    check_fits(pieces.go_on, arguments, stretch, unused)
    check_fits(pieces.finish, arguments, stretch)
    keeper = Keeper.of(
        f"{kind.label}-{next(places)}",
        arguments,
        stretch,
        lambda: pieces.go_on.lower(arguments, stretch, unused).as_text(),
        settings,
    )
    stretch = keeper.latest(stretch) if keeper else stretch
    done, total, jointly = int(stretch.done), int(total), spans_processes(stretch)
    with progress_bar(kind.label, None if kind.open_ended else total, kind.unit, done) as bar:
        while done < total:
            until = np.int32(least_anywhere(min(done + pieces.pace.start(), total), jointly))
            stretch, halted = pieces.go_on(arguments, stretch, until)
            count = int(stretch.done) - done
            pieces.pace.stop(count)
            bar.update(count)
            done += count
            if keeper and count:
                keeper.offer(stretch, done, done == total or bool(halted))
            if halted and done < total:
                if (now := kind.resumed(stretch.now)) is None:
                    break
                stretch = stretch._replace(now=now)
    return pieces.finish(arguments, stretch)


def progress_bar(label: str, total: int | None, unit: str = "row", done: int = 0) -> Any:
    """It never shows in a file or a pipe."""
    if total == 1:
        return _Silent()
    return tqdm(
        desc=label, total=total, unit=unit, initial=done, delay=_PATIENCE, leave=False, disable=None
    )


class _Silent(contextlib.AbstractContextManager[Any]):
    """In place of a bar, which takes longer to make than a small row takes to run."""

    def update(self, count: int) -> None:
        pass

    def __exit__(self, *_: Any) -> None:
        pass


class Pace:
    """How many rows to ask for at a time, from how long the last ones took."""

    def __init__(self) -> None:
        self._rows, self._begun = 1, 0.0

    def start(self) -> int:
        self._begun = time.perf_counter()
        return self._rows

    def stop(self, rows: int) -> None:
        fitting = int(rows * _STRETCH / (time.perf_counter() - self._begun))
        self._rows = max(1, min(fitting, _FASTEST_GROWTH * self._rows))


class _Pieces:
    """A sweep's compiled parts."""

    def __init__(self, kind: Any, settings: Any) -> None:
        def begin(arguments: Any) -> tuple[Stretch, int]:
            sweep = kind(settings, *arguments)
            return sweep.prepared(sweep.begin()), len(sweep.numbers)

        def go_on(arguments: Any, first: Stretch, until: Array) -> tuple[Stretch, Array]:
            sweep = kind(settings, *arguments)
            last = sweep.stretch(first, until)
            return last, sweep.halts(last.now)

        def finish(arguments: Any, last: Stretch) -> Any:
            return kind(settings, *arguments).finish(last.now, last.outputs)

        self.begin, self.finish, self.pace = outermost_jit(begin), outermost_jit(finish), Pace()
        self.go_on = outermost_jit(go_on, donate_argnums=1)
