"""Driving the Jinja engine through tests/unit/template_tool.c, and templates that use all that it has."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from support.command import execute, tool


def render(scratch: Path, templates: Sequence[str], variables: Sequence[Any] = ({},)) -> list[list[dict[str, str]]]:
    """For each template and each set of variables, {"text": ...} or {"error": ...}."""
    path = scratch / "cases.json"
    path.write_text(json.dumps({"cases": [{"template": text, "variables": variables} for text in templates]}))
    answers = iter(execute(tool("template_tool"), path).stdout.split("\n"))
    return [[json.loads(next(answers)) for _ in variables] for _ in templates]


VARIABLES = {
    "messages": [{"role": "system", "content": " Be brief.\n"}, {"role": "user", "content": "Größe?"}],
    "s": "\u2003 Ab'c é\"𝔘\x7f\xa0 <x>\n",
    "d": {"b": 1, "A": [2.5, None, True], "items": {}, "pop": 1e16},
    "n": [3, 1, 2],
    "bos_token": "<s>",
    "tools": None,
}

CHATML = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if tools %}{{ tools|tojson }}{% endif %}{% if add_generation_prompt %}<assistant>{% endif %}"
)

EXPRESSIONS = r"""
1 + 2 * 3 ** 2, 2 ** 3 ** 2, -2 ** 2, 7 // -2, -7 % 3, 7 / 2, 1e3, 0.1 + 0.2, 1e-5, true + 1, -0.0, 2 ~ 3 * 2
s, [s], ("a",), (), d, "it's", ['"'], none, [missing], 'a' "b", '\x41\u00e9\101\\\n'
s|tojson, d|tojson(indent=2), d|tojson(sort_keys=true, separators=(",", ":"))
s|tojson(true), {1: (2,)}|tojson(indent=0)
s[0], s[-2], s[99], s[2:8], s[8:2], s[::-1], s[-3:], s[1::3], n[1:], n[::-1], n[-9:9], n[5], n.0, n[1:-5:-1], s|length
d.b, d["A"][0], d.items()|list, d["items"], d.pop, d["pop"], d["keys"] is defined, n.append is defined, none.x, s.x
d.get("b"), d.get("z"), d.get("z", 2), d.keys()|list, d.values()|length, dict(d, c=1), {"a": 1, "a": 2}, {"a": {"b": 1}}
1 < 2 < 3, 1 < 3 < 2, "b" >= "a", [1, 2] < [1, 3], 1 == 1.0, (1,) == [1], missing == missing, d == dict(d), none != 0
"c" in s, "" in s, 2 in n, "b" in d, 1 not in missing, not 1 in n
0 or "x", 1 and [], (1 if false), 1 if 0 else 2 if 1 else 3
s.strip(), s.lstrip(), s.rstrip("\n>"), s.strip("\u2003\n A")
s|trim, s.split(), s.split(" "), s.split(none, 1), s.split(" ", 1)
s.startswith(("x", "\u2003")), s.endswith("\n"), s.find("𝔘")
s.rfind(" "), s.find("?"), s.count(" "), s.replace(" ", "_", 1)
s.upper(), s|lower, s.title(), s|title, "éB"|capitalize
"İ ΟΔΟΣ ΣΑ".lower(), "a\r\nb\x0bc\n".splitlines(), "-".join("ab")
"{}{{{}}}".format(1, "a"), "ab".removeprefix("a"), "ab".removesuffix("a"), 12|replace(1, 3), "ab" * 2, 2 * [1], n + [4]
"<" + s|safe + "'", s|safe ~ "<", (s|safe)[1:] + "&", s|safe|trim|string + "&", s|safe|tojson + "<"
"a\n\nb\n"|indent, "a\n\nb"|indent(2, first=true), "a\n\nb"|indent("> ", blank=true)
missing|default("x"), ""|default("x"), ""|d("x", true), none|default(1)
missing|length, missing|list, missing|trim, missing|items|list
" 12 "|int, "1.9"|int, "x"|int(7), 2.9|int, "1e2"|float, none|float, true|int, -3|abs, -2.5|abs, ""|int
n|first, n|last, []|first, n|reverse|list, s|reverse, n|sort
n|sort(reverse=true), n|min, n|max, n|sum, n|join("+"), "aAb"|unique|list
d|dictsort, d|dictsort(true), {"a": 2, "b": 1}|dictsort(by="value")
messages|sort(attribute="content")|join(",", "role")
messages|map(attribute="role")|map("upper")|list
messages|map(attribute="x.y", default={"y": 1})|list, n|map("default", 1)|list
messages|selectattr("role", "equalto", "user")|list
messages|rejectattr("x")|list, n|select("odd")|list, n|reject("in", [1])|list
(1 if []|select else 0), none|selectattr("x")|list, range(3)|list
range(5, 0, -2)|list, range(4)[1:]|list, namespace(a=1).a
s is string, d is mapping, d is sequence, missing is iterable
none is iterable, true is number, true is integer, 1 is true
4 is divisibleby 2, 1 is not none, none is sameas none, 1 is eq(1)
2 is gt 1, range is callable, 1.0 is float, 0 is boolean
strftime_now("%d %b %Y, %B %m %H:%M %%"), strftime_now is defined, d.items.type, n|join(",", missing)
"""

TEMPLATES = [
    CHATML,
    *("{{ " + line + " }}" for line in EXPRESSIONS.strip().split("\n")),
    "a\n  {% if 1 %}\n  b\n\t{# c #}\n  {%+ endif +%}\n {{ 1 }} {% if 1 %} \n{% endif -%} "
    "\n\xa0z {#- #} {{- 2 -}} }}\n\n",
    "a\r\n{% if 1 %}\r\nb\r{% endif %}\n  {% set x = 'c\r\n' %}{{ x }}{{ {'a': {'b': '}}'}} }}{#-#} \n",
    "{% for x in n %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last, loop.length,"
    " loop.previtem, loop.nextitem }}{% else %}none{% endfor %}{% for x in missing %}{% else %}none{% endfor %}",
    "{% for x in n if x != 1 %}{{ x, loop.last, loop.length }}{% endfor %}",
    "{% for k, (a, b) in [(1, 'xy')] %}{{ b }}{% endfor %}",
    "{% set ns = namespace(t=0) %}{% for x in n if ns.t < 4 %}{% set ns.t = ns.t + x %}{{ x }}{% endfor %}{{ ns.t }}",
    "{% for x in n %}{% if x == 1 %}{% continue %}{% elif x == 2 %}{% break %}{% endif %}{{ x }}{% endfor %}"
    "{% for x in n %}{% break %}{% else %}else{% endfor %}",
    "{% for x in n %}{% set y %}a{% break %}{% endset %}b{% endfor %}",
    "{% set y = 0 %}{% for x in n %}{{ y }}{% set y = x %}{{ y }}{% endfor %}{{ y }}{{ x }}",
    "{% set a, b = 1, 2 %}{{ b }}",
    "{% for x in n %}[{{ bos_token }}{{ s }}]{% endfor %}{% set bos_token = 1 %}{% set s = s %}{{ bos_token }}",
    "{% macro f(a, b=a + 1, c=none) %}{{ a, b, c, late }}{% if a %}{{ f(a - 1, c=1) }}{% endif %}{% endmacro %}"
    "{% set late = 1 %}{{ f(2) + '<' }}{% macro g(bos_token) %}{{ bos_token, x }}{% endmacro %}"
    "{% for x in n %}{{ g() }}{% endfor %}",
    "{% set x | trim | upper %} a {% set y = 1 %}{% endset %}{{ x, y }}",
    "{% filter replace('a', 'b') %}aa{% endfilter %}",
    "{% generation %}{% set x = 1 %}{{ x }}{% endgeneration %}{{ x }}",
]


CALL_FORMS = ("object", "quoted", "null", "openai", "sharegpt")


def calling(form: str) -> dict[str, Any]:
    """One conversation with a call of a tool, as data sets write it."""
    arguments = {"city": "Köln", "days": [1, 2]}
    city = {"type": "string", "description": "Its name"}
    schema = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    function = {"name": "weather", "description": "Forecasts.", "parameters": schema}
    if form == "sharegpt":
        call = json.dumps({"name": "weather", "arguments": arguments})
        turns = {"human": "Q", "function_call": call, "observation": "R", "gpt": "A"}
        return {"conversations": [{"from": a, "value": b} for a, b in turns.items()], "tools": json.dumps([function])}
    given = json.dumps(arguments, ensure_ascii=False) if form in ("quoted", "openai") else arguments
    calls = [{"id": "call00200", "type": "function", "function": {"name": "weather", "arguments": given}}]
    messages = [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": None if form in ("null", "openai") else "", "tool_calls": calls},
        {"role": "tool", "content": "R", "tool_call_id": "call00200", "name": "weather"},
        {"role": "assistant", "content": "A"},
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": function}]}


def showing_calls(content: str, arguments: str) -> str:
    calls = f"{{% for c in m.tool_calls %}}{{% set a = c.function.arguments %}}({arguments}){{% endfor %}}"
    return f"{{% for m in messages %}}{content}{calls};{{% endfor %}}"
