"""Vision-language models in mlx-vlm, with an image through the tower. The reference is mlx-vlm on the source."""

import json
import shutil
import sys
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from peers.runtimes import PASSAGE
from peers.test_families import assert_close, assert_same, mlx_logits, our_logits
from peers.tiny_configs import FAMILIES
from peers.tiny_models import tiny_model
from peers.tiny_parts import FP8, Case
from peers.vision_models import HEARING, IMAGE, RELEASED_NAMES, SIGHTED, load, look, renamed
from support.command import bitmill, bitmill_json, execute, quantize
from support.places import ROOT, hub_model, shared
from support.tensors import Array, Tensor, read_file, read_folder, write_file

QUICK = ("idefics3", "gemma3", "qwen3_5_moe", "glm5_next")
WITHOUT_MLX_LM = ("idefics3", "smolvlm", "llava-qwen2", "internvl", "glm4v", "glm4v_moe", "glm5_next")


def share(names: Iterable[str] = SIGHTED) -> list[Any]:
    return [name if name in QUICK else pytest.param(name, marks=pytest.mark.long) for name in names]


def source_of(name: str) -> Path:
    return tiny_model(f"sighted-{name}", SIGHTED[name].case)[0]


def errors(*arguments: object) -> list[dict[str, Any]]:
    return [
        found for found in bitmill_json("check", *arguments, status=None)["findings"] if found["severity"] == "error"
    ]


@pytest.fixture(scope="module")
def expected(tmp_path_factory: pytest.TempPathFactory) -> Callable[[str], Array]:
    @cache
    def of(name: str) -> Array:
        names = RELEASED_NAMES.get(SIGHTED[name].config["model_type"], [])
        model = load(renamed(source_of(name), tmp_path_factory.mktemp(name) / "released", names))
        logits = look(model, SIGHTED[name])
        assert (look(model, SIGHTED[name], seed=1) - logits).std() > 0.1 * logits.std(), "the image is not seen"
        return logits

    return of


def mixed(source: Path) -> list[str]:
    """Rules under which neighbours differ, in the tower too."""
    modules = bitmill_json("plan", source, "--runtime=mlx-vlm", "--set=vision=affine8-g32")["modules"]
    packed = [module for module in modules if module["scheme"].startswith("affine")]
    names = dict.fromkeys("expert" if module["role"] == "expert" else module["name"] for module in packed)
    return ["--bits=8", *(f"--set={name}=affine8-g{32 if index % 3 else 64}" for index, name in enumerate(names))]


@pytest.mark.parametrize("name", share())
def test_a_vision_model_is_for_mlx_vlm(name: str, expected: Callable[[str], Array], tmp_path: Path) -> None:
    source, out = source_of(name), tmp_path / "out"
    result = bitmill_json("quantize", source, "-o", out, "--format", "mlx", "--bits", "8")
    assert result["load_command"].startswith("mlx_vlm.generate --model ")
    assert not [tensor for tensor in read_folder(out) if tensor.endswith("scales") and "language_model" not in tensor]
    assert_close(look(load(out), SIGHTED[name]), expected(name))
    assert errors(out, "--source", source) == []
    if name not in WITHOUT_MLX_LM:
        ids = tiny_model(f"sighted-{name}", SIGHTED[name].case)[1]
        assert_same(mlx_logits(out, ids), our_logits(out, ids, tmp_path))


@pytest.mark.parametrize("name", share())
def test_a_mixed_plan_with_a_quantized_tower(name: str, expected: Callable[[str], Array], tmp_path: Path) -> None:
    source = source_of(name)
    out = quantize(source, tmp_path / "out", "--runtime", "mlx-vlm", *mixed(source))
    model = load(out)
    assert [path for path, module in model.named_modules() if "scales" in module and "language_model" not in path]
    moved = (look(model, SIGHTED[name]) - expected(name)).std(axis=-1) / expected(name).std()
    assert np.median(moved) < 0.05  # a misplaced matrix moves every token after the image
    assert errors(out, "--runtime", "mlx-vlm", "--source", source) == []


@pytest.mark.parametrize("name", share())
def test_the_way_back_to_transformers(name: str, tmp_path: Path) -> None:
    import torch
    from transformers import AutoModelForImageTextToText

    out = quantize(source_of(name), tmp_path / "out", "--runtime", "mlx-vlm", "--set", "*=bf16")
    bitmill("convert", out, "-o", tmp_path / "back", "--format", "dense")
    (found, report), (source, _) = [
        AutoModelForImageTextToText.from_pretrained(folder, dtype="bfloat16", output_loading_info=True)
        for folder in (tmp_path / "back", source_of(name))
    ]
    assert not any(report.values()), report
    for key, tensor in source.state_dict().items():
        assert torch.equal(found.state_dict()[key], tensor), key


