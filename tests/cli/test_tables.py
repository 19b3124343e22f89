"""`train --data` on a table, and `estimate`."""

import csv
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image

import tfagents_lite as tfl
from tests.helpers.agents import python, same_weights
from tests.helpers.commands import run
from tfagents_lite.cli import runs, study, tables
from tfagents_lite.cli.plan import Plan
from tfagents_lite.cli.settings_file import SettingsFile
from tfagents_lite.errors import DataError

TINY = ["--set=hidden_units=8", "--set=jit_compile=false", "--seed=0"]
ROLES = {"action": "offer", "reward": "none", "episode": "customer", "time": "day"}
COLUMNS = {"observation": ["home region", "spent, $net$"], **ROLES, "probability": "p"}
FLAGS = [
    '--observation=home region, "spent, $net$"',
    "--probability=p",
    *(f"--{role}={name}" for role, name in ROLES.items()),
]


def write_log(path="log.csv", seed=0, delimiter=",", customers=200):
    """Two visits for each customer. A voucher earns 1 in the north, and a call elsewhere."""
    random = np.random.default_rng(seed)
    rows = [["customer", "day", "home region", "spent, $net$", "offer", "none", "p"]]
    for visit in range(2 * customers):
        region, offer = random.choice(["north", "south"]), random.choice(["voucher", "call"])
        paid = int((region == "north") == (offer == "voucher"))
        rows.append(
            [f"c{visit // 2:03}", visit, region, round(random.random(), 6), offer, paid, 0.5]
        )
    if delimiter == ";":
        rows = [["Visits"], *([str(x).replace(".", ",") for x in row] for row in rows)]
    with Path(path).open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    return tfl.Dataset.from_table(path, **COLUMNS)


def train(agent, out, *more, data="log.csv"):
    assert run("train", agent, f"--data={data}", f"--out={out}", *TINY, *more) == 0


def figures(folder):
    return json.loads(Path(folder, "estimate.json").read_text())


def trained_on(folder, part):
    return np.isin(part.row_ids(), tfl.load(folder).trained_rows()).any(axis=0)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A bandit's run on a file with semicolons and decimal commas, the file, and its dataset."""
    folder = tmp_path_factory.mktemp("tables")
    data = write_log(folder / "log.csv", delimiter=";", customers=800)
    more = ["--steps=150", "--set=learning_rate=0.02"]
    train("bandit", folder / "run", *FLAGS, *more, data=folder / "log.csv")
    return folder / "run", folder / "log.csv", data


def test_a_table_becomes_an_export_and_an_estimate_of_whole_held_out_episodes(finished):
    out, _, data = finished
    policy, found = tfl.load_policy(out), figures(out)
    assert policy.act({"home region": "north", "spent, $net$": 0.3}) == "voucher"
    assert policy.act({"home region": "south", "spent, $net$": None}) == "call"
    kept, held = data.split(0.2)
    assert trained_on(out, kept).all()
    assert not trained_on(out, held).any()
    assert (found["verdict"], found["episodes"], found["gamma"]) == ("better", 160, 0.99)
    assert found["estimate"] == pytest.approx(1.99, abs=0.15)  # The bandit's own gamma gives 1.
    assert found["logged_return"] == pytest.approx(held.returns(0.99).mean())
    assert Image.open(out / "estimate.png").format == "PNG"


@pytest.mark.slow
def test_estimate_takes_a_runs_columns_unless_others_are_given(finished, capsys):
    out, path, _ = finished
    new = write_log(seed=1)
    for source in (out, out / "savedmodel/1", next((out / "checkpoints").glob("*.tfl"))):
        run("estimate", source, "--data=log.csv", "--gamma=0.5", "--out=e.png")
        assert str(tfl.estimate_return(tfl.load(out), new, 0.5)) in capsys.readouterr().out
    assert Image.open("e.png").format == "PNG"
    run("estimate", out, "--data=log.csv", "--episode=")
    assert "400 whole episodes" in capsys.readouterr().out
    shutil.copytree(out / "savedmodel", "served")
    with pytest.raises(tfl.Error, match="--observation, --action, --reward"):
        run("estimate", "served", f"--data={path}")
    run("estimate", "served", f"--data={path}", *FLAGS)
    assert "Left out: 640 episodes" in capsys.readouterr().out


