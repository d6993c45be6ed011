"""Every format and scheme is written, decoded independently, and read back; so is every quantized source."""

from pathlib import Path

import numpy as np
import pytest

from support.command import bitmill, bitmill_json, quantize, refusal
from support.decoding import decode_folder, stack_experts
from support.editing import edit_json, edit_tensors, release_in_fp8, settings_files, to_mxfp4
from support.folders import read_json
from support.models import EXPERTS, HIDDEN, PARTS, make_model
from support.tensors import Tensor, differences, read_folder, relative_error

DOWN = "model.layers.1.mlp.down_proj"  # [256, 512]
CT = "compressed-tensors"
Q = "model.layers.0.self_attn.q_proj"

# The relative error of plain rounding on the test models' weights, and the tensors of a [256, 512] matrix.
STORED = {
    ("mlx", "affine2-g32"): (0.38, "weight U32[256, 32]; scales BF16[256, 16]; biases BF16[256, 16]"),
    ("mlx", "affine5-g128:f32"): (0.06, "weight U32[256, 80]; scales F32[256, 4]; biases F32[256, 4]"),
    ("mlx", "mxfp4"): (0.13, "weight U32[256, 64]; scales U8[256, 16]"),
    ("mlx", "nvfp4"): (0.1, "weight U32[256, 64]; scales U8[256, 32]"),
    ("mlx", "mxfp8"): (0.027, "weight U32[256, 128]; scales U8[256, 16]"),
    ("autoround", "int3-g32"): (0.2, "qweight I32[48, 256]; qzeros I32[16, 24]; scales F16[16, 256]"),
    ("autoround", "uint4-g64"): (0.11, "qweight I32[512, 32]; qzeros I32[8, 32]; scales F16[8, 256]"),
    ("autoround", "uint8-channel"): (0.01, "qweight I32[128, 256]; qzeros I32[1, 64]; scales F16[1, 256]"),
    ("gptq", "int2-g32"): (0.42, "qweight I32[32, 256]; qzeros I32[16, 16]; scales F16[16, 256]; g_idx I32[512]"),
    ("gptq", "uint4-g128"): (0.125, "qweight I32[64, 256]; qzeros I32[4, 32]; scales F16[4, 256]; g_idx I32[512]"),
    ("awq", "uint4-g128"): (0.125, "qweight I32[512, 32]; qzeros I32[4, 32]; scales F16[4, 256]"),
    ("awq", "int4-g32"): (0.1, "qweight I32[512, 32]; qzeros I32[16, 32]; scales F16[16, 256]"),
    (CT, "int4-g128"): (0.15, "weight_packed I32[256, 64]; weight_scale BF16[256, 4]; weight_shape I64[2]"),
    (CT, "int7-channel"): (0.025, "weight_packed I32[256, 112]; weight_scale BF16[256, 1]; weight_shape I64[2]"),
    (CT, "uint3-g64:f32"): (
        0.23,
        "weight_packed I32[256, 48]; weight_scale F32[256, 8]; weight_shape I64[2]; weight_zero_point I32[24, 8]",
    ),
    (CT, "int8-channel:dynamic"): (0.012, "weight I8[256, 512]; weight_scale BF16[256, 1]"),
    (CT, "fp8"): (0.027, "weight F8_E4M3[256, 512]; weight_scale BF16[1]; input_scale BF16[1]"),
    (CT, "fp8:a16"): (0.027, "weight F8_E4M3[256, 512]; weight_scale BF16[1]"),
    (CT, "fp8-channel"): (0.027, "weight F8_E4M3[256, 512]; weight_scale BF16[256, 1]"),
    (CT, "fp8-block"): (0.027, "weight F8_E4M3[256, 512]; weight_scale BF16[2, 4]"),
    (CT, "nvfp4"): (0.095, "weight_packed U8[256, 256]; weight_scale F8_E4M3[256, 32]; weight_global_scale F32[1]"),
    (CT, "nvfp4-a4"): (
        0.095,
        "weight_packed U8[256, 256]; weight_scale F8_E4M3[256, 32]; weight_global_scale F32[1]; "
        "input_global_scale F32[1]",
    ),
    (CT, "mxfp4"): (0.12, "weight_packed U8[256, 256]; weight_scale U8[256, 16]"),
    (CT, "mxfp8:dynamic"): (0.027, "weight F8_E4M3[256, 512]; weight_scale U8[256, 16]"),
    ("modelopt", "nvfp4"): (0.095, "weight U8[256, 256]; weight_scale F8_E4M3[256, 32]; weight_scale_2 F32[]"),
    ("modelopt", "nvfp4-a4"): (
        0.095,
        "weight U8[256, 256]; weight_scale F8_E4M3[256, 32]; weight_scale_2 F32[]; input_scale F32[]",
    ),
    ("modelopt", "fp8"): (0.027, "weight F8_E4M3[256, 512]; weight_scale F32[]; input_scale F32[]"),
    ("modelopt", "fp8-channel"): (0.027, "weight F8_E4M3[256, 512]; weight_scale F32[256]"),
    ("modelopt", "fp8-block"): (0.027, "weight F8_E4M3[256, 512]; weight_scale F32[2, 1, 4, 1]"),
    ("modelopt", "mxfp8"): (0.027, "weight F8_E4M3[256, 512]; weight_scale U8[256, 16]"),
    ("int4-map", "uint4-g32"): (0.09, "weight U8[256, 256]; scale F16[256, 16]; zero_point U8[256, 16]"),
    ("int4-map", "uint4-g32:decoded"): (0.09, "weight BF16[256, 512]"),
    ("dense", "nvfp4:decoded"): (0.095, "weight BF16[256, 512]"),
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return make_model().save(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize(("format_name", "scheme"), STORED)
def test_written_decoded_and_read_back(tmp_path: Path, llama: Path, format_name: str, scheme: str) -> None:
    error, layout = STORED[format_name, scheme]
    few = ["--windows", 2, "--window", 32] if scheme in ("fp8", "nvfp4-a4") else []  # to calibrate static scales
    out = quantize(llama, tmp_path / "out", "--format", format_name, "--scheme", scheme, *few)
    tensors, decoded = read_folder(out), decode_folder(out)
    parts = {f"{name.removeprefix(DOWN + '.')} {tensor}" for name, tensor in tensors.items() if name.startswith(DOWN)}
    assert parts == set(layout.split("; "))
    source = make_model().tensors[f"{DOWN}.weight"].values
    assert relative_error(decoded[f"{DOWN}.weight"], source) == pytest.approx(error, rel=0.15)

    back = decode_folder(quantize(out, tmp_path / "back", "--format", "dense", "--scheme", "f32"))
    assert back.keys() == decoded.keys()
    for name, values in decoded.items():
        np.testing.assert_allclose(back[name], values, rtol=1e-6, atol=1e-8, err_msg=name)
    assert "quantization_config" not in read_json(tmp_path / "back/config.json")
    assert bitmill_json("check", out, "--source", llama)["errors"] == 0

    # As a recipe its folder gives the same again, and as a source it passes through.
    if format_name != "dense":
        assert not differences(read_folder(quantize(llama, tmp_path / "again", "--recipe", out, *few)), tensors)
    if "decoded" not in scheme:
        through = quantize(out, tmp_path / "through", "--format", format_name, "--scheme", scheme)
        assert not differences(read_folder(through), tensors)


def test_the_aligned_container_holds_what_mlx_does(tmp_path: Path) -> None:
    source = make_model("qwen3_moe").save(tmp_path / "source")
    out = quantize(source, tmp_path / "out", "--format", "aligned")
    expected = read_folder(quantize(source, tmp_path / "mlx", "--format", "mlx", "--set", "router=keep"))
    manifest, data = read_json(out / "manifest.json"), (out / "weights.bin").read_bytes()
    assert list(manifest) == ["schemaVersion", "modelFamily", "alignment", "file", "quantizedLinears", "tensors"]
    assert list(manifest["quantizedLinears"]) == sorted(manifest["quantizedLinears"])
    assert len(manifest["tensors"]) == len(expected)
    for name, place in manifest["tensors"].items():
        assert place["offset"] % 16384 == 0
        assert (
            data[place["offset"] :][: place["bytes"]] == expected[name.replace("experts", "switch_mlp")].raw.tobytes()
        )
    back = quantize(out, tmp_path / "back", "--format", "mlx", "--set", "router=keep")
    assert not differences(read_folder(back), expected)


@pytest.mark.parametrize(
    ("block", "suffix", "scale_type"),
    [
        ((128, 128), "weight_scale_inv", "F32"),
        ((96, 96), "weight_scale_inv", "F32"),  # partial blocks at both edges
        ((128, 128), "scale", "F8_E8M0"),
        ((32, 32), "scale", "U8"),
        ((1, 9999), "weight_scale", "F32"),
        ((9999, 9999), "weight_scale", "F32"),
    ],
)
def test_fp8_sources(tmp_path: Path, block: tuple[int, int], suffix: str, scale_type: str) -> None:
    model = make_model()
    values = release_in_fp8(model, block, suffix, scale_type)
    source = model.save(tmp_path / "source", shards=3)
    assert bitmill_json("inspect", source)["format"] == "fp8"
    dense = decode_folder(quantize(source, tmp_path / "dense", "--format", "dense", "--scheme", "f32"))
    assert dense.keys() == make_model().tensors.keys()
    for name, expected in values.items():
        np.testing.assert_array_equal(dense[name], expected, err_msg=name)
    assert bitmill_json("check", source)["errors"] == 0


@pytest.mark.parametrize("scale_type", ["F32", "F8_E8M0"])
@pytest.mark.parametrize("format_name", [CT, "modelopt", "int4-map", "gptq", "mlx"])
def test_kept_fp8_is_declared_or_widened(tmp_path: Path, format_name: str, scale_type: str) -> None:
    model = make_model()
    values = release_in_fp8(model, suffix="scale", scale_type=scale_type)
    source = model.save(tmp_path / "source")
    out = quantize(source, tmp_path / "out", "--format", format_name, "--set", "attention=keep")
    kept = read_folder(out)[f"{Q}.weight"]
    if format_name in ("gptq", "mlx"):
        assert kept == Tensor.of(values[f"{Q}.weight"])
    else:
        assert kept == model.tensors[f"{Q}.weight"]
        np.testing.assert_array_equal(decode_folder(out)[f"{Q}.weight"], values[f"{Q}.weight"])
    if format_name == "int4-map":
        assert read_folder(out)[f"{Q}.scale"] == model.tensors[f"{Q}.scale"]
        assert read_json(out / "config.json")["quantization_config"]["quant_method"] == "fp8"
    assert bitmill_json("check", out, "--source", source)["errors"] == 0


def test_kept_fp8_that_the_runtime_refuses_is_widened(tmp_path: Path) -> None:
    model, name = make_model("qwen3_moe"), "model.layers.0.mlp.experts.0.up_proj.weight"
    values = release_in_fp8(model)
    how = ("--format", "modelopt", "--set", "expert=keep")
    source = model.save(tmp_path / "source")
    assert read_folder(quantize(source, tmp_path / "any", *how))[name] == Tensor.of(values[name])
    assert read_folder(quantize(source, tmp_path / "vllm", *how, "--runtime", "vllm"))[name] == Tensor.of(values[name])


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_mxfp4_sources_keep_their_values(tmp_path: Path, family: str) -> None:
    model, expected = make_model(family), {}
    for (layer, part), stack in model.experts.items():
        data, exponents, expected[layer, part] = to_mxfp4(stack)
        for expert in range(EXPERTS if family == "qwen3_moe" else 0):  # as DeepSeek-V4 stores them
            module = f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj"
            model.put(f"{module}.weight", data[expert].reshape(len(data[expert]), -1).view(np.int8), "I8")
            model.put(f"{module}.scale", exponents[expert], "F8_E8M0")
    for name in [name for name in model.tensors if name.endswith("_proj")]:
        data, exponents, _ = to_mxfp4(np.ascontiguousarray(model.tensors.pop(name).values.swapaxes(1, 2)))
        model.put(f"{name}_blocks", data, "U8")
        model.put(f"{name}_scales", exponents, "U8")
    model.config["quantization_config"] = {"quant_method": "mxfp4"}
    source = model.save(tmp_path / "source")
    for name, scheme in (("mlx", "mxfp4"), (CT, "mxfp4"), (CT, "nvfp4"), ("modelopt", "nvfp4")):
        how = ["--format", name, "--scheme", scheme, *["--allow-unsound"] * (family == "gpt_oss" and name != "mlx")]
        found = stack_experts(decode_folder(quantize(source, tmp_path / f"{name}-{scheme}", *how)))
        for part in PARTS:
            np.testing.assert_array_equal(found[1, part], expected[1, part])


def test_columns_in_activation_order_are_decoded_by_their_index(tmp_path: Path, llama: Path) -> None:
    source = quantize(llama, tmp_path / "source", "--format", "gptq")
    with edit_tensors(source) as tensors:
        np.random.default_rng(0).shuffle(tensors[f"{DOWN}.g_idx"].raw)
    for settings in settings_files(source):
        settings["desc_act"] = True
    dense = decode_folder(quantize(source, tmp_path / "dense", "--format", "dense", "--scheme", "f32"))
    np.testing.assert_array_equal(dense[f"{DOWN}.weight"], decode_folder(source)[f"{DOWN}.weight"])


def test_mlx_widths_without_an_override_are_found_from_the_models_sizes(tmp_path: Path, llama: Path) -> None:
    source = quantize(llama, tmp_path / "source", "--format", "mlx", "--set", f"{DOWN}=affine8-g64")
    expected = decode_folder(source)[f"{DOWN}.weight"]
    for settings in settings_files(source):
        del settings[DOWN]
    dense = decode_folder(quantize(source, tmp_path / "dense", "--format", "dense", "--scheme", "f32"))
    np.testing.assert_allclose(dense[f"{DOWN}.weight"], expected, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    ("options", "part", "change", "cause"),
    [
        ("modelopt --scheme fp8-channel", "weight_scale", None, "scales that go with them are missing"),
        ("modelopt", "weight_scale_2", None, 'no "weight_scale_2"'),
        ("modelopt", "weight", None, "no codes stand beside it"),
        ("modelopt", "weight", Tensor.of(np.zeros((HIDDEN, HIDDEN))), "no codes stand beside it"),
        ("modelopt", "weight_scale", Tensor.of(np.zeros((256, 15)), "F8_E4M3"), "needs [256, 16]"),
        ("modelopt", "pre_quant_scale", Tensor.of(np.ones(HIDDEN)), '"pre_quant_scale"'),
        ("modelopt --scheme fp8", "weight", Tensor.of(np.zeros((256, 256)), "F8_E5M2"), "F8_E5M2"),
        ("gptq", "qzeros", None, 'no "qzeros"'),
        ("gptq", "scales", Tensor.of(np.zeros((0, 256)), "F16"), "empty"),
        ("awq", "scales", Tensor.of(np.zeros((2, 256)), "I16"), "of type I16"),
        ("mlx", "biases", None, 'no "biases"'),
        ("compressed-tensors --scheme uint4-g64", "weight_zero_point", None, "declared asymmetric"),
        (CT, "weight_shape", None, "weight_shape"),
        ("int4-map", "zero_point", None, 'no "zero_point"'),
    ],
)
def test_a_module_that_cannot_be_decoded_is_refused(
    tmp_path: Path, llama: Path, options: str, part: str, change: Tensor | None, cause: str
) -> None:
    source = quantize(llama, tmp_path / "source", "--format", *options.split())
    with edit_tensors(source) as tensors:
        tensors.pop(f"{Q}.{part}", None)
        tensors |= {f"{Q}.{part}": change} if change else {}
    message = refusal("quantize", source, "-o", tmp_path / "out", "--format", "dense")
    assert all(word in message for word in ("model.safetensors", Q, cause)), message


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("awq --set mlp=uint4-g64", "one group size"),
        ("awq --set head=uint4-g128", "outside the decoder"),
        ("autoround --set mlp=uint4-g128", "symmetric"),
        ("autoround --scheme uint4-g128 --set mlp=int8-g128", "packed as AWQ"),
        ("gptq --set embedding=int4-g128", "only linear layers"),
        ("gptq --scheme int4-g128:f32", "F16"),
        ("modelopt --scheme mxfp4", "nvfp4"),
        ("compressed-tensors --scheme affine4-g64", "int or uint"),
        ("aligned --scheme mxfp4", "affine"),
        ("int4-map --bits 8", "uint4"),
    ],
)
def test_what_a_format_cannot_declare_is_refused(llama: Path, options: str, cause: str) -> None:
    result = bitmill("plan", llama, "--format", *options.split(), status=None)
    assert result.returncode in (1, 2) and cause in result.stderr, result.stderr


