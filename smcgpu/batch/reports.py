"""What a finished run leaves: its summary, and the files of its results."""

import functools
import importlib.metadata
import json
from typing import Any

import jax

import smcgpu
from smcgpu.batch.csv_files import write_csv
from smcgpu.batch.manifests import SUMMARY
from smcgpu.batch.output_directory import Writers
from smcgpu.batch.runs import Run
from smcgpu.inference.devices import chosen_devices
from smcgpu.results import tables, trees
from smcgpu.results.groups import Contents

_MOST_SUMMARISED = 200  # elements of the unknowns, in summary.json
_OF_UNKNOWNS = ("pmmh", "particle_gibbs", "smc2", "fit", "infer")


def summary(
    run: Run, results: dict[str, Contents], warnings: list[str], seconds: float
) -> dict[str, Any]:
    result = results["result"]
    unknowns = tables.of_unknowns(result)[:_MOST_SUMMARISED]
    devices = chosen_devices(run.config.devices) or jax.devices()[:1]
    return {
        "method": run.config.method,
        "log_evidence": None,
        **result.figures,
        "rows": None if run.table.times is None else len(run.table.times),
        "unknowns": unknowns.to_dict("index"),
        "warnings": warnings,
        "seconds": round(seconds, 3),
        "seed": run.config.seed,
        "device": f"{len(devices)} x " * (len(devices) > 1) + devices[0].device_kind,
        "versions": _versions(),
        **run.provenance,
        **_describe_promotion(results),
    }


def _describe_promotion(results: dict[str, Contents]) -> dict[str, str]:
    """The precision and its reason, from the first call that switched to float64, if any did."""
    for name, result in results.items():
        if reason := result.figures.get("precision_reason"):
            prefix = "" if name == "result" else f"in {name}, "
            return {"precision": "float64", "precision_reason": f"{prefix}{reason}"}
    return {}


def list_required_names(run: Run) -> list[str]:
    """The files that every complete run of this config has."""
    table_names = [f"{name}.csv" for name in run.options if name != "result"]
    return [SUMMARY, "estimates.csv", *table_names, *(f"{name}.nc" for name in run.options)]


def list_possible_names(run: Run, plots: bool) -> list[str]:
    """The files that the run may write, as far as its config tells."""
    names = list_required_names(run)
    if run.config.method not in _OF_UNKNOWNS:
        names.append("unknowns.csv")
    if plots:
        names += ["states.png", "search.png" if run.config.method == "fit" else "posterior.png"]
        names += [f"{name}.png" for name in run.options if name != "result"]
    return names


def writers(run: Run, results: dict[str, Contents], about: dict[str, Any], plots: bool) -> Writers:
    recorded = ("seed", "device", "versions", *run.provenance)
    attributes = {
        k: x if isinstance(x := about[k], str | int) else json.dumps(x, default=str)
        for k in recorded
    }
    found: dict[str, Any] = {}
    for name, result in results.items():
        tree = trees.to_xarray(result)
        tree.attrs = attributes | tree.attrs  # each result has its own precision
        found[f"{name}.nc"] = functools.partial(trees.save, tree)
        if name != "result":
            found[f"{name}.csv"] = functools.partial(write_csv, tables.to_pandas(result))
        elif run.config.method in _OF_UNKNOWNS:
            found["estimates.csv"] = functools.partial(write_csv, tables.summary(result))
        else:
            found["estimates.csv"] = functools.partial(write_csv, tables.to_pandas(result))
            if about["unknowns"]:
                found["unknowns.csv"] = functools.partial(write_csv, tables.of_unknowns(result))
        found |= _pictures(run, name, result) if plots else {}
    return found


def _pictures(run: Run, name: str, result: Contents) -> Writers:
    from smcgpu.results import plots  # slow to load

    figures = plots.all_of(result, plots.series_of(run.table.observed, run.table.times))
    if name != "result":
        figures = {name: figures["states"]} if "states" in figures else {}
    return {f"{n}.png": functools.partial(x.savefig, format="png") for n, x in figures.items()}


@functools.cache
def _versions() -> dict[str, str]:
    others = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "numpyro")}
    return {"smcgpu": smcgpu.__version__} | others
