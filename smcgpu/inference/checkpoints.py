"""Checkpoints of long sweeps, so that a call that is made again goes on where it stopped.

A file is named by a digest of its sweep's arguments and by the identity of its model, so a run
never resumes another's.
"""

import contextlib
import contextvars
import functools
import hashlib
import numbers
import os
import re
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from smcgpu import archives
from smcgpu.compiler.caches import find_instances
from smcgpu.compiler.identity import Identity
from smcgpu.compiler.plan import Plan
from smcgpu.compiler.stages import Stages
from smcgpu.errors import ModelError
from smcgpu.inference.devices import least_anywhere, spans_processes

_FORMAT = archives.Format("smcgpu sweep", 1)
_DIGEST_LENGTH = 20  # of each of an identity's digests in a file's name
# What follows the stem. Names of version 1 have no identity.
_NAME_SUFFIX = re.compile(r"(?:-v2-(?P<program>\w+)-(?P<source>\w*))?-(?P<done>\d+)\.ckpt")
_UNIDENTIFIED_MESSAGE = (
    "This call saves no checkpoints: its model has a callback that reads files or other state "
    "whose changes cannot be detected. Pass name= to checkpointing, and change it when they change."
)


class _Terms(NamedTuple):
    folder: Path
    every: float
    name: str | None


_terms = contextvars.ContextVar[_Terms | None]("checkpointing", default=None)


@contextlib.contextmanager
def checkpointing(
    folder: str | os.PathLike[str], *, every: float = 60.0, name: str | None = None
) -> Iterator[None]:
    """Inside it, long calls save their progress, and the same calls later go on from there.

    They give the same numbers as if they had not been stopped. Delete the folder when done.

    Args:
        folder: Where the files go.
        every: Seconds between them.
        name: Stands for the options and the compiled program, so that a run is resumed after an
            upgrade of smcgpu or JAX. With or without it, an edited model starts from the first row.
    """
    if not isinstance(every, numbers.Real) or not every >= 0:
        raise ModelError(f"every must be a number of seconds, not {every!r}.")
    token = _terms.set(_Terms(Path(folder), every, name))
    try:
        yield
    finally:
        _terms.reset(token)


class Keeper:
    """One sweep's checkpoints. Each process keeps its own devices' part."""

    def __init__(self, terms: _Terms, stem: str, identity: Identity, jointly: bool) -> None:
        self._terms, self._jointly = terms, jointly
        self._since = time.monotonic()
        own = Identity(identity.program[:_DIGEST_LENGTH], identity.source[:_DIGEST_LENGTH])
        self._prefix = f"{stem}-v2-{own.program}-{own.source}"
        self._files: dict[int, Path] = {}
        for path in terms.folder.glob(f"{stem}-*.ckpt"):
            if match := _NAME_SUFFIX.fullmatch(path.name.removeprefix(stem)):
                program, source, done = match.groups()
                if program is None or own.matches(Identity(program, source)):
                    self._files[int(done)] = path

    @staticmethod
    def of(
        label: str, arguments: Any, first: Any, program: Callable[[], str], settings: Any
    ) -> "Keeper | None":
        """None outside `checkpointing`, and if nothing identifies the model in `settings`."""
        if (terms := _terms.get()) is None:
            return None
        identity = _identify_models(settings)
        if not identity.is_complete and not terms.name:
            warnings.warn(_UNIDENTIFIED_MESSAGE, RuntimeWarning, stacklevel=1)
            return None
        digest = hashlib.sha256((terms.name or program()).encode())
        digest.update(repr([(x.shape, str(x.dtype)) for x in jax.tree.leaves(first)]).encode())
        for leaf in jax.tree.leaves(arguments):
            digest.update(np.ascontiguousarray(_own_part(leaf)[2]))
        stem = f"{label}-{digest.hexdigest()[:24]}-process{jax.process_index()}"
        return Keeper(terms, stem, identity, spans_processes(first))

    def latest(self, first: Any) -> Any:
        """The last state of which every process has an intact file, or else `first`."""
        leaves, structure = jax.tree.flatten_with_path(first)
        while (done := least_anywhere(max(self._files, default=-1), self._jointly)) >= 0:
            saved = self._read_file(done, [jax.tree_util.keystr(path) for path, _ in leaves])
            if least_anywhere(saved is not None, self._jointly) and saved is not None:
                break
            if unusable_path := self._files.pop(done, None):
                unusable_path.unlink(missing_ok=True)
        else:
            return first
        meshes = [x.sharding.mesh for _, x in leaves if isinstance(x.sharding, NamedSharding)]
        pairs = zip(saved.values(), leaves, strict=True)
        return jax.tree.unflatten(
            structure, [_rebuilt(part, like, meshes) for part, (_, like) in pairs]
        )

    def offer(self, state: Any, done: int, finished: bool) -> None:
        """Save it if that is due, or if it is the last of a sweep that is worth saving."""
        due = time.monotonic() - self._since >= self._terms.every or (finished and self._files)
        if least_anywhere(not due, self._jointly):
            return
        parts = {jax.tree_util.keystr(p): _own_part(x) for p, x in jax.tree.leaves_with_path(state)}
        self._terms.folder.mkdir(parents=True, exist_ok=True)
        path = self._terms.folder / f"{self._prefix}-{done}.ckpt"
        archives.write(path, _FORMAT, parts)
        least_anywhere(done, self._jointly)  # no process drops its old one until all have the new
        for older in set(self._files.values()) - {path}:
            older.unlink(missing_ok=True)
        self._files, self._since = {done: path}, time.monotonic()

    def _read_file(self, done: int, leaf_paths: list[str]) -> dict[str, Any] | None:
        """None if the file for `done` rows is missing, corrupt or holds other arrays."""
        with contextlib.suppress(KeyError, FileNotFoundError, archives.CorruptArchiveError):
            if list(saved := archives.read(self._files[done], _FORMAT)) == leaf_paths:
                return saved
        return None


def _identify_models(settings: Any) -> Identity:
    """The combined identity of the programs in a sweep's settings."""
    found = find_instances((Identity, Stages, Plan), [settings])
    programs = (each.stages if isinstance(each, Plan) else each for each in found)
    identities = (each.identify() if isinstance(each, Stages) else each for each in programs)
    return functools.reduce(Identity.combine, identities, Identity("sweep", "sweep"))


def _own_part(array: Any) -> tuple[tuple[int, ...], int | None, np.ndarray]:
    """Its shape, the axis along which devices share it, and as much as this process holds."""
    array = archives.without_key_type(array)
    if array.is_fully_replicated:
        return array.shape, None, np.asarray(array)
    axis = int(np.argmax(np.not_equal(array.sharding.shard_shape(array.shape), array.shape)))
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[axis].start)
    return array.shape, axis, np.concatenate([np.asarray(shard.data) for shard in shards], axis)


def _rebuilt(saved: Any, like: Any, meshes: list[Any]) -> Any:
    shape, axis, part = saved
    if meshes:
        cut = () if axis is None else (*[None] * axis, meshes[0].axis_names[0])
        sharding = NamedSharding(meshes[0], PartitionSpec(*cut))
        array = jax.make_array_from_process_local_data(sharding, part, shape)
    else:
        array = jax.numpy.array(part)
    return archives.with_type_of(like, array)
