"""GGUF outputs as files: their places, sizes and refusals, and damaged ones as input. tests/peers loads them."""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

from support.command import bitmill, bitmill_json, execute, quantize, refusal, tool
from support.folders import contents
from support.gguf_files import U32, Entry, Gguf, source


@pytest.fixture
def model(tmp_path: Path) -> Path:
    return source(tmp_path / "my model")


def names(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir())


def test_a_folder_holds_the_file_a_modelfile_a_card_and_the_licence(model: Path, tmp_path: Path) -> None:
    (model / "LICENSE").write_text("terms")
    out = tmp_path / "out"
    result = bitmill_json("quantize", model, "--runtime", "ollama", "-o", out)
    assert names(out) == ["LICENSE", "Modelfile", "README.md", "my_model-Q4_K_M.gguf"]
    assert result["file_bytes"] == Path(result["file"]).stat().st_size
    assert result["load_command"] == f"ollama create my-model -f {out}/Modelfile"
    assert "\nFROM ./my_model-Q4_K_M.gguf\n" in (out / "Modelfile").read_text()
    assert "library_name: gguf" in (out / "README.md").read_text()


def test_a_file_is_written_alone_and_replaced_only_by_force(model: Path, tmp_path: Path) -> None:
    file = tmp_path / "new/m.gguf"
    result = bitmill_json("quantize", model, "-o", file)
    assert (result["output"], result["file"], result["load_command"]) == (str(file), str(file), f"llama-cli -m {file}")
    assert "pass --force" in refusal("quantize", model, "-o", file, "--scheme", "q8_0")
    assert result["file_bytes"] == file.stat().st_size
    assert (
        bitmill_json("quantize", model, "-o", file, "--scheme", "q8_0", "--force")["file_bytes"] == file.stat().st_size
    )
    assert names(file.parent) == ["m.gguf"]
    assert "never written to" in refusal("quantize", model, "-o", model / "m.gguf")


def test_a_file_is_absent_until_its_last_part_is_done(model: Path, tmp_path: Path) -> None:
    whole, file = tmp_path / "whole.gguf", tmp_path / "parts.gguf"
    bitmill("quantize", model, "-o", whole, "--threads", 1)
    for part in ("3/3", "1/3", "2/3"):
        assert not file.exists()
        bitmill("quantize", model, "-o", file, "--part", part)
    assert file.read_bytes() == whole.read_bytes()


def test_splits_and_a_modelfile_go_beside_a_files_place(model: Path, tmp_path: Path) -> None:
    result = bitmill_json("quantize", model, "-o", tmp_path / "one/m.gguf", "--runtime", "ollama")
    assert names(tmp_path / "one") == ["m.Modelfile", "m.gguf"]
    assert result["load_command"] == f"ollama create my-model -f {tmp_path}/one/m.Modelfile"
    assert (tmp_path / "one/m.Modelfile").read_text().endswith("\nFROM ./m.gguf\n")
    line = ("quantize", model, "-o", tmp_path / "new/m.gguf", "--shard-size", "400kB")
    result = bitmill_json(*line)
    splits = [f"m-{n + 1:05}-of-{result['files']:05}.gguf" for n in range(result["files"])]
    assert len(splits) > 1 and names(tmp_path / "new") == splits
    assert result["file"] == str(tmp_path / "new" / splits[0])
    assert result["load_command"] == f"llama-cli -m {result['file']}"
    bitmill("check", result["file"], "--source", model)
    for name in splits[:-1]:
        (tmp_path / "new" / name).unlink()
    assert f"{splits[-1]} exists; pass --force" in refusal(*line)
    assert bitmill_json(*line, "--force")["file_bytes"] == sum((tmp_path / "new" / n).stat().st_size for n in splits)


