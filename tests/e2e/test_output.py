"""The folder that quantize writes: complete, as predicted, and the same however the work is done."""

import platform
from pathlib import Path

import numpy as np
import pytest

from support.command import bitmill, bitmill_json, quantize, tight_cap
from support.decoding import split_modules
from support.folders import INDEX, contents, read_json
from support.models import HIDDEN, LAYERS, make_model
from support.peaks import made_up_peaks
from support.tensors import Tensor, differences, read_file, read_folder

FORMATS = {
    "mlx": "config.json",
    "autoround": "quantization_config.json",
    "gptq": "quantize_config.json",
    "awq": "config.json",
    "compressed-tensors": "config.json",
    "modelopt": "hf_quant_config.json",
    "int4-map": "per_linear_quant.json",
    "aligned": "manifest.json",
    "dense": "config.json",
}


@pytest.mark.parametrize(("format_name", "manifest"), FORMATS.items())
def test_the_plan_predicts_the_output(tmp_path: Path, format_name: str, manifest: str) -> None:
    source, output = make_model("granitemoe").save(tmp_path / "source"), tmp_path / "out"
    options = ["--format", format_name, "--shard-size", "500kB"]
    plan = bitmill_json("plan", source, *options)
    result = bitmill_json("quantize", source, "-o", output, *options)
    if format_name == "aligned":
        data = sum(entry["bytes"] for entry in read_json(output / manifest)["tensors"].values())
    else:
        data = sum(tensor.raw.nbytes for tensor in read_folder(output).values())
    files = sum(path.stat().st_size for path in output.iterdir() if path.suffix in (".safetensors", ".bin"))
    assert plan["format"] == result["format"] == format_name
    assert plan["bytes"] == result["bytes"] == data
    assert plan["file_bytes"] == result["file_bytes"] == files
    assert plan["manifest"] == read_json(output / manifest)
    assert result["seconds"] > 0 and result["peak_memory"] > 0
    assert not any(bytes(tmp_path) in path.read_bytes() for path in output.iterdir())


