"""The table of stages."""

import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from checks.tree import ROOT, environment, sources

RELEASE = "build-test"
SANITIZED = "build-asan"
RACES = "build-tsan"
CUDA = "build-cuda"

Command = list[str]


@dataclass(frozen=True)
class Stage:
    name: str
    purpose: str
    commands: Callable[[], list[Command]]  # run in order, up to the first failure
    after: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)


def configure(folder: str, *options: str) -> Command:
    common = ["-G", "Ninja", "-DCMAKE_C_COMPILER_LAUNCHER=ccache", "-DBITMILL_WERROR=ON", "-DBITMILL_TESTS=ON"]
    return ["cmake", "-S", ".", "-B", folder, *common, *options]


def build(folder: str) -> Command:
    return ["ninja", "-C", folder, "-k", "0"]


def ctest(folder: str) -> Command:
    return ["ctest", "--test-dir", folder, "--output-on-failure", "--no-tests=error", "--timeout", "600"]


def pytest(name: str, marks: str, *paths: str) -> Command:
    return [str(environment(name) / "python"), "-m", "pytest", "-q", "-p", "no:cacheprovider", *paths, "-m", marks]


def program(folder: str) -> dict[str, str]:
    return {"BITMILL": str(ROOT / folder / "bitmill")}


def sanitized(folder: str, sanitizers: str, *options: str) -> Command:
    quick = ["-DCMAKE_C_COMPILER=clang", "-DCMAKE_BUILD_TYPE=None", "-DCMAKE_C_FLAGS=-O1"]
    return configure(folder, f"-DBITMILL_SANITIZE={sanitizers}", *quick, *options)


def cuda() -> list[Command]:
    if not shutil.which("nvcc"):
        return [["echo", "SKIPPED: there is no nvcc\n1 skipped in 0s"]]
    options = ["-DBITMILL_CUDA=ON", "-DCMAKE_CUDA_ARCHITECTURES=75", "-DCMAKE_CUDA_COMPILER_LAUNCHER=ccache"]
    tidy = [sys.executable, "-m", "checks.tidy", CUDA, "src/cuda/driver.c"]
    return [configure(CUDA, *options), [*build(CUDA), "bitmill_cuda"], tidy]


FUZZ = f"-DBITMILL_FUZZ={'OFF' if sys.platform == 'darwin' else 'ON'}"  # Apple's clang has no libFuzzer

MPI = f"-DBITMILL_MPI={'ON' if shutil.which('mpicc') else 'OFF'}"

# Each command and format once, the bytes of the release, and the manual's commands.
QUICK = ("guides", "released", "formats", "choices", "command_line", "forward_section", "recipes", "soundness")

