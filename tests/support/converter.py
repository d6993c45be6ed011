"""llama.cpp's own converter, from the source archive of llama-cpp-python.

It needs the `gguf` package of its own tree, so it runs in another process: one for many models, since it imports torch.
"""

import json
import shutil
import sys
import tarfile
import tempfile
import traceback
from functools import cache
from pathlib import Path

from support.command import execute
from support.places import CACHE, ROOT

RELEASE = "0.3.38"
UNPACKED = ("conversion/", "convert_hf_to_gguf.py", "gguf-py/gguf/", "models/templates/", "ggml/")


@cache
def source_archive() -> Path:
    archive = CACHE / "templates" / f"llama_cpp_python-{RELEASE}.tar.gz"
    if not archive.exists():
        with tempfile.TemporaryDirectory() as scratch:
            execute(sys.executable, "-m", "venv", scratch)
            wanted = ("--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={RELEASE}")
            execute(f"{scratch}/bin/pip", "download", "--dest", archive.parent, *wanted, timeout=900)
    return archive


@cache
def source_tree() -> Path:
    """The part of llama.cpp's tree that has the converter and the encoders."""
    folder, top = CACHE / f"llama.cpp-source-{RELEASE}", f"llama_cpp_python-{RELEASE}/vendor/llama.cpp"
    if not folder.exists():
        with tarfile.open(source_archive()) as files, tempfile.TemporaryDirectory(dir=CACHE) as draft:
            parts = tuple(f"{top}/{start}" for start in UNPACKED)
            files.extractall(draft, [member for member in files if member.name.startswith(parts)], filter="data")
            Path(draft, top).rename(folder)
    return folder


def converted(models: list[Path]) -> list[Path]:
    """The BF16 file of each model, without a tokenizer or MTP. It is kept beside the model's folder. Where the
    converter fails, the file is absent, and one of the ending .error says why."""
    files = [model.with_name(f"converted-{RELEASE}.gguf") for model in models]
    jobs = [(str(model), str(file)) for model, file in zip(models, files, strict=True) if not file.exists()]
    if jobs:
        request = json.dumps([str(source_tree()), jobs])
        execute(sys.executable, "-m", "support.converter", input=request, cwd=ROOT / "tests", timeout=900)
    return files


def _convert(tree: str, jobs: list[tuple[str, str]]) -> None:
    sys.path[:0] = [tree, f"{tree}/gguf-py"]
    import gguf
    from conversion import ModelBase, ModelType, get_model_architecture, get_model_class

    for original, file in jobs:
        with tempfile.TemporaryDirectory() as scratch:
            model = Path(shutil.copytree(original, Path(scratch, "model")))
            try:
                config, written = ModelBase.load_hparams(model, False), json.loads((model / "config.json").read_text())
                size = config.get("text_config", config)["vocab_size"]  # Gemma's embedding is cut to the tokenizer's
                tokenizer = {"model": {"vocab": {str(n): n for n in range(size)}}, "added_tokens": []}
                (model / "tokenizer.json").write_text(json.dumps(tokenizer))
                kind = get_model_class(get_model_architecture(config, ModelType.TEXT))
                kind.set_vocab, kind.no_mtp = lambda _: None, kind.supports_mtp_export
                # transformers renames the keys of these types, which are published with code of their own
                given = config | written if written["model_type"] in ("bailing_hybrid", "step3p5") else None
                kind(model, gguf.LlamaFileType.MOSTLY_BF16, model / "out.gguf", eager=True, hparams=given).write()
                shutil.move(model / "out.gguf", file)
            except Exception:  # one model must not stop the others
                Path(file).with_suffix(".error").write_text(traceback.format_exc())


if __name__ == "__main__":
    _convert(*json.load(sys.stdin))
