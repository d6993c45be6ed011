"""Every family's GGUF file against llama.cpp: its logits where the packaged build has the architecture, and its
converter's keys and tensors."""

import json
import random
import re
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from gguf import GGUFReader, dequantize

from peers.gguf_cases import PASSAGE, WRITTEN, built, changed, error, evaluate, perplexity, replace_tensors, tiny, write
from peers.tiny_configs import CASES
from peers.tiny_parts import wrapped
from support import llama
from support.command import bitmill, bitmill_json, execute, refusal
from support.converter import converted
from support.places import ROOT
from support.tensors import Array, read_folder

NEWER_THAN_THE_BUILD = ("deepseek_v4", "glm5_next", "bailing_hybrid", "deepseek_v32")

# One of each transform, and a few more by a seed.
QUICK = {"llama", "afmoe", "gemma3", "qwen3_5_moe", "qwen3_next", "deepseek_v3", "nemotron_h", "gpt_oss-mxfp4"}
QUICK |= {"deepseek_v4-fp4", "glm5_next", "apertus", "gemma3n_text", *random.Random(1).sample(sorted(WRITTEN), 4)}
EACH = [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.long]) for name in WRITTEN]


def faults(file: Path, model: Path) -> list[Any]:
    findings = bitmill_json("check", file, "--source", model, status=None)["findings"]
    return [found for found in findings if found["severity"] != "note"]


def test_every_described_type_has_a_case() -> None:
    tried = {case.config.get("text_config", case.config)["model_type"] for case in WRITTEN.values()}
    for path in (ROOT / "families").glob("*.json"):
        family = json.loads(path.read_text())
        section = family.get("targets", {}).get("llama.cpp", {})
        owner = next((part for part in (section, family.get("forward", {})) if "model_types" in part), family)
        assert "architecture" not in section or tried & set(owner["model_types"]), path.name


@pytest.mark.parametrize("name", EACH)
def test_llama_cpp_and_bitmill_read_what_transformers_computes(name: str, tmp_path: Path) -> None:
    model, ids, logits = tiny(name, tmp_path)
    file = write(model, tmp_path / "model.gguf", "--scheme", "f32")
    if not name.startswith(NEWER_THAN_THE_BUILD):
        assert error(np.array(llama.ask(file, ids=ids)["logits"]), logits) < 0.004  # its cache is F16
    assert evaluate(file, ids, tmp_path) == pytest.approx(perplexity(logits, ids), rel=1e-3)
    assert not faults(file, model)


@pytest.mark.long
@pytest.mark.parametrize("name", ["apertus", "bamba", "falcon_h1", "gemma3n_text", "jamba", "step3p5-llama3", "youtu"])
def test_a_file_is_quantized_as_its_source_is(name: str, tmp_path: Path) -> None:
    model, ids, logits = tiny(name, tmp_path)
    file = write(model, tmp_path / "floats.gguf", "--scheme", "f32")
    for source in (model, file):
        packed = write(source, tmp_path / f"from-{source.stem}.gguf", "--scheme", "q8_0")
        assert error(np.array(llama.ask(packed, ids=ids)["logits"]), logits) < 0.1
        assert not faults(packed, source)
    usual = write(model, tmp_path / "usual.gguf")
    assert error(np.array(llama.ask(usual, ids=ids)["logits"]), logits) < 0.5
    assert not faults(usual, model)


@pytest.mark.long
def test_gemma_3n_is_taken_from_its_wrapper_and_needs_its_idle_keys(tmp_path: Path) -> None:
    name = "gemma3n_text-sharing"
    model = tiny(name, tmp_path)[0]
    alone = write(model, tmp_path / "alone.gguf", "--scheme", "bf16")
    tensors = {key.replace("model.", "model.language_model.", 1): value for key, value in read_folder(model).items()}
    replace_tensors(model, tensors)
    config = wrapped("gemma3n", "text_config", WRITTEN[name].config, tie_word_embeddings=True)
    (model / "config.json").write_text(json.dumps(config))
    assert not differences(write(model, tmp_path / "wrapped.gguf", "--scheme", "bf16"), alone)
    replace_tensors(model, {key: value for key, value in tensors.items() if ".24.self_attn.k_" not in key})
    assert "even in layers that borrow" in refusal("quantize", model, "-o", tmp_path / "m.gguf")


