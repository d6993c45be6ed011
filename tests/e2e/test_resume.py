"""After a kill, a power cut or a full disk, nothing looks whole that is not, and a rerun gives the same bytes."""

import os
import random
import shutil
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.command import BITMILL, Result, bitmill, bitmill_json, execute, quantize, refusal, tool
from support.folders import contents, contents_but_card, looks_whole
from support.hub import NAME, refuse, serving
from support.models import make_model

JOURNAL = "bitmill.unfinished"
NEVER = 10**9
# Between them: every layout of experts, strided and plain layouts, shared tensor scales, and both containers.
JOBS = {
    "mlx": ("granitemoe", "format=mlx shard-size=500kB"),
    "awq": ("llama4", "format=awq"),
    "modelopt": ("mixtral", "format=modelopt shard-size=1MB"),
    "mxfp4": ("gpt_oss", "format=mxfp4"),
    "aligned": ("qwen3_moe", "format=aligned"),
}


@pytest.fixture(autouse=True)
def record_often(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("BITMILL_RECORD_SECONDS", "1e-9")


@dataclass
class Job:
    source: Path
    options: list[str]
    expected: dict[str, str]

    @property
    def flags(self) -> list[str]:
        return [f"--{option}" for option in self.options]

    def suffer(self, mishap: str, call: int, output: Path, *more: str) -> Result:
        return execute(tool("mishap_tool"), mishap, call, self.source, output, *self.options, *more, status=None)

    def calls(self, scratch: Path, *more: str) -> int:
        return int(self.suffer("kill", NEVER, scratch, *more).stdout)

    def check_remains(self, output: Path, older: dict[str, str] | None = None) -> None:
        """Where there is any manifest, all that is not a manifest is right; with config.json, everything is."""
        if not looks_whole(output):
            return
        found = contents(output)

        def lacks(wanted: dict[str, str]) -> set[str]:
            return {name for name, digest in wanted.items() if found.get(name) != digest}

        lacking = min(lacks(self.expected), lacks(older or self.expected), key=len)
        assert not lacking or (JOURNAL in found and "config.json" not in found)
        assert all(name.endswith(".json") and name != "tokenizer.json" for name in lacking)

    def resume(self, output: Path, *more: str) -> bool:
        """Whether it went on from earlier work."""
        resumed = False
        if (output / JOURNAL).exists() or not output.exists() or contents(output) != self.expected:
            resumed = bitmill_json("quantize", self.source, "-o", output, *self.flags, *more)["resumed"]
        assert contents(output) == self.expected
        return resumed


def make_job(name: str, folder: Path) -> Job:
    family, options = JOBS[name]
    source = make_model(family).save(folder / "source", shards=2)
    (source / "tokenizer.json").write_text("{}" + " " * 300_000)
    job = Job(source, [*options.split(), "threads=3"], {})
    job.expected = contents(quantize(source, folder / "expected", *job.flags))
    return job


@pytest.fixture(scope="module", params=JOBS)
def job(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Job:
    return make_job(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture
def own_job(tmp_path: Path) -> Job:
    return make_job("mlx", tmp_path)


@pytest.mark.sampled
@pytest.mark.parametrize("rounds", [4, pytest.param(50, marks=pytest.mark.long)])
@pytest.mark.parametrize("mishap", ["kill", "cut", "full"])
def test_mishaps_at_random_calls(job: Job, tmp_path: Path, mishap: str, rounds: int) -> None:
    """Half aim at the time when the folder is being completed, and each is followed by a second."""
    dice, calls = random.Random(f"{mishap} {job.options}"), job.calls(tmp_path / "counted", "threads=1")
    struck = 0
    for number in range(rounds):
        output = tmp_path / "out"
        call, threads = (dice.randint(calls - 30, calls), 1) if number % 2 else (dice.randint(1, calls * 2 // 3), 3)
        first = job.suffer(mishap, call, output, f"threads={threads}")
        job.check_remains(output)
        struck += first.returncode != 0
        if mishap == "full" and first.returncode:
            assert first.returncode == 1
            assert "the disk is full" in first.stderr
        elif first.returncode:
            assert first.returncode == -signal.SIGKILL
        if (output / JOURNAL).exists():
            job.suffer(mishap, dice.randint(1, 30), output)
            job.check_remains(output)
        job.resume(output)
        shutil.rmtree(output)
    assert struck


@pytest.mark.long  # no two runs of it are alike
def test_kills_at_random_moments(own_job: Job, tmp_path: Path) -> None:
    output, dice = tmp_path / "out", random.Random(0)
    line: list[str | Path] = [BITMILL, "quantize", own_job.source, "-o", output, *own_job.flags, "--quiet"]
    span = bitmill_json("quantize", own_job.source, "-o", tmp_path / "timed", *own_job.flags)["seconds"]
    kills = 0
    while kills < 200:
        with subprocess.Popen(line, stdout=subprocess.DEVNULL) as run:
            while not output.exists() and run.poll() is None:
                time.sleep(0.0005)
            time.sleep(dice.uniform(0, span))
            run.kill()
        assert run.returncode in (0, -signal.SIGKILL)
        kills += run.returncode != 0
        span *= 1.1 if run.returncode else 0.5  # so that a few runs finish, whatever the machine's load
        own_job.check_remains(output)
        own_job.resume(output)
        shutil.rmtree(output)


def test_a_kill_while_an_older_model_is_replaced(own_job: Job, tmp_path: Path) -> None:
    older = quantize(own_job.source, tmp_path / "older", "--format", "gptq", "--shard-size", "1MB")
    for call in range(1, 16):
        output = shutil.copytree(older, tmp_path / f"out{call}")
        own_job.suffer("kill", call, output, "force")
        own_job.check_remains(output, contents(older))
        own_job.resume(output, "--force")


def test_a_bare_marker_is_no_licence_to_replace(own_job: Job, tmp_path: Path) -> None:
    older = quantize(own_job.source, tmp_path / "older", "--format", "gptq")
    before = contents(older)
    (older / JOURNAL).touch()
    assert "--force" in refusal("quantize", own_job.source, "-o", older, *own_job.flags)
    assert contents(older) == before


def interrupted(job: Job, folder: Path) -> Path:
    job.suffer("kill", job.calls(folder / "counted", "threads=1") * 3 // 4, folder / "out", "threads=1")
    return folder / "out"


def test_going_on_repeats_little(own_job: Job, tmp_path: Path) -> None:
    output = interrupted(own_job, tmp_path)
    assert own_job.calls(output, "threads=1", "cpu=scalar") < own_job.calls(tmp_path / "anew", "threads=1") / 2
    assert contents(output) == own_job.expected


@pytest.mark.parametrize("change", ["option", "parts", "weight", "same time", "lost file", "short file"])
def test_a_changed_job_is_refused(own_job: Job, tmp_path: Path, change: str) -> None:
    output, shard = interrupted(own_job, tmp_path), min(own_job.source.glob("*.safetensors"))
    more = {"option": ["--bits", "3"], "parts": ["--part", "1/2"]}.get(change, [])
    status, data = shard.stat(), shard.read_bytes()
    if change == "weight":
        shard.write_bytes(data[:50_001] + b"\0\0" + data[50_003:])
    elif change == "same time":
        shard.write_bytes(data[:50_000] + b"\x3c" * (len(data) - 50_000))
        os.utime(shard, ns=(status.st_atime_ns, status.st_mtime_ns))
    elif change == "lost file":
        min(output.glob("*.partial")).unlink()
    elif change == "short file":
        os.truncate(min(output.glob("*.partial")), 10)
    before = contents(output)
    line = ("quantize", own_job.source, "-o", output, *own_job.flags, *more)
    assert "--force" in refusal(*line)
    assert contents(output) == before
    assert not bitmill_json(*line, "--force")["resumed"]


def test_a_torn_record_costs_only_time(own_job: Job, tmp_path: Path) -> None:
    output = interrupted(own_job, tmp_path)
    with (output / JOURNAL).open("r+b") as journal:
        journal.seek(65536 + 51)  # the first digit of the row
        journal.write(b"99")
    assert not own_job.resume(output)


def test_work_in_every_lane_is_kept(tmp_path: Path) -> None:
    """With more shards than lanes, and fused modules that share a tensor scale across the lanes' bounds."""
    job = make_job("modelopt", tmp_path)
    job.options = ["format=modelopt", "shard-size=20kB", "threads=5"]
    job.expected = contents(quantize(job.source, tmp_path / "whole", *job.flags[:-1], "--threads=1"))
    assert sum(name.endswith(".safetensors") for name in job.expected) > 16
    output = tmp_path / "out"
    assert job.suffer("turns", 3, output).returncode == -signal.SIGKILL
    rows = (output / JOURNAL).read_bytes()[65536:].split()[3].split(b",")
    begun = {lane for lane, count in enumerate(rows) if int(count)}
    assert begun >= {0, 3, 6, 9, 12} and not begun & {2, 5, 8, 11}  # each thread's first lane, with gaps between
    job.options[-1] = "threads=2"
    assert job.resume(output)


def test_a_later_journal_is_left_alone(own_job: Job, tmp_path: Path) -> None:
    output = interrupted(own_job, tmp_path)
    (output / JOURNAL).write_text("bitmill-journal 2 more to come\n")
    before = contents(output)
    assert "later bitmill" in refusal("quantize", own_job.source, "-o", output, *own_job.flags)
    assert contents(output) == before


def test_a_streamed_job_goes_on_at_its_commit(own_job: Job, tmp_path: Path) -> None:
    for folder in (own_job.source, tmp_path / "expected"):
        (folder / "LICENSE").write_text("Fetched last")
    size = sum(path.stat().st_size for path in own_job.source.iterdir())
    with serving(tmp_path / "home") as hub:
        commit, environment = hub.publish(own_job.source), hub.environment(BITMILL_HUB_RETRIES=0)
        line = ("-o", tmp_path / "out", *own_job.flags[:-1], "--threads", 1)
        hub.fault = lambda request, answer: refuse(401, "GatedRepo") if "LICENSE" in request.path else answer
        assert "goes on from where" in refusal("quantize", NAME, *line, env=environment)
        hub.fault, hub.sent = (lambda _request, answer: answer), 0
        hub.publish(own_job.source)
        assert f"{NAME}@{commit}" in refusal("quantize", NAME, *line, env=environment)
        bitmill("quantize", f"{NAME}@{commit}", *line, env=environment)
        assert hub.sent < size / 4
    assert contents_but_card(tmp_path / "out") == contents_but_card(tmp_path / "expected")
