"""A family's forward pass heeds no key of config.json that the model's own code ignores."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from peers.test_families import our_logits
from peers.tiny_configs import RUN
from peers.tiny_models import tiny_model
from support.places import ROOT

# transformers has no code for LLaDA2, whose publisher's is a relative of Ling's. These are keys of that code which
# transformers' Ling lacks, and keys that the publishers' own code reads beside those of transformers.
BAILING_KEYS = "score_function norm_head moe_shared_expert_intermediate_size moe_router_enable_expert_bias"
CODE = {"llada2_moe": "bailing_hybrid", "kimi_k2": "deepseek_v3", "step3p5": "step3p7"}
PUBLISHERS_KEYS = {
    "deepseek_v2": "use_mla scoring_func",
    "hunyuan_v1_dense": "use_cla use_qk_norm",
    "hunyuan_v1_moe": "use_cla use_qk_norm",
    "llada2_moe": f"{BAILING_KEYS} use_bias",
    "bailing_hybrid": f"{BAILING_KEYS} expert_swiglu_limit_list share_expert_swiglu_limit_list",
}
# What transformers reads for every model, in its masks and its RoPE.
SHARED_KEYS = "is_causal rope_scaling rope_parameters rope_theta original_max_position_embeddings"


def keys_in(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        keys = node.get("key", [])
        yield from [keys] if isinstance(keys, str) else keys
        yield from node.get("only", {})
        for member in node.values():
            yield from keys_in(member)


def keys_of_any_family() -> set[str]:
    sections = [json.loads(path.read_text()).get("forward") for path in (ROOT / "families").glob("*.json")]
    return {key.split(".")[0] for section in sections for key in keys_in(section)}


def keys_of_own_code(model_type: str) -> set[str]:
    """Every word in the code of the type's config and model, which is more than the keys that they read."""
    import transformers

    name = CODE.get(model_type, model_type).removesuffix("_text")
    folder = Path(transformers.__file__).parent / "models" / name
    code = "".join((folder / f"{part}_{name}.py").read_text() for part in ("configuration", "modeling"))
    code = re.sub(r'(?s)""".*?"""|#[^\n]*', "", code)
    return set(re.findall(r"\w+", f"{code} {PUBLISHERS_KEYS.get(model_type, '')} {SHARED_KEYS}"))


@pytest.mark.parametrize("name", [name for name in RUN if "-" not in name])
def test_foreign_keys_change_nothing(name: str, tmp_path: Path) -> None:
    """Each foreign key gets a value of no setting's type, so that merely reading it is a refusal."""
    model, ids, _ = tiny_model(name)
    config = json.loads((model / "config.json").read_text())
    text = config.get("text_config", config.get("llm_config", config))
    foreign = keys_of_any_family() - keys_of_own_code(text["model_type"]) - set(text)
    assert len(foreign) > 30
    text |= {key: [["foreign"]] * 3 for key in foreign}
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    (tmp_path / "model/model.safetensors").symlink_to(model / "model.safetensors")
    assert np.array_equal(our_logits(tmp_path / "model", ids, tmp_path), our_logits(model, ids, tmp_path))
