"""Running the fuzzer on one target."""

import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

MEMORY_FOLDER = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
LIMITS = ("-max_len=32768", "-timeout=20", "-rss_limit_mb=2048", "-malloc_limit_mb=1024")
SANITIZERS = {"ASAN_OPTIONS": "quarantine_size_mb=32:malloc_context_size=8", "UBSAN_OPTIONS": "print_stacktrace=1"}


@dataclass
class Outcome:
    passed: bool
    runs: int
    edges: int
    cpu_seconds: float
    log: str

    @property
    def finding(self) -> str:
        """The log without libFuzzer's progress."""
        return "\n".join(line for line in self.log.splitlines() if not re.match(r"#\d|INFO: |\tNEW_FUNC|stat::", line))


def fuzz(fuzzer: Path, folder: Path, target: str, *arguments: object) -> Outcome:
    """`folder` is as seeds.prepare left it. It gains `logs/TARGET.log`, and in `findings` any input that fails."""
    for name in ("logs", "findings"):
        (folder / name).mkdir(exist_ok=True)
    log = folder / "logs" / f"{target}.log"
    with tempfile.TemporaryDirectory(prefix="bitmill-fuzz-", dir=MEMORY_FOLDER) as scratch, log.open("w") as output:
        shutil.copytree(folder / "fixtures", scratch, dirs_exist_ok=True)
        command = [
            fuzzer,
            f"--target={target}",
            f"--fixtures={scratch}",
            f"-dict={folder}/seeds/{target}.dict",
            *LIMITS,
        ]
        command += [f"-artifact_prefix={folder}/findings/{target}-", "-print_final_stats=1", "-print_funcs=0"]
        command += ["-entropic=0"]  # its bookkeeping takes a sixth of the time
        process = subprocess.Popen(
            [*map(str, command), *map(str, arguments)], stdout=output, stderr=output, env=os.environ | SANITIZERS
        )
        _, process.returncode, usage = os.wait4(process.pid, 0)
    text = log.read_text(errors="replace")
    runs, edges = (int(["0", *re.findall(pattern, text)][-1]) for pattern in (r"executed_units: (\d+)", r"cov: (\d+)"))
    return Outcome(process.returncode == 0, runs, edges, usage.ru_utime + usage.ru_stime, text)
