"""A GGUF file as a recipe, and as the source of another model. tests/peers loads the results."""

import shutil
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pytest

from support.command import bitmill, bitmill_json, quantize, refusal
from support.decoding import decode_folder
from support.folders import read_json
from support.forward import save_ids
from support.gguf_files import LIST, STRING, TYPES, U32, Entry, Gguf, source, string
from support.hub import NAME, Hub, serving


def write(model: object, file: Path, *options: object, command: str = "quantize") -> Path:
    assert bitmill_json(command, model, "-o", file, *options)["file_bytes"] == file.stat().st_size
    return file


@pytest.fixture(scope="module")
def model(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return source(tmp_path_factory.mktemp("gguf") / "model", "qwen3_moe")


@pytest.fixture(scope="module")
def floats(model: Path) -> Path:
    return write(model, model.with_name("model-BF16.gguf"), "--scheme", "bf16")


@pytest.fixture(scope="module")
def mixed(model: Path) -> Path:
    rules = ["--set", "*.1.self_attn.k_proj=f16", "--set", "*.0.mlp.experts.up_proj=iq4_xs", "--set", "head=q4_1"]
    return write(model, model.with_name("model-Q3_K_S.gguf"), "--scheme", "Q3_K_S", *rules)


def values(model: Path, folder: Path) -> dict[str, np.ndarray]:
    bitmill("convert", model, "--format", "dense", "--dtype", "f32", "-o", folder)
    return decode_folder(folder)


def assert_same(a: dict[str, np.ndarray], b: dict[str, np.ndarray]) -> None:
    assert a.keys() == b.keys()
    assert [name for name in a if not np.array_equal(a[name], b[name])] == []


# ---- As a recipe ----


def test_a_recipe_gives_the_same_file_and_so_does_its_saved_plan(model: Path, mixed: Path, tmp_path: Path) -> None:
    bitmill("plan", model, "--recipe", mixed, "-o", tmp_path / "plan.json")
    for recipe in (mixed, tmp_path / "plan.json"):
        assert write(model, tmp_path / "m.gguf", "--recipe", recipe, "--force").read_bytes() == mixed.read_bytes()
    copy = shutil.copy(mixed, tmp_path / "theirs.gguf")
    assert "is an input" in refusal("quantize", model, "--recipe", copy, "-o", copy, "--force")


def test_options_apply_on_top_of_a_recipe(model: Path, mixed: Path) -> None:
    def schemes(*options: str) -> dict[str, str]:
        modules = bitmill_json("plan", model, "--recipe", mixed, *options)["modules"]
        return {module["name"].removeprefix("model.layers."): module["scheme"] for module in modules}

    found = schemes("--scheme", "q5_k", "--set", "*.o_proj=q8_0")
    assert [found[f"1.self_attn.{x}_proj"] for x in "qko"] == ["q5_k", "f16", "q8_0"]
    found = schemes("--format", "mlx")
    assert [found[n] for n in ("1.self_attn.q_proj", "1.self_attn.k_proj", "lm_head")] == [
        "affine3-g32",
        "bf16",
        "affine4-g32",
    ]


def test_a_recipe_of_another_depth_tie_or_kind(model: Path, mixed: Path, tmp_path: Path) -> None:
    file = Gguf.read(mixed)
    file.tensors = {n.replace("blk.1.", "blk.7."): t for n, t in file.tensors.items() if n != "output.weight"}
    run = bitmill("quantize", model, "--recipe", file.write(tmp_path / "other.gguf"), "-o", tmp_path / "m.gguf")
    assert "not in the recipe, and so given Q3_K_S" in run.stderr and "match nothing in this model" in run.stderr
    assert Gguf.read(tmp_path / "m.gguf").types()["output.weight"] == file.types()["token_embd.weight"]
    file.tensors = {name.replace("blk.", "v.blk."): tensor for name, tensor in file.tensors.items()}
    assert "none of the matrices" in refusal("plan", model, "--recipe", file.write(tmp_path / "other.gguf"))


def test_a_codebook_type_is_refused_with_what_would_work(model: Path, mixed: Path, tmp_path: Path) -> None:
    file = Gguf.read(mixed)
    file.tensors["blk.0.attn_q.weight"] = Entry((256, 256), TYPES["iq2_xxs"], bytes(256 * 66))
    theirs = file.write(tmp_path / "theirs.gguf")
    said = refusal("plan", model, "--recipe", theirs)
    assert "blk.0.attn_q.weight is IQ2_XXS" in said and f"--target-size {theirs.stat().st_size} " in said
    bitmill("plan", model, "--recipe", theirs, "--set", "*.0.self_attn.q_proj=q2_k")
    assert (
        write(model, tmp_path / "m.gguf", "--recipe", theirs, "--scheme", "Q3_K_S").read_bytes() == mixed.read_bytes()
    )
    assert "IQ2_XXS" in refusal("quantize", theirs, "-o", tmp_path / "again.gguf")


# ---- To another GGUF file ----


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "granitemoe"])
@pytest.mark.parametrize("known", [True, False])
def test_floats_give_what_the_checkpoint_does_under_the_same_header(family: str, known: bool, tmp_path: Path) -> None:
    model = source(tmp_path / "model", family)
    expected = Gguf.read(write(model, tmp_path / "direct.gguf", "--scheme", "Q4_0"))
    file = Gguf.read(write(model, tmp_path / "floats.gguf", "--scheme", "bf16"))
    file.keys |= {
        "general.wide": (10, struct.pack("<Q", 2**63 + 1)),
        "general.small": (1, b"\xff"),
        "general.bytes": (STRING, struct.pack("<Q", 3) + b"\xff\0a"),
        "general.tags": (LIST, struct.pack("<IQ", STRING, 1) + string("tag")),
        "quantize.imatrix.file": (STRING, string("theirs.dat")),
    }
    (file if known else file.rename_architecture("alpaca")).write(tmp_path / "floats.gguf")
    made = Gguf.read(write(tmp_path / "floats.gguf", tmp_path / "made.gguf", "--scheme", "Q4_0"))
    assert made.tensors == expected.tensors
    del file.keys["quantize.imatrix.file"]
    assert made.keys == file.keys | {"general.file_type": (U32, struct.pack("<I", 2))}
    assert not bitmill_json("check", tmp_path / "made.gguf", "--source", tmp_path / "floats.gguf")["errors"]


