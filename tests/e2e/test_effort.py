"""`--effort`: what gradients and a second stream that bears all the damage gain, and going on after a kill."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from support.command import bitmill_json, quantize, refusal
from support.decoding import decode_folder
from support.editing import edit_tensors
from support.folders import contents
from support.forward import Forward, lively_model, save_ids
from support.tensors import read_folder
from support.tuning import damage, kill_after_layers, kill_when, recorded_layers, recorded_work, text_options

LAYERS = 8
GRADIENTS = "bitmill.gradients.partial"


@pytest.mark.parametrize("how", ["gptq --bits 3 --group-size 64", "modelopt --scheme nvfp4"])
def test_gradients_lessen_the_damage(tmp_path: Path, how: str) -> None:
    model = lively_model()
    command = ["quantize", model.save(tmp_path / "source"), "--format", *how.split(), *text_options(tmp_path)]
    assert bitmill_json(*command, "-o", tmp_path / "fast", "--effort", "fast")["effort"] == "fast"
    assert bitmill_json(*command, "-o", tmp_path / "normal")["effort"] == "normal"
    assert damage(model, tmp_path / "normal") < 0.92 * damage(model, tmp_path / "fast")
    assert contents(tmp_path / "normal").keys() == contents(tmp_path / "fast").keys()


def test_later_matrices_cancel_the_error_of_fp8(tmp_path: Path) -> None:
    """At 8 bits, the only tuned matrices add next to no error of their own."""
    model = lively_model()
    source, settings = model.save(tmp_path / "source"), ["--format", "compressed-tensors", *text_options(tmp_path)]
    settings += ["--scheme", "fp8-channel", "--set", "*.down_proj=int8-g32", "--allow-unsound"]
    fast = quantize(source, tmp_path / "fast", *settings, "--effort", "fast")
    assert damage(model, quantize(source, tmp_path / "normal", *settings)) < 0.7 * damage(model, fast)


@pytest.mark.parametrize(("family", "own_head"), [("llama", False), ("mixtral", False), ("llama", True)])
def test_a_dense_last_layer_makes_up_for_a_tied_head(tmp_path: Path, family: str, own_head: bool) -> None:
    """Of the layers only that one is tuned, at 8 bits, so the efforts differ in little but their aim."""
    model, embedding = lively_model(family, tied=True), "model.embed_tokens.weight"
    if own_head:
        model.put("lm_head.weight", model.tensors[embedding].values)
    source, settings = model.save(tmp_path / "source"), ["--format", "dense", "--scheme", "keep", "--allow-unsound"]
    settings += ["--set", "embedding=affine3-g64:decoded", "--set", "*.layers.1.*=affine8-g64:decoded"]
    settings += text_options(tmp_path, 48)
    ids, untied = save_ids(tmp_path / "other.jsonl", 8, 64, seed=1), model.config | {"tie_word_embeddings": False}
    wanted = Forward.of(model).run(ids)

    def cost_of_rounding_the_head(effort: str) -> float:
        found = decode_folder(quantize(source, tmp_path / effort, *settings, "--effort", effort))
        rounded, exact = (
            (Forward(untied, found | {"lm_head.weight": head}).run(ids) - wanted).var(-1).mean()
            for head in (found[embedding], model.tensors[embedding].values)
        )
        return float(rounded - exact)

    left = cost_of_rounding_the_head("normal") / cost_of_rounding_the_head("fast")
    assert left > 0.97 if own_head or family == "mixtral" else left < 0.95


@pytest.mark.parametrize("more", ["--scheme nvfp4-a4", "--scheme nvfp4 --kv-cache fp8"])
def test_the_weights_allow_for_quantized_activations(tmp_path: Path, more: str) -> None:
    source, text = lively_model().save(tmp_path / "source"), text_options(tmp_path, 8)

    def last_matrix(effort: str, how: str) -> bytes:
        output = quantize(
            source, tmp_path / "out", "--force", "--format", "modelopt", "--effort", effort, *how.split(), *text
        )
        return decode_folder(output)["model.layers.1.mlp.down_proj.weight"].tobytes()

    assert last_matrix("fast", more) == last_matrix("fast", "--scheme nvfp4")
    assert last_matrix("normal", more) != last_matrix("normal", "--scheme nvfp4")


@pytest.mark.parametrize("effort", ["fast", "normal"])
def test_an_expert_that_is_nearly_silent_keeps_its_weights(tmp_path: Path, effort: str) -> None:
    """Only a huge down projection would let it cancel anything."""
    model, experts = lively_model("mixtral"), "model.layers.1.block_sparse_moe.experts"
    for expert, size in enumerate([1e-2, 1e-3, 1e-5]):
        for name in (f"{experts}.{expert}.w1.weight", f"{experts}.{expert}.w3.weight"):
            model.put(name, model.tensors[name].values * size)
    settings = ["--format", "compressed-tensors", "--scheme", "int4-g32", "--effort", effort]
    found = decode_folder(
        quantize(model.save(tmp_path / "source"), tmp_path / "out", *settings, *text_options(tmp_path, 4, spare=0))
    )
    for name in (f"{experts}.{expert}.w2.weight" for expert in range(3)):
        values = model.tensors[name].values
        assert np.linalg.norm(found[name] - values) < 0.4 * np.linalg.norm(values), name


def test_check_allows_for_the_coarser_errors_that_a_matrix_cancels(tmp_path: Path) -> None:
    source, settings = lively_model().save(tmp_path / "source"), ["--format", "mlx", "--bits", 2]
    settings += ["--set", "*.layers.1.*=affine8-g64", *text_options(tmp_path, 8, spare=0)]
    result = bitmill_json("check", quantize(source, tmp_path / "out", *settings), "--source", source)
    assert result["relative_errors"]["model.layers.1.self_attn.o_proj"] > 0.05  # 8 bits alone give 0.007
    assert "X2" not in [finding["kind"] for finding in result["findings"]]


@pytest.mark.parametrize(
    ("module", "change", "severities"),
    [
        ("up_proj", "a row moved", []),
        ("up_proj", "a group moved", ["error"]),
        ("up_proj", "a row scaled", ["error"]),
        ("up_proj", "added to", ["error"]),
        ("down_proj", "added to", ["warning"]),
        ("down_proj", "partly replaced", ["error"]),
        ("down_proj", "a group moved", ["error"]),
    ],
)
def test_check_tells_what_tuning_does_from_damage(
    tmp_path: Path, module: str, change: str, severities: list[str]
) -> None:
    model, name = lively_model(), f"model.layers.1.mlp.{module}.weight"
    source, values = model.save(tmp_path / "source"), model.tensors[name].values.copy()
    noise = model.random.standard_normal(values.shape) * values.std()
    match change:
        case "a row moved":
            values[5] += 1.2 * noise[5]
            values[5, 70] += 14 * values.std()
        case "a group moved":
            values[5, 64:128] += 20 * values.std()
        case "a row scaled":
            values[5] *= 5
        case "added to":
            values += 0.7 * noise
        case "partly replaced":
            values[::4] = noise[::4]
    model.put(name, values)
    output = quantize(model.save(tmp_path / "changed"), tmp_path / "out", "--format", "mlx", "--group-size", 64)
    result = bitmill_json("check", output, "--source", source, status=int("error" in severities))
    assert [finding["severity"] for finding in result["findings"] if finding["kind"] == "X2"] == severities


def outlying_source(folder: Path) -> Path:
    """The same model, with a few channels of each norm and each up projection far larger than the rest."""
    model = lively_model()
    for layer in ("model.layers.0.", "model.layers.1."):
        for maker, readers in [
            ("input_layernorm", ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
            ("post_attention_layernorm", ["mlp.gate_proj", "mlp.up_proj"]),
            ("mlp.up_proj", ["mlp.down_proj"]),
        ]:
            values = model.tensors[f"{layer}{maker}.weight"].values
            sizes = np.where(np.arange(len(values)) % 64, 1, 32)
            model.put(f"{layer}{maker}.weight", (values.T * sizes).T)
            for name in (f"{layer}{reader}.weight" for reader in readers):
                model.put(name, model.tensors[name].values / sizes)
    return model.save(folder / "source")


def test_int8_activations_are_smoothed(tmp_path: Path) -> None:
    command = ["quantize", outlying_source(tmp_path), "--format", "compressed-tensors", "--scheme", "W8A8"]
    command += text_options(tmp_path, 4)
    fast, normal, high = (
        bitmill_json(*command, "-o", tmp_path / effort, "--effort", effort) for effort in ("fast", "normal", "high")
    )
    assert normal["quality"]["kl"] < 0.1 * fast["quality"]["kl"]
    assert high["training"]["kl_before"] == pytest.approx(normal["quality"]["kl"], rel=0.02)
    assert high["quality"]["kl"] <= normal["quality"]["kl"]


def test_check_allows_for_smoothing_that_is_whole(tmp_path: Path) -> None:
    source, settings = outlying_source(tmp_path), ["--format", "compressed-tensors", "--scheme", "W8A8"]
    plain = read_folder(quantize(source, tmp_path / "plain", *settings))
    smoothed = quantize(source, tmp_path / "smoothed", *settings, *text_options(tmp_path, 4, spare=0))
    result = bitmill_json("check", smoothed, "--source", source)
    assert (result["errors"], result["warnings"]) == (0, [])
    assert max(result["relative_errors"].values()) < 0.05
    for part in ("input_layernorm", "self_attn.k_proj", "mlp.up_proj", "mlp.down_proj"):
        mixed = shutil.copytree(smoothed, tmp_path / part)
        with edit_tensors(mixed) as tensors:
            tensors |= {name: tensor for name, tensor in plain.items() if f"layers.1.{part}." in name}
        assert bitmill_json("check", mixed, "--source", source, status=1)["errors"], part


def test_an_effort_that_does_not_exist_or_does_nothing(tmp_path: Path) -> None:
    command = ["quantize", lively_model().save(tmp_path / "source"), "-o", tmp_path / "out", "--format", "mlx"]
    assert "fast|normal|high" in refusal(*command, "--effort", "slow", status=2)
    assert "--effort has no effect" in " ".join(bitmill_json(*command, "--effort", "fast")["warnings"])


@pytest.mark.parametrize("size", ["--bits", "--target-bpw"])
def test_a_backward_pass_that_cannot_succeed_leaves_nothing(tmp_path: Path, size: str) -> None:
    model = lively_model()
    for name in ("model.layers.0.mlp.gate_proj.weight", "model.layers.0.mlp.up_proj.weight"):
        model.put(name, model.tensors[name].values * 1e25)  # their product overflows
    command = ["quantize", model.save(tmp_path / "source"), "-o", tmp_path / "out", "--format", "mlx", size, 4]
    assert "not finite" in refusal(*command, *text_options(tmp_path, 2, 32), "--products", "f32")
    assert not (tmp_path / "out").exists()


# ---- After a kill ----


def deep_job(folder: Path) -> tuple[Path, list[object]]:
    """Enough layers that a kill falls within the backward pass."""
    model = lively_model()
    for name, tensor in [(name, tensor) for name, tensor in model.tensors.items() if ".layers.0." in name]:
        for layer in range(2, LAYERS):
            model.put(name.replace(".0.", f".{layer}."), tensor.values)
    model.config["num_hidden_layers"] = LAYERS
    return model.save(folder / "source"), ["--format", "gptq", *text_options(folder, 16, spare=0), "--threads", 1]


@pytest.mark.unsanitized
def test_a_kill_in_the_backward_pass(tmp_path: Path) -> None:
    (source, settings), output = deep_job(tmp_path), tmp_path / "out"
    for layers in (1, 2):
        kill_after_layers(layers, source, output, *settings)
    assert recorded_layers(output) < LAYERS
    lost, other = (shutil.copytree(output, tmp_path / name) for name in ("lost", "other"))
    assert bitmill_json("quantize", source, "-o", output, *settings)["resumed"]
    assert GRADIENTS not in contents(output)

    (lost / GRADIENTS).unlink()
    assert bitmill_json("quantize", source, "-o", lost, *settings)["resumed"]
    assert contents(output) == contents(lost)

    kept = contents(quantize(source, other, "--format", "gptq", "--force"))
    assert kept.keys() == contents(output).keys()


@pytest.mark.unsanitized
def test_smoothed_layers_are_replayed_as_they_were_written(tmp_path: Path) -> None:
    (source, output), text = (outlying_source(tmp_path), tmp_path / "out"), text_options(tmp_path, 4, spare=0)
    settings = ["--format", "compressed-tensors", "--scheme", "W8A8", *text, "--threads", 1]
    kill_after_layers(3, source, output, *settings)
    (output / "bitmill.streams.partial").unlink()
    assert bitmill_json("quantize", source, "-o", output, *settings)["resumed"]
    assert contents(output) == contents(quantize(source, tmp_path / "whole", *settings))


@pytest.mark.unsanitized
def test_a_folder_is_finished_with_the_effort_that_began_it(tmp_path: Path) -> None:
    (source, settings), output = deep_job(tmp_path), tmp_path / "out"
    kill_after_layers(1, source, output, *settings, "--effort", "fast")
    assert "it was begun from another" in refusal("quantize", source, "-o", output, *settings, "--effort", "normal")
    result = bitmill_json("quantize", source, "-o", output, *settings, "--force")
    assert (result["resumed"], result["effort"]) == (True, "fast")
    whole = quantize(source, tmp_path / "whole", *settings, "--effort", "fast")
    assert contents(output)["model.safetensors"] == contents(whole)["model.safetensors"]


@pytest.mark.unsanitized
def test_measuring_and_tuning_share_a_backward_pass_that_outlives_a_kill(tmp_path: Path) -> None:
    (source, settings), output = deep_job(tmp_path), tmp_path / "out"
    settings[:2] = ["--format", "mlx", "--target-bpw", 6]
    kill_when(lambda: recorded_work(output / GRADIENTS)[0] >= 2, source, output, *settings)
    assert {path.name for path in output.iterdir()} <= {GRADIENTS, "bitmill.inputs.partial"}
    kill_after_layers(1, source, output, *settings)
    assert recorded_work(output / GRADIENTS)[0] == LAYERS + 1  # tuning alone does not go on to the embedding
    result = bitmill_json("quantize", source, "-o", output, *settings)
    assert any("gradients that an earlier run found" in note for note in result["notes"])
    assert contents(output) == contents(quantize(source, tmp_path / "whole", *settings))
    assert result["predicted_kl"] == pytest.approx(bitmill_json("plan", source, *settings)["predicted_kl"], rel=1e-4)
