"""Looking at a checkpoint's folder as a whole."""

import hashlib
import json
from pathlib import Path
from typing import Any

INDEX = "model.safetensors.index.json"
# A runtime takes a folder that holds any of these for a checkpoint.
MANIFESTS = (
    "config.json", INDEX, "quantization_config.json", "quantize_config.json", "hf_quant_config.json",
    "per_linear_quant.json", "manifest.json",
)  # fmt: skip


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def contents(folder: Path) -> dict[str, str]:
    """A digest of every file, by its path within the folder."""
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def contents_but_card(folder: Path) -> dict[str, str]:
    """For outputs of one model under two names, which the model card tells."""
    return {name: digest for name, digest in contents(folder).items() if name != "README.md"}


def looks_whole(folder: Path) -> bool:
    return any((folder / name).exists() for name in MANIFESTS)