@pytest.mark.parametrize("name", share())
def test_a_config_that_transformers_saved_again(name: str, tmp_path: Path) -> None:
    from transformers import AutoConfig

    copy = shutil.copytree(source_of(name), tmp_path / "model")
    (saved := AutoConfig.from_pretrained(copy)).save_pretrained(copy)
    outputs = [
        quantize(model, tmp_path / str(i), "--runtime=mlx-vlm") for i, model in enumerate((copy, source_of(name)))
    ]
    assert_same(*(look(load(out), SIGHTED[name]) for out in outputs))
    ropes = [
        getattr(c.get_text_config(), "rope_parameters", None) for c in (AutoConfig.from_pretrained(outputs[0]), saved)
    ]
    assert without_old_type(ropes[0]) == without_old_type(ropes[1]), "transformers reads the added keys otherwise"


def without_old_type(rope: Any) -> Any:
    return (
        {key: without_old_type(part) for key, part in rope.items() if key != "type"} if isinstance(rope, dict) else rope
    )


@pytest.mark.parametrize("name", share(["bailing_hybrid", "lfm2_moe"]))
def test_what_it_gets_wrong_is_refused(name: str, tmp_path: Path) -> None:
    import mlx.core as mx

    source, ids, _ = tiny_model(name)
    how = ["--runtime", "mlx-vlm", "--bits", "8"]
    assert "--runtime mlx" in bitmill("quantize", source, "-o", tmp_path / "a", *how, status=1).stderr
    out = quantize(source, tmp_path / "b", *how, "--allow-unsound")
    ours = our_logits(out, ids, tmp_path)
    with pytest.raises(AssertionError if name == "lfm2_moe" else (KeyError, TypeError, ValueError)):
        assert_same(np.array(load(out)(mx.array(ids)).logits), ours)


def said_tested(file: Path) -> list[str]:
    return list(json.loads(file.read_text()).get("targets", {}).get("mlx-vlm", {}).get("tested", []))


TEXT_TYPES = said_tested(ROOT / "families/common.json")


@pytest.mark.parametrize("name", share(name for name in FAMILIES if FAMILIES[name].config["model_type"] in TEXT_TYPES))
def test_language_models(name: str, tmp_path: Path) -> None:
    import mlx.core as mx

    source, ids, _ = tiny_model(name)
    out = quantize(source, tmp_path / "out", "--runtime", "mlx-vlm", "--bits", "8", "--set", "attention=affine8-g32")
    assert_same(np.array(load(out)(mx.array(ids)).logits), our_logits(out, ids, tmp_path))


def test_each_type_that_is_called_tested_is() -> None:
    claimed = {kind for file in (ROOT / "families").glob("*.json") for kind in said_tested(file)}
    shown = {case.config["model_type"] for case in SIGHTED.values()}
    assert claimed == shown | {case.config["model_type"] for case in FAMILIES.values()} & set(TEXT_TYPES)


@pytest.mark.parametrize("name", share(name for name in SIGHTED if name != "smolvlm"))  # which goes with idefics3
def test_without_its_tower(name: str, tmp_path: Path) -> None:
    import mlx.core as mx

    def logits(folder: str, *options: str) -> Array:
        out = quantize(source_of(name), tmp_path / folder, "--runtime", "mlx-vlm", *options)
        return np.array(load(out)(mx.arange(10, 30)[None], pixel_values=None, mask=None, cache=None).logits)

    tried = bitmill(
        "quantize", source_of(name), "-o", tmp_path / "a", "--runtime=mlx-vlm", "--drop=vision", status=None
    )
    if "does not build" in tried.stderr:
        with pytest.raises(TypeError, match="VisionConfig"):
            logits("forced", "--drop=vision", "--allow-unsound")
    else:
        assert_same(logits("blind", "--drop=vision"), logits("whole"))


@pytest.mark.parametrize("name", share(["qwen3_5_moe", "glm4v_moe", "glm5_next"]))
def test_it_passes_over_an_mtp_layer_in_fp8(name: str, expected: Callable[[str], Array], tmp_path: Path) -> None:
    source = tmp_path / "source"
    source.mkdir()
    tensors, config = read_folder(source_of(name)), json.loads((source_of(name) / "config.json").read_text())
    layers = config["text_config"]["num_hidden_layers"]
    module = "mtp.fc" if name == "qwen3_5_moe" else f"model.language_model.layers.{layers}.eh_proj"
    tensors[f"{module}.weight"] = Tensor.of(np.full((192, 384), 40, np.uint8), "F8_E4M3")
    tensors[f"{module}.weight_scale_inv"] = Tensor.of(np.ones((2, 3)), "F32")
    write_file(source / "model.safetensors", tensors)
    (source / "config.json").write_text(json.dumps(config | {"quantization_config": FP8}))
    out = quantize(source, tmp_path / "out", "--runtime", "mlx-vlm", "--bits", "8")
    assert read_file(out / "unloaded.safetensors")[f"{module}.weight"].dtype == "F8_E4M3"
    assert_close(look(load(out), SIGHTED[name]), expected(name))