@pytest.mark.parametrize("splits", [[], ["shard-size=400kB"]])
def test_after_a_kill_a_file_is_whole_or_absent_and_is_resumed(
    splits: list[str], model: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("BITMILL_RECORD_SECONDS", "1e-9")
    options, out = ["scheme=q4_0", "threads=1", *splits], tmp_path / "out"
    calls = int(execute(tool("mishap_tool"), "kill", 10**9, model, tmp_path / "whole/m.gguf", *options).stdout)
    expected, resumed = contents(tmp_path / "whole"), 0
    for call in (calls // 2, calls - 9, calls - 4, calls - 1):
        execute(tool("mishap_tool"), "kill", call, model, out / "m.gguf", *options, status=None)
        if (out / min(expected)).exists():
            assert expected.items() <= contents(out).items()
        else:
            line = ("quantize", model, "-o", out / "m.gguf", *(f"--{option}" for option in options))
            if (out / "m.gguf.partial/bitmill.unfinished").exists():
                resumed += bitmill_json(*line)["resumed"]
            else:
                assert "wrote to the end" in refusal(*line)
                bitmill(*line, "--force")
            assert contents(out) == expected
        shutil.rmtree(out)
    assert resumed


def test_the_card_and_the_report_give_the_types(model: Path, tmp_path: Path) -> None:
    bitmill("quantize", model, "--format", "gguf", "-o", tmp_path / "out", "--set", "attention=iq4_xs")
    card = (tmp_path / "out/README.md").read_text()
    assert "iq4_xs" in card and "q6_k" in card and "llama-cli -m MODEL/my_model-Q4_K_M.gguf" in card
    assert "With this folder's path for `MODEL`" in card  # `-m` takes no name on a hub
    bitmill(
        "quantize", tmp_path / "out", "-o", tmp_path / "m.gguf", "--scheme", "q2_k", "--report", tmp_path / "r.html"
    )
    assert "q2_k" in (tmp_path / "r.html").read_text()


def test_a_template_that_ollama_cannot_be_given_is_warned_of(model: Path, tmp_path: Path) -> None:
    (model / "chat_template.jinja").write_text("{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}")
    assert "has no TEMPLATE" in bitmill("quantize", model, "--runtime", "ollama", "-o", tmp_path / "out").stderr
    assert "TEMPLATE" not in (tmp_path / "out/Modelfile").read_text()


def test_text_between_two_dates_is_not_lost(model: Path, tmp_path: Path) -> None:
    day = "{{ strftime_now('%Y-%m-%d') }}"
    turns = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    (model / "chat_template.jinja").write_text(f"It is {day}. Never speak of the weather. Still {day}.{turns}")
    assert "has no TEMPLATE" in bitmill("quantize", model, "--runtime", "ollama", "-o", tmp_path / "out").stderr
    assert "TEMPLATE" not in (tmp_path / "out/Modelfile").read_text()


def test_force_replaces_only_the_older_model(model: Path, tmp_path: Path) -> None:
    out = tmp_path / "out"
    bitmill("quantize", model, "--format", "gguf", "-o", out, "--shard-size", "200kB")
    for name in ("theirs.gguf", "my_model-Q6_K.gguf"):
        (out / name).write_text("the user's")
    bitmill("quantize", model, "--format", "gguf", "-o", out, "--scheme", "q8_0", "--force")
    assert names(out) == ["Modelfile", "README.md", "my_model-Q6_K.gguf", "my_model-Q8_0.gguf", "theirs.gguf"]
    assert "would replace" in refusal("quantize", model, "--format", "gguf", "-o", out, "--scheme", "q6_k", "--force")
    assert "several models" in refusal("inspect", out)
    quantize(model, out, "--format", "mlx", "--force")
    assert [name for name in names(out) if name.endswith(("gguf", "Modelfile"))] == [
        "my_model-Q6_K.gguf",
        "theirs.gguf",
    ]


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "granitemoe"])
def test_a_target_size_is_filled_and_its_plan_gives_the_same_file(family: str, tmp_path: Path) -> None:
    model = source(tmp_path / "model", family)
    target = bitmill_json("plan", model, "--format", "gguf", "--scheme", "q8_0")["file_bytes"] * 3 // 4
    bitmill("plan", model, "--runtime", "llama.cpp", "--target-size", target, "-o", tmp_path / "plan.json")
    bitmill("quantize", model, "--target-size", target, "-o", tmp_path / "a.gguf")
    bitmill("quantize", model, "--recipe", tmp_path / "plan.json", "-o", tmp_path / "b.gguf")
    assert 0.97 * target < (tmp_path / "a.gguf").stat().st_size <= target
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()


