"""Exit status 0 promises a model that is whole and loads; --allow-unsound is the one way past a refusal."""

import json
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest

from support.command import bitmill, bitmill_json, quantize, refusal
from support.models import HIDDEN, Model, make_model
from support.tensors import Tensor, read_folder, write_file

GPTQ = ("--format", "gptq")
LORA = "base_model.model.model.layers.0.self_attn.q_proj.lora_{}.weight"


def without(pattern: str, family: str = "llama") -> Model:
    model = make_model(family)
    model.tensors = {name: tensor for name, tensor in model.tensors.items() if not re.search(pattern, name)}
    return model


def adapter_tensors() -> dict[str, Tensor]:
    return {
        LORA.format("A"): Tensor.of(np.ones((64, HIDDEN)), "F32"),
        LORA.format("B"): Tensor.of(np.ones((HIDDEN, 64)), "F32"),
    }


def with_file(folder: Path, name: str, text: str) -> Path:
    (make_model().save(folder) / name).write_text(text)
    return folder


def with_adapter(folder: Path) -> Path:
    return write_file(make_model().save(folder) / "adapter_model.safetensors", adapter_tensors()).parent


def with_unmerged_adapter(folder: Path) -> Path:
    model = make_model()
    model.tensors |= {name.removeprefix("base_model.model."): tensor for name, tensor in adapter_tensors().items()}
    return model.save(folder)


def with_family_of_another(folder: Path) -> tuple[object, ...]:
    family = folder.parent / "other.json"
    family.write_text(json.dumps({"bitmill_family": 1, "name": "other", "model_types": ["other"]}))
    return make_model().save(folder), "--family", family


def with_misspelt_plan(folder: Path) -> tuple[object, ...]:
    plan = folder.parent / "plan.json"
    plan.write_text(
        json.dumps({"bitmill_plan": 1, "format": "gptq", "scheme": "int4-g128", "rules": ["atention=keep"]})
    )
    return make_model().save(folder), "--recipe", plan


def saved(model: Callable[[], Model], *options: object) -> Callable[[Path], tuple[object, ...]]:
    return lambda folder: (model().save(folder), *options)


UNSOUND: dict[str, tuple[Callable[[Path], object], str]] = {
    "a layer": (saved(lambda: without(r"layers\.1\.")), "model.layers.1"),
    "every layer": (saved(lambda: without(r"layers\.")), "no layer"),
    "an expert": (saved(lambda: without(r"1\.mlp\.experts\.3", "qwen3_moe")), "experts.3"),
    "the head": (saved(lambda: without("lm_head")), "no head"),
    "the embedding": (saved(lambda: without("embed_tokens")), "no token embedding"),
    "the final norm": (saved(lambda: without(r"model\.norm")), "model.norm: it is missing"),
    "one shard": (lambda f: make_model().save(f, shards=3) / "model-00002-of-00003.safetensors", "one shard of 3"),
    "dropped matrices": (saved(make_model, "--drop", "mlp"), "--drop mlp"),
    "a dropped norm": (saved(make_model, "--drop", "*.0.input_layernorm"), "input_layernorm"),
    "a dropped head": (saved(make_model, "--drop", "head"), "lm_head"),
    "part of a tower": (saved(lambda: make_model("llama4"), "--drop", "multi_modal*"), "multi_modal_projector"),
    "nothing quantized": (saved(make_model, "--set", "*=keep"), "nothing is quantized"),
    "a cut tokenizer": (lambda f: with_file(f, "tokenizer.json", '{"vocab": {"}": 0, "\\"}": 1}'), "cut short"),
    "an empty vocabulary": (lambda f: with_file(f, "vocab.json", ""), "vocab.json is cut short"),
    "an adapter beside it": (with_adapter, "adapter_model.safetensors"),
    "an adapter within it": (with_unmerged_adapter, "lora_A"),
    "another's family file": (with_family_of_another, "other.json does not apply"),
    "a misspelt rule": (with_misspelt_plan, "did you mean the role 'attention'"),
}


