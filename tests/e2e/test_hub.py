"""Commands on a model that is named on a hub."""

import json
import re
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import pytest

from support.command import BITMILL, bitmill, bitmill_json, execute, quantize, refusal, tool
from support.folders import contents, contents_but_card, looks_whole
from support.forward import save_ids
from support.hub import NAME, Answer, Hub, serving
from support.models import make_model, save_hollow


@pytest.fixture
def hub(tmp_path: Path) -> Iterator[Hub]:
    with serving(tmp_path / "home") as server:
        yield server


def publish(hub: Hub, family: str = "qwen3_moe", shards: int = 10) -> Path:
    model = make_model(family)
    model.config["auto_map"] = {"AutoModel": "code.network.Network"}
    folder = model.save(hub.home.with_name("model"), shards)
    (folder / "code").mkdir()
    (folder / "code/network.py").write_text("class Network: ...\n")
    (folder / "tokenizer.model").write_bytes(bytes(range(256)) * 400)
    (folder / "merges.txt").touch()
    hub.publish(folder)
    return folder


def weight_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", "--format mlx"),
        ("granitemoe", "--format mlx"),
        ("granitemoe", "--format awq"),
        ("llama4", "--format autoround --runtime vllm"),
        ("gpt2", "--format mlx"),
        ("mixtral", "--format modelopt"),
    ],
)
def test_streaming_gives_the_local_output_for_one_reading(hub: Hub, tmp_path: Path, family: str, options: str) -> None:
    folder = publish(hub, family, shards=3)
    bitmill("quantize", NAME, "-o", tmp_path / "streamed", *options.split(), env=hub.environment())
    assert contents_but_card(tmp_path / "streamed") == contents_but_card(
        quantize(folder, tmp_path / "local", *options.split())
    )
    assert hub.sent < 1.05 * weight_bytes(folder) + 120_000
    assert not hub.home.exists()


@pytest.mark.unsanitized
@pytest.mark.parametrize("transposed", [False, True])
def test_matrices_larger_than_the_read_ahead_are_fetched_once(hub: Hub, tmp_path: Path, transposed: bool) -> None:
    module = "h.{}.mlp.c_fc.weight" if transposed else "model.layers.{}.mlp.up_proj.weight"
    folder = save_hollow(tmp_path / "model", {module.format(n): (2048, 4096) for n in range(3)})
    (folder / "config.json").write_text('{"model_type": "gpt2"}' if transposed else '{"model_type": "llama"}')
    hub.publish(folder)
    line = ("quantize", NAME, "--format", "awq", "--threads", 6, "--allow-unsound", "-o", tmp_path / "out", "--memory")
    cap = re.findall(r"pass --memory (\d+)MiB or more", refusal(*line, "24MiB", env=hub.environment()))[0]
    assert (int(cap) > 40) == transposed
    assert bitmill_json(*line, f"{cap}MiB", env=hub.environment())["peak_memory"] <= int(cap) << 20
    assert hub.sent < 1.1 * weight_bytes(folder)


def test_a_forward_pass_downloads_into_the_cache(hub: Hub, tmp_path: Path) -> None:
    folder = publish(hub, "llama", shards=2)
    save_ids(tmp_path / "text.jsonl", 16, 16)
    text = ("--text", tmp_path / "text.jsonl", "--window", 16)
    expected = bitmill_json("eval", folder, *text)["perplexity"]
    assert bitmill_json("eval", NAME, *text, env=hub.environment())["perplexity"] == expected
    assert contents(next(hub.home.glob("hub/*/snapshots/*"))) == contents(folder)


@pytest.mark.parametrize("command", ["inspect", "plan --format mlx"])
def test_looking_fetches_only_headers(hub: Hub, command: str) -> None:
    folder = publish(hub)
    by_name = bitmill_json(*command.split(), NAME, env=hub.environment())
    assert by_name["bytes"] == bitmill_json(*command.split(), folder)["bytes"]
    assert hub.sent < 30_000


def test_one_thread_keeps_many_requests_in_flight(hub: Hub, tmp_path: Path) -> None:
    publish(hub, shards=2)
    crowded = lambda: hub.most_at_once >= 8  # noqa: E731
    hub.fault = lambda _request, answer: answer.but(ready=crowded) if len(answer.body) > 20_000 else answer
    bitmill("quantize", NAME, "--format", "mlx", "--threads", 1, "-o", tmp_path / "out", env=hub.environment())
    assert hub.most_at_once >= 8


def test_a_lost_connection_leaves_nothing_that_looks_whole(hub: Hub, tmp_path: Path) -> None:
    folder = publish(hub)
    hub.fault = lambda _request, answer: Answer(0) if hub.sent > weight_bytes(folder) // 2 else answer
    line = ("quantize", NAME, "--format", "mlx", "-o", tmp_path / "out")
    assert "cannot fetch" in bitmill(*line, env=hub.environment(BITMILL_HUB_RETRIES=1), status=1).stderr
    assert not looks_whole(tmp_path / "out")
    hub.fault = lambda _request, answer: answer
    bitmill(*line, env=hub.environment())
    assert contents_but_card(tmp_path / "out") == contents_but_card(
        quantize(folder, tmp_path / "local", "--format", "mlx")
    )


