"""With --adapter, every command does what it does with the merged model. tests/peers holds the merge to PEFT's."""

import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from support.command import BITMILL, bitmill, bitmill_json, execute, peak_memory, quantize, refusal, tight_cap
from support.folders import contents, contents_but_card, read_json
from support.forward import save_ids
from support.hub import NAME, serving
from support.models import EXPERT_WIDTH, EXPERTS, HIDDEN, make_model, save_hollow
from support.places import ROOT
from support.tensors import Array, Tensor, differences, read_folder, write_file
from support.text import byte_level_tokenizer, byte_tokenizer

MLX = ("--format", "mlx")
DENSE = ("--format", "dense")
RANK, SCALE = 4, 2
QUERY = "model.layers.0.self_attn.q_proj"


def factors(module: str, rows: int, columns: int, seed: int = 0, rank: int = RANK) -> dict[str, Array]:
    """Multiples of a power of two, so that B A is exact in any order."""
    random = np.random.default_rng(seed)
    shapes = {"A": (rank, columns), "B": (rows, rank)}
    return {f"{module}.lora_{side}.weight": random.integers(-4, 5, shape) / 64 for side, shape in shapes.items()}


def delta(tensors: dict[str, Array], module: str) -> Array:
    return SCALE * tensors[f"{module}.lora_B.weight"] @ tensors[f"{module}.lora_A.weight"]


def save_adapter(folder: Path, tensors: dict[str, Array], **config: Any) -> Path:
    folder.mkdir(exist_ok=True)
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK * SCALE} | config
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    named = {f"base_model.model.{name}": Tensor.of(values, "F32") for name, values in tensors.items()}
    return write_file(folder / "adapter_model.safetensors", named).parent


@pytest.fixture(scope="module")
def trio(tmp_path_factory: pytest.TempPathFactory) -> tuple[Path, Path, Path]:
    """A base, an adapter of all its projections and its head, and their merge."""
    folder = tmp_path_factory.mktemp("trio")
    model = make_model("mixtral")
    base = model.save(folder / "base", shards=3)
    tensors: dict[str, Array] = {}
    for seed, (name, tensor) in enumerate(list(model.tensors.items())):
        if len(tensor.shape) == 2 and "embed" not in name:
            module = name.removesuffix(".weight")
            tensors |= factors(module, tensor.shape[0], tensor.shape[1], seed)
            model.put(name, (tensor.values + delta(tensors, module)).astype(np.float32))
    return base, save_adapter(folder / "lora", tensors), model.save(folder / "merged")


@pytest.mark.parametrize(
    "options",
    [
        "--format mlx",
        "--format gptq --threads 7 --cpu scalar",
        "--format modelopt --scheme nvfp4",
        "--format mlx --rounding weighted --text ids.json --windows 2 --window 32",
    ],
)
def test_quantizing_gives_the_merged_models_bytes(trio: tuple[Path, Path, Path], tmp_path: Path, options: str) -> None:
    base, lora, merged = trio
    save_ids(tmp_path / "ids.json", 2, 32)
    bitmill("quantize", base, "--adapter", lora, "-o", "out", *options.split(), cwd=tmp_path)
    bitmill("quantize", merged, "-o", "expected", *options.split(), cwd=tmp_path)
    assert contents_but_card(tmp_path / "out") == contents_but_card(tmp_path / "expected")


def test_a_pruned_ladder_is_the_merged_models(trio: tuple[Path, Path, Path], tmp_path: Path) -> None:
    base, lora, merged = trio
    save_ids(tmp_path / "ids.json", 4, 32)
    options = (*MLX, "--sizes", 4, "--keep-experts", 3, "--rounding", "weighted")
    options += ("--text", tmp_path / "ids.json", "--windows", 2, "--window", 32)
    (ours,) = bitmill_json("ladder", base, "--adapter", lora, "-o", tmp_path / "out", *options)["models"]
    (theirs,) = bitmill_json("ladder", merged, "-o", tmp_path / "expected", *options)["models"]
    assert contents_but_card(tmp_path / "out/4bit") == contents_but_card(tmp_path / "expected/4bit")
    assert ours["kl"] == theirs["kl"] and ours["upload_command"].startswith("hf upload base-lora-3e-mlx-4bit ")


