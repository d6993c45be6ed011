"""Manifests of every kind as recipes: resolved as their loaders do, and written back as they came."""

import json
import math
import re
from pathlib import Path
from typing import Any

import pytest

from support.command import bitmill, bitmill_json, quantize, refusal
from support.folders import read_json
from support.models import EXPERTS, make_model
from support.peaks import made_up_peaks
from support.tensors import read_folder

L0, L1 = "model.layers.0", "model.layers.1"
# One module of each sort, in the order of the schemes that the recipes below expect.
PROBES = (
    f"{L0}.self_attn.k_proj", f"{L0}.self_attn.o_proj", f"{L1}.self_attn.k_proj", f"{L0}.mlp.experts.3.up_proj",
    f"{L1}.mlp.experts.3.down_proj", f"{L1}.mlp.gate", "lm_head", "model.embed_tokens",
)  # fmt: skip


def arguments(bits: int, strategy: str, kind: str = "int", **more: Any) -> dict[str, Any]:
    return {"num_bits": bits, "type": kind, "strategy": strategy, "symmetric": True} | more


FLOAT, NVFP4 = {"bits": 16, "data_type": "fp"}, {"quant_algo": "NVFP4", "group_size": 16}
ASYM = {"kind": "asym", "group_size": 64, "method": "int4_group64_asym_own"}
RECIPES: dict[str, tuple[dict[str, Any], str]] = {
    "autoround": (
        {
            "bits": 4, "data_type": "int", "group_size": 128, "sym": True, "iters": 0, "autoround_version": "0.9",
            "quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "label": "mine",
            "extra_config": {
                f"{L1}.mlp.gate": FLOAT, f"{L0}.mlp.gate": FLOAT, f"{L0}.mlp.experts": {"bits": 2, "group_size": 32},
                r".*\.1\.self_attn.*": {"bits": 8}, "o_proj": FLOAT,
            },
        },
        "int4-g128 bf16 int8-g128 int2-g32 int4-g128 bf16 bf16 bf16",
    ),
    "gptq": (
        {
            "bits": 4, "group_size": 64, "desc_act": False, "sym": True, "quant_method": "gptq", "lm_head": True,
            "dynamic": {r"-:.*mlp\.gate$": {}, r"-:.*\.0\..*o_proj": {}, r"+:.*\.1\..*qkv_proj": {"bits": 8}},
        },
        "int4-g64 bf16 int8-g64 int4-g64 int4-g64 bf16 int4-g64 bf16",
    ),
    "awq": (
        {
            "quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm",
            "modules_to_not_convert": ["mlp.gate", "1.self_attn", f"{L0}.mlp.experts"],
        },
        "uint4-g64 uint4-g64 bf16 bf16 uint4-g64 bf16 bf16 bf16",
    ),
    "compressed-tensors": (
        {
            "quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed",
            "config_groups": {
                "wide": {"targets": ["re:.*self_attn"], "weights": arguments(8, "channel")},
                "named": {
                    "targets": [f"{L0}.self_attn.o_proj", "Embedding"], "weights": arguments(8, "group", group_size=32),
                },
                "rest": {"targets": ["Linear"], "weights": arguments(4, "group", group_size=128, symmetric=False)},
            },
            "ignore": ["lm_head", "re:.*gate$", "re:self_attn"],  # an expression is anchored at its start
        },
        "int8-channel int8-g32 int8-channel uint4-g128 uint4-g128 bf16 bf16 int8-g32",
    ),
    "modelopt": (
        {
            "producer": {"name": "modelopt", "version": "0.40", "marker": "mine"},
            "quantization": {
                "quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8", "exclude_modules": [f"{L1}.self_attn*"],
                "quantized_layers": {
                    f"{L1}.mlp.experts": NVFP4, f"{L0}.self_attn.qkv_proj": {"quant_algo": "FP8"},
                    f"{L0}.mlp.experts.0.gate_proj": NVFP4 | {"quant_algo": "W4A16_NVFP4"},  # it speaks for all
                    f"{L1}.self_attn.k_proj": NVFP4,  # the exclusion wins
                },
            },
        },
        "fp8 bf16 bf16 nvfp4 nvfp4-a4 bf16 bf16 bf16",
    ),
    "mlx": (
        {
            "group_size": 32, "bits": 3, "mode": "affine", "lm_head": False, f"{L1}.mlp.gate": {"bits": 8},
            f"{L0}.mlp.switch_mlp.up_proj": {"mode": "mxfp4"}, f"{L1}.self_attn.k_proj": True,
        },
        "affine3-g32 affine3-g32 affine3-g32 mxfp4 affine3-g32 affine8-g64 bf16 affine3-g32",
    ),
    "int4-map": (
        {
            f"{L1}.mlp.gate": {"kind": "bf16", "method": "int4_group64_asym_own", "note": "read directly"},
            **{f"{L1}.mlp.experts.{expert}.down_proj": ASYM for expert in reversed(range(EXPERTS))},
            f"{L0}.self_attn.k_proj": ASYM,
        },
        "uint4-g64 bf16 bf16 bf16 uint4-g64 uint4-g64:decoded bf16 bf16",
    ),
}  # fmt: skip
WRITERS_OWN = {"autoround_version", "meta", "provider", "version", "name"}


