"""Reading the page of --report: its data, and what a browser makes of it."""

import html
import json
import re
import shutil
from pathlib import Path
from typing import Any

import pytest

from support.command import execute

# The browser opens one local file, and has no use for the network.
FLAGS = (
    "--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND", "--window-size=1280,900", "--dump-dom",
)  # fmt: skip

WATCH = '<script>const faults = []; addEventListener("error", (event) => faults.push(event.message));</script>'
PROBE = """<script>
const all = (selector) => [...document.querySelectorAll(selector)];
const text = (selector) => document.querySelector(selector).innerText;
const press = (selector, label) => all(selector + " button").find((button) => button.textContent === label).click();
const answer = (() => { %s })();
document.documentElement.textContent = "ANSWER" + JSON.stringify({ answer, faults }) + "END";
</script>"""


def page_data(page: Path) -> Any:
    return json.loads(re.findall(r'<script id="data" type="application/json">(.*?)</script>', page.read_text())[0])


def in_browser(page: Path, script: str, dark: bool = False) -> Any:
    """What `script`, a function's body, returns once Chromium has drawn the page without an error."""
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not browser:
        pytest.skip("Chromium is not installed")
    probed = page.with_name("probed.html")
    probed.write_text(page.read_text().replace("<body>", "<body>" + WATCH, 1) + PROBE % script)
    scheme = f"--blink-settings=preferredColorScheme={int(not dark)}"
    shown = execute(browser, *FLAGS, scheme, f"--user-data-dir={page.parent / 'profile'}", probed.as_uri(), timeout=120)
    found = re.findall(r"ANSWER(\{.*\})END", shown.stdout)
    assert found, "the script failed"
    result = json.loads(html.unescape(found[0]))
    assert not result["faults"]
    return result["answer"]
