"""Write one of the library's configs, with its model and its data, for a user to change."""

import re
from pathlib import Path

from smcgpu.errors import ModelError, suggest
from smcgpu.files import replacing

_PACKAGE = Path(__file__).parent.parent
FOLDER = _PACKAGE / "configs"


def names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


def write(name: str, folder: Path) -> Path:
    """Give the config's path. No file that differs is replaced."""
    if name not in names():
        raise ModelError(f"There is no example {name!r}. {suggest(name, names())}")
    config = (FOLDER / f"{name}.toml").read_text("utf-8")
    library = r'"smcgpu\.models\.(\w+):'
    sources = [_PACKAGE / "models" / f"{module}.py" for module in re.findall(library, config)]
    sources += [FOLDER / file for file in re.findall(r'file = "(.*?)"', config)]
    files = {folder / source.name: source.read_bytes() for source in sources}
    files[path := folder / f"{name}.toml"] = re.sub(library, r'"\1.py:', config).encode()
    for target, content in files.items():
        if target.exists() and target.read_bytes() != content:
            raise ModelError(f"{target} is there already, and differs. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for target, content in files.items():
        if not target.exists():
            with replacing(target) as draft:
                draft.write_bytes(content)
    return path
