"""The code in the README and the manual runs as it is written."""

import re
import shlex
from pathlib import Path

import pytest

import tfagents_lite as tfl
from tests.helpers.agents import ALL, ROOT
from tests.helpers.commands import run
from tfagents_lite.cli.config import Config
from tfagents_lite.cli.plan import Plan
from tfagents_lite.cli.runs import check_settings

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page):
    return re.findall(r"^```(python|sh|toml)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", filter(blocks, PAGES), ids=lambda page: page.name)
def test_a_pages_code_runs(page):
    names = {"__name__": "page"}
    for language, code in blocks(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif language == "toml":
            Path("s.toml").write_text(code)
            check_settings(Plan.gather(Config(Path("s.toml")), {}, use_preset=True))
        else:
            for line in re.findall(r"^tfagents-lite (.*)", code, re.M):
                line = line.replace(" savedmodels/", f" {shlex.quote(str(ROOT))}/savedmodels/")
                assert run(*shlex.split(line, comments=True)) == 0


def test_every_setting_is_explained():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    settings = {name for agent in ALL for name in getattr(tfl, agent).Settings.model_fields}
    assert [name for name in settings if not re.search(rf"\b{name}\b", text)] == []