@pytest.mark.parametrize(
    "options",
    [
        "mlx",
        "mlx --scheme mxfp4",
        "gptq --scheme int4-g32",
        "compressed-tensors --scheme fp8-channel",
        "modelopt --scheme nvfp4",
    ],
)
def test_a_quantized_source_goes_straight_in(options: str, model: Path, tmp_path: Path) -> None:
    packed = quantize(model, tmp_path / "packed", "--format", *options.split())
    for command, words in (("quantize", ["--scheme", "q8_0"]), ("convert", ["--allow-loss"])):
        bitmill(command, packed, "-o", tmp_path / f"{command}.gguf", *words)
        assert not bitmill_json("check", tmp_path / f"{command}.gguf", "--source", packed)["errors"]


@pytest.mark.parametrize(("bits", "preset"), [(4, "Q4_K_M"), (8, "Q8_0")])
def test_bits_name_the_usual_preset_of_that_width(bits: int, preset: str, model: Path, tmp_path: Path) -> None:
    bitmill("quantize", model, "-o", tmp_path / "bits.gguf", "--bits", bits)
    bitmill("quantize", model, "-o", tmp_path / "named.gguf", "--scheme", preset)
    assert Gguf.read(tmp_path / "bits.gguf").tensors == Gguf.read(tmp_path / "named.gguf").tensors


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ("--scheme iq2_xs", 1, "IQ2_XS"),
        ("--scheme int3-g64", 2, "gguf cannot store"),
        ("--set norm=bf16", 1, "only f32"),
        ("--bits 7", 2, "no preset of 7 bits"),
        ("--runtime ollama --shard-size 400kB", 1, "leave out --shard-size"),
        ("--runtime ollama --scheme nvfp4", 1, "older than that type"),
        ("--runtime vllm", 1, "does not load the format gguf"),
        ("--format mlx --scheme Q4_K_M", 2, "pass --format gguf"),
    ],
)
def test_what_is_not_written_is_refused(options: str, status: int, cause: str, model: Path, tmp_path: Path) -> None:
    assert cause in refusal("quantize", model, "-o", tmp_path / "m.gguf", *options.split(), status=status)
    assert not list(tmp_path.glob("m.gguf*"))


@pytest.mark.parametrize(
    ("tokenizer", "cause"),
    [
        ({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True}}, "pre_tokenizer is none that"),
        ({"normalizer": {"type": "NFKC"}}, "a normalizer other than NFC"),
        ({"added_tokens": [{"content": "<mask>", "lstrip": True}]}, "lstrip"),
        ({"added_tokens": [{"content": f"<{n}>"} for n in range(999)]}, "and its embedding only"),
    ],
)
def test_a_tokenizer_that_gguf_cannot_state_is_refused(
    tokenizer: dict[str, object], cause: str, tmp_path: Path
) -> None:
    assert cause in refusal("quantize", source(tmp_path / "model", "llama", **tokenizer), "-o", tmp_path / "m.gguf")


def test_a_family_file_describes_another_type(tmp_path: Path) -> None:
    model = source(tmp_path / "model", pre_tokenizer={"type": "ByteLevel", "add_prefix_space": True})
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"model_type": "alpaca"}))
    family = {"bitmill_family": 1, "name": "alpaca", "model_types": ["alpaca"], "extends": "llama"}
    (tmp_path / "family.json").write_text(json.dumps(family))
    command = ["quantize", model, "-o", tmp_path / "m.gguf", "--family", tmp_path / "family.json"]
    assert "does not write GGUF for models of type 'alpaca'" in refusal(*command)
    target = {"model_types": ["alpaca"], "architecture": "llama", "pre_tokenizer": "olmo"}
    (tmp_path / "family.json").write_text(json.dumps(family | {"targets": {"llama.cpp": target}}))
    bitmill(*command)
    assert b"olmo" in (tmp_path / "m.gguf").read_bytes()[:4096]


