"""The code in the README and the manual runs as it is written."""

import re
import shlex
from pathlib import Path

import pytest

import tfagents_lite as tfl
from benchmarks.defaults import AGENTS_OF_PAGE, defaults_table, memory_table, shared_tables
from benchmarks.pages import DOCS, filled
from examples.offers import write_visits
from tests.helpers.agents import ALL, ROOT
from tests.helpers.commands import run
from tfagents_lite.cli.plan import Plan
from tfagents_lite.cli.runs import check_settings
from tfagents_lite.cli.settings_file import SettingsFile
from tools import stubs

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page):
    return re.findall(r"^```(python|sh|toml)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", filter(blocks, PAGES), ids=lambda page: page.name)
@pytest.mark.slow
def test_a_pages_code_runs(page):
    if page.name == "jax-envs.md":
        pytest.skip("make test-jax runs it")
    names = {"__name__": "page"}
    write_visits("visits.csv", customers=1000, seed=0)
    write_visits("april.csv", customers=300, seed=1)
    for language, code in blocks(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif language == "toml":
            Path("s.toml").write_text(code)
            check_settings(Plan.gather(SettingsFile(Path("s.toml")), {}, use_preset=True))
        else:
            for line in re.findall(r"^tfagents-lite (.*)", code, re.M):
                line = line.replace(" savedmodels/", f" {shlex.quote(str(ROOT))}/savedmodels/")
                assert run(*shlex.split(line, comments=True)) == 0


@pytest.mark.parametrize("page", AGENTS_OF_PAGE)
def test_an_agents_page_has_the_defaults_of_the_code(page):
    current = filled(page, defaults=defaults_table(AGENTS_OF_PAGE[page]))
    assert (DOCS / page).read_text("utf-8") == current, "Run `make defaults`."


def test_the_other_pages_have_the_defaults_of_the_code():
    assert (DOCS / "settings.md").read_text("utf-8") == filled("settings.md", **shared_tables())
    assert (DOCS / "memory.md").read_text("utf-8") == filled("memory.md", defaults=memory_table())


def test_the_stub_for_editors_has_the_settings_of_the_code():
    assert stubs.PATH.read_text("utf-8") == stubs.stub(), "Run `make defaults`."


def names_explained_in(page):
    """Names in code font, as `name` or `name=...`, outside code blocks and generated tables."""
    text = (DOCS / page).read_text("utf-8")
    prose = re.sub(r"^```.*?^```|^<!-- \w+ -->.*?^<!-- end -->", "", text, flags=re.M | re.S)
    return {code.partition("=")[0] for code in re.findall(r"`([^`]+)`", prose)}


@pytest.mark.parametrize("agent", ALL)
def test_every_setting_is_explained_on_the_agents_page_or_among_the_shared_ones(agent):
    (page,) = (page for page, agents in AGENTS_OF_PAGE.items() if agent in agents)
    shared = re.findall(r"^\| `(\w+)`", (DOCS / "settings.md").read_text("utf-8"), re.M)
    explained = names_explained_in(page) | set(shared)
    assert getattr(tfl, agent).Settings.model_fields.keys() - explained == set()