@pytest.mark.parametrize("case", UNSOUND)
def test_an_unsound_job_is_foretold_refused_and_marked(tmp_path: Path, case: str) -> None:
    make, cause = UNSOUND[case]
    made = make(tmp_path / "source")
    job, output = (*(made if isinstance(made, tuple) else (made,)), *GPTQ), tmp_path / "out"
    assert cause in " ".join(bitmill_json("plan", *job)["unsound"])
    assert cause in bitmill("plan", *job).stdout.split("`quantize` would refuse")[1]

    message = refusal("quantize", *job, "-o", output)
    assert cause in message and "--allow-unsound" in message
    assert not output.exists()

    result = bitmill_json("quantize", *job, "-o", output, "--allow-unsound")
    assert cause in " ".join(result["unsound"])
    assert result["complete"] and result["checked"] is False and result["load_command"] is None
    card = (output / "README.md").read_text()
    assert cause in card and "vllm serve" not in card and str(tmp_path) not in card


def test_the_summary_and_the_card_of_an_unsound_model(tmp_path: Path) -> None:
    source = with_file(tmp_path / "source", "README.md", "---\nlicense: mit\n---\n### Loading\nmine\n")
    job = ("quantize", source, "-o", tmp_path / "out", *GPTQ, "--allow-unsound", "--force")
    summary = bitmill(*job, "--drop", "mlp").stdout
    assert "Load it with" not in summary and "--drop mlp" in summary.split("It is unsound")[1]
    card = (tmp_path / "out/README.md").read_text()
    assert card.startswith("---\nlicense: mit\n---\n") and card.endswith("<!-- bitmill: end -->\n\n### Loading\nmine\n")

    sound = bitmill_json(*job)
    assert sound["checked"] and sound["load_command"] and "unsound" not in sound
    assert "unsound" not in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize("command", ["plan", "quantize", "convert"])
def test_an_adapter_or_f64_is_never_taken_for_a_model(tmp_path: Path, command: str) -> None:
    job = ("-o", tmp_path / "out", *GPTQ, "--allow-unsound")
    (tmp_path / "lora").mkdir()
    for name in ("adapter_model.safetensors", "style.safetensors"):
        file = write_file(tmp_path / "lora" / name, adapter_tensors())
        assert "is an adapter, not a model" in refusal(command, file, *job)
        assert "is an adapter, not a model" in refusal(command, file.parent, *job)
        file.unlink()
    model = make_model()
    name = "model.layers.0.mlp.up_proj.weight"
    model.tensors[name] = Tensor("F64", model.tensors[name].values.astype("<f8"))
    assert "F64" in refusal(command, model.save(tmp_path / "doubles"), *job)


@pytest.mark.parametrize("format_", ["mlx", "gptq", "dense"])
@pytest.mark.parametrize("differs", [False, True])
def test_a_stored_head_that_differs_from_a_tied_embedding_is_kept(tmp_path: Path, format_: str, differs: bool) -> None:
    model = make_model()
    model.config["tie_word_embeddings"] = True
    head = model.tensors["model.embed_tokens.weight"].values.copy()
    head[5, 9] += differs
    model.put("lm_head.weight", head, "F32")
    output = quantize(model.save(tmp_path / "source"), tmp_path / "out", "--format", format_)
    assert json.loads((output / "config.json").read_text())["tie_word_embeddings"] != differs
    assert ("lm_head.weight" in read_folder(output)) == (differs or format_ != "mlx")


def test_such_a_head_is_kept_from_an_mlx_model_too(tmp_path: Path) -> None:
    source = quantize(make_model().save(tmp_path / "floats"), tmp_path / "source", "--format", "mlx")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    output = quantize(source, tmp_path / "out", "--format", "mlx", "--bits", "3")
    assert not json.loads((output / "config.json").read_text())["tie_word_embeddings"]
    assert "lm_head.weight" in read_folder(output)


def test_a_head_for_which_mlx_has_no_place_is_not_lost(tmp_path: Path) -> None:
    model = make_model("gpt2")
    model.config["tie_word_embeddings"] = True
    model.linear("lm_head", *model.tensors["wte.weight"].shape)
    assert "lm_head" in refusal("quantize", model.save(tmp_path / "source"), "-o", tmp_path / "out", "--format", "mlx")