# ---- The converter ----

# Cases that it does not take, and why.
UNCONVERTED = {
    "deepseek_v4": "the converter takes its experts only as FP4",
    "gemma4_unified": "the converter does not know the class of its language model alone",
    "mimo_v2_flash": "the converter does not find its RoPE in the config as this transformers gives it",
    "nemotron_h-dense": "the converter goes by transformers' defaults, and so takes it for a mixture of experts",
}

# Where the files differ: cases, keys or tensors, and why. A key that only bitmill writes is no difference, since it
# writes every setting, and the converter leaves to llama.cpp those that it would assume.
DIFFERENCES = [
    (".*", r"yarn_(beta_|attn_factor)", "llama.cpp reads the betas only in mistral3, and this factor nowhere"),
    (
        "qwen.*(moe|next)|solar_open",
        "^feed_forward_length",
        "with no dense MLP, bitmill gives the experts' width",
    ),
    ("solar_open|glm5_next|mistral4|deepseek_v2|kimi_linear", "expert_group", "one group is none"),
    ("granitemoehybrid|nemotron_h.*|glm5_next|kimi_linear", "^rope", "there is no RoPE"),
    ("qwen3_5|granitemoehybrid-dense", "^expert_", "there are no experts"),
    ("qwen3_next", "dimension_sections", "the architecture has no M-RoPE"),
    ("qwen3_(5.*|next)", "recurrent_layers", "b9222 reads only full_attention_interval, which says the same"),
    ("cohere.*|nemotron|exaone_moe|hunyuan.*", "^rope.scaling|nextn", "a scaling of none, or no MTP, is assumed"),
    ("cohere.*|starcoder2|nemotron", "rms_epsilon", "these have no RMSNorm"),
    ("gemma4.*", "^feed_forward_length|head_count_kv", "bitmill always gives a list, since layers may differ"),
    ("glm", "context_length|freq_base", "the converter looks for them under ChatGLM's keys"),
    ("mamba2", "head_count", "b9222 sizes the state space by it, and cannot load the converter's file"),
    ("olmo3|exaone4|exaone_moe", "window_pattern", "b9222 reads only a period, and not a list"),
    ("olmo3", "freq_base_swa", "it is the other base, which llama.cpp assumes"),
    ("smollm3|llama4", "rope_pattern", "it is the pattern that llama.cpp has fixed"),
    ("phi3.*", "sliding_window|original_context", "a window of 0 is none, and without scaling no length is original"),
    ("ernie4_5_moe", "shared_feed_forward", "the converter divides the dense width by the heads of keys"),
    ("lfm2_moe|nemotron_h.*", "rms_epsilon", "the converter prefers rms_norm_eps, which these models do not read"),
    (
        "llama-yarn|mistral-yarn",
        "^rope",
        "llama.cpp would not read these betas, so bitmill gives the frequencies",
    ),
    ("llama-longrope", "^rope_factors", "the converter leaves them out, though llama.cpp reads them"),
    ("bamba", "attn_[qk]", "the converter pairs the rows of whole heads, though only half of each is turned"),
    ("jamba-dense", "^expert_", "one expert is a dense MLP"),
    ("step3p5.*", "moe_every_n", "llama.cpp goes by the tensors"),
    ("gemma3n.*", "sparsity_scale", "for none, the converter writes minus infinity, and bitmill 0"),
    ("gemma3n.*", "per_layer_token_embd", "the converter pads it with zeros, and transformers takes its first row"),
    ("gemma3n_text-sharing", r"blk\.2\d\.attn_[kv]", "the converter's source lacks these, which llama.cpp wants"),
    ("granitemoehybrid-dense", "finetuned", "the converter takes RoPE away from any model with a state space layer"),
]

# Where the converter's file is another model than the source, for one of those reasons or as it leaves out
# the period of some windows.
MISCONVERTED = r".*-yarn|llama-longrope|granitemoehybrid-dense|lfm2_moe|nemotron_h.*|gemma3.*|cohere2|glm|bamba"