@pytest.mark.parametrize("known", [True, False])
def test_tensors_of_unknown_use_stay_as_they_are(known: bool, floats: Path, tmp_path: Path) -> None:
    file = Gguf.read(floats).rename_architecture("qwen3moe" if known else "alpaca")
    halves = np.linspace(-1, 1, 256 * 64, dtype=np.float16).tobytes()
    strangers = {
        "blk.0.mystery.weight": Entry((256, 64), TYPES["f16"], halves),
        "blk.0.conv.weight": Entry((4, 64, 64), TYPES["f16"], halves),
        "blk.0.table.weight": Entry((8, 1024), TYPES["i32"], halves),
        "blk.0.ffn_down_exps.scale": Entry((4,), TYPES["f32"], struct.pack("<4f16x", 1, 2, 3, 4)),
    }
    file.tensors |= strangers
    theirs = file.write(tmp_path / "theirs.gguf")
    for options in ("--scheme Q4_0", "--scheme bf16", "--target-size 1800kB"):
        made = Gguf.read(write(theirs, tmp_path / "m.gguf", "--force", *options.split()))
        assert made.tensors.keys() == file.tensors.keys()
        assert {name: made.tensors[name] for name in strangers} == strangers
    made = Gguf.read(write(theirs, tmp_path / "m.gguf", "--force", "--set", "*.mystery=q8_0"))
    assert made.types()["blk.0.mystery.weight"] == TYPES["q8_0"]
    refusal("quantize", theirs, "--format", "mlx", "-o", tmp_path / "out")
    assert "leaves out" in refusal("quantize", theirs, "--drop", "*.mystery", "-o", tmp_path / "less.gguf")


def test_an_unknown_architecture_takes_an_imatrix_and_a_recipe(
    model: Path, floats: Path, mixed: Path, tmp_path: Path
) -> None:
    imatrix, text = tmp_path / "imatrix.gguf", tmp_path / "ids.jsonl"
    save_ids(text, 1, 32)
    bitmill("calibrate", floats, "--text", text, "--window", 32, "--windows", 1, "-o", imatrix)
    theirs = Gguf.read(floats).rename_architecture("alpaca").write(tmp_path / "theirs.gguf")
    made = [write(m, tmp_path / f"{m.stem}-q.gguf", "--stats", imatrix, "--recipe", mixed) for m in (model, theirs)]
    assert Gguf.read(made[0]).tensors == Gguf.read(made[1]).tensors != Gguf.read(mixed).tensors
    assert "alpaca" in refusal("quantize", theirs, "--text", text, "-o", tmp_path / "tuned.gguf")


