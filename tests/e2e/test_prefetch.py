"""A pass reads ahead in the order in which it will want the weights. bench/slow_disk.py shows what that gains."""

import json
from pathlib import Path

import pytest

from support.command import execute, tool
from support.models import save_hollow

WIDTH, LAYERS = 1024, 4
MATRICES = [
    *(f"self_attn.{letter}_proj" for letter in "qkvo"),
    *(f"mlp.{part}_proj" for part in ("gate", "up", "down")),
]


@pytest.mark.parametrize(("direction", "next_layer"), [("forward", 3), ("backward", 1)])
def test_it_reads_what_the_pass_wants_next(tmp_path: Path, direction: str, next_layer: int) -> None:
    layer = dict.fromkeys(MATRICES, (WIDTH, WIDTH)) | dict.fromkeys(
        ("input_layernorm", "post_attention_layernorm"), (WIDTH,)
    )
    shapes = {f"model.layers.{n}.{name}.weight": shape for n in range(LAYERS) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens.weight": (64, WIDTH), "lm_head.weight": (64, WIDTH), "model.norm.weight": (WIDTH,)}
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": LAYERS, "vocab_size": 64}
    model = save_hollow(tmp_path / "model", shapes, num_attention_heads=8, rms_norm_eps=1e-5, rope_theta=1e4, **sizes)
    (tmp_path / "ids").write_bytes(bytes(4))
    with (model / "model.safetensors").open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        names = {file.tell() + tensor["data_offsets"][0]: name for name, tensor in header.items()}

    reads = execute(tool("prefetch_tool"), model, tmp_path / "ids", 1, direction).stdout.splitlines()
    begun = [names.get(int(read.split()[0]), "") for read in reads]
    expected = [(2, name) for name in MATRICES[1:]] + [(next_layer, name) for name in MATRICES[:2]]
    assert [name for name in begun if "proj" in name] == [f"model.layers.{n}.{name}.weight" for n, name in expected]