def test_modelopt_writes_both_forms_of_a_mixed_config(tmp_path: Path) -> None:
    source = make_model("qwen3_moe").save(tmp_path / "source")
    options = ["--set", "attention=fp8", "--set", "*.1.self_attn.*=keep", "--kv-cache", "fp8"]
    out = quantize(source, tmp_path / "out", "--format", "modelopt", *options, "--windows", 2, "--window", 32)
    body, form = (
        read_json(out / "hf_quant_config.json")["quantization"],
        read_json(out / "config.json")["quantization_config"],
    )
    fp8 = {f"model.layers.0.self_attn.{leaf}_proj": {"quant_algo": "FP8"} for leaf in ("q", "qkv", "k", "v", "o")}
    nvfp4 = {f"model.layers.{layer}.mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16} for layer in (0, 1)}
    assert body["quantized_layers"] == form["quantized_layers"] == fp8 | nvfp4
    assert body["exclude_modules"] == form["ignore"]
    assert set(form["ignore"]) == {
        "model.embed_tokens",
        "model.layers.0.mlp.gate",
        "model.layers.1.self_attn*",
        "model.layers.1.mlp.gate",
        "lm_head",
    }
    assert (body["quant_algo"], body["kv_cache_quant_algo"]) == ("MIXED_PRECISION", "FP8")
    assert form["kv_cache_scheme"] == {"dynamic": False, "num_bits": 8, "type": "float"}
    assert [("input_activations" in group, group["targets"]) for group in form["config_groups"].values()] == [
        (True, list(fp8)),
        (False, list(nvfp4)),
    ]


@pytest.mark.parametrize("format_name", ["modelopt", "compressed-tensors"])
def test_a_tied_head_is_excluded_and_a_quantized_one_is_named(tmp_path: Path, llama: Path, format_name: str) -> None:
    model = make_model()
    del model.tensors["lm_head.weight"]
    model.config["tie_word_embeddings"] = True
    tied = quantize(model.save(tmp_path / "source"), tmp_path / "tied", "--format", format_name)
    assert "lm_head" in read_json(tied / "config.json")["quantization_config"]["ignore"]
    out = quantize(llama, tmp_path / "out", "--format", format_name, "--scheme", "nvfp4", "--set", "head=nvfp4")
    assert bitmill_json("check", out, "--runtime", "vllm")["errors"] == 0


def test_a_source_with_a_feature_that_changes_its_meaning_is_refused(tmp_path: Path, llama: Path) -> None:
    source = quantize(llama, tmp_path / "source", "--format", "compressed-tensors")
    with edit_json(source / "config.json") as config:
        config["quantization_config"]["transform_config"] = {"config_groups": {"R1": {"type": "hadamard"}}}
    assert "transform_config" in refusal("quantize", source, "-o", tmp_path / "out", "--format", "dense")
