"""The `smcgpu` command. It loads JAX only once there is work to do."""

import atexit
import contextlib
import gc
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import platformdirs
import typer
from typer import Argument, Option

from smcgpu.batch import examples
from smcgpu.batch.messages import brief
from smcgpu.errors import ModelError

ConfigFile = Annotated[
    Path, Argument(help="A TOML, YAML or JSON file: the model, data and options.")
]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a key, as in seed=2.")
]
Traceback = Annotated[bool, Option("--traceback", help="Show all of an error's traceback.")]

app = typer.Typer(
    help="Sequential Monte Carlo for NumPyro models. To begin:\n\n"
    "smcgpu example nile demo && smcgpu run demo/nile.toml",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def main() -> None:
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", platformdirs.user_cache_dir("smcgpu"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    gc.set_threshold(100_000)  # collecting while libraries load takes much of a short run
    atexit.register(gc.freeze)
    app()


@app.command()
def run(
    config: ConfigFile,
    output: Annotated[Path | None, Option(help="The folder for results, not the config's.")] = None,
    overrides: Overrides = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace any results there.")] = False,
    tasks: Annotated[int, Option(min=1, help="Split a sweep into this many parts.")] = 1,
    task: Annotated[int, Option(help="The part to run, from 0.")] = 0,
    coordinator: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Process 0's address, in a run on several hosts."),
    ] = None,
    processes: Annotated[int, Option(min=1, help="How many processes such a run has.")] = 1,
    process: Annotated[int, Option(min=0, help="Which of them this is, from 0.")] = 0,
    traceback: Traceback = False,
) -> None:
    """Run a config, or resume it, and write its results.

    The exit status is 1 after an error, or if any run of a sweep has failed.
    """
    with _brief_errors(traceback):
        if coordinator or processes > 1:
            _join(coordinator, processes, process)
        from smcgpu.batch import runner

        request = runner.Request(config, overrides or (), output, overwrite, task, tasks)
        folder, summary, ran = runner.run(request)
    if not summary:
        return
    if not ran:
        typer.echo("This was run before. To run it again, pass --overwrite.")
    (_show_sweep if "runs" in summary else _show_run)(summary)
    typer.echo(f"Results: {folder}")
    raise typer.Exit(int(bool(summary.get("failures"))))


@app.command()
def explain(config: ConfigFile, overrides: Overrides = None, traceback: Traceback = False) -> None:
    """Show what a run would integrate out, and why not the rest."""
    with _brief_errors(traceback):
        from smcgpu.batch import runner

        typer.echo(runner.explain(runner.Request(config, overrides or ())))


@app.command()
def example(
    name: Annotated[str | None, Argument(help="Leave it out for a list.")] = None,
    folder: Annotated[Path, Argument(metavar="[DIR]", help="Where the files go.")] = Path(),
) -> None:
    """Write a model, its data and a config that runs."""
    if name is None:
        return typer.echo("\n".join(examples.names()))
    with _brief_errors(False):
        return typer.echo(f"Now run: smcgpu run {examples.write(name, folder)}")


def _join(coordinator: str | None, processes: int, process: int) -> None:
    if not coordinator or process >= processes:
        raise ModelError("Several hosts need --coordinator, and a --process below --processes.")
    import jax

    jax.distributed.initialize(
        coordinator,
        processes,
        process,
        coordinator_bind_address=coordinator,
        cluster_detection_method="deactivate",
    )


def _show_run(summary: dict[str, Any]) -> None:
    for warning in summary["warnings"]:
        typer.echo(f"Warning: {warning}", err=True)
    if (evidence := summary["log_evidence"]) is not None and evidence == evidence:
        typer.echo(f"Log evidence: {evidence:.1f}")
    for name, each in list(summary["unknowns"].items())[:12]:
        shown = [f"{each[k]:.4g}" for k in ("estimate", "mean", "sd") if each.get(k) is not None]
        typer.echo(f"{name}: {' +/- '.join(shown)}")
    seconds = f"{summary['seconds']:.1f} s with compiling"
    typer.echo(f"Device: {summary['device']} ({summary['precision']}, {seconds})")
    if reason := summary.get("precision_reason"):
        typer.echo(f"Ran in float64: {reason}.")


def _show_sweep(summary: dict[str, Any]) -> None:
    for name, message in summary["failures"].items():
        typer.echo(f"Error in {name}: {message}", err=True)
    if summary["warned"]:
        typer.echo(f"Warning: {summary['warned']} runs warned. See sweep.csv.", err=True)
    typer.echo("Runs: " + ", ".join(f"{n} {status}" for status, n in summary["runs"].items() if n))


@contextlib.contextmanager
def _brief_errors(traceback: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if traceback:
            raise
        typer.echo(f"Error: {brief(error)}", err=True)
        raise typer.Exit(1) from None
