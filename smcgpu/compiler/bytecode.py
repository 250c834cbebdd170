"""What a function's bytecode reads from outside the function."""

import dis
import functools
import hashlib
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS", "STORE_GLOBAL"}
_CELL_LOADS = {"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}

Path = tuple[str, ...]  # a variable and then its attributes, as in `np.linalg.inv`


class References(NamedTuple):
    global_paths: tuple[Path, ...]
    cell_paths: tuple[Path, ...]
    imports: tuple[str, ...]
    names: frozenset[str]  # of every global, attribute and import


@functools.lru_cache(maxsize=1024)
def find_references(code: types.CodeType) -> References:
    """Those of `code` and of the functions and classes that it defines."""
    global_paths: list[list[str]] = []
    cell_paths: list[list[str]] = []
    imports, names = [], set[str]()
    for block in _walk_code(code):
        names.update(block.co_names)
        path: list[str] = []
        for instruction in dis.get_instructions(block):
            if instruction.opname in _ATTRIBUTE_LOADS:
                path.append(instruction.argval)
            elif instruction.opname in _GLOBAL_LOADS:
                global_paths.append(path := [instruction.argval])
            elif instruction.opname in _CELL_LOADS:
                cell_paths.append(path := [instruction.argval])
            elif instruction.opname != "EXTENDED_ARG":
                path = []
            if instruction.opname == "IMPORT_NAME":
                imports.append(instruction.argval)
    return References(
        tuple(dict.fromkeys(map(tuple, global_paths))),
        tuple(dict.fromkeys(map(tuple, cell_paths))),
        tuple(imports),
        frozenset(names),
    )


def hash_code(code: types.CodeType) -> str:
    """A digest that is free of the file name, the line numbers and the function's own name."""
    signature = (code.co_argcount, code.co_kwonlyargcount, code.co_flags, code.co_varnames)
    constants = tuple(map(_describe_constant, code.co_consts))
    parts = (code.co_code, code.co_exceptiontable, code.co_names, code.co_freevars)
    return hashlib.sha256(repr((signature, constants, parts)).encode()).hexdigest()


def _describe_constant(constant: Any) -> str:
    if isinstance(constant, types.CodeType):
        return hash_code(constant)
    return repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)


def _walk_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _walk_code(constant)