# ---- GGUF as input ----


@pytest.fixture
def file(model: Path, tmp_path: Path) -> Path:
    bitmill("quantize", model, "-o", tmp_path / "m.gguf", "--scheme", "q8_0")
    return tmp_path / "m.gguf"


def replace(file: Path, key: bytes, skip: int, value: bytes) -> None:
    data = file.read_bytes()
    at = data.index(key) + len(key) + skip
    file.write_bytes(data[:at] + value + data[at + len(value) :])


def test_it_is_inspected_and_run(file: Path, model: Path, tmp_path: Path) -> None:
    (tmp_path / "config.json").write_text("another model's, and broken")
    assert bitmill_json("inspect", file)["parameters"] == bitmill_json("inspect", model)["parameters"]
    assert bitmill("run", file, "--prompt", "abc", "--tokens", 3).stdout


def test_check_holds_its_settings_against_the_source(file: Path, model: Path) -> None:
    replace(file, b"llama.rope.freq_base", 4, struct.pack("<f", 500))
    bitmill("check", file)
    said = bitmill("check", file, "--source", model, status=1).stdout
    assert "llama.rope.freq_base" in said and "--fix --source" in said


def test_fix_mends_the_header_and_the_vectors_but_no_weights(file: Path, model: Path, tmp_path: Path) -> None:
    sound, broken = Gguf.read(file), Gguf.read(file)
    broken.keys["llama.rope.freq_base"] = (6, struct.pack("<f", 500))
    broken.keys["tokenizer.ggml.eos_token_id"] = (U32, struct.pack("<I", 11))
    del broken.keys["tokenizer.ggml.pre"]
    norm = sound.tensors["output_norm.weight"]
    broken.tensors["output_norm.weight"] = Entry(norm.shape, 30, np.frombuffer(norm.data, "<u2")[1::2].tobytes())
    line = ("check", broken.write(tmp_path / "broken.gguf"), "--fix", "-o", tmp_path / "mended.gguf")
    assert len(bitmill_json(*line)["repairs"]) == 1
    assert Gguf.read(tmp_path / "mended.gguf") == Gguf(broken.keys, sound.tensors)
    del broken.keys["tokenizer.ggml.merges"]
    broken.write(tmp_path / "broken.gguf")
    for original in (model, file):
        result = bitmill_json(*line, "--source", original, "--force")
        assert (len(result["repairs"]), result["remaining"]) == (5, [])
        assert Gguf.read(tmp_path / "mended.gguf") == sound
    assert "never written to" in refusal("check", line[1], "--source", file, "--fix", "-o", file, "--force")
    broken.tensors["blk.0.attn_q.weight"] = broken.tensors["blk.1.attn_q.weight"]
    broken.write(tmp_path / "broken.gguf")
    assert "cannot mend" in bitmill(*line[:-1], tmp_path / "new.gguf", "--source", model, status=1).stderr
    assert not list(tmp_path.glob("new.gguf*"))


@pytest.mark.parametrize(
    "key",
    ["llama.block_count", "llama.context_length", "llama.attention.layer_norm_rms_epsilon", "tokenizer.ggml.merges"],
)
def test_a_key_that_stops_the_loading_is_an_error(key: str, file: Path, model: Path, tmp_path: Path) -> None:
    broken = Gguf.read(file)
    value = broken.keys.pop(key)[1]
    if key.endswith("count"):
        broken.keys[key] = (5, value)  # an i32
    line = ("check", broken.write(tmp_path / "broken.gguf"))
    assert key in bitmill(*line, status=1).stdout
    bitmill(*line, "--source", model, "--fix", "-o", tmp_path / "mended.gguf")
    assert Gguf.read(tmp_path / "mended.gguf") == Gguf.read(file)


