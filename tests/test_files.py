"""Saving a result or a stream: permissions, names, links, a killed writer and a size limit."""

import os
import stat
import subprocess
import sys

import pytest

import smcgpu
from smcgpu.files import replacing
from tests.support import KEY, WALK, WALK_DATA

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX modes and signals")


@pytest.fixture(scope="module", params=["result", "stream"])
def save(request):
    if request.param == "result":
        return smcgpu.filter(KEY, WALK, WALK_DATA).save
    return smcgpu.Stream(KEY, WALK).save


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o444])
def test_save_keeps_the_mode(save, mode, tmp_path):
    path = tmp_path / "saved"
    path.write_bytes(b"old")
    path.chmod(mode)
    save(path)
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert path.read_bytes() != b"old"


def test_a_new_file_has_the_default_mode(save, tmp_path):
    (tmp_path / "reference").touch()
    save(tmp_path / "saved")
    assert (tmp_path / "saved").stat().st_mode == (tmp_path / "reference").stat().st_mode


def test_the_temporary_file_of_a_private_file_is_private(tmp_path):
    (tmp_path / "saved").touch(0o600)
    with replacing(tmp_path / "saved") as draft:
        assert stat.S_IMODE(draft.stat().st_mode) == 0o600


@pytest.mark.parametrize("name", ["x" * 245, "x" * 255, "é" * 127, "a[1]*.nc"], ids=len)
def test_save_accepts_any_valid_name(save, name, tmp_path):
    save(tmp_path / name)
    assert os.listdir(tmp_path) == [name]


def test_save_follows_a_symbolic_link(save, tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    save(link)
    assert link.is_symlink()
    assert target.stat().st_size > 0
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_save_does_not_replace_a_special_file(save, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match=r"not a file.*pipe"):
        save(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


def test_an_error_names_the_destination(save, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent/saved'"):
        save(tmp_path / "absent/saved")


def test_save_deletes_the_temporary_file_of_a_killed_writer_only(save, tmp_path):
    script = """
import pathlib, sys
from smcgpu.files import replacing
with replacing(pathlib.Path(sys.argv[1])) as draft:
    draft.write_bytes(b"partial")
    print(flush=True)
    input()
"""
    command = [sys.executable, "-c", script, tmp_path / "saved"]
    (tmp_path / ".saved.notes.part").touch()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        save(tmp_path / "saved")
        assert len(list(tmp_path.glob("*.part"))) == 2
        writer.kill()
    save(tmp_path / "saved")
    assert sorted(os.listdir(tmp_path)) == [".saved.notes.part", "saved"]


def test_a_file_size_limit_raises_and_keeps_the_old_file(save, tmp_path):
    import resource

    path = tmp_path / "saved"
    save(path)
    content, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    for size in (0, len(content) // 2, len(content) - 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            with pytest.raises(OSError, match=r"too large.*saved"):
                save(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert [file.read_bytes() for file in tmp_path.iterdir()] == [content]
