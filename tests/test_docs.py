"""Every example in the manual and in the docstrings runs."""

import doctest
import os
import re
import shutil
import subprocess
import sys
import sysconfig

import pytest

import smcgpu
from smcgpu.batch import runner
from tests.support import ROOT, code_of

PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if b"```python" in page.read_bytes()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_code_runs(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    names = {"__name__": "manual"}
    exec(code_of(page, "python"), names)
    assert "smcgpu" in names


def test_the_manuals_config_runs(tmp_path):
    (tmp_path / "a.toml").write_text(code_of(ROOT / "docs/batch.md", "toml"))
    shutil.copy(ROOT / "configs/nile.csv", tmp_path)
    assert runner.run(runner.Request(tmp_path / "a.toml")).summary["runs"]["done"] == 6


def test_the_manuals_commands_run(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    subprocess.run(["bash", "-ec", code_of(ROOT / "docs/batch.md", "sh")], cwd=tmp_path, check=True)
    assert (tmp_path / "small/states.png").exists()


def test_the_api_page_has_every_public_name_and_no_link_is_broken():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in smcgpu.__all__ if not re.search(rf"`{name}[`(]", page)] == []
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text("utf-8")):
            assert (page.parent / link).exists(), (page, link)


PUBLIC = [getattr(smcgpu, name) for name in smcgpu.__all__]


@pytest.mark.parametrize(
    "module", sorted({x.__module__ for x in PUBLIC if ">>>" in (x.__doc__ or "")})
)
def test_the_docstrings_examples_give_what_they_show(module):
    outcome = doctest.testmod(sys.modules[module])
    assert outcome.attempted
    assert not outcome.failed
