"""An output takes what its model needs from the source's folder, and nothing that might be private."""

import json
from collections.abc import Iterable
from pathlib import Path

import pytest

from support.command import bitmill, bitmill_json, quantize, refusal
from support.folders import contents
from support.hub import NAME, serving
from support.models import make_model

MLX = ("--format", "mlx")
WRITTEN = {"README.md", "config.json", "model.safetensors", "model.safetensors.index.json"}
NEEDED = {
    "tokenizer.json": "{}",
    "tokenizer_config.json": '{"vocab_file": "pieces.dat", "name_or_path": "x"}',
    "pieces.dat": "",
    "qwen.tiktoken": "",
    "generation_config.json": "{}",
    "additional_chat_templates/tools.jinja": "",
    "LICENSE": "",
    "USE_POLICY.md": "",
    "THIRD_PARTY_LICENSES.md": "",
    "TERMS_OF_USE.md": "",
    "LICENSES/MIT.txt": "",
    "net_tool_parser.py": "",
    "README.md": "![a](figures/a.png) and (notes.txt)",
    "figures/a.png": "",
    "net.py": "import os, secrets\nfrom .layers.block import Block  # .unused\nfrom . import training_utils\n",
    "layers/block.py": "from ..table import X\nload('mel.npz', 'keys/api_key.txt', '.env', 'pytorch_model.bin')\n",
    "table.py": "",
    "training_utils.py": "",
    "mel.npz": "",
    "modules.json": json.dumps([{"path": path} for path in ("", "1_Pooling", "2_Dense", "3_Absent", "..", ".aws")]),
    "1_Pooling/config.json": "{}",
    "2_Dense/config.json": "{}",
    "2_Dense/model.safetensors": "",
    "codec/config.json": "{}",
}
PRIVATE = (
    ".env .netrc .aws/config.json token hf_token.txt credentials.json id_rsa secrets.py keys/api_key.txt notes.txt "
    "train.py unused.py trainer_state.json training_args.bin optimizer.pt rng_state_0.pth wandb/config.json "
    "checkpoint-500/config.json base/config.json data/rows.json pytorch_model.bin 2_Dense/.env 2_Dense/optimizer.pt "
    "figures/b.png license_key.txt README.md.swp tokenizer_train_corpus.json data_processing.py configuration.py "
    "log_parser.py"
)


def put(folder: Path, files: dict[str, str] | Iterable[str]) -> None:
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(files[name] if isinstance(files, dict) else "hunter2")


@pytest.fixture
def source(tmp_path: Path) -> Path:
    model = make_model()
    model.config |= {"auto_map": {"AutoModel": "net.Net"}, "codec_path": "./codec", "_name_or_path": "base"}
    model.config |= {"trained_on": "data", "resumed_from": "checkpoint-500"}
    folder = model.save(tmp_path / "source")
    put(folder, NEEDED)
    put(folder, PRIVATE.split())
    return folder


@pytest.mark.parametrize("job", ["quantize --format mlx", "convert --format dense"])
@pytest.mark.parametrize("where", ["folder", "hub"])
def test_what_travels_and_what_is_named(source: Path, tmp_path: Path, job: str, where: str) -> None:
    with serving(tmp_path / "home") as hub:
        hub.publish(source)
        model = NAME if where == "hub" else source
        result = bitmill_json(*job.split(), model, "-o", tmp_path / "out", env=hub.environment())
    assert contents(tmp_path / "out").keys() == WRITTEN | NEEDED.keys()
    (note,) = (note for note in result["notes"] if note.startswith("not copied"))
    left = {name if name.startswith("2_") else name.split("/")[0] + "/" * ("/" in name) for name in PRIVATE.split()}
    assert set(note.split(": ")[1].split(", ")) == left - {"figures/"}


@pytest.mark.parametrize("target", ["../outside/plans.txt", ".env"])
@pytest.mark.parametrize("name", ["LICENSE", "figures/a.png", "tokenizer.json", "1_Pooling/config.json"])
def test_a_link_publishes_no_other_file(source: Path, tmp_path: Path, name: str, target: str) -> None:
    put(tmp_path, ["outside/plans.txt"])
    (source / name).unlink()
    (source / name).symlink_to(source / target)
    line = ["quantize", source, "-o", tmp_path / "out", *MLX]
    if name.endswith(".json"):
        assert f"would lack {name}" in refusal(*line)
        line.append("--allow-unsound")
    assert f"{name} (a link" in bitmill(*line).stderr
    assert not any(b"hunter2" in path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())


