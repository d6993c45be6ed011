"""Each way of installing runs the main job outside the checkout."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from support.command import BITMILL, execute, quantize
from support.folders import contents
from support.forward import lively_model
from support.places import ROOT
from support.ranks import HAS_MPI, LAUNCHER
from support.tuning import text_options

pytestmark = pytest.mark.unsanitized
BUILD = BITMILL.parent


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return lively_model().save(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def expected(model: Path, tmp_path_factory: pytest.TempPathFactory) -> dict[str, str]:
    return contents(quantize(model, tmp_path_factory.mktemp("expected") / "out", "--format", "mlx"))


@pytest.fixture(scope="module")
def tuning(tmp_path_factory):
    """Tuned rounding needs what plain rounding does not: the libraries that are loaded at run time."""
    return ["--format", "mlx", *text_options(tmp_path_factory.mktemp("text"), windows=2, spare=1)]


@pytest.fixture(scope="module")
def tuned(model, tuning, expected, tmp_path_factory):
    files = contents(quantize(model, tmp_path_factory.mktemp("tuned") / "out", *tuning))
    assert files["model.safetensors"] != expected["model.safetensors"]
    return files


@pytest.fixture(scope="module")
def prefix(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """An installation that has since been moved."""
    folder = tmp_path_factory.mktemp("installed")
    execute("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture
def check_command(model, expected, tuning, tuned, tmp_path):
    def check(command, with_mpi=HAS_MPI):
        execute(command, "quantize", model, "--format", "mlx", "-o", "plain", cwd=tmp_path)
        execute(command, "quantize", model, *tuning, "-o", "tuned", cwd=tmp_path)
        assert contents(tmp_path / "plain") == expected
        assert contents(tmp_path / "tuned") == tuned
        if with_mpi:  # with nothing of the build on the loader's path
            rank = [command, "quantize", model, *tuning, "-o", tmp_path / "shared", "--threads", 1]
            execute(*LAUNCHER.split(), "-n", 2, *rank, "--part", "auto")
            assert contents(tmp_path / "shared") == tuned

    return check


def test_cmake_install(prefix, check_command):
    check_command(prefix / "bin/bitmill")
    assert (prefix / "share/man/man1/bitmill.1").exists()
    assert (prefix / "share/bash-completion/completions/bitmill.bash").exists()


def test_no_library_is_sought_in_the_working_folder(prefix: Path) -> None:
    if sys.platform != "linux":
        pytest.skip("reads the run paths of ELF files")
    for file in (BITMILL, *BUILD.glob("*.so"), prefix / "bin/bitmill", *prefix.glob("lib*/*.so")):
        for run_path in re.findall(r"path: \[(.*)\]", execute("readelf", "-d", file).stdout):
            assert all(folder.startswith(("/", "$ORIGIN")) for folder in run_path.split(":")), file


def test_the_shared_library_offers_the_header_and_nothing_else(prefix: Path) -> None:
    if sys.platform != "linux":
        pytest.skip("reads the symbols of an ELF file")
    listing = execute("nm", "-D", "--defined-only", "-j", next(prefix.glob("lib*/libbitmill.so.0"))).stdout
    lines = (prefix / "include/bitmill.h").read_text().splitlines()
    declared = {line.split("(")[0].split()[-1].lstrip("*") for line in lines if line.startswith("BITMILL_API")}
    assert set(listing.split()) == declared


def test_the_example_builds_with_pkg_config(
    prefix: Path, model: Path, expected: dict[str, str], tmp_path: Path
) -> None:
    folder = next(prefix.glob("lib*/pkgconfig"))
    environment = os.environ | {"PKG_CONFIG_LIBDIR": str(folder), "PKG_CONFIG_PATH": ""}  # no other .pc file is there
    flags = execute("pkg-config", "--cflags", "--libs", "bitmill", env=environment).stdout.split()
    execute("cc", ROOT / "examples/quantize.c", *flags, f"-Wl,-rpath,{folder.parent}", "-o", tmp_path / "example")
    execute(tmp_path / "example", model, tmp_path / "out")
    assert contents(tmp_path / "out") == expected


def test_the_example_builds_with_cmake(prefix: Path, model: Path, expected: dict[str, str], tmp_path: Path) -> None:
    libraries = next(prefix.glob("lib*"))
    (tmp_path / libraries.name).symlink_to(libraries)  # as /lib leads to /usr/lib
    execute("cmake", "-S", prefix / "share/doc/bitmill/examples", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={tmp_path}")
    execute("cmake", "--build", tmp_path, "--target", "quantize", "quantize_static")
    for program in ("quantize", "quantize_static"):
        execute(tmp_path / program, model, tmp_path / f"by-{program}")
        assert contents(tmp_path / f"by-{program}") == expected


def test_the_deb(check_command, tmp_path):
    if not (shutil.which("dpkg-shlibdeps") and shutil.which("file")):
        pytest.skip("making a .deb needs the packages dpkg-dev and file")
    execute("cpack", "--config", BUILD / "CPackConfig.cmake", "-B", tmp_path, cwd=tmp_path)
    (package,) = tmp_path.glob("bitmill_*.deb")
    needs = execute("dpkg-deb", "--field", package, "Depends").stdout
    assert all(name in needs for name in ("libjson-c", "libcurl4", "libopenblas0"))
    execute("dpkg-deb", "--extract", package, tmp_path / "root")
    assert (tmp_path / "root/usr/share/zsh/vendor-completions/_bitmill").exists()
    check_command(tmp_path / "root/usr/bin/bitmill")


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip(source, model, expected, tuning, tuned, check_command, tmp_path):
    """The git URL gives the last commit, and the wheel the working tree, with MPI if the build under test has it."""
    execute(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv/bin"
    if source == "wheel":
        execute(programs / "pip", "wheel", ROOT, "-w", tmp_path, "-C", f"cmake.define.BITMILL_MPI={HAS_MPI}")
    wanted = next(tmp_path.glob("bitmill-*-py3-none-*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    execute(programs / "pip", "install", wanted)
    check_command(programs / "bitmill", HAS_MPI and source == "wheel")
    script = "import bitmill, json, sys; bitmill.quantize(sys.argv[1], sys.argv[2], **json.loads(sys.argv[3]))"
    keywords = {name.lstrip("-"): str(value) for name, value in zip(tuning[::2], tuning[1::2], strict=True)}
    for name, options, files in ("plain-by-module", {"format": "mlx"}, expected), ("tuned-by-module", keywords, tuned):
        execute(programs / "python", "-I", "-c", script, model, name, json.dumps(options), cwd=tmp_path)
        assert contents(tmp_path / name) == files
    assert list(tmp_path.glob("venv/lib/*/site-packages/bitmill/py.typed"))