# Stages start in this order as cores come free, so the slow ones stand early.
STAGES = [
    Stage("configure", "lay out the optimised build", lambda: [configure(RELEASE, MPI)]),
    Stage("build", "compile with warnings as errors", lambda: [build(RELEASE)], ("configure",)),
    Stage(
        "sanitize-build",
        "compile with AddressSanitizer and UndefinedBehaviorSanitizer",
        lambda: [sanitized(SANITIZED, "address,undefined", FUZZ), build(SANITIZED)],
    ),
    Stage(
        "peers",
        "compare with vendors' tools, and load in mlx-lm and transformers",
        lambda: [pytest("peers", "not long", "tests/peers")],
        ("build",),
        program(RELEASE),
    ),
    Stage(
        "sanitize-e2e",
        "the end-to-end tests under sanitizers",
        lambda: [pytest("tools", "not long and not unsanitized", "tests/e2e", "--sample")],
        ("sanitize-build",),
        program(SANITIZED),
    ),
    Stage("e2e", "run the command", lambda: [pytest("tools", "not long", "tests/e2e")], ("build",), program(RELEASE)),
    Stage(
        "races",
        "every threaded path under ThreadSanitizer",
        lambda: [
            sanitized(RACES, "thread", "-DCMAKE_C_FLAGS=-O0"),  # its jobs are small, so compiling is the cost
            [*build(RACES), "bitmill_command"],
            pytest("tools", "long", "tests/e2e/test_threads.py"),
        ],
        variables=program(RACES),
    ),
    Stage("tidy", "clang-tidy", lambda: [[sys.executable, "-m", "checks.tidy", RELEASE]], ("configure",)),
    Stage(
        "fuzz",
        "a short, seeded run of each fuzz target",
        lambda: [pytest("tools", "not long", "tests/fuzz")],
        ("sanitize-build",),
        program(SANITIZED),
    ),
    Stage(
        "failures",
        "make a seeded share of allocations, writes and reads fail",
        lambda: [pytest("tools", "not long", "tests/failures")],
        ("build",),
        program(RELEASE),
    ),
    Stage("sanitize-unit", "the unit tests under sanitizers", lambda: [ctest(SANITIZED)], ("sanitize-build",)),
    Stage("unit", "the unit and kernel tests", lambda: [ctest(RELEASE)], ("build",)),
    Stage("neon", "the kernel test for arm64, under qemu", lambda: [["tests/kernels/run-neon"]]),
    Stage("cuda", "compile the CUDA back end, where the toolkit is installed", cuda),
    Stage("format", "clang-format", lambda: [["clang-format", "--dry-run", "--Werror", *sources(".c", ".h", ".cu")]]),
    Stage("layers", "no include points to a later folder", lambda: [[sys.executable, "-m", "checks.layers"]]),
    Stage("names", "no type name has two meanings", lambda: [[sys.executable, "-m", "checks.names"]]),
    Stage("vendors", "shared code names no format or family", lambda: [[sys.executable, "-m", "checks.vendors"]]),
    Stage("links", "the manual's links lead somewhere", lambda: [[sys.executable, "-m", "checks.links"]]),
    Stage("ruff", "Python's lint and layout", lambda: [["ruff", "check", "."], ["ruff", "format", "--diff", "."]]),
    Stage("families", "the manual's table of families is current", lambda: [[sys.executable, "-m", "checks.families"]]),
    Stage(
        "mypy",
        "the types of Python outside the tests",
        lambda: [["mypy", *(name for name in sources(".py") if not str(name).startswith("tests/"))]],
    ),
    Stage(
        "quick-e2e",
        "the end-to-end tests that cover most in the least time",
        lambda: [pytest("tools", "not long", *(f"tests/e2e/test_{name}.py" for name in QUICK))],
        ("build",),
        program(RELEASE),
    ),
    Stage(
        "long-peers",
        "larger models, every vendor's tool, vLLM and SGLang",
        lambda: [pytest("peers", "long", "tests/peers")],
        ("build",),
        program(RELEASE),
    ),
    Stage(
        "long-e2e",
        "the end-to-end tests on larger models",
        lambda: [pytest("tools", "long", "tests/e2e")],
        ("build",),
        program(RELEASE),
    ),
    Stage(
        "long-sanitize",
        "every row of the sampled tables, under sanitizers",
        lambda: [pytest("tools", "sampled and not long and not unsanitized", "tests/e2e")],
        ("sanitize-build",),
        program(SANITIZED),
    ),
    Stage(
        "long-failures",
        "make every allocation, write and read fail in turn, under sanitizers",
        lambda: [pytest("tools", "long", "tests/failures")],
        ("sanitize-build",),
        program(SANITIZED),
    ),
]

GROUPS = {
    "ci": [stage.name for stage in STAGES if not stage.name.startswith(("long-", "quick-"))],
    "quick": ["format", "layers", "names", "vendors", "links", "ruff", "unit", "quick-e2e"],
    "lint": ["format", "layers", "names", "vendors", "links", "families", "ruff", "mypy", "tidy"],
    "sanitize": ["sanitize-unit", "sanitize-e2e", "races", "fuzz"],
    "long": ["long-e2e", "long-peers", "long-sanitize", "long-failures"],
}
