"""Make many small calls of the public functions as one batch.

Each call runs as usual until it reaches a compiled job, which is put off. Jobs of one kind and
shape are then run together, and each call is made again and handed its share. So every call keeps
its own checks, errors and warnings.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from smcgpu.inference import jobs
from smcgpu.inference.jobs import Job


class _PutOff(BaseException):
    """Not an `Exception`, so that the call cannot take it for a fault."""


@dataclasses.dataclass
class _Call:
    results: list[Any] = dataclasses.field(default_factory=list)  # of its jobs so far
    asked: int = 0
    alone: bool = False

    def run(self, job: Job, rows: int, arguments: tuple[Any, ...]) -> Any:
        if self.asked == len(self.results):
            if not self.alone and job.how_many_fit(rows, arguments) > 1:
                raise _PutOff(job, rows, arguments)
            self.results.append(job.alone(rows, arguments))
        self.asked += 1
        return self.results[self.asked - 1]


def together(calls: Sequence[Callable[[], Any]], width: int) -> Iterator[tuple[int, Any]]:
    """Each call's number and value, as it ends. Batches are padded to `width`, or to what fits.

    So a call's numbers do not depend on which others it is made with.
    """
    waiting = {number: _Call() for number in range(len(calls))}
    while waiting:
        batches = collections.defaultdict(list)
        for number, call in list(waiting.items()):
            call.asked, token = 0, jobs.intercepted.set(call.run)
            try:
                value = calls[number]()
            except _PutOff as put_off:
                job, rows, arguments = put_off.args
                leaves, structure = jax.tree.flatten(arguments)
                batches[job, rows, structure, *map(jax.typeof, leaves)].append((call, arguments))
                continue
            finally:
                jobs.intercepted.reset(token)
            del waiting[number]
            yield number, value
        for (job, rows, *_), members in batches.items():
            size = min(width, job.how_many_fit(rows, members[0][1]))
            for start in range(0, len(members), size):
                _run(job, members[start : start + size], size)


def _run(job: Job, members: list[tuple[_Call, Any]], size: int) -> None:
    def stacked(*leaves: Any) -> Any:
        is_key = jax.dtypes.issubdtype(jax.typeof(leaves[0]).dtype, jax.dtypes.prng_key)
        return (jax.numpy if is_key else np).stack(leaves)

    padded = [arguments for _, arguments in members + members[-1:] * (size - len(members))]
    try:
        found = jax.device_get(job.run_batched(size, padded[0], jax.tree.map(stacked, *padded)))
    except Exception:  # each then meets its own error, or none if only the batch was at fault
        for call, _ in members:
            call.alone = True
        return
    for place, (call, _) in enumerate(members):
        call.results.append(jax.tree.map(lambda x, at=place: x[at, ...], found))
