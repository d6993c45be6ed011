"""Fuzzes targets one after another. Inputs that reach new code are kept for the next time."""

import argparse
import sys
from pathlib import Path

from fuzz.running import fuzz
from fuzz.seeds import TARGETS, other_families, prepare, write_inputs
from support.command import BITMILL
from support.places import CACHE


def main() -> int:
    parser = argparse.ArgumentParser("scripts/fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", default=list(TARGETS), metavar="TARGET", help=" ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=600, help="for each target (600)")
    parser.add_argument("--folder", type=Path, default=CACHE / "fuzz", help="for the corpus, logs and findings")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="only run this input, and show its job's outcome")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)}; choose from: {' '.join(TARGETS)}")
    if options.replay and len(options.targets) != 1:
        parser.error("--replay needs one target")
    folder, fuzzer = options.folder.absolute(), BITMILL.parent / "tests/fuzz/fuzzer"
    mark = folder / "seeds/made"
    if not mark.exists() or mark.stat().st_mtime < BITMILL.stat().st_mtime:
        prepare(folder)
        write_inputs(folder / "seeds/config", other_families(), "family-")
        mark.touch()
    if options.replay:
        outcome = fuzz(fuzzer, folder, options.targets[0], "--verbose=1", options.replay.absolute())
        print(outcome.finding)
        return not outcome.passed
    failures = 0
    for target in options.targets:
        (corpus := folder / "corpus" / target).mkdir(parents=True, exist_ok=True)
        outcome = fuzz(fuzzer, folder, target, f"-max_total_time={options.seconds}", corpus, folder / "seeds" / target)
        figures = f"{outcome.runs:>11,} runs, {outcome.edges:>6,} edges, {outcome.cpu_seconds:4.0f} s of CPU"
        print(f"{target:<12}{figures}  {'ok' if outcome.passed else 'FAILED' + chr(10) + outcome.finding}", flush=True)
        failures += not outcome.passed
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