@pytest.mark.parametrize("store", ["../source/{name}", "../blobs/{number:040x}"])
def test_a_folder_of_links_to_a_model_is_that_model(source: Path, tmp_path: Path, store: str) -> None:
    expected = contents(quantize(source, tmp_path / "expected", *MLX))
    links = tmp_path / "links/source"
    (tmp_path / "blobs").mkdir()
    for number, name in enumerate(contents(source)):
        target = (source / name).rename(source / store.format(name=name, number=number))
        (links / name).parent.mkdir(parents=True, exist_ok=True)
        (links / name).symlink_to(target)
    assert contents(quantize(links, tmp_path / "out", *MLX)) == expected


def test_a_mended_copy_leaves_the_same_behind(source: Path, tmp_path: Path) -> None:
    output = quantize(source, tmp_path / "out", *MLX)
    put(output, [".env", "statistics.safetensors", "mtp.safetensors"])
    result = bitmill_json("check", output, "--fix", "-o", tmp_path / "copy")
    assert contents(tmp_path / "copy").keys() == WRITTEN | NEEDED.keys() | {"mtp.safetensors"}
    assert "not copied, since the model is not known to need them: .env, statistics.safetensors" in result["notes"]


def test_a_mended_copy_loses_no_adapter_and_no_linked_file(source: Path, tmp_path: Path) -> None:
    output = quantize(source, tmp_path / "out", *MLX)
    line = ["check", output, "--fix", "-o", tmp_path / "copy"]
    put(output, ["adapter_config.json", "adapter_model.safetensors"])
    assert "holds the adapter" in refusal(*line)
    (output / "adapter_model.safetensors").unlink()
    (output / "qwen.tiktoken").unlink()
    (output / "qwen.tiktoken").symlink_to(source / "notes.txt")
    assert "would lack qwen.tiktoken" in refusal(*line)
    bitmill(*line, "--source", source)
    assert (tmp_path / "copy/qwen.tiktoken").read_text() == ""


@pytest.mark.parametrize("format_", ["dense", "gptq"])
def test_a_lost_config_is_refused_or_restored(source: Path, tmp_path: Path, format_: str) -> None:
    output = quantize(source, tmp_path / "out", "--format", format_)
    expected = json.loads((output / "config.json").read_text())
    (output / "config.json").unlink()
    assert "incomplete: config.json" in refusal("quantize", output, "-o", tmp_path / "again", *MLX)
    assert "config.json" in bitmill("check", output, status=1).stdout
    bitmill("check", output, "--source", source, "--fix", "-o", tmp_path / "again")
    mended = json.loads((tmp_path / "again/config.json").read_text())
    assert mended.pop("quantization_config", {}).get("bits") == expected.pop("quantization_config", {}).get("bits")
    assert mended == expected


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json"])
def test_a_hub_token_among_the_settings_is_not_published(source: Path, tmp_path: Path, name: str) -> None:
    settings = json.loads((source / name).read_text())
    (source / name).write_text(json.dumps(settings | {"use_auth_token": "hf_hunter2"}))
    message = refusal("quantize", source, "-o", tmp_path / "out", *MLX)
    assert f'{name} holds a hub token under "use_auth_token"' in message and "hunter2" not in message
    (source / name).write_text(json.dumps(settings | {"use_auth_token": True, "token": None}))
    quantize(source, tmp_path / "out", *MLX)


def test_check_misses_a_lost_pooling_folder(source: Path, tmp_path: Path) -> None:
    output = quantize(source, tmp_path / "out", *MLX)
    assert "1_Pooling" not in bitmill("check", output, "--source", source).stdout
    (output / "1_Pooling/config.json").unlink()
    assert "1_Pooling" in bitmill("check", output, "--source", source, status=None).stdout


def test_two_saves_in_one_folder_are_refused(tmp_path: Path) -> None:
    source = make_model().save(make_model().save(tmp_path / "source", shards=2))
    assert "holds both model.safetensors and the shards" in refusal("quantize", source, "-o", tmp_path / "out", *MLX)


def test_one_shard_is_no_model(tmp_path: Path) -> None:
    shard = min(make_model().save(tmp_path / "source", shards=2).glob("*.safetensors"))
    assert "one shard of 2" in refusal("quantize", shard, "-o", tmp_path / "out", *MLX)


def test_a_shard_that_the_index_forgets_is_read(tmp_path: Path) -> None:
    source = make_model().save(tmp_path / "source", shards=2)
    expected = contents(quantize(source, tmp_path / "expected", *MLX))
    index = source / "model.safetensors.index.json"
    places = json.loads(index.read_text())["weight_map"]
    index.write_text(json.dumps({"weight_map": {name: file for name, file in places.items() if "00001-of" in file}}))
    assert contents(quantize(source, tmp_path / "out", *MLX)) == expected