def test_a_file_is_known_under_any_name(model: Path, mixed: Path, tmp_path: Path) -> None:
    blob = shutil.copy(mixed, tmp_path / "sha256-0123abcd")
    assert bitmill_json("inspect", blob)["format"] == "gguf"
    assert bitmill_json("plan", model, "--recipe", blob)["file_bytes"] == mixed.stat().st_size
    assert Gguf.read(write(blob, tmp_path / "m.gguf", command="convert")) == Gguf.read(mixed)


def test_convert_splits_and_joins_and_the_source_is_never_replaced(mixed: Path, tmp_path: Path) -> None:
    result = bitmill_json("convert", mixed, "--format", "gguf", "--shard-size", "300kB", "-o", tmp_path / "out")
    assert result["exact"] and Path(result["file"]).name.startswith("model-Q3_K_S-00001-of-")
    joined = write(result["file"], tmp_path / "joined.gguf", command="convert")
    assert Gguf.read(joined) == Gguf.read(mixed)
    assert "never written to" in refusal("quantize", joined, "-o", joined, "--force")
    second = next((tmp_path / "out").glob("*-00002-of-*"))
    assert "never written to" in refusal("convert", result["file"], "-o", second, "--force")


# ---- Between formats ----


def test_floats_come_back_as_the_checkpoint(model: Path, floats: Path, tmp_path: Path) -> None:
    assert bitmill_json("convert", floats, "--format", "dense", "-o", tmp_path / "out")["exact"]
    assert_same(decode_folder(tmp_path / "out"), decode_folder(model))
    config = read_json(tmp_path / "out/config.json")
    assert (config["architectures"], config["torch_dtype"]) == (["Qwen3MoeForCausalLM"], "bfloat16")
    assert not bitmill_json("check", tmp_path / "out", "--source", floats)["errors"]
    made = [quantize(m, tmp_path / f"mlx-{m.stem}", "--format", "mlx") for m in (model, floats)]
    assert (made[0] / "model.safetensors").read_bytes() == (made[1] / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("scheme", "format"),
    [("q4_0", "gptq"), ("q8_0", "gptq"), ("q4_1", "mlx"), ("q5_0", "mlx"), ("mxfp4", "mlx"), ("nvfp4", "modelopt")],
)
def test_codes_that_fit_go_out_exactly(scheme: str, format: str, model: Path, tmp_path: Path) -> None:
    plain = ["--set", "embedding=bf16", "--set", "head=bf16", "--set", f"attention={scheme}"]
    file = write(model, tmp_path / "m.gguf", "--scheme", scheme, *plain)
    assert bitmill_json("convert", file, "--format", format, "-o", tmp_path / "out")["exact"]
    assert_same(values(tmp_path / "out", tmp_path / "a"), values(file, tmp_path / "b"))


def test_codes_that_do_not_fit_need_leave(model: Path, tmp_path: Path) -> None:
    file = write(model, tmp_path / "m.gguf")
    assert "--allow-loss" in refusal("convert", file, "--format", "mlx", "-o", tmp_path / "out")
    for format in ("mlx", "awq"):
        bitmill("convert", file, "--format", format, "-o", tmp_path / format, "--allow-loss")
        assert not bitmill_json("check", tmp_path / format, "--source", file)["errors"]


@pytest.mark.parametrize(
    ("options", "fidelity"),
    [
        ("gptq --scheme int4-g128", "exact"),
        ("compressed-tensors --scheme int3-g64", "exact"),
        ("compressed-tensors --scheme mxfp4", "exact"),
        ("modelopt --scheme nvfp4", "exact"),
        ("mlx --dtype f16 --set router=f16", "exact"),
        ("awq", "rounded"),
        ("compressed-tensors --scheme nvfp4", "rounded"),
    ],
)
def test_codes_that_fit_come_in(options: str, fidelity: str, model: Path, tmp_path: Path) -> None:
    packed = quantize(model, tmp_path / "packed", "--format", *options.split())
    assert bitmill_json("convert", packed, "-o", tmp_path / "m.gguf")["fidelity"] == fidelity
    assert (tmp_path / "m.gguf").stat().st_size < 1.5 * (packed / "model.safetensors").stat().st_size
    before, after = values(packed, tmp_path / "a"), values(tmp_path / "m.gguf", tmp_path / "b")
    if fidelity == "exact":
        assert_same(before, after)
    assert all(np.abs(before[name] - after[name]).max() <= np.abs(before[name]).max() / 500 for name in before)