# Tensors that the converter may join. llama.cpp also takes the parts, which b9222 needs and which may differ in type.
JOINED = {
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


@pytest.fixture(scope="module")
def converters_files(request: pytest.FixtureRequest) -> dict[str, Path]:
    chosen = [item for item in request.session.items if "converters_files" in getattr(item, "fixturenames", ())]
    names = sorted({item.callspec.params["name"] for item in chosen} - UNCONVERTED.keys())
    return dict(zip(names, converted([built(name, WRITTEN[name])[0] for name in names]), strict=True))


def contents(file: Path) -> tuple[dict[str, Any], dict[str, Array]]:
    """The architecture's keys, each with its type; and the tensors' values, without leading axes of 1."""
    reader = GGUFReader(file)
    keys = {
        key.partition(".")[2]: (field.types, field.contents())
        for key, field in reader.fields.items()
        if key == "general.architecture" or not key.startswith(("general.", "tokenizer.", "GGUF."))
    }
    tensors = {}
    for tensor in reader.tensors:
        values = tensor.data if tensor.tensor_type.name == "I32" else dequantize(tensor.data, tensor.tensor_type)
        while values.ndim > 1 and len(values) == 1:
            values = values[0]
        tensors[tensor.name] = values
    return keys, tensors


def differences(ours: Path, theirs: Path) -> dict[str, Any]:
    (our_keys, our_tensors), (their_keys, their_tensors) = contents(ours), contents(theirs)
    found = {
        key: (our_keys.get(key), (types, value))
        for key, (types, value) in their_keys.items()
        if our_keys.get(key) != (types, pytest.approx(value, rel=1e-6) if isinstance(value, float) else value)
    }
    for name in their_tensors:
        if parts := JOINED.get(leaf := name.split(".")[-2]):
            our_tensors[name] = np.concatenate([our_tensors.pop(name.replace(leaf, part)) for part in parts], axis=-2)
    rounded = {tensor.name for tensor in GGUFReader(theirs).tensors if tensor.tensor_type.name == "Q8_0"}  # from FP8
    for name in our_tensors.keys() | their_tensors.keys():
        a, b = our_tensors.get(name), their_tensors.get(name)
        slack = np.abs(their_tensors[name]).max() / 200 if name in rounded else 0
        if a is None or b is None or a.shape != b.shape or not np.allclose(a, b, rtol=2e-6, atol=slack):
            found[name] = (getattr(a, "shape", None), getattr(b, "shape", None))
    return found


@pytest.mark.parametrize("name", EACH)
def test_keys_and_tensors_are_the_converters(name: str, converters_files: dict[str, Path], tmp_path: Path) -> None:
    if name in UNCONVERTED:
        pytest.skip(UNCONVERTED[name])
    theirs = converters_files[name]
    assert theirs.exists(), theirs.with_suffix(".error").read_text()
    model, ids, _ = tiny(name, tmp_path)
    ours = write(model, tmp_path / "model.gguf", "--scheme", "bf16")
    found = differences(ours, theirs)
    explained = [subject for cases, subject, _ in DIFFERENCES if re.fullmatch(cases, name)]
    assert not {key: what for key, what in found.items() if not any(re.search(each, key) for each in explained)}
    if not re.fullmatch(MISCONVERTED, name):
        assert evaluate(theirs, ids, tmp_path) == pytest.approx(evaluate(ours, ids, tmp_path), rel=5e-3)
    if name.startswith(("qwen3_", "gemma4", "mistral4")):  # whose tensors are joined or cut
        assert {found["tensor"] for found in faults(theirs, model) if "blk." in found["tensor"]} == set()
    if name in ("apertus", "gemma3n_text"):  # whose tensors are keys, or stacked and padded
        assert not [found for found in faults(theirs, model) if not found["tensor"].startswith("tokenizer")]


# ---- What GGUF cannot state ----


@pytest.mark.parametrize("name", ["mistral-window", "mixtral-window", "qwen2-window"])
def test_a_window_becomes_the_context_length(name: str, tmp_path: Path) -> None:
    model, ids, logits = tiny(name, tmp_path)
    assert "11 tokens as its context" in bitmill("quantize", model, "-o", tmp_path / "m.gguf", "--scheme", "f32").stderr
    assert error(np.array(llama.ask(tmp_path / "m.gguf", ids=ids[:11])["logits"]), logits[:11]) < 0.004


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("afmoe", "all but every fourth layer"),
        ("bamba", "one group"),
        ("deepseek_v2", "judged by their best two"),
        ("deepseek_v3", "rope.magnitude is 1.05"),
        ("dots1", "attention.key_heads is 2"),
        ("ernie4_5", "attention.bias is true"),
        ("falcon_h1-norm-first", "norm_before_gate is true"),
        ("falcon_h1-tied", "model.logit_scale is 0.294"),
        ("gemma3n", "all but every fifth layer"),
        ("gemma2", "attention.scale is 0.144"),
        ("gpt_oss", "beta_fast"),
        ("gpt_oss-clamped", "beta_fast"),
        ("granitemoehybrid-dense", "one group"),
        ("jamba-dense", "mamba.bias is true"),
        ("lfm2-numbered", "short_convolution.bias is true"),
        ("llada2_moe", "does not write GGUF for models of type 'llada2_moe'"),
        ("nemotron_h", 'blocks is "mlp" in layer 1'),
        ("phimoe", "does not write GGUF for models of type 'phimoe'"),
        ("qwen3_5", "gated_delta_net.value_width is 64"),
        ("qwen3_moe-window", "experts.router.normalised is false"),
        ("smollm3", "rope.width is not set in layer 0"),
    ],
)
def test_what_gguf_cannot_state_is_refused(name: str, cause: str, tmp_path: Path) -> None:
    assert cause in refusal("quantize", tiny(name, tmp_path, CASES[name])[0], "-o", tmp_path / "m.gguf")
    assert not list(tmp_path.glob("m.gguf*"))


