"""The checkpoint file: a zip of NumPy arrays and one JSON header, which can hold no code."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from smcgpu.errors import ModelError
from smcgpu.files import replacing

_HEADER = "header.json"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError, OSError)


class CorruptArchiveError(ModelError):
    """The file is truncated, fails a checksum or is not an archive of the expected format."""


class Format(NamedTuple):
    name: str
    version: int


def is_storable(value: Any) -> bool:
    try:
        _encoded(value, [])
    except TypeError:
        return False
    return True


def without_key_type(array: Any) -> Any:
    """A random key as its words, which a file can hold."""
    return jax.random.key_data(array) if _is_key(array) else array


def with_type_of(like: Any, array: jax.Array) -> jax.Array:
    """Undo `without_key_type`."""
    if _is_key(like):
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like))
    return array.astype(like.dtype)


def write(path: Path, kind: Format, content: dict[str, Any]) -> None:
    """The file is replaced whole or not at all."""
    arrays: list[np.ndarray] = []
    header = {"format": kind.name, "version": kind.version, "content": _encoded(content, arrays)}
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        archive.writestr(_HEADER, json.dumps(header))
        for number, array in enumerate(arrays):
            with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read(path: Path, kind: Format) -> dict[str, Any]:
    """The content of an archive of any version up to `kind.version`."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if broken := archive.testzip():
                    raise zipfile.BadZipFile(f"the checksum of {broken} is wrong")
                header = json.loads(archive.read(_HEADER))
                if header["format"] != kind.name:
                    raise ValueError(f"its format is {header['format']!r}")
                if (version := header["version"]) <= kind.version:
                    return _decoded(header["content"], archive)
        except (*_DAMAGE, TypeError) as error:
            message = f"{path} is damaged, or is no checkpoint: {error}."
            raise CorruptArchiveError(message) from None
    raise ModelError(
        f"{path} has format version {version}, and this smcgpu reads up to {kind.version}. "
        "Upgrade it."
    )


def _is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _encoded(value: Any, arrays: list[np.ndarray]) -> Any:
    """As JSON, in which every object has one key, that says what it stands for."""
    if isinstance(value, np.ndarray | np.generic | jax.Array) and value.dtype.kind in "biufc":
        arrays.append(np.asarray(value))
        return {"scalar" if isinstance(value, np.generic) else "array": len(arrays) - 1}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (dict, list, tuple):
        items = value.items() if isinstance(value, dict) else value
        return {type(value).__name__: [_encoded(item, arrays) for item in items]}
    raise TypeError(f"a checkpoint cannot hold a {type(value).__name__}")


def _decoded(value: Any, archive: zipfile.ZipFile) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind in ("array", "scalar"):
        with archive.open(f"{content}.npy") as member:
            array = np.lib.format.read_array(member, allow_pickle=False)
        return array if kind == "array" else array[()]
    build: Any = {"dict": dict, "list": list, "tuple": tuple}[kind]
    return build(_decoded(item, archive) for item in content)
