"""Times the tasks of tuning one layer of Trinity-Large's shape on one core, and replays them on simulated workers.

    python3 bench/replay.py [--effort fast] [--windows 64] [--workers 64]

It needs ../shared, a build with -DBITMILL_TESTS=ON, and about 14 GB of memory (8 with --effort fast). The weights are
noise, and each expert that is not run takes the tasks of the nearest that is. Workers take tasks by the rules of
src/base/pool.c, and each takes 10 microseconds to join a call. They never wait for memory or a disk.
Exits with 1 if the target is missed.
"""

import heapq
import json
import random
import struct
import subprocess
import sys
import tempfile
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import timing

LAYER, VOCABULARY, WINDOW = 6, 1024, 512  # the first layer with experts
STAGES = ("running the original", "finding gradients", "tuning")
TARGET = 0.75  # of the number of workers
JOINING_SECONDS = 10e-6


@dataclass
class Call:
    is_wave: bool
    tasks: list["Task"]


Task = list[float | Call]  # seconds on its own thread, and the calls between them


def make_model(folder: Path) -> Path:
    """Hollow, but for its vectors: norms of 1, and biases that favour no expert."""
    shared = timing.SHARED
    if not shared.is_dir():
        sys.exit("it is skipped, because ../shared is absent")
    synth = [timing.python_of("tools"), f"{shared}/tools/synth.py", f"{shared}/models/trinity-large.json", str(folder)]
    shape = ["--hollow", "--layers", f"{LAYER},", "--vocab", str(VOCABULARY)]
    subprocess.run([*synth, *shape], stdout=subprocess.DEVNULL, check=True)
    for path in folder.glob("*.safetensors"):
        with path.open("r+b") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            for name, entry in json.loads(file.read(length)).items():
                if len(entry.get("shape", ())) == 1:
                    value = struct.pack("<f", 1 if "norm" in name else 1e-9)[2 * (entry["dtype"] == "BF16") :]
                    file.seek(8 + length + entry["data_offsets"][0])
                    file.write(value * entry["shape"][0])
    return folder


def record(tool: Path, workers: int, effort: str, windows: int) -> list[str]:
    with tempfile.TemporaryDirectory() as name:
        folder, text = Path(name), Path(name, "ids.jsonl")
        text.write_text(json.dumps({"input_ids": random.Random(0).choices(range(VOCABULARY), k=windows * WINDOW)}))
        job = ["format=autoround", f"text={text}", f"windows={windows}", f"effort={effort}", "memory=512GiB"]
        command = [tool, str(workers), make_model(folder / "model"), folder / "out", *job]
        return subprocess.check_output([str(word) for word in command], text=True).splitlines()


def read_stages(lines: Iterable[str]) -> dict[str, Task]:
    stages: dict[str, Task] = {}
    task: Task = []
    open_calls: list[tuple[Task, bool, int, dict[int, Task]]] = []
    for line in lines:
        seconds, event, *words, number = line.split()
        task.append(float(seconds))
        if event == "stage":
            task = stages.setdefault(" ".join(words), [])
        elif event == "task":
            task = open_calls[-1][3][int(number)] = []
        elif event == "end":
            task, is_wave, count, run = open_calls.pop()
            task.append(Call(is_wave, [run.get(i) or run[nearest(i, run)] for i in range(count)]))
        else:
            open_calls.append((task, event == "wave", int(number), {}))
    return stages


def nearest(index: int, sampled: Iterable[int]) -> int:
    """The first expert has the most rows, and stands for no other."""
    return min((other for other in sampled if other), key=lambda other: abs(other - index))


def seconds_of(task: Task) -> float:
    return sum(sum(map(seconds_of, part.tasks)) if isinstance(part, Call) else part for part in task)


@dataclass(eq=False)
class Batch:
    tasks: list[Task]
    parent: "Batch | None"
    taken: int = 0
    helpers: int = 0

    def descends(self, ancestor: "Batch | None") -> bool:
        return ancestor in (None, self) or (self.parent is not None and self.parent.descends(ancestor))


Thread = Generator[float | None, None, None]  # gives the seconds that it works, or None to sleep


@dataclass
class Pool:
    """With several `machines` it is one of them, which has its share of each wave, and all else to itself."""

    machines: int = 1
    posted: list[Batch] = field(default_factory=list)
    changed: bool = False

    def run(self, task: Task, within: Batch | None) -> Thread:
        for part in task:
            if not isinstance(part, Call):
                yield part
                continue
            batch = Batch(part.tasks[:: self.machines if part.is_wave else 1], within)
            self.posted.append(batch)
            self.changed = True
            yield from self.drain(batch)
            while batch.helpers:
                yield from self.help(batch)

    def drain(self, batch: Batch) -> Thread:
        while batch.taken < len(batch.tasks):
            batch.taken += 1
            if batch.taken == len(batch.tasks):
                self.posted.remove(batch)
            yield from self.run(batch.tasks[batch.taken - 1], batch)

    def help(self, ancestor: Batch | None) -> Thread:
        batch = next((batch for batch in self.posted if batch.descends(ancestor)), None)
        if batch is None:
            yield None
            return
        batch.helpers += 1
        yield JOINING_SECONDS
        yield from self.drain(batch)
        batch.helpers -= 1
        self.changed |= not batch.helpers

    def serve(self) -> Thread:
        while True:
            yield from self.help(None)

    def replay(self, task: Task, workers: int) -> float:
        threads = [self.run(task, None), *(self.serve() for _ in range(workers - 1))]
        awake, asleep = [(0.0, 0)], list(range(1, workers))
        while True:
            now, number = heapq.heappop(awake)
            seconds = next(threads[number], -1.0)
            if seconds is None:
                asleep.append(number)
            elif seconds < 0:
                return now
            else:
                heapq.heappush(awake, (now + seconds, number))
            while self.changed and asleep:
                heapq.heappush(awake, (now, asleep.pop()))
            self.changed = False


def main() -> int:
    parser = timing.new_parser(__doc__)
    parser.add_argument("--workers", type=int, default=64, help="(%(default)s)")
    parser.add_argument("--machines", type=int, default=8, help="(%(default)s)")
    parser.add_argument("--effort", default="normal", help="(%(default)s)")
    parser.add_argument("--windows", type=int, default=64, help="(%(default)s)")
    parser.add_argument("--trace", type=Path, help="keep the tasks in this file, or take them from it")
    options = parser.parse_args()
    if options.trace and options.trace.exists():
        lines = options.trace.read_text().splitlines()
    else:
        tool = options.bitmill.parent / "tests/unit/tracing_tool"
        lines = record(tool, options.workers, options.effort, options.windows)
    if options.trace:
        options.trace.write_text("\n".join(lines))
    rows = {
        name: (seconds_of(task), *(Pool(count).replay(task, options.workers) for count in (1, options.machines)))
        for name, task in read_stages(lines).items()
        if name in STAGES
    }
    rows["all"] = tuple(map(sum, zip(*rows.values(), strict=True)))
    machines = f"{options.machines} machines that share only experts"
    timing.print_heading("Stage", "Seconds on one core", f"Speed on {options.workers} workers", machines)
    for name, (alone, *shared) in rows.items():
        timing.print_row(name, f"{alone:.0f}", *(f"{alone / seconds:.1f}" for seconds in shared))
    met = rows["all"][0] / rows["all"][1] >= TARGET * options.workers
    print("\nTarget:", timing.verdict(TARGET * options.workers, met))
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
