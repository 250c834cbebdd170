"""An output directory, in which a run replaces or deletes only the files that the manifest lists.

New files are staged in a hidden directory, beside the checkpoints. The manifest is then replaced,
listing both the old and the new files, and only then are they renamed, summary.json last. So after
a kill at any point, every file that smcgpu wrote is listed.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from smcgpu.batch.locks import LOCK, lock_directory
from smcgpu.batch.manifests import (
    FAILURE,
    MANIFEST,
    SUMMARY,
    Manifest,
    hash_file,
    is_unchanged,
    read_manifest,
    read_record,
    write_record,
)
from smcgpu.batch.messages import print_notice
from smcgpu.errors import ModelError
from smcgpu.files import (
    copy_permissions,
    delete_abandoned_files,
    replacing,
    report_errors_for,
    synchronize_file,
)
from smcgpu.inference.identity import Identity

Writers = Mapping[str, Callable[[Path], Any]]

_WORK_DIRECTORY_PATTERN = re.compile(r"\.unfinished-[0-9a-f]{16}")
_VERSION_1_CHECKPOINT_PATTERN = re.compile(r".*-process\d+-\d+\.ckpt")


def get_run_path(sweep_path: Path, run_index: int) -> Path:
    return sweep_path / f"run-{run_index:03}"


@dataclasses.dataclass(frozen=True)
class OutputDirectory:
    """Methods that write require the caller to hold `lock_directory(path)`.

    Attributes:
        fingerprint: The digest of the config, source files and data.
        identify_model: Traces the model and returns its identity, given `Manifest.is_promoted`.
        input_paths: Resolved paths of files that must be neither replaced nor deleted.
        overwrite: Whether the results of another run may be replaced.
    """

    path: Path
    fingerprint: str
    identify_model: Callable[[bool], Identity]
    input_paths: Collection[Path]
    overwrite: bool

    @property
    def work_path(self) -> Path:
        """The directory for checkpoints and staged files."""
        return self.path / f".unfinished-{self.fingerprint[:16]}"

    def check_writable(self, names: Iterable[str]) -> None:
        """Raise `ModelError` unless this run may write the files `names`."""
        manifest = read_manifest(self.path)
        self._check_replaceable(names, manifest)
        has_results = any(
            self._is_listed(name, manifest) for name in manifest.list_names() - {FAILURE}
        )
        if has_results and manifest.fingerprint != self.fingerprint and not self.overwrite:
            raise ModelError(
                f"{self.path} holds results of another config, model or data. "
                "Choose another directory with --output, or replace them with --overwrite."
            )

    def read_summary(self) -> dict[str, Any]:
        """This run's summary.json, or an empty dict."""
        manifest = read_manifest(self.path)
        is_valid = self._is_current(manifest) and is_unchanged(
            self.path / SUMMARY, manifest.files.get(SUMMARY, "")
        )
        return read_record(self.path / SUMMARY) if is_valid else {}

    def read_failure(self) -> str | None:
        """The error in this run's failure.json."""
        failure = read_record(self.path / FAILURE)
        return failure.get("error") if failure.get("fingerprint") == self.fingerprint else None

    def is_finished(self, required_names: Iterable[str], plots: bool) -> bool:
        """Whether this run's results are complete and unchanged."""
        manifest = read_manifest(self.path)
        if not self._is_current(manifest) or self.read_failure() is not None:
            return False
        if not manifest.files.keys() >= set(required_names) or (plots and not manifest.has_plots):
            return False
        if not self.identify_model(False).is_complete:
            print_notice(f"Running {self.path} again: an edit to the model may be undetectable.")
            return False
        for name, sha256 in manifest.files.items():
            if name != FAILURE and not is_unchanged(self.path / name, sha256):
                if (self.path / name).exists():
                    print_notice(f"{self.path / name} is corrupt or was edited. Running again.")
                return False
        return True

    def delete_unverifiable_checkpoints(self) -> None:
        """With `overwrite`, delete those of version 1, which do not identify their model."""
        for path in self.work_path.glob("*.ckpt") if self.overwrite else ():
            if _VERSION_1_CHECKPOINT_PATTERN.fullmatch(path.name):
                path.unlink(missing_ok=True)

    def reuse_results(self) -> None:
        """Accept the finished results: record what version 1 did not, and clean up after a kill."""
        manifest = read_manifest(self.path)
        if manifest.model_identity is None:
            files = self._hash_unchanged_files(manifest)
            update = {"files": files, "model_identity": self.identify_model(False)}
            self._write_manifest(manifest.model_copy(update=update))
        self.delete_temporary_files()

    def publish_results(
        self,
        summary: dict[str, Any],
        writers: Writers,
        *,
        plots: bool = False,
        run_count: int = 0,
        error: str | None = None,
    ) -> None:
        """Replace the results. If a write fails, the old results and the checkpoints remain."""
        old_manifest = read_manifest(self.path)
        is_promoted = "precision_reason" in summary
        identity = {
            "model_identity": self.identify_model(is_promoted)._asdict(),
            "fingerprint": self.fingerprint,
        }
        files = self._stage_files(writers)
        summary = summary | {"files": list(files), "file_sha256": dict(files)} | identity
        if error is not None and self._find_obstacle(FAILURE, old_manifest) is None:
            files |= self._stage_failure(error)
        files |= self._stage_files({SUMMARY: functools.partial(write_record, summary)})
        for run_index in range(run_count, old_manifest.run_count) if self.overwrite else ():
            dataclasses.replace(self, path=get_run_path(self.path, run_index))._delete_results()
        manifest = Manifest.model_validate(
            identity
            | {
                "is_promoted": is_promoted,
                "has_plots": plots,
                "run_count": run_count,
                "files": files,
            }
        )
        is_same_config = old_manifest.fingerprint == self.fingerprint
        is_same_model = self._is_current(old_manifest) and self.identify_model(False).is_complete
        back_up = is_same_config and not is_same_model and not self.overwrite
        self._commit_files(list(files), old_manifest, manifest, back_up=back_up)
        if error is None:
            self.delete_temporary_files()

    def publish_failure(self, error: str) -> None:
        """Add failure.json. Results of another run go to a backup, and checkpoints remain."""
        old_manifest = read_manifest(self.path)
        is_current = self._is_current(old_manifest)
        manifest = old_manifest if is_current else Manifest()
        manifest = manifest.model_copy(
            update={"files": manifest.files | self._stage_failure(error)}
        )
        self._commit_files([FAILURE], old_manifest, manifest, back_up=not is_current)

    def delete_temporary_files(self) -> None:
        """Delete all but the checkpoints of another config, which only `overwrite` discards."""
        delete_abandoned_files(self.path, rf"\.({re.escape(MANIFEST)}|{re.escape(FAILURE)})")
        for name in filter(_WORK_DIRECTORY_PATTERN.fullmatch, os.listdir(self.path)):
            is_obsolete = self.overwrite or name == self.work_path.name
            if is_obsolete or not any((self.path / name).glob("*.ckpt")):
                shutil.rmtree(self.path / name, ignore_errors=True)

    def _is_current(self, manifest: Manifest) -> bool:
        return manifest.fingerprint == self.fingerprint and (
            manifest.model_identity is None
            or manifest.model_identity.matches(self.identify_model(manifest.is_promoted))
        )

    def _is_input(self, name: str) -> bool:
        return (self.path / name).resolve() in self.input_paths

    def _is_listed(self, name: str, manifest: Manifest) -> bool:
        """Whether a file `name` exists that a run wrote, although it may have been edited since."""
        if name in manifest.files:
            return os.path.lexists(self.path / name)
        previous_sha256 = manifest.previous_files.get(name)
        return previous_sha256 is not None and is_unchanged(self.path / name, previous_sha256)

    def _find_obstacle(self, name: str, manifest: Manifest) -> str | None:
        """The reason why the file `name` must not be replaced, if there is one."""
        path = self.path / name
        if not os.path.lexists(path):
            return None
        if self._is_input(name):
            return f"Results would replace the input {path}"
        if not self._is_listed(name, manifest):
            return f"Results would replace {path}, which no run's manifest lists"
        return None

    def _check_replaceable(self, names: Iterable[str], manifest: Manifest) -> None:
        for name in names:
            if obstacle := self._find_obstacle(name, manifest):
                raise ModelError(f"{obstacle}. Move it, or choose another directory with --output.")

    def _hash_unchanged_files(self, manifest: Manifest) -> dict[str, str]:
        """The digests of the listed files that still hold what a run wrote."""
        return {
            name: sha256 or hash_file(self.path / name)
            for name, sha256 in (*manifest.previous_files.items(), *manifest.files.items())
            if is_unchanged(self.path / name, sha256)
        }

    def _stage_files(self, writers: Writers) -> dict[str, str]:
        self.work_path.mkdir(exist_ok=True)
        for name, write in writers.items():
            staged_path = self.work_path / name
            with report_errors_for(self.path / name):
                staged_path.unlink(missing_ok=True)  # one that a killed run left may be read-only
                write(staged_path)
                synchronize_file(staged_path)
        return {name: hash_file(self.work_path / name) for name in writers}

    def _stage_failure(self, error: str) -> dict[str, str]:
        content = {"error": error, "fingerprint": self.fingerprint}
        return self._stage_files({FAILURE: functools.partial(write_record, content)})

    def _commit_files(
        self, names: list[str], old_manifest: Manifest, manifest: Manifest, *, back_up: bool
    ) -> None:
        """Rename the staged files `names`, and delete the files that `manifest` no longer lists.

        A file that was edited goes to a backup directory; with `back_up`, all old results do.
        """
        self._check_replaceable(names, old_manifest)
        old_files = self._hash_unchanged_files(old_manifest)
        for name in names:
            copy_permissions(self.path / name, self.work_path / name)
        backup_names = [name for name in names if name not in old_files and self._has_edits(name)]
        if back_up:
            backup_names += itertools.filterfalse(
                self._is_input, sorted(old_files.keys() - {FAILURE})
            )
        self._move_to_backup(backup_names)
        self._write_manifest(manifest.model_copy(update={"previous_files": old_files}))
        if SUMMARY in names:  # it must never describe a mixture of old and new files
            (self.path / SUMMARY).unlink(missing_ok=True)
        self._delete_files(old_files.keys() - manifest.files.keys())
        for name in names:
            os.replace(self.work_path / name, self.path / name)
        with contextlib.suppress(OSError):  # it holds checkpoints
            self.work_path.rmdir()

    def _has_edits(self, name: str) -> bool:
        """Whether replacing the file would lose content, as it would not for a truncated copy."""
        path = self.path / name
        if not path.is_file():
            return os.path.lexists(path)
        with path.open("rb") as old_file, (self.work_path / name).open("rb") as new_file:
            blocks = iter(functools.partial(old_file.read, 2**20), b"")
            return any(block != new_file.read(len(block)) for block in blocks)

    def _move_to_backup(self, names: list[str]) -> None:
        if not names:
            return
        candidates = (self.path / f"backup-{index}" for index in itertools.count(1))
        backup_path = next(itertools.filterfalse(os.path.lexists, candidates))
        backup_path.mkdir()
        for name in names:
            (self.path / name).rename(backup_path / name)
        print_notice(f"Moved the earlier {', '.join(names)} to {backup_path}.")

    def _write_manifest(self, manifest: Manifest) -> None:
        with replacing(self.path / MANIFEST) as draft:
            write_record(manifest.model_dump(), draft)

    def _delete_files(self, names: Iterable[str]) -> None:
        for name in itertools.filterfalse(self._is_input, names):
            (self.path / name).unlink(missing_ok=True)

    def _delete_results(self) -> None:
        """Delete the unchanged listed files, and then the directory if nothing else is in it."""
        if not self.path.is_dir():
            return
        with lock_directory(self.path):
            self._delete_files(self._hash_unchanged_files(read_manifest(self.path)))
            self.delete_temporary_files()
            (self.path / MANIFEST).unlink(missing_ok=True)
        (self.path / LOCK).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.path.rmdir()