@pytest.fixture(scope="module")
def moe(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return make_model("qwen3_moe").save(tmp_path_factory.mktemp("moe"))


def saved(folder: Path, recipe: Any) -> Path:
    path = folder / "recipe.json"
    path.write_text(json.dumps(recipe, indent=2))
    return path


def schemes(plan: dict[str, Any]) -> str:
    by_name = {module["name"]: module["scheme"].replace("keep", "bf16") for module in plan["modules"]}
    return " ".join(by_name[name] for name in PROBES)


def settings_text(manifest: dict[str, Any]) -> str:
    """In order, and without the fields that name the writer."""

    def strip(value: Any) -> Any:
        return {k: strip(v) for k, v in value.items() if k not in WRITERS_OWN} if isinstance(value, dict) else value

    return json.dumps(strip(manifest.get("quantization_config", manifest)), indent=1)


@pytest.mark.parametrize("kind", RECIPES)
def test_a_recipe_resolves_as_its_loader_does_and_comes_back(tmp_path: Path, moe: Path, kind: str) -> None:
    recipe, expected = RECIPES[kind]
    path = saved(tmp_path, recipe)
    assert bitmill_json("inspect", path)["format"] == kind
    plan = bitmill_json("plan", moe, "--recipe", path, "-o", tmp_path / "plan.json")
    assert (plan["format"], schemes(plan)) == (kind, expected)
    assert settings_text(plan["manifest"]) == settings_text(recipe)
    assert kind in ("mlx", "int4-map") or "bitmill" in json.dumps(plan["manifest"])
    assert bitmill_json("plan", moe, "--recipe", tmp_path / "plan.json")["manifest"] == plan["manifest"]


@pytest.mark.parametrize("kind", RECIPES)
def test_a_changed_recipe_is_amended_to_be_true(tmp_path: Path, moe: Path, kind: str) -> None:
    recipe = saved(tmp_path, RECIPES[kind][0])
    scheme = {"modelopt": "nvfp4", "mlx": "affine6-g64", "awq": "uint4-g64", "int4-map": "uint4-g32"}.get(
        kind, "int8-g64"
    )
    changes = [
        "--set",
        f"{L0}.self_attn.[qkv]_proj=keep",
        "--set",
        f"*.o_proj={scheme}",
        "--set",
        f"{L1}.mlp.experts.*=keep",
    ]
    out = quantize(moe, tmp_path / "out", "--recipe", recipe, *changes)
    found = schemes(bitmill_json("plan", moe, "--recipe", out)).split()
    assert (found[0], found[1], found[4]) == ("bf16", scheme, "bf16")
    assert bitmill_json("check", out)["errors"] == 0


@pytest.mark.parametrize(
    ("kind", "format_name", "expected"),
    [
        ("autoround", "mlx", "affine4-g128 bf16 affine8-g128 affine2-g32 affine4-g128 bf16 bf16 bf16"),
        ("autoround", "modelopt", "nvfp4 bf16 fp8 nvfp4 nvfp4 bf16 bf16 bf16"),
        ("autoround", "awq", "int4-g128 bf16 bf16 int4-g128 int4-g128 bf16 bf16 bf16"),
        ("mlx", "gptq", "int3-g32 int3-g32 int3-g32 int4-g32 int3-g32 bf16 bf16 bf16"),
        ("modelopt", "compressed-tensors", "fp8 bf16 bf16 nvfp4 nvfp4-a4 bf16 bf16 bf16"),
    ],
)
def test_another_format_takes_the_widths_over(
    tmp_path: Path, moe: Path, kind: str, format_name: str, expected: str
) -> None:
    plan = bitmill_json("plan", moe, "--recipe", saved(tmp_path, RECIPES[kind][0]), "--format", format_name)
    assert schemes(plan) == expected
    assert format_name == "compressed-tensors" or any("becomes" in note for note in plan["notes"])


@pytest.mark.sampled
@pytest.mark.parametrize("kind", [kind for kind in RECIPES if kind != "int4-map"])
@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "llama4", "gpt_oss"])
def test_any_recipe_gives_a_sound_checkpoint_of_any_layout(tmp_path: Path, family: str, kind: str) -> None:
    source = make_model(family).save(tmp_path / "source")
    peaks = made_up_peaks(source) if kind == "modelopt" else []
    options = ("--recipe", saved(tmp_path, RECIPES[kind][0]), *peaks)
    if (family, kind) == ("llama4", "modelopt"):  # it lists its modules, and this family names them all otherwise
        assert "nothing is quantized" in refusal("quantize", source, "-o", tmp_path / "out", *options)
        return
    if family == "gpt_oss" and kind in ("autoround", "gptq", "awq", "compressed-tensors", "modelopt"):
        assert "--format mxfp4" in refusal(
            "quantize", source, "-o", tmp_path / "out", *options, "--set", "embedding=keep"
        )
        return
    if kind == "compressed-tensors" and family in ("granitemoe", "mixtral", "llama4"):
        assert "--set embedding=bf16" in refusal("quantize", source, "-o", tmp_path / "out", *options)
        options = (*options, "--set", "embedding=bf16")
    if family == "llama4" and kind in ("autoround", "gptq"):  # the recipe names q and k, which vLLM would misread
        options = (*options, "--runtime", "vllm", "--set", "attention=bf16")
    out = quantize(source, tmp_path / "out", *options)
    assert [
        finding for finding in bitmill_json("check", out, status=None)["findings"] if finding["severity"] == "error"
    ] == []


