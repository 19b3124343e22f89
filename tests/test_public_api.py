"""Every public name, argument and flag is a lasting promise."""

import importlib
import inspect

import pydantic
import pytest
import tensorflow as tf
import typer

import tfagents_lite as tfl
from tests.helpers.agents import ALL, ROOT, small, train
from tfagents_lite.cli.main import app
from tfagents_lite.envs.checking import Report
from tfagents_lite.reporting.history import History
from tfagents_lite.running.evaluation import Best, Evaluation
from tfagents_lite.serving.client import ExportedPolicy

FIXTURES = ROOT / "tests" / "fixtures"


def arguments(name, function):
    """One line per argument, so that adding an optional one removes no line."""
    yield name
    for place, x in enumerate(inspect.signature(function).parameters.values()):
        if x.name not in ("self", "cls"):
            where = f" at {place}" if x.kind == x.POSITIONAL_OR_KEYWORD else ""
            yield f"{name}({x.name}{where}){'' if x.default is x.empty else f' = {x.default!r}'}"


def members(name, kind):
    """All that `kind` offers, whichever of our classes defines it."""
    # pydantic rewrites a class's signature at its first use, which may be in an earlier test.
    yield from arguments(name, kind.__init__ if issubclass(kind, pydantic.BaseModel) else kind)
    ours = [base for base in kind.__mro__ if base.__module__.startswith("tfagents_lite")]
    for key in {key for x in ours for key in (*vars(x), *vars(x).get("__annotations__", ()))}:
        if not key.startswith(("_", "on_")):
            member = getattr(kind, key, None)
            function = inspect.isfunction(member) or inspect.ismethod(member)
            yield from arguments(f"{name}.{key}", member) if function else [f"{name}.{key}"]


def attributes(name):
    """What an agent holds once it is built, and the fields of the batch that it trains on."""
    fields = []

    class Noting(getattr(tfl, name)):
        def train_step(self, batch, key):
            fields[:] = batch._fields
            return {}

    agent = small(name, kind=Noting, run_eagerly=True)
    train(agent, 20)
    yield from (f"tfl.{name}.{key}" for key in vars(agent) if not key.startswith("_"))
    yield from (f"tfl.{name} batch.{field} at {at}" for at, field in enumerate(fields))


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
        lines |= set(attributes(agent))
    for name, command in typer.main.get_command(app).commands.items():
        flags = (flag for x in command.params for flag in x.opts + x.secondary_opts)
        lines |= {f"tfagents-lite {name} {flag}" for flag in flags}
    return lines


def test_the_public_surface_is_the_pinned_one():
    pinned, present = set((FIXTURES / "api.txt").read_text().splitlines()), public_lines()
    assert sorted(pinned - present) == [], "a promise was broken"
    inherited = {line.replace("tfl.Agent", f"tfl.{name}") for line in pinned for name in ALL}
    assert sorted(present - pinned - inherited) == [], "add these to api.txt, or make them private"


@pytest.mark.parametrize(
    "path",
    [
        "agents.agent.Agent",
        *(f"agents.{name.lower()}.{name}" for name in ALL),
        "agents.loading.load",
        "envs.checking.Report",
        "serving.client.ExportedPolicy",
        "training.evaluation.Best",
        "training.evaluation.Evaluation",
        "training.history.History",
    ],
)
def test_a_path_from_a_released_api_reference_can_be_imported(path):
    module, _, name = path.rpartition(".")
    assert getattr(importlib.import_module(f"tfagents_lite.{module}"), name).__name__ == name


def test_a_policy_gives_its_distribution_as_the_manual_says():
    distribution = small("PPO").policy.distribution(tf.zeros((1, 2)), tf.constant([[True, False]]))
    assert distribution.prob([0]).numpy() == [1]
