"""Runs stages side by side, each after those that it needs, and counts their tests."""

import argparse
import os
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TextIO

from checks.stages import GROUPS, RELEASE, STAGES, Stage
from checks.tree import ROOT

LOGS = ROOT / RELEASE / "logs"
SHOWN_LINES = 120
PYTEST_SUMMARY = re.compile(r"^\d+ \w+.* in [\d.]+s.*$", re.MULTILINE)
CTEST_RESULT = re.compile(r"^ *\d+/\d+ Test +#\d+: \S+ \.*[ *]+(\w+)", re.MULTILINE)
NINJA_PROGRESS = re.compile(r"\[\d+/\d+\] ")
OUTCOMES = {"passed": "passed", "skipped": "skipped", "failed": "failed", "error": "failed", "errors": "failed"}


def count(log: str, succeeded: bool) -> Counter[str]:
    """The tests that a stage's log reports. A stage that reports none counts as one."""
    counts = Counter(OUTCOMES.get(word.lower(), "failed") for word in CTEST_RESULT.findall(log))
    for summary in PYTEST_SUMMARY.findall(log)[-1:]:
        for number, word in re.findall(r"(\d+) (\w+)", summary):
            if word in OUTCOMES:
                counts[OUTCOMES[word]] += int(number)
    if not succeeded:
        counts["failed"] = max(counts["failed"], 1)
    return counts or Counter(passed=1)


def describe(counts: Counter[str]) -> str:
    skipped = f", {counts['skipped']} skipped" if counts["skipped"] else ""
    return f"{counts['passed']} passed, {counts['failed']} failed{skipped}"


def execute(stage: Stage, log: TextIO) -> tuple[bool, float]:
    """Whether every command succeeded, and their CPU seconds."""
    variables, seconds = os.environ | stage.variables, 0.0
    try:
        for command in stage.commands():
            process = subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            _, process.returncode, usage = os.wait4(process.pid, 0)
            seconds += usage.ru_utime + usage.ru_stime
            if process.returncode:
                return False, seconds
    except (OSError, subprocess.CalledProcessError) as error:
        print(error, file=log)
        return False, seconds
    return True, seconds


def run(stage: Stage) -> Counter[str]:
    started = time.monotonic()
    path = LOGS / f"{stage.name}.log"
    with path.open("w") as log:
        succeeded, cpu_seconds = execute(stage, log)
    text = path.read_text(errors="replace")
    counts = count(text, succeeded)
    lines = [line for line in text.splitlines() if not NINJA_PROGRESS.match(line)]
    shown = [line for line in lines if line.lower().startswith("skipped")] if succeeded else lines[-SHOWN_LINES:]
    verdict = "ok" if succeeded else f"FAILED, see {path.relative_to(ROOT)}"
    times = f"{time.monotonic() - started:5.0f} s,{cpu_seconds:4.0f} s of CPU"
    heading = f"{stage.name:<15}{times}  {verdict} ({describe(counts)})"
    print("\n    ".join([heading, *shown]), flush=True)
    return counts


def choose(names: list[str]) -> list[Stage]:
    wanted = {member for name in names for member in GROUPS.get(name, [name])}
    for stage in reversed(STAGES):
        if stage.name in wanted:
            wanted.update(stage.after)
    return [stage for stage in STAGES if stage.name in wanted]


def run_all(waiting: list[Stage], jobs: int) -> Counter[str]:
    results: dict[str, Counter[str]] = {}
    running: dict[Future[Counter[str]], str] = {}
    with ThreadPoolExecutor(jobs) as pool:
        while waiting or running:
            stage = next((stage for stage in waiting if set(stage.after) <= set(results)), None)
            if stage is None or len(running) == jobs:
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    results[running.pop(future)] = future.result()
                continue
            waiting.remove(stage)
            if any(results[name]["failed"] for name in stage.after):
                print(f"{stage.name:<36}  FAILED: it needs {', '.join(stage.after)}", flush=True)
                results[stage.name] = Counter(failed=1)
            else:
                running[pool.submit(run, stage)] = stage.name
    return sum(results.values(), Counter())


def main() -> int:
    purposes = {stage.name: stage.purpose for stage in STAGES}
    purposes |= {name: " ".join(members) for name, members in GROUPS.items()} | {
        "ci": "all but long and quick-e2e (the default)"
    }
    parser = argparse.ArgumentParser(
        "scripts/test",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="stages and groups:\n" + "\n".join(f"  {name:<16}{purpose}" for name, purpose in purposes.items()),
    )
    parser.add_argument("names", nargs="*", default=["ci"], metavar="STAGE")
    parser.add_argument("--jobs", type=int, default=os.cpu_count() or 1, help="how many stages run at once")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in purposes]:
        parser.error(f"there is no stage {unknown[0]}; choose from: {' '.join(purposes)}")
    LOGS.mkdir(parents=True, exist_ok=True)
    total = run_all(choose(options.names), max(options.jobs, 1))
    print(describe(total))
    return 1 if total["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