def test_nvfp4_is_widened_where_llama_cpp_would_pass_over_its_tensor_scale(tmp_path: Path) -> None:
    packed = quantize(source(tmp_path / "model", "granitemoe"), tmp_path / "packed", "--format", "modelopt")
    assert "--allow-loss" in refusal("convert", packed, "-o", tmp_path / "m.gguf")
    file = write(packed, tmp_path / "m.gguf", "--allow-loss", command="convert")
    assert max(bitmill_json("check", file, "--source", packed)["relative_errors"].values()) < 0.025


# ---- On a hub ----


@pytest.fixture
def hub(floats: Path, mixed: Path, tmp_path: Path) -> Iterator[Hub]:
    folder = tmp_path / "repository"
    bitmill("convert", floats, "--format", "gguf", "--shard-size", "3MB", "-o", folder / "BF16")
    for name in ("model-Q3_K_S.gguf", "model-UD-Q2_K_XL.gguf", "mmproj-BF16.gguf"):
        shutil.copy(mixed, folder / name)
    (folder / "LICENSE").write_text("terms")
    (folder / "config.json").write_text("{}")
    with serving(tmp_path / "home") as server:
        server.publish(folder)
        yield server


def test_one_file_of_many_is_named_by_its_type_or_its_name(hub: Hub, model: Path, mixed: Path, tmp_path: Path) -> None:
    env = hub.environment()
    for name in (":q3_k_s", ":Q2_K_XL", "@main:model-Q3_K_S.gguf", "/model-Q3_K_S.gguf"):
        hub.sent = 0
        assert bitmill_json("plan", model, "--recipe", NAME + name, env=env)["file_bytes"] == mixed.stat().st_size
        assert hub.sent < 100_000
    for name in ("", ":Q2_K", ":../x.gguf"):
        said = refusal("inspect", NAME + name, env=env)
        assert "model-Q3_K_S.gguf" in said and "BF16/model-BF16-00001" in said and "mmproj" not in said
    hub.requests.clear()
    assert "no such folder" in refusal("inspect", "repository/BF16/absent.gguf", env=env, cwd=tmp_path)
    assert not hub.requests


def test_splits_in_a_subfolder_are_streamed_once(hub: Hub, floats: Path, tmp_path: Path) -> None:
    result = bitmill_json(
        "quantize",
        f"{NAME}:BF16",
        "--format",
        "gguf",
        "--scheme",
        "q4_0",
        "-o",
        tmp_path / "out",
        env=hub.environment(),
    )
    assert Gguf.read(Path(result["file"])) == Gguf.read(write(floats, tmp_path / "m.gguf", "--scheme", "q4_0"))
    assert Path(result["file"]).name == "model-Q4_0.gguf" and (tmp_path / "out/LICENSE").exists()
    assert hub.sent < 1.1 * floats.stat().st_size and not hub.home.exists()


def test_a_checkpoint_is_streamed_into_a_file(hub: Hub, model: Path, floats: Path, tmp_path: Path) -> None:
    hub.publish(model)
    bitmill("quantize", NAME, "-o", tmp_path / "m.gguf", "--scheme", "bf16", env=hub.environment())
    assert (tmp_path / "m.gguf").read_bytes() == floats.read_bytes()
    assert hub.sent < 1.1 * floats.stat().st_size and not hub.home.exists()


def test_a_forward_pass_downloads_only_its_file_and_then_works_offline(hub: Hub, floats: Path, tmp_path: Path) -> None:
    line = ("run", f"{NAME}:BF16", "--prompt", "abc", "--tokens", 2)
    assert bitmill(*line, env=hub.environment()).stdout == bitmill(*line, env=hub.environment(HF_HUB_OFFLINE=1)).stdout
    assert hub.sent < 1.1 * floats.stat().st_size
    bitmill(
        "convert", f"{NAME}:BF16", "--format", "dense", "-o", tmp_path / "out", env=hub.environment(HF_HUB_OFFLINE=1)
    )
    assert "not in the Hugging Face cache" in refusal(
        "inspect", f"{NAME}:Q3_K_S", env=hub.environment(HF_HUB_OFFLINE=1)
    )