def test_a_gguf_file_has_the_merged_weights(trio: tuple[Path, Path, Path], tmp_path: Path) -> None:
    base, merged = (Path(shutil.copytree(trio[n], tmp_path / str(n) / "model")) for n in (0, 2))
    for model in (base, merged):
        (model / "tokenizer.json").write_text(json.dumps(byte_level_tokenizer()))
        (model / "generation_config.json").write_text('{"eos_token_id": 2}')
    bitmill("quantize", base, "--adapter", trio[1], "-o", tmp_path / "out.gguf", "--scheme", "q4_0")
    bitmill("quantize", merged, "-o", tmp_path / "expected.gguf", "--scheme", "q4_0")
    assert (tmp_path / "out.gguf").read_bytes() == (tmp_path / "expected.gguf").read_bytes()
    line = ("quantize", tmp_path / "out.gguf", "--adapter", trio[1], "-o", tmp_path / "again.gguf")
    assert "start from the release that it was trained on" in refusal(*line)


def test_the_other_commands_see_the_merged_model(trio: tuple[Path, Path, Path], tmp_path: Path) -> None:
    base, lora, merged = trio
    save_ids(tmp_path / "ids.json", 2, 32)
    text = ("--text", tmp_path / "ids.json", "--windows", 2, "--window", 32)
    scores = [
        bitmill_json("eval", *model, *text)["perplexity"] for model in [(base, "--adapter", lora), [merged], [base]]
    ]
    assert scores[0] == scores[1] != scores[2]
    assert bitmill_json("eval", merged, "--source", base, "--adapter", lora, *text)["kl"] == 0
    out = quantize(merged, tmp_path / "out", *MLX)
    errors = bitmill_json("check", out, "--source", base, "--adapter", lora)["relative_errors"]
    assert errors == bitmill_json("check", out, "--source", merged)["relative_errors"]
    assert "--source BASE" in refusal("check", out, "--adapter", lora, status=2)
    for name, model in {"ours": (base, "--adapter", lora), "theirs": (merged,)}.items():
        (tmp_path / name).mkdir()
        bitmill("calibrate", *model, *text, "-o", tmp_path / name / "model.safetensors")
    assert not differences(read_folder(tmp_path / "ours"), read_folder(tmp_path / "theirs"))


@pytest.mark.unsanitized
def test_python_has_it(trio: tuple[Path, Path, Path], tmp_path: Path) -> None:
    base, lora, merged = trio
    library = BITMILL.with_name("libbitmill.dylib" if sys.platform == "darwin" else "libbitmill.so")
    program = "import bitmill, sys; bitmill.quantize(*sys.argv[1:3], adapter=sys.argv[3], format='mlx')"
    environment = os.environ | {"BITMILL_LIBRARY": str(library), "PYTHONPATH": str(ROOT / "python")}
    execute(sys.executable, "-c", program, base, tmp_path / "out", lora, env=environment)
    assert contents_but_card(tmp_path / "out") == contents_but_card(quantize(merged, tmp_path / "expected", *MLX))


def test_experts_one_by_one_merge_into_a_fused_stack(tmp_path: Path) -> None:
    model, block = make_model("granitemoe"), "model.layers.1.block_sparse_moe"
    up = f"{block}.experts.{EXPERTS - 1}.up_proj"
    tensors = factors(up, EXPERT_WIDTH, HIDDEN)
    base, lora = model.save(tmp_path / "base"), save_adapter(tmp_path / "lora", tensors)
    stack = model.tensors[f"{block}.input_linear.weight"].values.copy()
    stack[-1, EXPERT_WIDTH:] += delta(tensors, up)
    model.put(f"{block}.input_linear.weight", stack)
    expected = quantize(model.save(tmp_path / "merged"), tmp_path / "expected", *MLX)
    assert contents_but_card(quantize(base, tmp_path / "out", "--adapter", lora, *MLX)) == contents_but_card(expected)