@pytest.mark.long
def test_a_quantized_audio_tower_loads(tmp_path: Path) -> None:
    config = SIGHTED["gemma4-small"].case.config | HEARING
    tensors = read_folder(tiny_model("gemma4-hearing", Case(config))[0])
    for name in [name for name in tensors if "audio_tower" in name and name.endswith(".linear.weight")]:
        for bound in ("input_min", "input_max", "output_min", "output_max"):  # mlx-vlm always clips
            tensors[name.replace("linear.weight", bound)] = Tensor.of(np.array(-9.0 if "min" in bound else 9.0), "BF16")
    (tmp_path / "source").mkdir()
    write_file(tmp_path / "source/model.safetensors", tensors)
    (tmp_path / "source/config.json").write_text(json.dumps(config))
    model = load(quantize(tmp_path / "source", tmp_path / "out", "--format", "mlx", "--set", "audio=affine8-g32"))
    assert [path for path, module in model.named_modules() if "scales" in module and path.startswith("audio_tower")]


def test_transformers_generates_through_a_quantized_tower(tmp_path: Path) -> None:
    import torch
    from transformers import AutoModelForImageTextToText

    how = ["--runtime", "transformers", "--bits", "8", "--group-size", "32", "--set", "vision=int8-g32"]
    inputs = {"input_ids": torch.tensor([[IMAGE] * 4 + [10, 20]]), "pixel_values": torch.ones(1, 1, 3, 56, 56)}
    settings = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    found, expected = (
        AutoModelForImageTextToText.from_pretrained(folder, dtype="float32").generate(**inputs, **settings).logits[0]
        for folder in (quantize(source_of("idefics3"), tmp_path / "out", *how), source_of("idefics3"))
    )
    assert_close(found.numpy(), expected.numpy())


def test_a_head_that_is_copied_has_the_tuned_codes(tmp_path: Path) -> None:
    """mlx-vlm pairs the embedding's codes with the head's scales."""
    source, ids, _ = tiny_model("sighted-gemma3", SIGHTED["gemma3"].case)
    (tmp_path / "text.jsonl").write_text(json.dumps({"input_ids": ids.ravel().tolist()}))
    text = ["--text", tmp_path / "text.jsonl", "--windows", 2, "--window", 32]
    for rounding in ("tuned", "weighted"):
        tensors = read_folder(quantize(source, tmp_path / rounding, "--format", "mlx", "--rounding", rounding, *text))
        for part in ("weight", "scales", "biases"):
            head, embedding = (tensors[f"language_model.{end}.{part}"] for end in ("lm_head", "model.embed_tokens"))
            assert np.array_equal(head.raw, embedding.raw), (rounding, part)


# ---- Real models ----


@pytest.mark.long
def test_a_mixed_plan_of_a_slice_of_glm(tmp_path: Path) -> None:
    from mlx_vlm.utils import load_model

    size = ["--layers", "0,3", "--experts", "8", "--vocab", "1024"]
    execute(sys.executable, shared("tools/synth.py"), shared("models/glm-5.3-flash.json"), tmp_path / "glm", *size)
    model = load_model(quantize(tmp_path / "glm", tmp_path / "out", "--format", "mlx", "--target-size", "700MB"))
    assert len({module.bits for _, module in model.named_modules() if "scales" in module}) > 2


def answer_in_mlx_vlm(checkpoint: Path, image: Any, question: str) -> str:
    import mlx.core as mx
    import mlx_vlm

    mx.disable_compile()
    model, processor = mlx_vlm.load(str(checkpoint))
    model.set_dtype(mx.float32)
    prompt = mlx_vlm.apply_chat_template(processor, model.config, question, num_images=1)
    return str(mlx_vlm.generate(model, processor, prompt, [image], max_tokens=4, temperature=0).text)


def answer_in_transformers(checkpoint: Path, image: Any, question: str) -> str:
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model, report = AutoModelForImageTextToText.from_pretrained(checkpoint, dtype="float32", output_loading_info=True)
    assert not any(report.values()), report
    processor = AutoProcessor.from_pretrained(checkpoint)
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
    prompt = processor.apply_chat_template([turn], add_generation_prompt=True)
    inputs = processor(text=prompt, images=[image], return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=4, do_sample=False)
    return str(processor.decode(tokens[0, inputs["input_ids"].shape[1] :]))


@pytest.mark.long
@pytest.mark.parametrize(
    ("runtime", "answer"), [("mlx-vlm", answer_in_mlx_vlm), ("transformers", answer_in_transformers)]
)
def test_smolvlm_tuned_and_fitted_answers(runtime: str, answer: Callable[..., str], tmp_path: Path) -> None:
    from PIL import Image, ImageDraw

    how = ["--runtime", runtime, "--target-size", "280MB", "--text", PASSAGE, "--windows", 2, "--window", 128]
    out = quantize(hub_model("HuggingFaceTB/SmolVLM-256M-Instruct"), tmp_path / "out", *how)
    assert (out / "model.safetensors").stat().st_size <= 280e6
    settings = json.loads((out / "preprocessor_config.json").read_text())
    settings |= {"do_image_splitting": False, "size": {"longest_edge": 512}}  # one tile in place of 17
    (out / "preprocessor_config.json").write_text(json.dumps(settings))
    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).ellipse((100, 100, 412, 412), fill="green")
    assert "green" in answer(out, image, "What color is the circle? Answer with one word.").lower()
