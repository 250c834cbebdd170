"""Imports run one way."""

import re

import pytest

from tests.support import ROOT

PLAIN = {"errors", "files", "archives", "model"}
ENGINE = PLAIN | {"kernels", "compiler", "results", "inference"}
MAY_IMPORT = {
    "kernels": set(),
    "smcgpu/results": {"results", "errors", "files"},
    "smcgpu/compiler": {"compiler", "kernels", "errors", "model"},
    "smcgpu/inference": ENGINE,
    "smcgpu/streams": ENGINE | {"streams"},
    "smcgpu/learning": ENGINE | {"learning"},
    "smcgpu/batch": ENGINE - {"compiler"} | {"batch"},
    "models": {"models"},
}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_layer_imports_only_those_below_it(folder):
    source = "".join(file.read_text("utf-8") for file in (ROOT / folder).rglob("*.py"))
    assert source
    imports = re.findall(r"^\s*(?:(?:from|import) smcgpu\.|from smcgpu import )(\w+)", source, re.M)
    assert set(imports) <= MAY_IMPORT[folder]
    assert "jax._src" not in source
