"""Every public name, argument and flag is a lasting promise, and so is each stored format."""

import inspect
import json
import shutil

import numpy as np
import pytest
import typer

import tfagents_lite as tfl
from tests.helpers.agents import ALL, ROOT, train
from tests.helpers.commands import run
from tfagents_lite.cli.main import app
from tfagents_lite.envs.checking import Report
from tfagents_lite.serving.client import ExportedPolicy
from tfagents_lite.training.evaluation import Best, Evaluation
from tfagents_lite.training.history import History

FIXTURES = ROOT / "tests" / "fixtures"


def arguments(name, function):
    """One line per argument, so that adding an optional one removes no line."""
    yield name
    for place, x in enumerate(inspect.signature(function).parameters.values()):
        if x.name not in ("self", "cls"):
            where = f" at {place}" if x.kind == x.POSITIONAL_OR_KEYWORD else ""
            yield f"{name}({x.name}{where}){'' if x.default is x.empty else f' = {x.default!r}'}"


def members(name, kind):
    shared = kind is not tfl.Agent and kind.__init__ is tfl.Agent.__init__
    yield from [name] if shared else arguments(name, kind)
    own = [base for base in kind.__mro__ if base.__module__.startswith("tfagents_lite")]
    for base in own:
        for key in {*vars(base), *vars(base).get("__annotations__", ())}:
            member = getattr(kind, key, None)
            # An inherited method is listed under the public class that has it first.
            inherited = kind is not tfl.Agent and member is getattr(tfl.Agent, key, ...)
            if not (key.startswith(("_", "on_")) or inherited):
                function = inspect.isroutine(member)
                yield from arguments(f"{name}.{key}", member) if function else [f"{name}.{key}"]


def surface(name, thing):
    if inspect.ismodule(thing):
        for key in thing.__all__:
            yield from surface(f"{name}.{key}", getattr(thing, key))
    elif inspect.isclass(thing) and not issubclass(thing, Exception):
        yield from members(name, thing)
    else:
        yield from arguments(name, thing) if inspect.isroutine(thing) else [name]


def public_lines():
    lines = set(surface("tfl", tfl))
    for kind in (History, Evaluation, Best, Report, ExportedPolicy):
        lines |= {line for line in members(kind.__name__, kind) if "." in line.split("(")[0]}
    for agent in ALL:
        lines |= {f"tfl.{agent}.Settings.{x}" for x in getattr(tfl, agent).Settings.model_fields}
    for name, command in typer.main.get_command(app).commands.items():
        flags = (flag for x in command.params for flag in x.opts + x.secondary_opts)
        lines |= {f"tfagents-lite {name} {flag}" for flag in flags}
    return lines


def test_the_public_surface_is_the_pinned_one():
    pinned, present = set((FIXTURES / "api.txt").read_text().splitlines()), public_lines()
    assert sorted(pinned - present) == [], "a promise was broken"
    assert sorted(present - pinned) == [], "add these to api.txt, or make them private"


@pytest.mark.parametrize("name", ALL)
@pytest.mark.filterwarnings("ignore:The saved episodes")  # Another CPU rounds differently.
def test_a_checkpoint_of_format_1_opens_whole(name):
    expected = json.loads((FIXTURES / "v1" / "expected.json").read_text())[name]
    agent = tfl.load(FIXTURES / "v1" / f"{name}.tfl")
    assert (agent.steps, agent.updates) == (expected["steps"], expected["updates"])
    for key, value in agent.predict(expected["observations"]).items():
        np.testing.assert_allclose(value, expected[key], atol=1e-5)
    train(agent, 100)
    assert agent.updates > expected["updates"]


def test_a_run_of_format_1_opens_with_its_settings_and_its_export():
    expected = json.loads((FIXTURES / "v1" / "expected.json").read_text())["run"]
    shutil.copytree(FIXTURES / "v1" / "run", "old")
    for key, value in tfl.load_policy("old").predict(expected["observations"]).items():
        np.testing.assert_allclose(value, expected[key], atol=1e-5)
    assert run("train", "--config=old/settings.toml", "--out=again") == 0
    assert tfl.load("again").settings == tfl.load("old").settings
    assert run("resume", "old", "--steps=400") == 0
    assert tfl.load("old").steps == 400
