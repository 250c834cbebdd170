"""Refuse a compiled program that cannot fit, before it runs."""

import contextlib
import os
import weakref
from pathlib import Path
from typing import Any

import jax

from smcgpu.compiler.skeleton import split
from smcgpu.errors import ModelError

_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By function, shapes and devices, since counting a large program can take longer than running it.
_counted = weakref.WeakKeyDictionary[Any, dict[Any, tuple[int, list[Any]]]]()


def bytes_needed(jitted: Any, *arguments: Any) -> tuple[int, list[Any]]:
    """By XLA's own count, on each of which devices. The compiled program is kept for the call."""
    program = jitted.lower(*arguments).compile()
    sizes, sharding = program.memory_analysis(), jax.tree.leaves(program.output_shardings)[0]
    passed = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return passed + sizes.temp_size_in_bytes, list(sharding.addressable_devices)


def check_fits(jitted: Any, *arguments: Any) -> None:
    arrays, shapes = split(arguments)
    places = (jax.config.jax_default_device, *(getattr(x, "sharding", None) for x in arrays))
    if (shapes, places) not in (counted := _counted.setdefault(jitted, {})):
        counted[shapes, places] = bytes_needed(jitted, *arguments)
    needed, devices = counted[shapes, places]
    # The arguments count both in `needed` and, once on an accelerator, in its bytes in use.
    in_use = (devices[0].memory_stats() or {}).get("bytes_in_use", 0)
    resident = sum(x.nbytes for x in arrays if isinstance(x, jax.Array))
    if needed > (limit := bytes_for_each(devices) - max(in_use - resident, 0)):
        raise ModelError(
            f"This run needs {needed / 2**30:.3g} GiB on each device, which has "
            f"{limit / 2**30:.3g} free. Use about {limit / needed:.0%} of the particles, draws or "
            "rows; or, where the call takes them, more devices= or a smaller chunk=."
        )


def bytes_for_each(devices: list[Any]) -> float:
    if limit := (devices[0].memory_stats() or {}).get("bytes_limit"):
        return limit
    limits = [float("inf")]  # CPU devices share the host's
    with contextlib.suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(ImportError):  # POSIX only
        import resource

        soft_limits = {resource.getrlimit(x)[0] for x in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}
        limits += soft_limits - {resource.RLIM_INFINITY}
    return min(limits + _read_cgroup_limits()) / len(devices)


def _read_cgroup_limits() -> list[float]:
    """Return the memory limits of this process's control groups and of their ancestors.

    A container sets one at the root that it exposes, and SLURM sets one on the job's group.
    """
    limits: list[float] = []
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controller, name = line.split(":", 2)
        file_name = "memory.limit_in_bytes" if controller else "memory.max"  # version 1 or 2
        group = Path(name.lstrip("/"))
        for directory in (group, *group.parents) if controller in ("", "memory") else ():
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                limits.append(int((_CGROUP_ROOT / controller / directory / file_name).read_text()))
    return limits
