"""The library functions and classes whose results depend only on their arguments."""

import builtins
import sys
import types
from typing import Any

import numpy as np

_PURE_PACKAGES = """
    abc builtins cmath collections contextlib copy dataclasses diffrax enum equinox functools
    itertools jax jaxlib math numpy numpyro operator optax scipy smcgpu types typing warnings
    _functools _operator
"""
_PURE_BUILTINS = """
    abs all any bool bytes callable classmethod complex dict divmod enumerate filter float format
    frozenset getattr hasattr hash int isinstance issubclass iter len list map max min next object
    pow print property range repr reversed round set slice sorted staticmethod str sum super tuple
    type zip Ellipsis NotImplemented
"""
PURE_PACKAGES = frozenset(_PURE_PACKAGES.split())
PURE_BUILTINS = frozenset(_PURE_BUILTINS.split())

# The parts of those packages that read files, a random generator's state or other variables.
_IMPURE_MODULES = (
    *("numpy.random", "numpy.lib", "numpy.ctypeslib", "numpy.rec", "numpyro.examples"),
    *("scipy.datasets", "scipy.io", "smcgpu.batch", "smcgpu.models"),
)
IMPURE_NAMES = frozenset(
    {"load", "load_npz", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap", "rvs"}
    | {"tree_deserialise_leaves", "__globals__", "__dict__"}
)
_UNINSPECTED_PACKAGES = {"h5py", "matplotlib", "pandas", "pyarrow", "torch", "xarray"}
_HEAP_TYPE_FLAG = 1 << 9  # Py_TPFLAGS_HEAPTYPE


def is_pure_module(name: Any) -> bool:
    name = f"{name}."
    is_impure = any(name.startswith(f"{prefix}.") for prefix in _IMPURE_MODULES)
    return name.partition(".")[0] in PURE_PACKAGES and not is_impure


def is_user_module(name: Any) -> bool:
    """Whether its code is to be inspected, as a model's own is."""
    package = str(name).partition(".")[0]
    if package in PURE_PACKAGES:
        return f"{name}.".startswith("smcgpu.models.")
    return package not in sys.stdlib_module_names and package not in _UNINSPECTED_PACKAGES


def is_pure_builtin(name: str) -> bool:
    value = getattr(builtins, name, None)
    return name in PURE_BUILTINS or (isinstance(value, type) and issubclass(value, BaseException))


def get_exported_name(value: Any) -> str | None:
    """The name under which a pure module exports the function `value`, if one does."""
    if isinstance(value, np.ufunc) and any("O" not in each for each in value.types):
        return f"ufunc {value.__name__}"  # it is compiled, unlike the result of `np.frompyfunc`
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
    if not is_pure_module(module) or not isinstance(name, str) or name in IMPURE_NAMES:
        return None
    if module == "builtins" and not is_pure_builtin(name):
        return None
    is_exported = getattr(sys.modules.get(str(module)), name, None) is value
    return f"{str(module).partition('.')[0]}.{name}" if is_exported else None


def is_pure_class(cls: type) -> bool:
    """False for a class that a library creates for the user, who supplies its attributes."""
    if not is_pure_module(cls.__module__) or cls.__name__ in IMPURE_NAMES:
        return False
    is_exported = getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls
    return is_exported or not is_python_class(cls)


def is_python_class(cls: type) -> bool:
    """Whether the state that `cls` adds to its bases is all in attributes, and none in C."""
    is_allocated_in_c = isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    return bool(cls.__flags__ & _HEAP_TYPE_FLAG) and not is_allocated_in_c
