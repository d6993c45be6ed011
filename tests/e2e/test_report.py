"""--report: the figures in the page, the rules for its file, and (with Chromium) what it shows."""

import re
import shlex
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from support.command import BITMILL, bitmill, bitmill_json, peak_memory, quantize, refusal
from support.decoding import decode_folder, stack_experts
from support.folders import contents
from support.forward import lively_model, save_ids
from support.hub import NAME, serving
from support.models import EXPERTS, LAYERS, Model, make_model
from support.report import in_browser, page_data
from support.tensors import read_file, relative_error

HOSTILE = "</script><!--<img src=x onerror=alert(1)>{{script}}&amp;\"'"


def report(tmp_path: Path, *words: object) -> tuple[dict[str, Any], Any]:
    """The command's result, and the data of its page, which is tmp_path/page.html."""
    result = bitmill_json(*words, "--report", tmp_path / "page.html", "--force")
    assert result["report"] == str(tmp_path / "page.html")
    assert str(tmp_path) not in (tmp_path / "page.html").read_text()
    return result, page_data(tmp_path / "page.html")


def text_options(folder: Path) -> list[object]:
    save_ids(folder / "text.jsonl", 2, 32)
    return ["--text", folder / "text.jsonl", "--windows", 2, "--window", 32]


def many_experts(folder: Path) -> Path:
    """36,096 small matrices."""
    model = Model({"model_type": "qwen3_moe", "hidden_size": 32, "num_hidden_layers": 47, "num_experts": 256})
    for part in ("gate", "up", "down"):
        model.linear(part, 32, 32)
        tensor = model.tensors.pop(f"{part}.weight")
        for layer, expert in np.ndindex(47, 256):
            model.tensors[f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj.weight"] = tensor
    return model.save(folder)


# ---- Figures ----


@pytest.mark.sampled
@pytest.mark.parametrize("family", ["llama", "mixtral", "granitemoe", "gpt_oss", "llama4", "gpt2"])
@pytest.mark.parametrize("options", ["mlx", "autoround --set expert=keep", "modelopt", "dense --dtype f16"])
def test_every_byte_and_parameter_of_a_plan_is_in_the_page(tmp_path: Path, family: str, options: str) -> None:
    source = make_model(family).save(tmp_path / "source")
    options = options if family not in ("llama", "gpt2") else options.replace("expert=", "mlp=")
    result, data = report(tmp_path, "plan", source, "--format", *options.split())
    groups = data["models"][0]["groups"]
    assert sum(group["bytes"] for group in groups) == result["bytes"]
    assert sum(group["parameters"] for group in groups if "dropped" not in group) == result["parameters"]
    assert data["models"][0]["file_bytes"] == result["file_bytes"]
    assert not any("errors" in group for group in groups)


@pytest.mark.parametrize(("family", "format_name"), [("qwen3_moe", "mlx"), ("granitemoe", "gptq"), ("llama4", "awq")])
def test_weight_errors_are_those_of_the_files(tmp_path: Path, family: str, format_name: str) -> None:
    model = make_model(family)
    _, data = report(
        tmp_path, "quantize", model.save(tmp_path / "source"), "-o", tmp_path / "out", "--format", format_name
    )
    decoded = decode_folder(tmp_path / "out")
    stacks = stack_experts(decoded)
    matrices = [group for group in data["models"][0]["groups"] if group["matrix"]]
    assert sum("experts" in group for group in matrices) == 3 * LAYERS
    for group in matrices:
        if "experts" in group:
            key = group["layer"], group["name"].split(".")[-1].removesuffix("_proj")
            pairs = [(stacks[key][expert], model.experts[key][expert]) for expert in range(EXPERTS)]
        else:
            pairs = [(decoded[group["name"] + ".weight"], model.tensors[group["name"] + ".weight"].values)]
        assert group["errors"] == pytest.approx([relative_error(*pair) for pair in pairs], rel=2e-3), group["name"]


def test_a_fitted_plan_lies_on_its_curve(tmp_path: Path) -> None:
    source = make_model().save(tmp_path / "source")
    result, data = report(tmp_path, "plan", source, "--format", "mlx", "--target-bpw", 4.4)
    prediction = data["prediction"]
    sizes, damages = np.array(prediction["curve"]).T
    assert (np.diff(sizes) > 0).all()
    assert (np.diff(damages) <= 0).all()
    assert prediction["damage"] == pytest.approx(np.interp(result["file_bytes"], sizes, damages), rel=0.05)
    assert sum(group.get("damage", 0) for group in data["models"][0]["groups"]) == pytest.approx(
        prediction["damage"], rel=1e-3
    )
    assert "no estimate of KL" in prediction["basis"]


def test_a_measured_plan_shows_its_predicted_kl(tmp_path: Path) -> None:
    source = lively_model().save(tmp_path / "source")
    result, data = report(tmp_path, "plan", source, "--format", "mlx", "--target-bpw", 4.4, *text_options(tmp_path))
    assert data["prediction"]["unit"].startswith("predicted KL")
    assert data["prediction"]["damage"] == pytest.approx(result["predicted_kl"], rel=1e-4)


def test_expert_use_is_that_of_the_statistics_and_of_the_pass(tmp_path: Path) -> None:
    source, text = lively_model("mixtral").save(tmp_path / "source"), text_options(tmp_path)
    bitmill("calibrate", source, "-o", tmp_path / "stats", *text)
    tokens = [read_file(tmp_path / "stats")[f"layers.{layer}.experts.tokens"].raw.tolist() for layer in range(LAYERS)]
    for words in (
        ("plan", source, "--format", "mlx", "--stats", tmp_path / "stats"),
        ("quantize", source, "-o", tmp_path / "out", "--format", "mlx", *text),
        ("eval", source, *text),
    ):
        assert report(tmp_path, *words)[1]["models"][0]["expert_tokens"] == tokens
    assert "expert_tokens" not in report(tmp_path, "plan", source, "--format", "mlx")[1]["models"][0]


def test_eval_shows_each_models_scores_and_errors(tmp_path: Path) -> None:
    source = lively_model().save(tmp_path / "source")
    models = [quantize(source, tmp_path / f"q{bits}", "--format", "mlx", "--bits", bits) for bits in (3, 6)]
    result, data = report(tmp_path, "eval", *models, "--source", source, *text_options(tmp_path))
    for entry, shown in zip(result["models"], data["models"], strict=True):
        assert shown["quality"]["kl"] == entry["kl"]
        assert shown["layer_errors"] == pytest.approx(entry["layer_errors"], rel=1e-4)
        group, name = shown["groups"][0], "model.embed_tokens.weight"
        error = relative_error(decode_folder(Path(entry["model"]))[name], decode_folder(source)[name])
        assert group["errors"] == pytest.approx([error], rel=2e-3)
    assert (
        data["reproduce"]
        == "bitmill eval q3 q6 --report page.html --source source --text text.jsonl --windows 2 --window 32"
    )


def test_the_command_reproduces_the_output(tmp_path: Path) -> None:
    source = make_model().save(tmp_path / "it's mine")
    bitmill("plan", source, "--format", "mlx", "--bits", 3, "-o", tmp_path / "plan.json")
    options = ("--recipe", tmp_path / "plan.json", "--set", "*.0.*=affine8-g32", "--set", r"re:.*\.up_proj=keep")
    _, data = report(
        tmp_path, "quantize", f"{source}/", "-o", tmp_path / "out", *options, "--shard-size", "1MB", "--threads", 1
    )
    (tmp_path / "out").rename(tmp_path / "first")
    (tmp_path / "page.html").unlink()
    assert "--threads" not in data["reproduce"]
    bitmill(*shlex.split(data["reproduce"])[1:], cwd=tmp_path)
    assert contents(tmp_path / "out") == contents(tmp_path / "first")
    assert page_data(tmp_path / "page.html") == data


def test_a_hubs_model_is_streamed_and_named_as_its_snapshot_is(tmp_path: Path) -> None:
    source, out = make_model().save(tmp_path / "source"), tmp_path / "out"
    options = ("-o", out, "--format", "mlx", "--report", out / "page.html", "--force")
    with serving(tmp_path / "home") as hub:
        hub.publish(source)
        bitmill("plan", NAME, "--format", "mlx", *text_options(tmp_path), env=hub.environment())
        bitmill("quantize", NAME, *options, env=hub.environment())
        assert not list(hub.home.rglob("*.safetensors"))
    (commit,) = re.findall(
        f"^bitmill quantize {NAME}@([0-9a-f]{{40}}) -o out ", page_data(out / "page.html")["reproduce"]
    )
    assert f"\nbase_model: {NAME}\n" in (out / "README.md").read_text()
    streamed = contents(out)
    snapshot = make_model().save(tmp_path / f"cache/models--{NAME.replace('/', '--')}/snapshots/{commit}")
    bitmill("quantize", snapshot, *options)
    assert contents(out) == streamed


def hostile_page(tmp_path: Path) -> Any:
    model = make_model().free_form()
    model.linear(f"model.layers.0.mlp.{HOSTILE}", 64, 64)
    source = model.save(tmp_path / "<b onclick=x>")
    return report(tmp_path, "quantize", source, "-o", tmp_path / "out", "--format", "mlx")[1]


def test_names_cannot_leave_the_data_and_nothing_is_fetched(tmp_path: Path) -> None:
    assert any(group["name"].endswith(HOSTILE) for group in hostile_page(tmp_path)["models"][0]["groups"])
    page = (tmp_path / "page.html").read_text()
    assert page.count("</script>") == 2
    assert not re.search("<img|<b |<!--", page)
    assert re.findall(r"https?://[^\"]*", page) == ["http://www.w3.org/2000/svg"]


# ---- The file ----


def test_a_bad_place_for_the_page_is_refused_before_any_work(tmp_path: Path) -> None:
    source, text = make_model().save(tmp_path / "source"), text_options(tmp_path)
    other = make_model().save(tmp_path / "other")
    (tmp_path / "old.html").write_text("mine")
    (tmp_path / "link").symlink_to(source)
    before = contents(tmp_path)
    for words in (
        ("plan", source, "--format", "mlx", "-o", tmp_path / "out"),
        ("quantize", source, "--format", "mlx", "-o", tmp_path / "out"),
        ("eval", other, source),
    ):
        assert "pass --force" in refusal(*words, *text, "--report", tmp_path / "old.html")
        for path, reason in (
            ("source/page.html", "never written to"),
            ("link/config.json", "never written to"),
            ("absent/page.html", "a folder that exists"),
            ("text.jsonl", "another file of this command"),
            ("out/config.json", "a file of the output" if words[0] == "quantize" else "a folder that exists"),
            (".", "not a regular file"),
            ("page.html/", "names a folder"),
        ):
            assert reason in refusal(*words, *text, "--force", "--report", f"{tmp_path}/{path}")
    assert contents(tmp_path) == before
    assert not (tmp_path / "out").exists()


def test_the_page_may_go_in_the_output_and_the_last_part_writes_it(tmp_path: Path) -> None:
    source, page = make_model().save(tmp_path / "source"), tmp_path / "new/out/page.html"
    words = ("quantize", source, "-o", page.parent, "--format", "mlx", "--report", page, "--part")
    bitmill(*words, "2/2")
    assert not page.exists()
    assert f"Report: {page}\n" in bitmill(*words, "1/2").stdout
    assert all("errors" in group for group in page_data(page)["models"][0]["groups"] if group["matrix"])


@pytest.mark.unsanitized
def test_the_memory_that_a_large_report_asks_for_is_enough(tmp_path: Path) -> None:
    words = ("quantize", many_experts(tmp_path / "source"), "-o", tmp_path / "out", "--format", "gptq")
    options = ("--allow-unsound", "--group-size", 32, "--report", tmp_path / "page.html", "--memory")
    needed = 160  # enough to plan
    for _ in range(3):
        message = refusal(*words, *options, f"{needed}MiB")
        needed = int(re.findall(r"--memory (\d+)MiB", message)[0])
        if "the report needs" in message:
            break
    assert not (tmp_path / "out").exists()
    assert peak_memory(BITMILL, *words, *options, f"{needed}MiB") <= needed << 20
    assert sum(len(group["errors"]) for group in page_data(tmp_path / "page.html")["models"][0]["groups"]) == 36_096
    assert (tmp_path / "page.html").stat().st_size < 1_000_000


# ---- In a browser ----


@pytest.mark.unsanitized
def test_names_stay_text_in_a_browser(tmp_path: Path) -> None:
    hostile_page(tmp_path)
    script = """
        press("#bits", "by matrix");
        const cell = all("#bits .cell").find((cell) => cell.ariaLabel.includes("onerror"));
        cell.dispatchEvent(new PointerEvent("pointermove", { bubbles: true }));
        const tip = text("#tip");
        cell.click();
        return [all("img, b").length, text("h1"), tip, text("#matrices tbody"), text("#command pre")];"""
    elements, title, tip, rows, command = in_browser(tmp_path / "page.html", script)
    assert (elements, title) == (0, "<b onclick=x>")
    assert HOSTILE in tip
    assert rows.startswith(f"model.layers.0.mlp.{HOSTILE}")
    assert "'<b onclick=x>'" in command


@pytest.mark.long
def test_every_view_of_every_command_draws(tmp_path: Path) -> None:
    source, text = lively_model("mixtral").save(tmp_path / "source"), text_options(tmp_path)
    script = """
        const seen = [text("main")];
        for (let i = 0; i < all("main button").length; i++) {
            all("main button")[i].click();
            seen.push(text("main") + all("svg").map((chart) => chart.outerHTML).join());
        }
        return seen.join();"""
    out = tmp_path / "out"
    for words, phrases in (
        (("plan", source, "--format", "mlx"), ("Damage, predicted", "this plan", "No data on use")),
        (("plan", source, "--format", "dense"), ("no other size",)),
        (("quantize", source, "-o", out, "--format", "mlx", *text), ("Weight error, measured", "The busiest")),
        (("eval", out, source, "--source", source, *text), ("Error after each layer", "KL, nats a token")),
        (("eval", out, *text), ("Pass --source", "perplexity")),
    ):
        report(tmp_path, *words)
        shown = in_browser(tmp_path / "page.html", script)
        assert [phrase for phrase in phrases if phrase not in shown] == []
        assert not re.search("NaN|undefined|null|Infinity|false", shown)


@pytest.mark.long
@pytest.mark.parametrize("dark", [False, True])
def test_36000_matrices_make_a_small_legible_page(tmp_path: Path, dark: bool) -> None:
    options = ("--format", "mlx", "--group-size", 32, "--set", "*.layers.7.*=affine2-g32")
    report(tmp_path, "quantize", many_experts(tmp_path / "source"), "-o", tmp_path / "out", *options)
    script = """
        const worst = text("#matrices tbody tr"), search = document.querySelector("input");
        search.value = "46.mlp.experts.255.";
        search.dispatchEvent(new Event("input"));
        const colours = (node) => ["color", "backgroundColor"].map((key) => getComputedStyle(node)[key]);
        return {
            worst, found: all("#matrices tbody tr").length, elements: all("*").length,
            overflow: document.documentElement.scrollWidth - innerWidth,
            bits: all("#bits .cell").slice(6, 9).map((cell) => cell.textContent),
            colours: [document.body, ...all(".cell")].map(colours),
        };"""
    shown = in_browser(tmp_path / "page.html", script, dark)
    assert shown["worst"].startswith("model.layers.7.mlp.experts.")
    assert (shown["found"], shown["bits"]) == (3, ["5.0", "3.0", "5.0"])
    assert shown["elements"] < 2000
    assert shown["overflow"] <= 0
    channels = np.array([[re.findall(r"\d+", colour)[:3] for colour in pair] for pair in shown["colours"]], float)
    luminance = (channels / 255) ** 2.2 @ [0.2126, 0.7152, 0.0722] + 0.05
    assert (luminance.max(1) / luminance.min(1)).min() > 4.2
    assert (luminance[0, 1] < luminance[0, 0]) == dark