@pytest.mark.parametrize("kind", ["mlx", "gptq"])
def test_a_tied_head_that_was_trained_is_untied(tmp_path: Path, kind: str) -> None:
    model = make_model()
    model.config["tie_word_embeddings"] = True
    del model.tensors["lm_head.weight"]
    embedding = model.tensors["model.embed_tokens.weight"].values
    tensors = factors("lm_head", len(embedding), HIDDEN)
    base, lora = model.save(tmp_path / "base"), save_adapter(tmp_path / "lora", tensors)
    model.put("lm_head.weight", (embedding + delta(tensors, "lm_head")).astype(np.float32))
    model.config["tie_word_embeddings"] = False
    expected = quantize(model.save(tmp_path / "merged"), tmp_path / "expected", "--format", kind)
    out = quantize(base, tmp_path / "out", "--adapter", lora, "--format", kind)
    assert contents_but_card(out) == contents_but_card(expected)
    findings = bitmill_json("check", out, "--source", base, "--adapter", lora)["findings"]
    assert findings == bitmill_json("check", out, "--source", tmp_path / "merged")["findings"]


def test_either_may_come_from_a_hub(trio: tuple[Path, Path, Path], tmp_path: Path) -> None:
    base, lora, merged = trio
    expected = read_folder(quantize(merged, tmp_path / "expected", *MLX))
    for remote, words in {base: (NAME, "--adapter", lora), lora: (base, "--adapter", NAME)}.items():
        with serving(tmp_path / f"home-{remote.name}") as hub:
            hub.publish(remote)
            bitmill("quantize", *words, "-o", tmp_path / remote.name, *MLX, env=hub.environment())
        assert not differences(read_folder(tmp_path / remote.name), expected)
    assert "base_model_relation" not in (tmp_path / "base/README.md").read_text()
    assert f"**Adapter:** `{NAME}`" in (tmp_path / "lora/README.md").read_text()


def test_parts_share_one_adapter(trio: tuple[Path, Path, Path], tmp_path: Path) -> None:
    base, lora, merged = trio
    job = ("quantize", base, "-o", tmp_path / "out", *MLX, "--part")
    bitmill(*job, "1/2", "--adapter", lora)
    rescaled, retrained = (Path(shutil.copytree(lora, tmp_path / name)) for name in ("rescaled", "retrained"))
    (rescaled / "adapter_config.json").write_text(
        json.dumps(read_json(lora / "adapter_config.json") | {"lora_alpha": 1})
    )
    weights = bytearray((lora / "adapter_model.safetensors").read_bytes())
    weights[-4] ^= 1
    (retrained / "adapter_model.safetensors").write_bytes(weights)
    for other in [(), ("--adapter", rescaled), ("--adapter", retrained)]:
        assert "begun from another" in refusal(*job, "2/2", *other)
    bitmill(*job, "2/2", "--adapter", shutil.copytree(lora, tmp_path / "moved"))
    assert contents_but_card(tmp_path / "out") == contents_but_card(quantize(merged, tmp_path / "expected", *MLX))


def test_nothing_lands_on_it_and_no_path_is_published(trio: tuple[Path, Path, Path], tmp_path: Path) -> None:
    base, lora = trio[0], Path(shutil.copytree(trio[1], tmp_path / "my lora"))
    before = contents(lora)
    for named in (lora, lora / "adapter_model.safetensors"):
        job = (base, "--adapter", named, *MLX, "--force")
        assert "never written to" in refusal("quantize", *job, "-o", lora)
        assert "never written to" in refusal("plan", *job, "-o", lora / "adapter_config.json")
        assert "never written to" in refusal("plan", *job, "--report", lora / "adapter_model.safetensors")
    assert contents(lora) == before
    out = quantize(base, tmp_path / "out", "--adapter", lora, *MLX, "--report", tmp_path / "page.html")
    card, page = (out / "README.md").read_text(), (tmp_path / "page.html").read_text()
    assert "**Adapter:** `my lora`" in card
    assert "--adapter" in page
    assert str(tmp_path) not in card + page


