"""The manifest of an output directory: the files that smcgpu wrote there, and for which run."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Any

import pydantic
import xarray as xr

from smcgpu.errors import ModelError
from smcgpu.inference.identity import Identity

MANIFEST, SUMMARY, FAILURE = ".smcgpu-manifest.json", "summary.json", "failure.json"
FORMAT_VERSION = 2  # of all three files; version 1 had no manifest

_PNG_TRAILER = b"IEND\xaeB`\x82"

# No separator, so that a corrupt manifest cannot name a file outside its directory.
FileName = Annotated[str, pydantic.StringConstraints(pattern=r"^[a-z]+\.(json|csv|nc|png)$")]


class Manifest(pydantic.BaseModel, frozen=True):
    """The default is that of a directory to which no run has written.

    Attributes:
        fingerprint: The digest of the config, source files and data that gave the results.
        model_identity: The digests of the traced model. Version 1 recorded none.
        is_promoted: Whether the run switched to float64, in which `model_identity` is then traced.
        has_plots: Whether plots were requested, even if none applied.
        run_count: How many run directories belong to a sweep.
        files: The SHA-256 of each file. Version 1 recorded none.
        previous_files: Those of the files that `files` replace. They remain if a process is killed
            after writing the manifest.
    """

    fingerprint: str | None = None
    model_identity: Identity | None = None
    is_promoted: bool = False
    has_plots: bool = False
    run_count: int = 0
    files: dict[FileName, str | None] = {}
    previous_files: dict[FileName, str] = {}

    @pydantic.field_serializer("model_identity")
    def _serialize_identity(self, identity: Identity | None) -> dict[str, Any] | None:
        return identity._asdict() if identity else None

    def list_names(self) -> set[str]:
        return self.files.keys() | self.previous_files.keys()


def read_manifest(directory: Path) -> Manifest:
    """If it is missing or corrupt, reconstruct it from summary.json and failure.json."""
    if content := read_record(directory / MANIFEST):
        try:
            return Manifest.model_validate(content)
        except pydantic.ValidationError:
            pass
    manifest = _reconstruct_manifest(directory / SUMMARY)
    if manifest is None:  # version 1 moved its files out of drafts/, the summary last
        drafts = directory.glob(f".unfinished-*/drafts/{SUMMARY}")
        manifest = next(filter(None, map(_reconstruct_manifest, drafts)), Manifest())
    if "error" in read_record(directory / FAILURE):
        files = manifest.files | {FAILURE: hash_file(directory / FAILURE)}
        return manifest.model_copy(update={"files": files})
    return manifest


def read_record(path: Path) -> dict[str, Any]:
    """The content of a JSON file that smcgpu wrote; empty if it is missing, corrupt or foreign."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, RecursionError):
        return {}
    if not isinstance(content, dict) or "fingerprint" not in content:
        return {}
    if not isinstance(version := content.get("format_version"), int):
        return {}
    if version > FORMAT_VERSION:
        raise ModelError(
            f"{path} has format version {version}; this smcgpu reads up to {FORMAT_VERSION}. "
            "Upgrade it, or choose another directory with --output."
        )
    return content


def write_record(content: dict[str, Any], path: Path) -> None:
    """JSON has no NaN or infinity, so those become null."""
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, default=str)
    finite_content = json.loads(text, parse_constant=lambda _: None)
    path.write_text(json.dumps(finite_content, indent=2) + "\n", encoding="utf-8")


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_unchanged(path: Path, expected_sha256: str | None) -> bool:
    """Without a digest, as in version 1, only a missing or truncated file can be detected."""
    if not path.is_file():
        return False
    return _is_well_formed(path) if expected_sha256 is None else hash_file(path) == expected_sha256


def _reconstruct_manifest(summary_path: Path) -> Manifest | None:
    if not (summary := read_record(summary_path)):
        return None
    try:
        files = {name: summary.get("file_sha256", {}).get(name) for name in summary["files"]}
        return Manifest(
            fingerprint=summary["fingerprint"],
            model_identity=summary.get("model_identity"),
            is_promoted="precision_reason" in summary,
            has_plots=any(name.endswith(".png") for name in files),
            run_count=sum(summary.get("runs", {}).values()),
            files=files | {SUMMARY: hash_file(summary_path)},
        )
    except (KeyError, TypeError, AttributeError, pydantic.ValidationError):
        return None


def _is_well_formed(path: Path) -> bool:
    if path.suffix == ".nc":
        try:  # HDF5 compares the file's size with the size in its header
            xr.open_dataset(path, engine="h5netcdf").close()
        except (OSError, ValueError):
            return False
        return True
    content = path.read_bytes()
    if path.suffix == ".png":
        return content.endswith(_PNG_TRAILER)
    summary = read_record(path.with_name(SUMMARY))
    has_all_rows = path.name == "smooth.csv" or (
        path.name == "estimates.csv" and summary.get("method") in ("filter", "smooth")
    )
    row_count = (summary.get("rows") or 0) if has_all_rows else 0
    return content.endswith(b"\n") and content.count(b"\n") > row_count