@pytest.mark.slow
def test_resuming_and_config_keep_the_split_and_notice_a_changed_file(capsys):
    data = write_log()
    more = [*FLAGS, "--hold-out=0.25", "--hold-out-by=time", "--set=gamma=0.5"]
    train("iql", "a run", *more, "--steps=10")
    text = capsys.readouterr().out
    assert str(data) in text
    assert "tfagents-lite estimate 'a run' --data FILE" in text
    assert run("train", "--config=a run/settings.toml", "--steps=20", "--out=whole") == 0
    assert run("resume", "a run", "--steps=20") == 0
    assert same_weights(tfl.load("a run"), tfl.load("whole"))
    assert trained_on("a run", data).tolist() == [True] * 300 + [False] * 100
    assert figures("a run") == figures("whole")
    assert figures("whole")["logged_return"] == pytest.approx(data.returns(0.5)[150:].mean())
    capsys.readouterr()
    run("estimate", "whole", "--data=log.csv")
    assert figures("whole")["summary"] in capsys.readouterr().out

    lines = Path("log.csv").read_text().splitlines()
    Path("log.csv").write_text("\n".join(lines[:-1]))  # Only a held-out row goes.
    with pytest.raises(tfl.Error, match="log.csv has changed"):
        run("resume", "a run", "--steps=30")
    assert figures("a run")["steps"] == 20


@pytest.mark.slow
def test_a_refused_estimate_leaves_the_export_and_no_older_estimate(finished, monkeypatch, capsys):
    def refuse(*_, **__):
        raise DataError("The log lacks it.")

    shutil.copytree(finished[0], "run")
    monkeypatch.setattr(tfl, "estimate_return", refuse)
    assert run("resume", "run", "--steps=160") == 0
    assert "There is no estimate. The log lacks it." in capsys.readouterr().out
    assert tfl.load_policy("run/savedmodel/2").card["agent"] == "Bandit"
    assert Path("run/result.json").exists()
    assert not any(Path("run").glob("estimate.*"))


@pytest.mark.slow
def test_an_npz_keeps_its_labels_and_is_held_out_only_on_request():
    data = write_log()
    data.save("log.npz")
    train("dqn", "all", "--steps=5", data="log.npz")
    assert trained_on("all", data).all()
    assert not Path("all/estimate.json").exists()
    assert tfl.load("all").act({"home region": "north", "spent, $net$": 0}) in ("voucher", "call")
    train("dqn", "half", "--steps=5", "--hold-out=0.5", data="log.npz")
    assert figures("half")["episodes"] == 100


def test_a_tables_defaults_and_any_column_names_survive_the_settings_file():
    odd = ["a, b", 'say "hi"', "x = 1 # y", "[z]", "none", "<text>", "1.50", "true"]
    given = {"agent": "iql", "data": "t.csv", "action": "007", "reward": "null", "decimal": ","}
    plan = Plan.gather(None, given | {"observation": odd + list(map(str, range(600)))}, True)
    assert (plan.steps, plan.hold_out, plan.observation[:8]) == (20_000, 0.2, odd)
    plan.write(Path("settings.toml"), {})
    assert runs.read_plan(Path()).columns == plan.columns
    assert (plan.action, plan.reward) == (["007"], "null")
    assert runs.read_plan(Path(), hold_out="0").hold_out == 0
    assert runs.read_plan(Path(), data="t.npz").columns == {}
    other = Plan.gather(None, {"agent": "iql", "data": "t.npz"}, True)
    assert (other.steps, other.hold_out) == (100_000, None)