def test_a_setting_that_llama_cpp_has_fixed_is_not_to_be_allowed(tmp_path: Path) -> None:
    model = tiny("gpt_oss-limit", tmp_path, changed("gpt_oss", WRITTEN["gpt_oss"].config, swiglu_limit=1.25))[0]
    assert "experts.glu.limit is 1.25" in refusal("quantize", model, "-o", tmp_path / "m.gguf", "--allow-unsound")


# ---- Rounding under each transform ----


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_next",
        "qwen3_5",
        *(
            pytest.param(name, marks=pytest.mark.long)
            for name in ("granitemoehybrid", "deepseek_v3", "gpt_oss", "glm4v", "falcon_h1", "gemma3n_text")
        ),
    ],
)
def test_tuned_rounding_puts_every_row_and_column_in_its_place(name: str, tmp_path: Path) -> None:
    model, ids, logits = tiny(name, tmp_path)
    tuning = ("--rounding", "tuned", "--effort", "fast", "--windows", 2, "--window", 32, "--text", PASSAGE)
    file = write(model, tmp_path / "m.gguf", "--scheme", "q8_0", *tuning)
    assert error(np.array(llama.ask(file, ids=ids)["logits"]), logits) < 0.05
    assert not faults(file, model)


@pytest.mark.parametrize(
    "name", ["qwen3_5", *(pytest.param(name, marks=pytest.mark.long) for name in ("phi3", "nemotron_h-dense", "lfm2"))]
)
def test_presets_count_matrices_as_llama_quantize_does(name: str, tmp_path: Path) -> None:
    model = tiny(name, tmp_path)[0]
    floats = write(model, tmp_path / "floats.gguf", "--scheme", "bf16")
    for preset in ("Q4_K_M", "Q3_K_M", "Q2_K"):
        log = execute(llama.llama_cpp() / "bin/llama-quantize", "--dry-run", floats, preset).stderr
        theirs = {name: kind.upper() for name, kind in re.findall(r"\] (\S+\.weight) .*MiB \((\w+)\)", log)}
        file = write(model, tmp_path / f"{preset}.gguf", "--scheme", preset, "--rounding", "nearest")
        ours = {tensor.name: tensor.tensor_type.name for tensor in GGUFReader(file).tensors}
        gates = {name for name in theirs if re.search("ssm_(alpha|beta)", name)}  # which bitmill leaves in floats
        assert theirs and {name for name in theirs if theirs[name] != ours[name]} <= gates, preset


def test_gemma_3_is_published_without_its_context_length(tmp_path: Path) -> None:
    from transformers import Gemma3TextConfig

    model = tiny("gemma3", tmp_path)[0]
    config = json.loads((model / "config.json").read_text())
    del config["text_config"]["max_position_embeddings"]
    (model / "config.json").write_text(json.dumps(config))
    keys = contents(write(model, tmp_path / "m.gguf", "--scheme", "bf16"))[0]
    assert keys["context_length"][1] == Gemma3TextConfig().max_position_embeddings