def test_its_tokenizer_replaces_the_models(tmp_path: Path) -> None:
    base = make_model().save(tmp_path / "base")
    for name in ("tokenizer_config.json", "special_tokens_map.json", "generation_config.json"):
        (base / name).write_text("{}")
    (base / "chat_template.jinja").write_text("the base's")
    lora = save_adapter(tmp_path / "lora", factors(QUERY, HIDDEN, HIDDEN))
    (lora / "tokenizer.json").write_text(json.dumps(byte_tokenizer()))
    (lora / "tokenizer_config.json").write_text('{"chat_template": "trained"}')
    (lora / "trainer_state.json").write_text("{}")
    out = quantize(base, tmp_path / "out", "--adapter", lora, *MLX)
    side_files = {name for name in contents_but_card(out) if not name.startswith(("model", "config"))}
    assert side_files == {"tokenizer.json", "tokenizer_config.json", "generation_config.json"}
    assert read_json(out / "tokenizer_config.json") == {"chat_template": "trained"}
    bitmill("run", base, "--adapter", lora, "--prompt", "a", "--tokens", 1)
    (tmp_path / ".env").write_text("private")
    (lora / "merges.txt").symlink_to(tmp_path / ".env")
    assert "would lack merges.txt" in refusal("quantize", base, "--adapter", lora, "-o", tmp_path / "leak", *MLX)


def test_one_beside_the_model_is_merged_as_the_refusal_says(tmp_path: Path) -> None:
    tensors = factors(QUERY, HIDDEN, HIDDEN)
    folder = save_adapter(make_model().save(tmp_path / "both"), tensors)
    assert f"--adapter {folder}" in refusal("quantize", folder, "-o", tmp_path / "out", *DENSE)
    out = quantize(folder, tmp_path / "out", "--adapter", folder, *DENSE)
    expected = make_model().tensors[f"{QUERY}.weight"].values + delta(tensors, QUERY)
    assert read_folder(out)[f"{QUERY}.weight"] == Tensor.of(expected.astype(np.float32))
    assert not list(out.glob("adapter*"))


