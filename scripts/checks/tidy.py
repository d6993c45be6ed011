"""Runs clang-tidy on every C file of a build, or on those named. A file that passed is not examined again until it,
a header that it includes, its flags or the rules change.

    python -m checks.tidy BUILD [FILE...]
"""

import hashlib
import json
import os
import shlex
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from checks.tree import CACHE, ROOT, sources

PASSED = CACHE / "tidy"
TIDY = Path(sysconfig.get_path("platlib"), "clang_tidy/data/bin/clang-tidy")  # its launcher is slow to start


def fingerprint(entry: dict[str, str], rules: bytes) -> str:
    words = shlex.split(entry["command"])
    flags = words[: words.index("-o")]
    listing = subprocess.run([*flags, "-MM", entry["file"]], cwd=entry["directory"], capture_output=True, text=True)
    files = [entry["file"], *shlex.split(listing.stdout.replace("\\\n", " "))[2:]]
    digest = hashlib.sha256(rules + " ".join([*flags, *files]).replace(str(ROOT), "").encode())
    for name in files:
        digest.update(Path(entry["directory"], name).read_bytes())
    return digest.hexdigest()


def passes(build: str, entry: dict[str, str], rules: bytes) -> bool:
    mark = PASSED / fingerprint(entry, rules)
    if mark.exists():
        return True
    run = subprocess.run([TIDY, "--quiet", "-p", build, entry["file"]], capture_output=True, text=True)
    if run.returncode == 0:
        mark.touch()
    else:
        print(run.stdout or run.stderr, end="", flush=True)
    return run.returncode == 0


def main(build: str, *names: str) -> int:
    entries = {Path(entry["file"]): entry for entry in json.loads(Path(build, "compile_commands.json").read_text())}
    usual = [name for name in sources(".c") if not name.startswith("src/cuda/")]  # that has a build of its own
    usual = [name for name in usual if not name.startswith("src/mpi/") or ROOT / name in entries]  # it is optional
    wanted = [ROOT / name for name in names or usual]
    unbuilt = [path for path in wanted if path not in entries]
    for path in unbuilt:
        print(f"{path}: no target of the build compiles it, so clang-tidy cannot examine it")
    rules = subprocess.check_output([TIDY, "--version"]) + (ROOT / ".clang-tidy").read_bytes()
    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(lambda path: passes(build, entries[path], rules), filter(entries.__contains__, wanted)))
    return 0 if all(results) and not unbuilt else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