def test_optiqs_table_gives_unlisted_modules_the_widest_width(tmp_path: Path, moe: Path) -> None:
    table = {f"{L1}.mlp.switch_mlp.down_proj": {"bits": 2, "group_size": 64}, "lm_head": {"bits": 6, "group_size": 64}}
    recipe = {
        "method": "optiq_mixed_precision",
        "base_model": "/home/someone/model",
        "target_bpw": 3.0,
        "per_layer": table,
    }
    plan = bitmill_json("plan", moe, "--recipe", saved(tmp_path, recipe))
    assert schemes(plan).split()[3:] == ["affine6-g64", "affine2-g64", "affine6-g64", "affine6-g64", "affine6-g64"]
    assert list(plan["manifest"]["per_layer"])[:2] == list(table)
    assert plan["manifest"]["method"] == recipe["method"] and "/home" not in json.dumps(plan["manifest"])


def test_an_aligned_manifest_casts_drops_and_aligns(tmp_path: Path, moe: Path) -> None:
    options = ["--format", "aligned", "--scheme", "affine4-g64:f32", "--set", "router=f32", "--drop", "head"]
    recipe = bitmill_json("plan", moe, *options)["manifest"] | {"modelFamily": "mine", "alignment": 4096}
    plan = bitmill_json("plan", moe, "--recipe", saved(tmp_path, recipe))
    manifest = plan["manifest"]
    assert (manifest["modelFamily"], manifest["alignment"]) == ("mine", 4096)
    assert [(name, t["dtype"]) for name, t in manifest["tensors"].items()] == [
        (name, t["dtype"]) for name, t in recipe["tensors"].items()
    ]
    assert any("lm_head" in warning for warning in plan["warnings"])


