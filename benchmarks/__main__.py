"""Run smcgpu and its peers side by side on the device at hand, and print and save the ratios."""

import argparse
import importlib.metadata
import itertools
import json
import os
from pathlib import Path
from typing import Any

import jax

import smcgpu
from benchmarks.cases import SUITES, Case, parse_case, run_case, run_in_pool
from benchmarks.timing import Line, Race

_COLUMNS = "{:26}{:18}{:>10} {:14}{:>8}{:>7}{:>10}{:>8}{:>12}"
_PACKAGES = {"smcgpu", "jax", "numpyro", "blackjax", "pypomp", "cuthbert", "dynamax", "statsmodels"}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", type=parse_case, help="as in bootstrap:sir:64x1000")
    parser.add_argument("--suites", nargs="+", choices=list(SUITES), default=[])
    parser.add_argument("--only", nargs="+", default=[], help="models, or sizes as in 64x1000")
    parser.add_argument("--output", type=Path, default=Path("out/benchmark.json"))
    parser.add_argument("--bare-jit", action="store_true", help="leave out smcgpu.COMPILER_OPTIONS")
    parser.add_argument("--workers", type=int, default=0, help="processes that compile in parallel")
    parser.add_argument("--timeout", type=float, help="seconds after which the workers are stopped")
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    suites = options.suites or ([] if options.cases else SUITES)
    cases = [*options.cases, *(Case(suite, tuple(options.only)) for suite in suites)]
    versions = {each.name: each.version for each in importlib.metadata.distributions()}
    report: dict[str, Any] = {
        "format_version": 1,
        "device": jax.devices()[0].device_kind,
        "cpu_cores": os.cpu_count(),
        "bare_jit": options.bare_jit,
        "workers": options.workers,
        "versions": {name: versions[name] for name in sorted(_PACKAGES & versions.keys())},
    }
    heading = ("", "", "cost", "", "ratio", "target", "compile s", "bytes", "evidence")
    table = [str(report), _COLUMNS.format(*heading)]
    print(*table, sep="\n")
    report |= {"lines": [], "errors": {}, "unfinished": list(map(str, cases))}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    race = Race(None if options.bare_jit else smcgpu.COMPILER_OPTIONS)
    if options.workers or options.timeout:
        results = run_in_pool(race, cases, options.workers or 1, options.timeout)
    else:
        results = itertools.chain.from_iterable(run_case(race, case) for case in cases)
    for result in results:
        rows = list(map(_formatted, result.lines))
        report["lines"] += [line._asdict() for line in result.lines]
        if result.error:
            report["errors"][str(result.case)] = result.error
            rows.append(f"{result.case} FAILED: {result.error.strip().splitlines()[-1]}")
        if result.is_last:
            report["unfinished"].remove(str(result.case))
        for row in rows:
            table.append(row)
            print(row, flush=True)
        options.output.with_suffix(".txt").write_text("\n".join(table), encoding="utf-8")
        options.output.write_text(json.dumps(report, indent=2), encoding="utf-8")
    if report["unfinished"]:
        print(f"Unfinished after {options.timeout:g} s:", *report["unfinished"])
    print(f"Saved {options.output}. A ratio is the best rival's cost over this one's.")
    is_consistent = all(line["agrees"] for line in report["lines"])
    return int(not is_consistent or bool(report["errors"] or report["unfinished"]))


def _formatted(line: Line) -> str:
    def shown(number: float | None, style: str) -> str:
        return "" if number is None else format(number, style)

    text = _COLUMNS.format(
        line.job,
        line.engine,
        shown(line.cost, ".3g"),
        line.unit,
        shown(line.ratio, ".3g"),
        shown(line.target, ".3g"),
        shown(line.compile_seconds, ".2f"),
        shown(line.bytes_per_particle, ".0f"),
        shown(line.log_evidence, ".2f"),
    )
    return text if line.agrees else f"{text}  DISAGREES"


if __name__ == "__main__":
    raise SystemExit(main())