SOUND = factors(QUERY, HIDDEN, HIDDEN)
A, B = SOUND
FAULTS: dict[str, tuple[dict[str, Array], dict[str, Any], str]] = {
    "a module that the model lacks": (factors("model.layers.9.mlp.up_proj", 8, 8), {}, "layers.9.mlp.up_proj.lora_A"),
    "a new head": (SOUND | {"score.weight": np.ones((2, HIDDEN))}, {}, "score.weight"),
    "DoRA's magnitudes": (SOUND | {f"{QUERY}.lora_magnitude_vector": np.ones(HIDDEN)}, {}, "lora_magnitude_vector"),
    "half a pair": ({B: SOUND[B]}, {}, "lora_A.weight is missing"),
    "another model's": (factors(QUERY, HIDDEN, 32), {}, "do not fit"),
    "two ranks": (SOUND | {B: np.ones((HIDDEN, 3))}, {}, "not the factors of one matrix"),
    "another run's config": (SOUND, {"r": 8}, "its rank is 4"),
    "no scale": (SOUND, {"lora_alpha": None}, "lora_alpha"),
    "a NaN": (SOUND | {A: SOUND[A] * np.nan}, {}, "lora_A.weight holds a NaN"),
    "a bias with no place": (SOUND | {f"{QUERY}.lora_B.bias": np.ones(HIDDEN)}, {}, "bias"),
    "one module twice": (SOUND | factors(f"{QUERY}.base_layer", HIDDEN, HIDDEN), {}, "twice"),
    "two vocabularies": ({"lm_head.weight": np.ones((700, HIDDEN))}, {}, "two vocabularies"),
    "a later variant": (SOUND, {"use_newlora": True}, "use_newlora"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_what_is_not_merged_is_refused(trio: tuple[Path, Path, Path], tmp_path: Path, fault: str) -> None:
    tensors, config, said = FAULTS[fault]
    lora = save_adapter(tmp_path / "lora", tensors, **config)
    assert said in refusal("quantize", trio[0], "--adapter", lora, "-o", tmp_path / "out", *MLX, "--allow-unsound")
    assert not (tmp_path / "out/config.json").exists()


def test_other_files_are_refused(trio: tuple[Path, Path, Path], tmp_path: Path) -> None:
    base = trio[0]
    assert "holds no adapter_model.safetensors" in refusal("inspect", base, "--adapter", base)
    for name, said in {"adapters.safetensors": "mlx_lm.fuse", "adapter_model.bin": "pickle"}.items():
        (tmp_path / name).touch()
        assert said in refusal("inspect", base, "--adapter", tmp_path)


@pytest.mark.parametrize(
    "kind", ["gptq", "awq", "mlx", "modelopt --scheme nvfp4", "compressed-tensors --scheme fp8-block"]
)
def test_a_quantized_source_gives_what_its_floats_do(trio: tuple[Path, Path, Path], tmp_path: Path, kind: str) -> None:
    packed, lora = quantize(trio[0], tmp_path / "packed", "--format", *kind.split()), trio[1]
    bitmill("convert", packed, "-o", tmp_path / "floats", *DENSE)
    expected = quantize(tmp_path / "floats", tmp_path / "expected", "--adapter", lora, *MLX, "--set", "embedding=bf16")
    out = quantize(packed, tmp_path / "out", "--adapter", lora, *MLX, "--set", "embedding=bf16")
    assert not differences(read_folder(out), read_folder(expected))
    bitmill("check", out, "--source", packed, "--adapter", lora)
    again = bitmill_json("plan", packed, "--adapter", lora, "--recipe", packed)["manifest"]
    assert again == bitmill_json("plan", packed, "--recipe", packed)["manifest"]


def test_what_an_adapter_leaves_keeps_its_codes(tmp_path: Path) -> None:
    model = make_model("mixtral")
    model.config["tie_word_embeddings"] = True
    vocabulary = model.tensors.pop("lm_head.weight").shape[0]
    packed = quantize(model.save(tmp_path / "base"), tmp_path / "packed", *MLX)
    lora = save_adapter(tmp_path / "lora", SOUND | factors("lm_head", vocabulary, HIDDEN))
    before, after = read_folder(packed), read_folder(quantize(packed, tmp_path / "out", "--adapter", lora, *MLX))
    changed = {name.rpartition(".")[0] for name in after if name not in before or after[name] != before[name]}
    assert changed - {"model.embed_tokens"} == {QUERY, "lm_head"}
    save_ids(tmp_path / "ids.json", 2, 32)
    text = ("--text", tmp_path / "ids.json", "--windows", 2, "--window", 32)
    assert 0 < bitmill_json("eval", tmp_path / "out", "--source", packed, "--adapter", lora, *text)["kl"] < 0.1
    quantize(packed, tmp_path / "pruned", "--adapter", lora, *MLX, "--keep-experts", 3, "--rounding", "nearest", *text)


@pytest.mark.unsanitized
def test_an_adapter_larger_than_the_cap_is_streamed(tmp_path: Path) -> None:
    modules = [f"model.layers.{layer}.mlp.up_proj" for layer in range(48)]
    base = save_hollow(tmp_path / "base", {f"{module}.weight": (128, 2048) for module in modules}, model_type="new")
    tensors = {name: values for module in modules for name, values in factors(module, 128, 2048, rank=96).items()}
    lora = save_adapter(tmp_path / "lora", tensors, r=96, lora_alpha=96 * SCALE)
    job = ("convert", base, "--adapter", lora, *DENSE, "-o", tmp_path / "out", "--allow-unsound", "--threads", 4)
    assert peak_memory(BITMILL, *job, "--memory", tight_cap(32)) <= 32 << 20
    assert (lora / "adapter_model.safetensors").stat().st_size > 32 << 20
    merged = read_folder(tmp_path / "out")
    assert all(tensor == Tensor.of(delta(tensors, modules[0])) for tensor in merged.values())