@pytest.mark.parametrize("answer", [Answer(0, stall=True), Answer(429, {"Retry-After": "600"})])
def test_waiting_for_the_hub_can_be_interrupted(hub: Hub, tmp_path: Path, answer: Answer) -> None:
    publish(hub)
    waiting = []

    def fault(_request: object, sound: Answer) -> Answer:
        if len(sound.body) < 50_000:
            return sound
        waiting.append(True)
        return answer

    hub.fault = fault
    line: list[str | Path] = [BITMILL, "quantize", NAME, "--format", "mlx", "-o", tmp_path / "out"]
    with subprocess.Popen(line, env=hub.environment(), stderr=subprocess.PIPE, text=True) as run:
        while not waiting and run.poll() is None:
            time.sleep(0.01)
        run.send_signal(signal.SIGTERM)
        assert "interrupted" in run.communicate(timeout=60)[1]
    assert run.returncode == 1
    assert not looks_whole(tmp_path / "out")


def cache(hub: Hub, listed: dict[str, int] | None) -> str:
    """The name of a model that is in the cache, beside huggingface_hub's list of its files and their sizes."""
    entry, commit = hub.home / "hub/models--owner--model", "a" * 40
    model = make_model("llama")
    model.config["auto_map"] = {}
    model.save(entry / "snapshots" / commit)
    if listed is not None:
        (entry / "trees").mkdir()
        files = {name: {"size": size} for name, size in ({"config.json": 1} | listed).items()}
        (entry / f"trees/{commit}.json").write_text(json.dumps({"format_version": 1, "files": files}))
    return f"{NAME}@{commit}"


NO_SIDE_FILES = {"m.gguf": 1, "onnx/config.json": 1, ".gitattributes": 1, "state.pt": 1 << 30}


@pytest.mark.parametrize(
    ("listed", "said"),
    [
        ({"tokenizer.json": 1, "LICENSE": 1, "code/net.py": 1} | NO_SIDE_FILES, "tokenizer.json, LICENSE, code/net.py"),
        (None, "does not say whether it holds all"),
    ],
)
def test_side_files_that_the_cache_may_lack(hub: Hub, tmp_path: Path, listed: dict[str, int] | None, said: str) -> None:
    name = cache(hub, listed)
    line = ("quantize", name, "--format", "mlx", "-o", tmp_path / "out")
    hub.fault = lambda _request, _answer: Answer(0)
    cut_off = hub.environment(BITMILL_HUB_RETRIES=0)
    bitmill("inspect", name, env=cut_off)
    message = refusal(*line, env=cut_off).splitlines()[-1]
    assert said in message and "HF_HUB_OFFLINE=1" in message
    assert not (tmp_path / "out").exists()
    hub.requests.clear()
    offline = hub.environment(HF_HUB_OFFLINE=1)
    message = refusal(*line, env=offline).splitlines()[-1]
    assert said in message and not any(other in message for other in NO_SIDE_FILES)
    assert bitmill_json(*line, "--allow-unsound", env=offline)["unsound"]
    assert not hub.requests


@pytest.mark.parametrize("sign", ["{snapshot}/chat_template.jinja", ".no_exist/{commit}/chat_template.jinja"])
def test_a_cache_with_no_list_serves_if_a_loader_filled_it(hub: Hub, tmp_path: Path, sign: str) -> None:
    name, entry = cache(hub, None), hub.home / "hub/models--owner--model"
    (snapshot,) = entry.glob("snapshots/*")
    line = ("quantize", name, "--format", "mlx", "-o", tmp_path / "out")
    (snapshot / "tokenizer.json").write_text("{}")
    assert "lacks a chat template" in refusal(*line, env=hub.environment(HF_HUB_OFFLINE=1))
    path = entry / sign.format(snapshot=snapshot, commit=snapshot.name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    bitmill(*line, env=hub.environment(HF_HUB_OFFLINE=1))


@pytest.mark.parametrize("downloader", ["huggingface_hub", "bitmill"])
def test_a_whole_cache_stands_in_for_the_hub(hub: Hub, tmp_path: Path, downloader: str) -> None:
    name = cache(hub, NO_SIDE_FILES) if downloader == "huggingface_hub" else NAME
    if downloader == "bitmill":
        publish(hub, "llama", shards=1)
        execute(tool("store_tool"), NAME, tmp_path / "tensors", "download", env=hub.environment())
    hub.fault = lambda _request, _answer: Answer(0)
    line = ("quantize", name, "--format", "mlx", "-o", tmp_path / "out")
    (warning,) = bitmill_json(*line, env=hub.environment(BITMILL_HUB_RETRIES=0))["warnings"]
    assert "from the cache" in warning


@pytest.mark.parametrize("where", ["hub", "folder"])
def test_what_is_not_copied_is_named(hub: Hub, tmp_path: Path, where: str) -> None:
    folder = publish(hub, "llama", shards=1)
    for name in ("templates/a.jinja", "templates/b.jinja", ".git/HEAD"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("x")
    (folder / "voices.pt").write_bytes(bytes(17 << 20))
    hub.publish(folder)
    line = ("quantize", NAME if where == "hub" else folder, "--format", "mlx", "-o", tmp_path / "out")
    assert any(note.endswith(": templates/, voices.pt") for note in bitmill_json(*line, env=hub.environment())["notes"])


@pytest.mark.long  # it needs the network
def test_the_real_hub_gives_the_local_output_in_little_memory(smol: Path, tmp_path: Path) -> None:
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        name, options = f"HuggingFaceTB/SmolLM2-135M-Instruct@{smol.name}", ("--format", "mlx", "--memory", "64MiB")
        result = bitmill_json("quantize", name, "-o", tmp_path / "streamed", *options)
    assert result["peak_memory"] <= 64 << 20
    local = contents_but_card(quantize(smol, tmp_path / "local", *options))
    assert local.items() <= contents(tmp_path / "streamed").items()  # the fixture leaves out some side files