@pytest.mark.parametrize("format_", ["mlx", "gptq", "dense"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_new_family_gets_no_load_command(tmp_path: Path, format_: str, wrapped: bool) -> None:
    model = make_model()
    model.config = {"model_type": "novel", "text_config": model.config} if wrapped else model.config
    model.config["model_type"] = "novel"
    job = ("quantize", model.save(tmp_path / "source"), "-o", tmp_path / "out", "--format", format_, "--force")
    result = bitmill_json(*job)
    assert result["checked"] and result["load_command"] is None and "unverified" in result["loading"]
    for text in (bitmill(*job).stdout, (tmp_path / "out/README.md").read_text()):
        assert "Loading is unverified" in text and not re.search("vllm serve|mlx_lm|transformers chat", text)


def test_the_load_command_is_the_runtimes(tmp_path: Path) -> None:
    job = ("quantize", make_model().save(tmp_path / "source"), "-o", tmp_path / "out", "--force", "--runtime")
    for runtime, start in (
        ("vllm", "vllm serve "),
        ("transformers", "transformers chat "),
        ("mlx", "mlx_lm.generate "),
    ):
        assert bitmill_json(*job, runtime)["load_command"].startswith(start)
    assert "vllm" not in (bitmill_json(*job, "sglang")["load_command"] or "")


@pytest.mark.parametrize("leaf", ["gate", "router", "router.layer"])
def test_a_router_under_a_mixer_is_kept(tmp_path: Path, leaf: str) -> None:
    model = make_model()
    model.config |= {"model_type": "novel", "n_routed_experts": 32}
    model.linear(f"model.layers.1.mixer.{leaf}", 32, HIDDEN)
    modules = bitmill_json("plan", model.save(tmp_path / "source"), *GPTQ)["modules"]
    assert [(module["role"], module["scheme"]) for module in modules if "mixer" in module["name"]] == [
        ("router", "keep")
    ]


@pytest.mark.parametrize(
    "words", [("--bits", 3, "--bits=4"), ("--stats", "a", "--stats", "b"), ("-o", "a", "--output", "b")]
)
def test_two_values_for_one_option_are_a_usage_error(words: tuple[object, ...]) -> None:
    assert "takes one value" in refusal("quantize", "model", *words, status=2)


def test_floats_that_were_asked_for_are_sound(tmp_path: Path) -> None:
    quantize(make_model().save(tmp_path / "source"), tmp_path / "out", "--format", "mlx", "--set", "*=bf16")


def test_the_same_value_twice_is_no_error(tmp_path: Path) -> None:
    bitmill("plan", make_model().save(tmp_path / "source"), *GPTQ, *GPTQ, "--force", "--force")


def test_each_rounding_has_its_own_name(tmp_path: Path) -> None:
    source = make_model().save(tmp_path / "source")
    job = ("quantize", source, "--allocator", "optiq", "--target-bpw", 2.5, "--candidates", "2,4", "--force")
    written: dict[str, bytes] = {}
    for rounding in ((), ("--rounding", "optiq"), ("--rounding", "search")):
        name = bitmill_json(*job, "-o", tmp_path / "out", *rounding)["rounding"]
        assert f"`{name}` for" in (tmp_path / "out/README.md").read_text()
        weights = (tmp_path / "out/model.safetensors").read_bytes()
        assert written.setdefault(name, weights) == weights
    assert written.keys() == {"optiq", "search"} and written["optiq"] != written["search"]


def test_what_an_aligned_recipe_leaves_out_is_missed_in_another_format(tmp_path: Path) -> None:
    source = make_model().save(tmp_path / "source")
    recipe = quantize(source, tmp_path / "aligned", "--format", "aligned", "--drop", "*.0.input_layernorm")
    quantize(source, tmp_path / "again", "--recipe", recipe)
    assert "input_layernorm" in refusal("quantize", source, "-o", tmp_path / "out", "--recipe", recipe, *GPTQ)
