"""`python -m load.gpu_report`: tests vLLM on this machine, and ends with a report to paste into an issue."""

import json
import os
import platform
import subprocess
import sys
from collections import Counter, defaultdict
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated
from xml.etree import ElementTree

import typer

from load.bench.child import ROOT
from load.bench.vllm_sides import Device

_PACKAGES = ("forebay", "vllm", "torch", "ray", "transformers", "triton", "flashinfer-python")
_MOST_FAILURES = 8
_LINE_CHARACTERS = 200


def main(
    tests: Annotated[
        list[str] | None, typer.Argument(help="What pytest runs. By default tests/vllm.")
    ] = None,
    device: Annotated[Device, typer.Option(help="cpu is for vLLM's CPU build.")] = Device.CUDA,
    rounds: Annotated[int, typer.Option(min=1, help="How many times to measure each side.")] = 3,
    tokens: Annotated[int, typer.Option(min=1, help="The length of each measured reply.")] = 256,
) -> None:
    """Run the vLLM tests, with sleep and wake, and measure tokens/s beside `vllm serve`."""
    gpus = _output_of("nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv,noheader")
    lines = [*_versions(gpus), ""]
    if device is Device.CUDA and not gpus:
        _finish([*lines, "Nothing was run: nvidia-smi shows no GPU. Install driver R580 or newer."], False)
    environment = {**os.environ, "FOREBAY_TEST_GPU": str(int(device is Device.CUDA))}
    with TemporaryDirectory(prefix="forebay-report-") as folder:
        results = Path(folder, "results.xml")
        pytest = [sys.executable, "-m", "pytest", "-q", f"--junitxml={results}", *(tests or ["tests/vllm"])]
        pytest += ["-o", "junit_family=legacy"]  # which keeps the figures that a test records
        tested = subprocess.run(pytest, cwd=ROOT, env=environment)
        lines += [*summarise_tests(results), ""]

        options = [f"--device={device}", f"--rounds={rounds}", f"--tokens={tokens}", f"--out={folder}"]
        measured = subprocess.run([sys.executable, "-m", "load.bench", "vllm", *options], cwd=ROOT)
        lines += summarise_speed(Path(folder, "vllm.json"))
    _finish(lines, tested.returncode == measured.returncode == 0)


def summarise_tests(results: Path) -> list[str]:
    """A line for each file of a JUnit report, each recorded figure, and each of the first failures."""
    if not results.exists():
        return ["pytest did not finish. Its output is above."]
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    failures, report = [], ElementTree.parse(results)
    for case in report.iter("testcase"):
        path = (case.get("classname") or case.get("name", "")).split(".")
        file = next((part for part in path if part.startswith("test_")), path[-1])
        problem = next((each for each in case if each.tag in ("failure", "error")), None)
        counts[file][
            "failed" if problem is not None else "passed" if case.find("skipped") is None else "skipped"
        ] += 1
        if problem is not None:
            message = " ".join(problem.get("message", "").split())
            failures.append(f"FAILED {case.get('name')}: {message}"[:_LINE_CHARACTERS])
    width = max(map(len, counts), default=0)
    rows = [
        f"{file:<{width}}  {', '.join(f'{number} {outcome}' for outcome, number in sorted(count.items()))}"
        for file, count in counts.items()
    ]
    rows += [f"{each.get('name')}: {each.get('value')}" for each in report.iter("property")]
    more = len(failures) - _MOST_FAILURES
    return [*rows, *failures[:_MOST_FAILURES], *([f"... and {more} more"] if more > 0 else [])]


def summarise_speed(report: Path) -> list[str]:
    if not report.exists():
        return ["The speed was not measured: a server did not start. Its output is above."]
    measured = json.loads(report.read_bytes())
    title = "{model} on {device}, {streams} streams of {tokens} tokens, median of {rounds}:"
    figures = (f"  {figure['name']}: {figure['value']:,.2f}" for figure in measured["figures"])
    return [title.format(**measured["options"]), *figures]


def _versions(gpus: list[str]) -> list[str]:
    commit = _output_of("git describe --always --dirty")
    nvcc = [line for line in _output_of("nvcc --version") if "release" in line]
    return [
        ", ".join(f"{name} {_version_of(name)}" for name in _PACKAGES),
        f"Commit {''.join(commit) or 'unknown'}, Python {platform.python_version()}, {platform.platform()}",
        *([f"GPU: {count} x {gpu}" for gpu, count in Counter(gpus).items()] or ["GPU: none"]),
        f"nvcc: {''.join(nvcc) or 'none'}",
    ]


def _version_of(package: str) -> str:
    for name in (package, f"{package}-cpu"):
        try:
            return version(name) + name.removeprefix(package)
        except PackageNotFoundError:
            continue
    return "absent"


def _output_of(command: str) -> list[str]:
    try:
        return subprocess.check_output(
            command.split(), cwd=ROOT, text=True, stderr=subprocess.DEVNULL, timeout=60
        ).splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def _finish(lines: list[str], passed: bool) -> None:
    report = "\n".join(lines).replace(str(Path.home()) + os.sep, "~/")
    typer.echo(f"\nPaste this into a bug report:\n\n```text\n{report}\n```")
    raise typer.Exit(0 if passed else 1)


if __name__ == "__main__":
    typer.run(main)
