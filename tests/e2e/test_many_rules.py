"""Rules and a manifest's patterns cost time in proportion to their number plus the modules'."""

import json
import resource
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from support.command import bitmill_json
from support.experts import expert_modules, save_many_experts

pytestmark = pytest.mark.unsanitized


def saved_plan(selectors: list[str]) -> dict[str, Any]:
    rules = [f"{selector}=int8-g32" for selector in selectors]
    return {"bitmill_plan": 1, "format": "autoround", "scheme": "int4-g32", "rules": rules}


def overrides(keys: list[str]) -> dict[str, Any]:
    extra = {key: {"bits": 8} for key in keys}
    return {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": True, "extra_config": extra}


def in_braces(name: str) -> str:
    return ".".join(f"{{{word}}}" if word.isdigit() else word for word in name.split("."))


RECIPES: dict[str, Callable[[list[str]], dict[str, Any]]] = {
    "names": saved_plan,
    "globs": lambda names: saved_plan([name.replace("model", "*").replace("mlp", "*") for name in names]),
    "numbers": lambda names: saved_plan([in_braces(name) for name in names]),
    "expressions": lambda names: saved_plan([f"re:{name}$" for name in names]),
    "overrides": lambda names: overrides([f".*{name}.*" for name in names]),
}


def seconds_used() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


@pytest.mark.parametrize("kind", RECIPES)
def test_eight_times_the_job_takes_nowhere_near_64_times_as_long(tmp_path: Path, kind: str) -> None:
    seconds = []
    for layers in (2, 16):
        model, recipe = save_many_experts(tmp_path / str(layers), layers, 400), tmp_path / "recipe.json"
        chosen = expert_modules(layers // 2, 400)
        recipe.write_text(json.dumps(RECIPES[kind](chosen)))
        start = seconds_used()
        plan = bitmill_json("plan", model, "--recipe", recipe)
        seconds.append(seconds_used() - start)
        assert {module["name"] for module in plan["modules"] if module["scheme"] == "int8-g32"} == set(chosen)
    assert seconds[1] < 20 * max(seconds[0], 0.02)