def optiq_metadata() -> dict[str, Any]:
    """As its static allocator writes it: every linear module, from the last to the first, under mlx-lm's names."""
    experts = [f"mlp.switch_mlp.{part}_proj" for part in ("down", "up", "gate")]
    inner = [*experts, "mlp.gate", *(f"self_attn.{part}_proj" for part in "ovkq")]
    names = ["lm_head", *(f"{layer}.{name}" for layer in (L1, L0) for name in inner)]
    table = {name: {"bits": 2 if f"{L1}.mlp.switch" in name else 4, "group_size": 64} for name in names}
    labels = {"method": "static_mixed_precision", "reference": "structural_rules", "target_bpw": 2.5}
    return labels | {"n_high_bits": 14, "n_low_bits": 3, "threshold": 0.0, "per_layer": table}


def aligned_manifest(model: Path) -> dict[str, Any]:
    """Laid out here: 4-bit stacks of experts with F32 scales, then the rest but the head in BF16, each by name."""
    shapes = {name: list(tensor.shape) for name, tensor in sorted(read_folder(model).items())}
    linears, stored = {}, []
    for name in [name for name in shapes if ".experts.0." in name]:
        stack, (rows, columns) = name.replace("experts.0.", "experts.").removesuffix(".weight"), shapes[name]
        linears[stack] = {"bits": 4, "groupSize": 64}
        stored.append((f"{stack}.weight", "uint32", [EXPERTS, rows, columns // 8]))
        stored += [(f"{stack}.{part}", "float32", [EXPERTS, rows, columns // 64]) for part in ("scales", "biases")]
    stored += [(name, "bfloat16", shapes[name]) for name in shapes if not re.search("experts|lm_head", name)]
    tensors, offset, alignment = {}, 0, 4096
    for name, dtype, shape in stored:
        size = math.prod(shape) * (2 if dtype == "bfloat16" else 4)
        tensors[name] = {"offset": offset, "bytes": size, "shape": shape, "dtype": dtype}
        offset += math.ceil(size / alignment) * alignment
    head = {"schemaVersion": 1, "modelFamily": "mine", "alignment": alignment, "file": "weights.bin"}
    return head | {"quantizedLinears": linears, "tensors": tensors}


@pytest.mark.parametrize(
    ("kind", "file"),
    [
        ("autoround", "quantization_config.json"),
        ("modelopt", "hf_quant_config.json"),
        ("int4-map", "per_linear_quant.json"),
        ("optiq", "optiq/metadata.json"),
        ("aligned", "manifest.json"),
    ],
)
def test_a_manifest_file_is_written_back_by_way_of_a_plan(tmp_path: Path, moe: Path, kind: str, file: str) -> None:
    recipe = optiq_metadata() if kind == "optiq" else aligned_manifest(moe) if kind == "aligned" else RECIPES[kind][0]
    (path := tmp_path / "recipe.txt").write_text(f"A title\n\n{json.dumps(recipe, indent=2)}")
    bitmill("plan", moe, "--recipe", path, "-o", tmp_path / "plan.json")
    peaks = made_up_peaks(moe) if kind == "modelopt" else []
    written = read_json(quantize(moe, tmp_path / "out", "--recipe", tmp_path / "plan.json", *peaks) / file)
    computed = {"base_model", "achieved_bpw"}
    assert settings_text({key: written[key] for key in written if key not in computed}) == settings_text(recipe)


def test_idle_entries_and_another_rounding_are_reported(tmp_path: Path, moe: Path) -> None:
    recipe = {"bits": 4, "group_size": 128, "desc_act": True, "sym": True, "dynamic": {"-:.*vision": {}}}
    plan = bitmill_json("plan", moe, "--recipe", saved(tmp_path, recipe))
    assert any("-:.*vision" in warning for warning in plan["warnings"])
    assert any("desc_act" in note for note in plan["notes"])
    assert plan["manifest"]["desc_act"] is False


# The literal text of a pattern serves to rule names out quickly, and must rule out none that it matches.
@pytest.mark.parametrize(
    "pattern",
    [r".*self_attnx?\.o_proj", r".*self_attnx*\.o_proj", r"nothing|.*o_proj", r".*attnx{0}\.o_proj", r"(?i).*O_PROJ",
     r".*(xyz)?o_proj", r".*[xyzo]_proj", r".*\d\.self_attn\.\x6f_proj", r"model.layers...self_attn.o_proj"],
)  # fmt: skip
def test_optional_text_in_an_expression(tmp_path: Path, moe: Path, pattern: str) -> None:
    recipe = {"quant_method": "compressed-tensors", "config_groups": {"W8A16": [f"re:{pattern}"]}}
    assert schemes(bitmill_json("plan", moe, "--recipe", saved(tmp_path, recipe))).split()[:2] == ["bf16", "int8-g128"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_recipes_as_people_save_them(tmp_path: Path, moe: Path, encoding: str) -> None:
    recipe, expected = RECIPES["autoround"]
    text = f"quantization_config.json\n\n```json\n{json.dumps({'quantization_config': recipe}, indent=2)}\n```\n"
    (tmp_path / "recipe.txt").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert schemes(bitmill_json("plan", moe, "--recipe", tmp_path / "recipe.txt")) == expected


def group(**members: Any) -> dict[str, Any]:
    body = {"targets": ["Linear"], "weights": arguments(8, "channel")} | members
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": body}}


@pytest.mark.parametrize(
    ("recipe", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "bits": "four"}, '"bits" must be a whole number'),
        ({"quant_method": "gptq", "bits": 4, "sym": "false"}, '"sym" must be true or false'),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"-:(": {}}}, "regular expression"),
        ({"quant_method": "auto-round", "data_type": "mx_fp"}, "mx_fp"),
        ({"quant_method": "auto-round", "extra_config": {"q_proj": {"group_size": 0}}}, "q_proj"),
        ({"quantization": {"quant_algo": "W4A8_AWQ"}}, "W4A8_AWQ"),
        ({"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "NVFP4"}}, "KV cache"),
        ({"quantization": {"quant_algo": "FP8", "exclude_modules": "lm_head"}}, '"exclude_modules" must be a list'),
        ({"quantization": {"bits": 4, "group_size": 64, "mode": "ternary"}}, "ternary"),
        (group(input_activations=arguments(8, "token", "float", dynamic=True)), "input_activations"),
        (group(weights=arguments(4, "group", "float", group_size=64)), "groups of 64"),
        (group() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ({"lm_head": {"kind": "sym", "group_size": 32}}, '"sym"'),
        ({"schemaVersion": 2, "quantizedLinears": {}}, "schemaVersion"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tmp_path: Path, moe: Path, recipe: Any, named: str) -> None:
    message = refusal("plan", moe, "--recipe", saved(tmp_path, recipe))
    assert named in message and "recipe.json" in message, message


def test_a_syntax_error_names_its_line_and_column(tmp_path: Path, moe: Path) -> None:
    (tmp_path / "recipe.json").write_text('title\n{\n  "bits": 4,\n  "sym" true\n}')
    assert "line 4, column 9" in bitmill("plan", moe, "--recipe", tmp_path / "recipe.json", status=1).stderr
