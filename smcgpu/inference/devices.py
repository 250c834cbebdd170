"""The `devices=` option, and what the processes of a run on several hosts have to agree on."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from smcgpu.compiler.caches import cache_while_current
from smcgpu.errors import ModelError
from smcgpu.inference import options
from smcgpu.inference.compiling import compiled, is_outermost
from smcgpu.kernels.spreading import Spread

Devices = int | str | Sequence[Any] | None


def replicate(function: Callable[..., Any], *arrays: Any, devices: Devices = None) -> Any:
    """`jax.vmap(function)(*arrays)`, compiled, with the first axis shared among `devices`.

    Example:
        >>> import jax, smcgpu
        >>> from smcgpu.models import nile
        >>> def run(key):
        ...     return smcgpu.filter(key, nile.plain, {"flow": [1120.0, 1160.0]}).log_evidence
        >>> smcgpu.replicate(run, jax.random.split(jax.random.key(0), 8), devices=1).shape
        (8,)
    """
    lengths = {np.shape(x)[:1] for x in jax.tree.leaves(arrays)}
    if len(lengths) != 1 or () in lengths:
        raise ModelError("replicate needs arrays that all have the replicates first.")
    spread = spread_of(devices, "replicates", *lengths.pop())
    if spread.device:
        arrays = jax.device_put(arrays, spread.device)
    return _replicated(function, spread)(*arrays)


@cache_while_current
def _replicated(function: Callable[..., Any], spread: Spread) -> Callable[..., Any]:
    return compiled(spread.map(function))


def spread_of(devices: Devices, name: str, count: int, chunk: int | None = None) -> Spread:
    """To share `count` things that the option `name` asks for."""
    chosen = chosen_devices(devices)
    if chosen and count % len(chosen):
        raise ModelError(
            f"{len(chosen)} devices cannot share {count:,} {name} equally. "
            f"Use {count + -count % len(chosen):,}."
        )
    if len(chosen) == 1 and (is_outermost() or chosen == [get_default_device()]):
        return Spread(None, chunk, chosen[0])
    return Spread.over(chosen, chunk)


def get_default_device() -> Any:
    """Return the device on which JAX runs a computation whose arguments are uncommitted."""
    device = jax.config.jax_default_device  # None, a platform's name or a device
    return device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0]


def chosen_devices(devices: Devices) -> list[Any]:
    """Return the devices that the option names, which are none for `None`."""
    if devices is None:
        return []
    present = jax.devices()
    if isinstance(devices, list | tuple):
        if not all(isinstance(d, jax.Device) for d in devices) or len({*devices}) < len(devices):
            raise ModelError(f"devices must be distinct ones of jax.devices(), not {devices!r}.")
        return list(devices)
    count = len(present) if devices == "all" else options.count('devices, unless "all",', devices)
    if count > len(present):
        raise ModelError(f"devices={count} asks for more than the {len(present)} that JAX has.")
    return present[:count]


def spans_processes(tree: Any) -> bool:
    return not all(x.is_fully_addressable for x in jax.tree.leaves(tree))


def least_anywhere(number: int, jointly: bool) -> int:
    """The least of every process's `number`, if they work `jointly`. It waits for them all."""
    return int(multihost_utils.process_allgather(np.int32(number)).min()) if jointly else number
