"""Measures the peak memory of jobs whose headers, config or text press on --memory, and the time of many rules.

    $(scripts/environment tools)/bin/python bench/limits.py

Each job must end under its cap, done or refused. The models are hollow, so their weights take no room. The rows of
GLM-5.3-Flash need ../shared. Exits with 1 if a target is missed.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import timing
from timing import SHARED, cpu_seconds, print_heading, print_row, verdict

sys.path.append(str(timing.ROOT / "tests"))
from support.command import run_measured
from support.experts import expert_modules, save_many_experts
from support.oversized import with_config, with_last_token_id, with_longest_word

DEFAULT_CAP, RULES, RULE_SECONDS = 512, 6000, 2
MLX, CT = ("--format", "mlx"), ("--format", "compressed-tensors")

Job = tuple[str, tuple[object, ...], int]  # what it is, the command's words, and the cap in MiB


def hollow_glm(folder: Path) -> Path | None:
    if not SHARED.is_dir():
        print("GLM-5.3-Flash is skipped, because ../shared is absent")
        return None
    synth = [sys.executable, SHARED / "tools/synth.py", SHARED / "models/glm-5.3-flash.json", folder, "--hollow"]
    subprocess.run(list(map(str, synth)), capture_output=True, check=True)
    return folder


def jobs(scratch: Path, glm: Path | None) -> list[Job]:
    many = save_many_experts(scratch / "many", 250, 1000)
    values = with_config(scratch / "values", padding=[0] * 3_999_000)
    long = with_config(scratch / "long", padding="a" * 99_999_000)
    word, token = with_longest_word(scratch / "word"), with_last_token_id(scratch / "token")
    of_glm: list[Job] = [
        ("`plan`, GLM-5.3-Flash", ("plan", glm, *MLX), DEFAULT_CAP),
        ("`plan --format compressed-tensors`, the same", ("plan", glm, *CT), DEFAULT_CAP),
        ("`plan`, the same", ("plan", glm, *MLX), 64),
        ("`quantize`, the same", ("quantize", glm, *MLX, "-o", scratch / "out"), 64),
    ]
    return [
        *(of_glm if glm else []),
        ("`inspect`, 752,000 tensors", ("inspect", many), 32),
        ("`plan --format compressed-tensors`, the same", ("plan", many, *CT), 32),
        ("`plan`, a config of 3,999,000 values", ("plan", values, *MLX), 64),
        ("`inspect`, a config of 100 MB", ("inspect", long), 64),
        ("`eval`, the longest word", ("eval", word, "--text", word / "text.txt", "--windows", 1), 64),
        ("`eval`, the last token id", ("eval", token, "--text", token / "text.txt", "--windows", 1), 48),
    ]


def measure_memory(bitmill: Path, threads: int, job: Job) -> bool:
    """Under the default cap, a refusal misses the target too."""
    label, words, cap = job
    run, peak = run_measured(bitmill, *words, "--threads", threads, "--memory", f"{cap}MiB", status=None)
    outcome = "done" if run.returncode == 0 else "refused" if "--memory" in run.stderr else "failed"
    met = peak <= cap << 20 and outcome != "failed" and (outcome == "done" or cap != DEFAULT_CAP)
    print_row(label, f"{peak / 2**20:.0f}", outcome, verdict(cap, met))
    return met


def measure_rules(bitmill: Path, label: str, model: Path, selectors: list[str], scratch: Path) -> bool:
    seconds = []
    for chosen in ([], selectors):
        rules = [f"{selector}=int8-g32" for selector in chosen]
        plan = {"bitmill_plan": 1, "format": "autoround", "scheme": "int4-g32", "rules": rules}
        (scratch / "plan.json").write_text(json.dumps(plan))
        before = cpu_seconds()
        subprocess.run([bitmill, "plan", model, "--recipe", scratch / "plan.json"], capture_output=True, check=True)
        seconds.append(cpu_seconds() - before)
    met = seconds[1] < RULE_SECONDS
    print_row(label, *(f"{each:.2f}" for each in seconds), verdict(RULE_SECONDS, met))
    return met


def main() -> int:
    options = timing.new_parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        glm = hollow_glm(scratch / "glm")
        print_heading("Job", "Peak, MiB", "Outcome", "`--memory`, MiB")
        met = [measure_memory(options.bitmill, options.threads, job) for job in jobs(scratch, glm)]
        print_heading("Plan", "CPU seconds with no rules", "With them", "Target")
        model = save_many_experts(scratch / "ruled", 8, 250)
        met.append(measure_rules(options.bitmill, "6,000 modules, each named", model, expert_modules(8, 250), scratch))
        if glm:
            tensors = json.loads((glm / "model.safetensors.index.json").read_text())["weight_map"]
            names = [
                name.removesuffix(".weight") for name in tensors if ".experts." in name and name.endswith("weight")
            ]
            globs = ["*." + name.partition("layers.")[2].replace("mlp", "*") for name in names[:1000]]
            met.append(measure_rules(options.bitmill, "GLM-5.3-Flash, 6,000 names", glm, names[:RULES], scratch))
            met.append(measure_rules(options.bitmill, "The same, 1,000 globs", glm, globs, scratch))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
