"""`ladder`: each size is what `quantize` writes, from work that is done once; its scores, cards and going on."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from huggingface_hub import ModelCard
from huggingface_hub.utils import validate_repo_id

from support.command import bitmill, bitmill_json, refusal
from support.folders import contents, contents_but_card
from support.forward import lively_model, save_ids
from support.gguf_files import source as gguf_source
from support.hub import NAME, serving
from support.report import in_browser, page_data
from support.stepping import held_when
from support.tuning import recorded_layers, text_options

GRADIENTS = "bitmill.gradients.partial"
BASE_CARD = """---
license: mit
library_name: transformers
base_model: grand/parent
tags: [onnx, chat]
model-index:
- name: base
  results:
  - task: {type: text-generation}
    dataset: {type: quiz, name: Quiz}
    metrics: [{type: accuracy, value: 99}]
---
# Base
"""


def tied_source(folder: Path) -> Path:
    model = lively_model()
    model.config["tie_word_embeddings"] = True
    model.put("model.norm.weight", np.full(model.config["hidden_size"], 0.02))
    del model.tensors["lm_head.weight"]
    return model.save(folder / "source")


def little_text(folder: Path) -> list[object]:
    return text_options(folder, 2, 32, spare=2)


def card(model: dict[str, Any]) -> str:
    return Path(model["output"], "README.md").read_text()


@pytest.mark.parametrize(
    ("how", "sizes"),
    [
        ("mlx", {"3bit": "--bits 3", "700kB": "--target-size 700kB"}),
        ("compressed-tensors", {"fp8": "--scheme fp8", "W4A16": "--scheme W4A16"}),
        ("gguf --rounding weighted", {"3": "--scheme Q3_K_M", "q8_0": "--scheme Q8_0"}),
    ],
    ids=["mlx", "compressed-tensors", "gguf"],
)
def test_each_size_is_that_of_a_separate_run(tmp_path: Path, how: str, sizes: dict[str, str]) -> None:
    source = gguf_source(tmp_path / "source") if "gguf" in how else tied_source(tmp_path)
    options = [source, "--format", *how.split(), *little_text(tmp_path)]
    result = bitmill_json("ladder", *options, "-o", tmp_path / "out", "--sizes", ",".join(sizes))
    for model, alone in zip(result["models"], sizes.values(), strict=True):
        expected = bitmill_json("quantize", *options, "-o", tmp_path / "alone", "--force", *alone.split())
        assert contents_but_card(Path(model["output"])) == contents_but_card(tmp_path / "alone")
        assert (model["file_bytes"], model["checked"]) == (expected["file_bytes"], True)
        assert model["kl"] == pytest.approx(expected.get("quality", model)["kl"], rel=1e-4) and model["kl"] > 0
        assert f"{model['kl']:#.3g} nats a token" in card(model) and "the text of `text.jsonl`" in card(model)
        rows = re.findall(r"^\| `(.*?)`( \(this one\))? \|.* (\S+) ±", card(model), re.MULTILINE)
        assert rows == [(m["name"], " (this one)" * (m is model), f"{m['kl']:#.3g}") for m in result["models"]]
        assert str(tmp_path) not in card(model)
    names = [model["name"] for model in result["models"]]
    assert names == (["Q3_K_M", "Q8_0"] if "gguf" in how else list(sizes))
    assert {path.name for path in (tmp_path / "out").iterdir()} == {*names, "bitmill.ladder.json", "report.html"}
    shown = page_data(Path(result["report"]))["models"]
    assert [(m["name"], m["quality"]["kl"]) for m in shown] == [(m["name"], m["kl"]) for m in result["models"]]


@pytest.mark.unsanitized
def test_a_killed_ladder_goes_on(tmp_path: Path) -> None:
    command = ["ladder", tied_source(tmp_path), "--format", "mlx", "--sizes", "3,4,8", *little_text(tmp_path)]
    output = tmp_path / "out"
    with held_when(lambda: recorded_layers(output / "4bit") >= 2, *command, "-o", output, "-q"):
        assert "being written by another bitmill" in refusal(*command, "-o", output)
    assert (output / GRADIENTS).exists()
    finished = (output / "3bit/model.safetensors").stat().st_mtime_ns
    assert [model["resumed"] for model in bitmill_json(*command, "-o", output)["models"]] == [True, True, False]
    assert (output / "3bit/model.safetensors").stat().st_mtime_ns == finished
    bitmill(*command, "-o", tmp_path / "whole/out")
    assert contents(output) == contents(tmp_path / "whole/out")


def test_a_finished_size_is_kept_only_for_the_same_job(tmp_path: Path) -> None:
    source, output = lively_model().save(tmp_path / "source"), tmp_path / "out"
    command = ["ladder", source, "-o", output, "--format", "mlx", "--sizes"]
    first = bitmill_json(*command, "4,8")
    assert "kl" not in first["models"][0] and "not scored" in first["warnings"][0]
    assert "not measured" in card(first["models"][0]) and "| `8bit` |" in card(first["models"][0])

    with (output / "4bit/README.md").open("a") as file:
        file.write("My own words.\n")
    text = [*little_text(tmp_path), "--rounding", "nearest"]
    more = bitmill_json(*command, "3,4,8", *text, "--base-model", "own/er")
    assert [model["resumed"] for model in more["models"]] == [False, True, True] and not more["warnings"]
    scored = bitmill_json("eval", output / "4bit", "--source", source, *little_text(tmp_path))
    assert more["models"][1]["kl"] == pytest.approx(scored["kl"], rel=1e-4)
    for model in more["models"]:
        assert card(model).count("| `3bit`") == 1 and "62 tokens of `text.jsonl`" in card(model)
        assert ModelCard(card(model)).data.base_model == "own/er" and "**Base model:** `own/er`" in card(model)

    bitmill(*command, "3,4,8")
    assert "62 tokens of `text.jsonl`" in card(more["models"][0])

    before = contents(output)
    assert "another source, text or options" in refusal(*command, "4,8", "--group-size", 32)
    assert "README.md" in refusal(*command, "4", "--group-size", 32, "--force")
    assert contents(output) == before and card(more["models"][1]).endswith("My own words.\n")
    assert not bitmill_json(*command, "8", "--group-size", 32, "--force")["models"][0]["resumed"]
    bitmill(
        "quantize", source, "-o", output / "3bit", "--format", "mlx", "--bits", 3, "--rounding", "search", "--force"
    )
    assert "changed since" in refusal(*command, "3")


def test_a_finished_size_is_checked_for_each_runtime(tmp_path: Path) -> None:
    command = ["ladder", lively_model().save(tmp_path / "source"), "-o", tmp_path / "out", "--format", "gptq"]
    command += ["--sizes", "3", "--runtime"]
    (model,) = bitmill_json(*command, "transformers")["models"]
    before = contents(tmp_path / "out")
    assert "--allow-unsound" in refusal(*command, "sglang") and contents(tmp_path / "out") == before
    with Path(model["output"], "README.md").open("a") as file:
        file.write("My own words.\n")
    for _ in range(2):
        (model,) = bitmill_json(*command, "sglang", "--allow-unsound")["models"]
        assert (model["resumed"], model["checked"], model["upload_command"]) == (True, False, None)
        assert card(model).count("is unsound") == 1 and card(model).endswith("My own words.\n")
        assert len(set(model["unsound"])) == len(model["unsound"])


@pytest.mark.unsanitized
def test_trained_sizes_are_scored_on_windows_that_did_not_stop_the_training(tmp_path: Path) -> None:
    source, text = lively_model().save(tmp_path / "source"), text_options(tmp_path, 1, 32, spare=2)
    command = ["ladder", source, "--format", "mlx", "--sizes", "3", "--effort", "high", *text, "-o"]
    (model,) = bitmill_json(*command, tmp_path / "out")["models"]
    ids = save_ids(tmp_path / "text.jsonl", 3, 32)
    calibration, further, held = (json.dumps({"input_ids": window}) + "\n" for window in ids.tolist())
    for window, kl in ((held, model["training"]["kl_after"]), (further, model["kl"])):
        (tmp_path / "text.jsonl").write_text(window)
        assert bitmill_json("eval", model["output"], "--source", source, *text)["kl"] == pytest.approx(kl, rel=1e-3)
    assert "optimistic" not in model and "when to stop" not in card(model)

    (tmp_path / "text.jsonl").write_text(calibration + held)
    (short,) = bitmill_json(*command, tmp_path / "short")["models"]
    assert contents_but_card(Path(short["output"])) == contents_but_card(Path(model["output"]))
    assert short["optimistic"] and "when to stop" in card(short)


def test_a_model_on_the_hub_is_downloaded_once(tmp_path: Path) -> None:
    source = lively_model().save(tmp_path / "source", 2)
    options = ["--format", "mlx", "--sizes", "4,8", "--rounding", "weighted", *little_text(tmp_path), "-o"]
    with serving(tmp_path / "home") as hub:
        hub.publish(source)
        models = bitmill_json("ladder", NAME, *options, tmp_path / "out", env=hub.environment())["models"]
        again = bitmill_json("ladder", NAME, *options, tmp_path / "out", env=hub.environment())["models"]
        assert hub.sent < 1.2 * sum(path.stat().st_size for path in source.iterdir())
    local = bitmill_json("ladder", source, *options, tmp_path / "local")["models"]
    for model, kept, expected in zip(models, again, local, strict=True):
        assert contents_but_card(Path(model["output"])) == contents_but_card(Path(expected["output"]))
        assert kept["resumed"] and model["kl"] == kept["kl"] == expected["kl"]
        assert ModelCard(card(model)).data.base_model == NAME
        assert model["upload_command"].startswith(f"hf upload model-mlx-{model['name']} ")


def test_a_mended_config_or_template_reaches_a_finished_size(tmp_path: Path) -> None:
    source, size = lively_model().save(tmp_path / "source"), tmp_path / "out/4bit"
    command = ["ladder", source, "-o", tmp_path / "out", "--format", "mlx", "--sizes", "4"]
    (source / "chat_template.jinja").write_text("broken")
    bitmill(*command)
    (source / "README.md").write_text(BASE_CARD)
    assert bitmill_json(*command)["models"][0]["resumed"]
    config = (source / "config.json").read_text().replace("{", '{"mended": true, ', 1)
    for name, text in (("chat_template.jinja", "mended"), ("config.json", config)):
        (source / name).write_text(text)
        assert "another source, text or options" in refusal(*command)
        bitmill(*command, "--force")
        assert "mended" in (size / name).read_text()


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("", 2, "needs --sizes"),
        ("--sizes 4,24", 2, "'24': a width is from 2 to 8 bits"),
        ("--sizes 4,wide", 2, "unknown scheme 'wide'"),
        ("--sizes ,", 2, "expected sizes"),
        ("--sizes 4,4bit", 2, "4bit twice"),
        ("--sizes 4 --bits 3", 2, "says what --bits would"),
        ("--sizes 4 --target-size 1GB", 2, "does not take --target-size"),
        ("--sizes 4 --allocator rules", 2, "need sizes to aim at"),
        ("--sizes 4 --base-model name", 2, "OWNER/NAME"),
        ("--sizes 4,Q4_K_M", 2, "--format gguf"),
        ("--sizes 4,7", 2, "size 7: "),
        ("--sizes 4,1kB", 1, "size 1kB: "),
        ("--sizes 4 --rounding nearest --text missing.txt", 1, "missing.txt"),
        ("--sizes 4 --text missing.txt", 1, "missing.txt"),
    ],
)
def test_what_cannot_work_is_refused_before_any_size(tmp_path: Path, words: str, status: int, message: str) -> None:
    command = ["ladder", lively_model().save(tmp_path / "source"), "-o", tmp_path / "out", "--format", "mlx"]
    assert message in refusal(*command, *words.split(), status=status)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("windows", [(), ("--windows", 16)])
def test_little_text_gets_a_count_of_windows_that_leaves_some_to_score_on(tmp_path: Path, windows: Any) -> None:
    save_ids(tmp_path / "text.jsonl", 16, 8)
    command = ["ladder", lively_model().save(tmp_path / "source"), "-o", tmp_path / "out", "--format", "mlx"]
    command += ["--sizes", 4, "--rounding", "weighted", "--text", tmp_path / "text.jsonl", "--window", 8]
    assert refusal(*command, *windows).endswith("or pass --windows 14\n")
    assert not (tmp_path / "out").exists()
    assert bitmill_json(*command, "--windows", 14)["models"][0]["tokens"] == 2 * 7


def test_a_preset_whose_groups_do_not_fit_names_a_scheme_that_does(tmp_path: Path, smol: Path) -> None:
    command = ["ladder", smol, "-o", tmp_path / "out", "--runtime", "vllm", "--sizes", "W4A16"]
    assert "does not divide its width of 576; that of int4-g64 does" in refusal(*command)


def test_it_replaces_nothing_of_the_users(tmp_path: Path) -> None:
    source = lively_model().save(tmp_path / "source")
    command = ["ladder", source, "--format", "mlx", "--sizes", "4,8", "-o"]
    assert "never written to" in refusal(*command, source / "sizes")
    for name in ("report.html", "8bit/notes.txt"):
        mine = tmp_path / name.replace("/", "-") / name
        mine.parent.mkdir(parents=True)
        mine.write_text("mine")
        assert "--force" in refusal(*command, tmp_path / name.replace("/", "-"))
        assert list(contents(tmp_path / name.replace("/", "-"))) == [name]
    bitmill(*command, tmp_path / "out")
    assert "--force" in refusal(*command, "../out", "--report", "report.html", cwd=tmp_path / "report.html")
    for _ in range(2):
        bitmill(*command, "out", "--report", "other.html", cwd=tmp_path)


def test_a_recipe_must_leave_the_width_to_the_sizes(tmp_path: Path) -> None:
    source, saved = lively_model().save(tmp_path / "source"), tmp_path / "plan.json"
    command = ["ladder", source, "-o", tmp_path / "out", "--recipe", saved, "--sizes", "8,bf16"]
    bitmill("plan", source, "-o", saved, "--format", "mlx", "--target-bpw", 4.2)
    assert "name would be false" in refusal(*command, status=2) and not (tmp_path / "out").exists()
    bitmill("plan", source, "-o", saved, "--format", "mlx", "--set", "head=affine6-g64", "--force")
    assert [model["bits_per_weight"] // 1 for model in bitmill_json(*command)["models"]] == [8, 14]


def test_only_an_unsound_size_is_marked(tmp_path: Path) -> None:
    command = ["ladder", lively_model().save(tmp_path / "source"), "-o", tmp_path / "out", "--format", "gptq"]
    command += ["--sizes", "3,4", "--runtime", "sglang"]
    assert "--allow-unsound" in refusal(*command)
    for _ in range(2):
        result = bitmill_json(*command, "--allow-unsound")
        bad, good = result["models"]
        assert (bad["checked"], bad["upload_command"], good["checked"], result["checked"]) == (False, None, True, False)
        assert "is unsound" in card(bad) and "unsound" not in card(good) and result["unsound"][0].startswith("3bit: ")


def test_pruned_sizes_are_scored_against_the_whole_model(tmp_path: Path) -> None:
    source, how = lively_model("mixtral").save(tmp_path / "source"), ["--rounding", "nearest", "--keep-experts", 3]
    options = [source, "--format", "mlx", *how, *little_text(tmp_path)]
    rungs = bitmill_json("ladder", *options, "-o", tmp_path / "out", "--sizes", "4,bf16")["models"]
    bitmill("quantize", *options, "-o", tmp_path / "alone", "--scheme", "bf16")
    assert contents_but_card(tmp_path / "out/bf16") == contents_but_card(tmp_path / "alone") and rungs[1]["kl"] > 1e-3
    assert "the text of `text.jsonl`" in card(rungs[0])
    again = bitmill_json("quantize", rungs[1]["output"], "-o", tmp_path / "again", "--format", "mlx")
    assert card(again).count("keeps 3 of its 4 routed experts") == 1


def test_sizes_with_a_context_are_machines(tmp_path: Path) -> None:
    options = [lively_model().save(tmp_path / "source"), "--format", "mlx", "--context", "4k"]
    result = bitmill_json("ladder", *options, "-o", tmp_path / "out", "--sizes", "16GB")
    (model,) = result["models"]
    assert sum("--context is more than" in warning for warning in result["warnings"]) == 1
    planned = bitmill_json("plan", *options, "--fit", "16GB")
    assert all(model[key] == planned[key] for key in ("file_bytes", "allocator", "kv_cache_bytes"))


def test_the_hub_reads_the_cards_and_takes_the_commands(tmp_path: Path) -> None:
    source, output = lively_model().save(tmp_path / "my --model é"), tmp_path / "it's out"
    (source / "README.md").write_text(BASE_CARD)
    assert ModelCard(BASE_CARD).data.eval_results
    command = ["ladder", source, "-o", output, "--format", "mlx", "--sizes", "4, 5.5"]
    uploads = [shlex.split(line) for line in bitmill(*command).stdout.splitlines() if "hf upload" in line]
    assert [words[2:] for words in uploads] == [
        [f"my-model-mlx-{name}", str(output / name), "."] for name in ("4bit", "5.5bpw")
    ]
    for words in uploads:
        validate_repo_id(words[2])
    bitmill(*command, "--base-model", "own/Model-7B")
    assert ModelCard.load(output / "4bit/README.md").data.to_dict() == {
        "license": "mit",
        "library_name": "mlx",
        "tags": ["chat", "mlx"],
        "base_model": "own/Model-7B",
        "base_model_relation": "quantized",
    }


def test_a_card_claims_neither_another_container_nor_anothers_work(tmp_path: Path) -> None:
    source = gguf_source(tmp_path / "source")
    (source / "README.md").write_text("---\ntags: [safetensors]\nquantized_by: another\n---\n")
    for name, tags in (("gguf", ["gguf"]), ("mlx", ["safetensors", "mlx"])):
        (model,) = bitmill_json("ladder", source, "-o", tmp_path / name, "--format", name, "--sizes", "8")["models"]
        assert ModelCard(card(model)).data.to_dict() == {"library_name": name, "tags": tags}


@pytest.mark.long
def test_the_report_opens_on_the_comparison(tmp_path: Path) -> None:
    options = ["--format", "mlx", "--sizes", "4,4.5,4.51,4.52,8", "--rounding", "nearest", *little_text(tmp_path)]
    result = bitmill_json("ladder", tied_source(tmp_path), "-o", tmp_path / "out", *options)
    script = """
        press("#comparison", "8bit");
        const boxes = all("#curve text.name").map((name) => name.getBBox());
        const meet = (a, b) => a.x < b.x + b.width && b.x < a.x + a.width && Math.abs(a.y - b.y) < 11;
        return [all("main > :not(noscript)")[0].id, all("#comparison tbody tr").length, text("h1"), text("main"),
                boxes.length, boxes.some((a) => boxes.some((b) => a !== b && meet(a, b)))];"""
    first, rows, title, shown, labels, overprinted = in_browser(Path(result["report"]), script)
    assert (first, rows, title, overprinted) == ("comparison", 5, "source: 8bit", False) and labels >= 4
    assert not re.search("NaN|undefined|null|Infinity|false", shown)