def test_a_settings_file_names_columns_without_quotes():
    text = "agent: iql\ndata: t.csv\nobservation: age, home town\naction: [a, b]\nreward: r"
    Path("s.toml").write_text(text)
    columns = Plan.gather(SettingsFile(Path("s.toml")), {}, True).columns
    assert columns == {"observation": ["age", "home town"], "action": ["a", "b"], "reward": "r"}


def test_the_action_space_can_be_named():
    write_log()
    columns = {"observation": ["offer"], "action": ["spent, $net$"], "reward": "none"}
    data = tables.read_table("log.csv", columns | {"action_space": "box(0, 5)"})
    assert data.action_space == spaces.Box(0, 5, ())
    data = tables.read_table(
        "log.csv", columns | {"action": ["day"], "action_space": "Discrete(500)"}
    )
    assert data.action_space == spaces.Discrete(500)


def test_the_readers_advice_is_an_option_that_works():
    rows = [f"{x} kg,{x % 2},1" for x in range(40)]
    Path("t.csv").write_text("\n".join(['"it\'s, big",a,r', *rows]))
    columns = {"observation": ["it's, big"], "action": ["a"], "reward": "r"}
    with pytest.raises(DataError) as refusal:
        tables.read_table("t.csv", columns)
    (names,) = shlex.split(str(refusal.value).partition("--categories=")[2].removesuffix("."))
    assert (
        len(tables.read_table("t.csv", columns | {"categories": tables.column_names(names)})) == 40
    )


NEEDED = "--data=log.csv --observation=p --action=offer --reward=none"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train iql --data=log.csv --action=a", "--observation, --reward. It has: 'customer', 'd"),
        ("train iql --data=gone.csv", "no file at gone.csv"),
        ("train dqn CartPole-v1 --reward=r --time-format=%Y", "--reward, --time-format would"),
        ("train dqn --data=log.npz --episode=e", "--episode would have no effect"),
        ("estimate run --data=log.npz --episode=e", "--episode would have no effect"),
        ("train dqn CartPole-v1 --hold-out=0.1", "hold_out needs"),
        (f"train iql {NEEDED} --hold-out=1", "hold_out='1'"),
        (f"train iql {NEEDED} --hold-out-by=time", "--time"),
        (f"train iql {NEEDED} --hold-out=0 --hold-out-by=time", "hold_out_by would have no"),
        (f"train iql {NEEDED} --action-space=Box(3,1)", "expected Discrete"),
        (f"train iql CartPole-v1 {NEEDED}", "cannot play an env"),
        (f"sweep iql {NEEDED.replace('--', '--set=')}", "takes no table"),
        (f"tune iql {NEEDED.replace('--', '--set=')}", "takes no data"),
        ("record random CartPole-v1 --out=new.csv", "cannot write the table"),
    ],
)
def test_a_mistake_is_named_before_a_run_is_made(arguments, message):
    write_log(delimiter=";")
    with pytest.raises(tfl.Error, match=message):
        run(*arguments.split())
    assert not Path("runs").exists()


def test_missing_columns_are_named_before_tensorflow_is_imported():
    write_log()
    code = (
        "import atexit, sys; from tfagents_lite.cli.main import main;"
        "atexit.register(lambda: print('tensorflow' in sys.modules));"
        f"sys.argv[1:] = ['train', 'iql', '--data', {str(Path('log.csv').resolve())!r}]\n"
        "try: main()\nexcept SystemExit as error: print(error)"
    )
    assert python("-c", code).stdout.endswith("'offer', 'none', 'p'.\nFalse\n")


@pytest.mark.parametrize("agent", ["IQL", "Bandit"])
def test_agents_without_presets_are_listed_and_have_a_search_space(agent, capsys):
    run("presets", agent.lower()), run("presets"), run("train", "--help")
    text = capsys.readouterr().out
    assert text.startswith(f"{agent} has no presets")
    assert agent in text.partition("Usage:")[2]
    plan = Plan.gather(None, {"agent": agent, "env": "CartPole-v1"}, True)
    assert "learning_rate" in study.search_space(plan, [], True).specs