@pytest.mark.parametrize("format_name", ["mlx", "gptq", "modelopt"])
def test_shards_keep_to_their_size_and_match_the_index(tmp_path: Path, format_name: str) -> None:
    source = make_model("qwen3_moe").save(tmp_path / "source", shards=2)
    output = quantize(source, tmp_path / "a", "--format", format_name, "--shard-size", "250kB")
    shards = {path.name: read_file(path) for path in sorted(output.glob("*.safetensors"))}
    assert len(shards) > 4
    assert list(shards) == [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    sizes = {file: sum(tensor.raw.nbytes for tensor in tensors.values()) for file, tensors in shards.items()}
    assert all(0 < sizes[file] <= 250_000 or len(tensors) == 1 for file, tensors in shards.items())
    index = read_json(output / INDEX)
    assert index["weight_map"] == {name: file for file, tensors in shards.items() for name in tensors}
    assert index["metadata"]["total_size"] == sum(sizes.values())

    whole = quantize(source, tmp_path / "b", "--format", format_name)
    assert [path.name for path in whole.glob("*.safetensors")] == ["model.safetensors"]
    assert not differences(read_folder(output), read_folder(whole))


def test_side_files_arrive_byte_for_byte_and_other_weights_stay_behind(tmp_path: Path) -> None:
    model = make_model()
    model.config["auto_map"] = {"AutoModel": "modeling_own.Model", "AutoConfig": "code.settings.Config"}
    source = model.save(tmp_path / "source", shards=2)
    carried = {
        "tokenizer.json": b'\xef\xbb\xbf{ "model_max_length": 1000000000000000019884624838656 }\r\n',
        "tokenizer.model": np.random.default_rng(0).bytes(3_000_000),
        "generation_config.json": b'{"eos_token_id":[1,2]}',
        "chat_template.jinja": b"{{ messages }}",
        "LICENSE": b"terms\n",
        "LICENSE of é.txt": b"",
        "modeling_own.py": b"class Model: ...\n",
        "code/settings.py": b"class Config: ...\n",
    }
    left = ["pytorch_model.bin", "pytorch_model.bin.index.json", "model.gguf", "onnx/model.onnx", ".git/HEAD"]
    for name, data in (carried | dict.fromkeys(left, b"{}")).items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_bytes(data)
    output = quantize(source, tmp_path / "out", "--format", "mlx")
    assert {name: (output / name).read_bytes() for name in carried} == carried
    assert contents(output).keys() - {"README.md"} == {*carried, "config.json", "model.safetensors", INDEX}


@pytest.mark.parametrize("format_name", ["mlx", "autoround", "compressed-tensors", "modelopt"])
def test_the_rest_of_the_config_is_unchanged(tmp_path: Path, format_name: str) -> None:
    model = make_model()
    model.config["own"] = {"large": 2**63 - 1, "small": 1e-07, "whole": 2.0, "text": "a/b \u00e9\n", "none": None}
    stored = model.config | {"_name_or_path": "/home/someone/model"}
    model.config, expected = stored, model.config
    config = read_json(
        quantize(model.save(tmp_path / "source"), tmp_path / "out", "--format", format_name) / "config.json"
    )
    assert {key: config[key] for key in expected} == expected
    assert isinstance(config["own"]["whole"], float)
    assert "/home/someone" not in str(config)


@pytest.mark.parametrize("format_name", ["autoround", "awq", "compressed-tensors", "modelopt"])
def test_whatever_is_not_the_language_models_survives(tmp_path: Path, format_name: str) -> None:
    model = make_model("qwen3_moe").free_form()
    extras = {
        "model.visual.blocks.0.mlp.gate_proj.weight": Tensor.of(model.draw(HIDDEN, HIDDEN)),
        "model.visual.patch_embed.proj.weight": Tensor.of(model.draw(16, 3, 2, 4, 4)),
        "mtp.layers.0.self_attn.q_proj.weight": Tensor.of(model.draw(HIDDEN, HIDDEN)),
        f"model.layers.{LAYERS}.self_attn.o_proj.weight": Tensor.of(model.draw(HIDDEN, HIDDEN)),
        "model.layers.0.mlp.gate.e_score_correction_bias": Tensor.of([0.1, 0.2, 0.3, 1e-30], "F32"),
        "model.layers.0.self_attn.q_proj.bias": Tensor.of(model.draw(HIDDEN)),
        "model.table": Tensor.of(np.arange(HIDDEN * 8).reshape(8, HIDDEN), "I64"),
        "model.temperature": Tensor.of(0.07, "F32"),
        "model.nothing": Tensor.of(np.zeros((0, 4))),
    }
    model.config["num_nextn_predict_layers"] = 1
    model.tensors |= extras
    output = read_folder(quantize(model.save(tmp_path / "source", shards=2), tmp_path / "out", "--format", format_name))
    assert not differences({name: output[name] for name in extras if name in output}, extras)


def test_every_source_tensor_is_accounted_for(tmp_path: Path) -> None:
    model = make_model("qwen3_moe")
    model.put("model.layers.0.self_attn.rotary_emb.inv_freq", model.draw(32), "F32")
    source = model.save(tmp_path / "source")
    result = bitmill_json("quantize", source, "-o", tmp_path / "out", "--format", "mlx")
    norms = sum("norm" in name for name in model.tensors)
    expected = {"quantized": len(model.tensors) - norms - 1, "copied": norms, "transformed": 0, "dropped": 1}
    assert result["source_tensors"] == expected


@pytest.mark.parametrize("format_name", ["mlx", "autoround", "compressed-tensors"])
def test_four_bits_means_four(tmp_path: Path, format_name: str) -> None:
    source = make_model("granitemoe").save(tmp_path / "source")
    plan = bitmill_json("plan", source, "--format", format_name, "--bits", "4", "--group-size", "64")
    chosen = "affine4-g64" if format_name == "mlx" else "int4-g64"
    expected = dict.fromkeys(["attention", "expert"], chosen)
    expected |= dict.fromkeys(["embedding", "head"], chosen if format_name == "mlx" else "keep")
    expected["router"] = "affine8-g64" if format_name == "mlx" else "keep"
    assert {(module["role"], module["scheme"]) for module in plan["modules"]} == set(expected.items())
    assert all(module["reason"] for module in plan["modules"])
    modules, _ = split_modules(read_folder(quantize(source, tmp_path / "out", "--format", format_name)))
    assert ("lm_head" in modules) == (format_name == "mlx")


VECTOR_LEVELS = ["neon"] if platform.machine() in ("arm64", "aarch64") else ["avx2", "avx512"]
JOBS = [
    "--format mlx --bits 3",
    "--format mlx --scheme mxfp4",
    "--format autoround --runtime vllm",
    "--format autoround --bits 3 --runtime vllm",
    "--format awq",
    "--format compressed-tensors --scheme fp8-block --set expert=uint4-g32",
    "--format modelopt --set attention=fp8",
    "--format int4-map",
    "--format aligned",
]


@pytest.fixture(scope="module")
def many_tiles(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Transposed experts, and matrices that take several tiles and end in a partial one."""
    model = make_model("llama4")
    block = "language_model.model.layers.0.feed_forward.shared_expert"
    for part, shape in {"gate": (8576, HIDDEN), "up": (8576, HIDDEN), "down": (HIDDEN, 8576)}.items():
        model.linear(f"{block}.{part}_proj", *shape)
    return model.save(tmp_path_factory.mktemp("source"), shards=2)


def options_of(job: str, source: Path) -> list[object]:
    return [*job.split(), *(made_up_peaks(source) if job.endswith("=fp8") else [])]


@pytest.mark.sampled
@pytest.mark.parametrize("level", VECTOR_LEVELS)
@pytest.mark.parametrize("job", JOBS)
def test_bytes_do_not_depend_on_the_cpu(tmp_path: Path, many_tiles: Path, job: str, level: str) -> None:
    run = bitmill(
        "quantize", many_tiles, "-o", tmp_path / "a", *options_of(job, many_tiles), "--cpu", level, status=None
    )
    if run.returncode and level in run.stderr and "CPU" in run.stderr:
        pytest.skip(f"this CPU lacks {level}")
    assert contents(tmp_path / "a") == contents(
        quantize(many_tiles, tmp_path / "b", *options_of(job, many_tiles), "--cpu", "scalar")
    )


@pytest.mark.parametrize("job", JOBS)
def test_bytes_do_not_depend_on_threads_or_memory(tmp_path: Path, many_tiles: Path, job: str) -> None:
    alone = quantize(many_tiles, tmp_path / "a", *options_of(job, many_tiles), "--threads", "1", "--memory", "4GiB")
    crowded = quantize(
        many_tiles, tmp_path / "b", *options_of(job, many_tiles), "--threads", "7", "--memory", tight_cap(32)
    )
    assert contents(alone) == contents(crowded)