def test_lost_factors_of_rope_and_a_lost_stop_are_found_and_mended(model: Path, tmp_path: Path) -> None:
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = json.loads((model / "config.json").read_text()) | {"eos_token_id": [257, 10]}
    config["rope_scaling"] = scaling | {"original_max_position_embeddings": 32}
    (model / "config.json").write_text(json.dumps(config))
    bitmill("quantize", model, "-o", tmp_path / "m.gguf", "--scheme", "q8_0")
    sound, lost, flat = (Gguf.read(tmp_path / "m.gguf") for _ in range(3))
    del lost.tensors["rope_freqs.weight"], lost.keys["tokenizer.ggml.eot_token_id"]
    flat.tensors["rope_freqs.weight"].data = np.ones(flat.tensors["rope_freqs.weight"].shape, "<f4").tobytes()
    for broken in (lost, flat):
        line = ("check", broken.write(tmp_path / "broken.gguf"), "--source", model)
        assert "rope_freqs.weight" in bitmill(*line, status=1).stdout
        bitmill(*line, "--fix", "-o", tmp_path / "mended.gguf", "--force")
        assert Gguf.read(tmp_path / "mended.gguf") == sound


@pytest.mark.parametrize(
    ("spellings", "stops"),
    [(["<think>", "<end_of_turn>"], {257, 259}), (["<|return|>", "<|call|>"], {258, 259})],
)
def test_the_stops_that_llama_cpp_knows_by_spelling_outlive_the_file(
    spellings: list[str], stops: set[int], tmp_path: Path
) -> None:
    added = [{"id": 257 + n, "content": text, "special": True} for n, text in enumerate(["<|end|>", *spellings])]
    model = source(tmp_path / "model", added_tokens=added)
    (model / "tokenizer_config.json").write_text(json.dumps({"eos_token": "ab"}))
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": 256}))
    bitmill("quantize", model, "-o", tmp_path / "m.gguf", "--scheme", "bf16")
    bitmill("convert", tmp_path / "m.gguf", "--format", "dense", "-o", tmp_path / "out")
    assert set(json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"]) == {256, *stops}


def test_a_setting_that_bitmill_does_not_know_stops_the_forward_pass(file: Path) -> None:
    replace(file, b"llama.vocab_", 0, b"gain")
    bitmill("inspect", file)
    assert "llama in GGUF, with vocab_gain" in refusal("run", file, "--prompt", "abc")


@pytest.mark.parametrize(
    ("key", "skip", "value", "cause"),
    [
        (b"GGUF", 0, struct.pack(">I", 3), "versions 2 and 3"),
        (b"GGUF", 4, struct.pack("<Q", 2**40), "more than the limit"),
        (b"general.name", 0, struct.pack("<I", 13), "unknown type"),
        (b"general.name", 4, struct.pack("<Q", 2**64 - 1), "ends within its GGUF header"),
        (b"ggml.tokens", 8, struct.pack("<Q", 2**62), "longer than a header can be"),
        (b"token_embd.weight", 0, struct.pack("<I", 5), "more than 4"),
        (b"token_embd.weight", 4, struct.pack("<QQ", 2**50, 2**50), "too large"),
        (b"token_embd.weight", 4, struct.pack("<Q", 33), "not whole blocks"),
        (b"token_embd.weight", 20, struct.pack("<I", 97), "the type 97"),
        (b"token_embd.weight", 24, struct.pack("<Q", 32), "does not start where"),
        (b"attention.key_length", 4, struct.pack("<I", 7), "not whole heads"),
    ],
)
def test_a_damaged_header_is_refused(key: bytes, skip: int, value: bytes, cause: str, file: Path) -> None:
    replace(file, key, skip, value)
    assert cause in refusal("inspect", file)


def test_a_cut_file_and_a_missing_split_are_found(file: Path, model: Path, tmp_path: Path) -> None:
    file.write_bytes(file.read_bytes()[:-1000])
    assert "truncated" in refusal("inspect", file)
    assert "truncated" in bitmill("check", file, status=1).stdout
    bitmill("quantize", model, "--format", "gguf", "-o", tmp_path / "out", "--shard-size", "200kB")
    second = next((tmp_path / "out").glob("*-00002-of-*"))
    assert "give the first" in refusal("inspect", second)
    second.unlink()
    assert f"{second.name} is missing" in refusal("inspect", tmp_path / "out")
