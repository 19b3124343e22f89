import contextlib
import datetime
import math
import time
import tomllib
from pathlib import Path

import pytest

import tfagents_lite as tfl
from tfagents_lite.agent.presets import AGENTS, presets_of
from tfagents_lite.cli.plan import Plan
from tfagents_lite.cli.runs import check_settings
from tfagents_lite.cli.settings_file import SettingsFile, parse_assignments
from tfagents_lite.cli.sweeps import parse_grid, parse_seeds

HEAD = 'agent = "DQN"\nenv = "CartPole-v1"\n'


def read(content, use_preset=False, **given):
    Path("s.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    plan = Plan.gather(SettingsFile(Path("s.toml")), given, use_preset)
    return plan, check_settings(plan)


@pytest.mark.parametrize(
    "content",
    [
        HEAD + "steps = 100_000\n[settings]\nhidden_units = [64, 32]\n",
        "\ufeffAgent = dqn\r\nenv = CartPole-v1\r\nsteps = 1e5\r\nHidden Units = 64,32\r\n",
        HEAD + "steps:\u00a0100k # many\nhidden-units = '64, 32'",
    ],
)
def test_settings_as_people_type_them(content):
    plan, settings = read(content)
    assert (plan.agent, plan.env, plan.steps) == ("DQN", "CartPole-v1", 100_000)
    assert settings.hidden_units == (64, 32)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("steps = 50,000", "comma could mark"),
        ("gamma = 0,99", "comma could mark"),
        ("hidden_units = 1,024", "not 1,024"),
        ("steps = 50.000", "ambiguous.*50 or 50000"),
        ("Replay capacity: 100.000", "ambiguous"),
        ("warmup_steps = '1.000'", "ambiguous"),
        ("hidden_units = [1.000, 64]", "ambiguous"),
        ("epsilon = linear(1, 0.05, 10.000)", "ambiguous"),
        ("env_kwargs.file = run#2.csv", "put the value in quotes"),
        ("env_kwargs.room = hall #2", "put the value in quotes"),
        ("reset_options.file = run#2.csv", "put the value in quotes"),
        ("env_kwargs.cash = 50.000", "50.0 or 50000"),
        ("env_kwargs.cash = 1.000.000", "could mean two things"),
        ("info_keys = hits#1", "put the value in quotes"),
        ("stop_at = nan", "finite"),
        ("stop_at = -inf", "finite"),
        ("stop_at = '1e999'", "valid number"),
        ("gamma = 2\n[env_kwargs]\ngamma = 1", "from 0 to 1"),
        ("gamma = 2", "from 0 to 1"),
        ("gama = 0.9", "Did you mean 'gamma'"),
        ("agent = 'A2C'", "set twice"),
        ("what is this", "expected '='"),
        ("x = " + "[" * 5000, "nested more than 16"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_names_its_line_and_cause(line, message):
    with pytest.raises(tfl.Error, match=f"s.toml, line 3: .*{message}"):
        read(HEAD + line)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("#" * 70_000, "64 KiB"),
        ("a = 1\n" * 501, "500 lines"),
        ("format_version = 4", "upgrade"),
        (HEAD.encode("utf-16"), "Save it as UTF-8"),
    ],
    ids=["size", "lines", "version", "encoding"],
)
def test_a_file_past_the_limits_is_refused(content, message):
    with pytest.raises(tfl.Error, match=message):
        read(content)


def test_arguments_beat_the_file_and_the_file_beats_the_preset():
    given = parse_assignments(["Batch-Size=7", "env_kwargs.sutton_barto_reward=True"])
    plan, settings = read(HEAD + "gamma = 0.5\nbatch_size = 3", use_preset=True, **given)
    assert (plan.steps, settings.gamma, settings.batch_size) == (50_000, 0.5, 7)
    assert settings.env_kwargs == {"sutton_barto_reward": True}


@pytest.mark.filterwarnings("error")
def test_what_has_one_meaning_is_read_without_a_word():
    plan, settings = read(
        HEAD + "gamma = 1.000\nsteps = 1.500k#many\nbatch_size = 8.0\nstop_at = none\n"
        "[env_kwargs]\nfile = 'run#2.csv'\nmap = large # or small\nflag = 'no'\nday: 2020-01-01\n"
        "nothing = null\nmass = 1.125\ntext = '''\na: b\n\n'''\nlast = word"
    )
    assert (settings.gamma, plan.steps, settings.batch_size, plan.stop_at) == (1, 1500, 8, None)
    assert settings.env_kwargs == {
        "file": "run#2.csv", "map": "large", "flag": "no", "day": datetime.date(2020, 1, 1),
        "nothing": None, "mass": 1.125, "text": "a: b\n\n", "last": "word",
    }  # fmt: skip


def test_arguments_are_as_strict_as_files():
    with pytest.raises(tfl.Error, match="ambiguous"):
        read(HEAD, steps="50.000")
    with pytest.raises(tfl.Error, match="ambiguous"):
        read(HEAD, **parse_assignments(["batch_size=1.000"]))
    assert parse_assignments(["env_kwargs.file=3#2.csv"]) == {"env_kwargs": {"file": "3#2.csv"}}
    unset = parse_assignments(["max_gradient_norm=null"])
    assert read(HEAD, **unset)[1].max_gradient_norm is None


def test_lines_inside_a_list_are_not_taken_for_settings():
    lists = 'env_kwargs.x = [\n"a: b",\n07:32:00,\n"""\nc = d\n""",\n]\nenv_kwargs.y = [[1],\n[2]]'
    kwargs = read(HEAD + lists)[1].env_kwargs
    assert kwargs == {"x": ["a: b", datetime.time(7, 32), "c = d\n"], "y": [[1], [2]]}


@pytest.mark.parametrize(
    ("text", "keys"),
    [("a,b", ["a", "b"]), ("[a, b]", ["a", "b"]), ("'a', 'b'", None), ('["a,b"]', ["a,b"])],
)
def test_info_keys_are_split_at_commas_outside_a_real_list(text, keys):
    with contextlib.nullcontext() if keys else pytest.raises(tfl.Error, match="line 3"):
        assert read(f"{HEAD}info_keys = {text}")[0].info_keys == keys


@pytest.mark.parametrize(
    ("text", "other"),
    [
        (".5", "0.5"),
        ("10k", "10000"),
        ("9,8", "9.8"),
        ("none", "null"),
        ("no", "false"),
        ("ON", "true"),
        ("5%", "a number"),
        ("(1, 2)", "a list"),
    ],
)
@pytest.mark.parametrize("table", ["env_kwargs", "reset_options"])
def test_an_envs_value_that_could_be_more_than_text_is_refused(table, text, other):
    with pytest.raises(tfl.Error, match="s.toml, line 4: .* could mean two things") as in_file:
        read(f"{HEAD}[{table}]\nx = {text}\ny = 1")
    with pytest.raises(tfl.Error, match=f"--set {table}.x") as in_argument:
        parse_assignments([f"{table}.x={text}"])
    for message in (str(in_file.value), str(in_argument.value)):
        assert other in message.partition("Write")[2]
        assert f'"{text}" for the text' in message
    assert parse_assignments([f'{table}.x="{text}"']) == {table: {"x": text}}


@pytest.mark.parametrize("text", ["1.2.3", "10.0.0.7", "2020/01/31", "4x4", "data/10k.csv"])
def test_text_that_can_be_nothing_else_needs_no_quotes(text):
    assert read(f"{HEAD}reset_options = none\nenv_kwargs.x = {text}")[1].env_kwargs == {"x": text}


def test_a_record_is_toml_and_keeps_every_env_kwarg():
    day = datetime.date(2020, 1, 1)
    kwargs = {"start": day, "limit": math.inf, "word": "inf", "gaps": [None], "cap": None}
    Plan("DQN", "CartPole-v1", settings={"env_kwargs": kwargs}).write(Path("record.toml"), {})
    assert tomllib.loads(Path("record.toml").read_text())["settings"]["env_kwargs"]["start"] == day
    assert SettingsFile(Path("record.toml")).values["env_kwargs"] == kwargs


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "content",
    [
        "a" + " " * 60_000 + "b",
        "a" + " " * 60_000 + "b = 1",
        "a: 1" + " " * 60_000 + "b",
        "\n" * 55_000 + "".join(f"a{i} = b\n" for i in range(490)),
        "a = " + '"\\' * 30_000,
        "a = x" + '\\"' * 30_000,
        "steps = " + "1" * 60_000 + "x",
        "gamma = " + "," * 60_000 + "x",
        "epsilon = linear(" + "," * 60_000,
        "env_kwargs.x = " + "1," * 30_000 + "x",
    ],
    ids=range(10),
)
def test_no_file_within_the_limits_takes_long(content):
    read(HEAD)
    began = time.process_time()
    with contextlib.suppress(tfl.Error):
        read(HEAD + content)
    assert time.process_time() - began < 1


def test_a_file_never_imports_an_env():
    plan, _ = read('agent = "DQN"\nenv = "mine.py:Env"')
    with pytest.raises(tfl.Error, match="never imports code"):
        plan.trusted_env()


def test_seeds_and_grids():
    assert parse_seeds("0-2, 7") == [0, 1, 2, 7]
    grid = parse_grid(["gamma=0.9, 0.99", "hidden_units=[8,8],[4]"])
    assert grid == {"gamma": ["0.9", "0.99"], "hidden_units": ["[8,8]", "[4]"]}
    assert parse_grid(['env_kwargs.Map="a,b",c']) == {"env_kwargs.Map": ['"a,b"', "c"]}
    with pytest.raises(tfl.Error, match="one network or several"):
        parse_grid(["hidden_units=64,64"])


@pytest.mark.parametrize("agent", AGENTS)
def test_every_preset_is_valid_and_shared_with_its_twin(agent):
    kind = getattr(tfl, agent)
    for preset in presets_of(agent):
        kind.Settings.read(agent, preset.settings)
    if agent not in ("IQL", "Bandit"):  # They have none.
        first = presets_of(agent)[0]
        tuned = kind.from_preset(f"tf/{first.env_id}", activation="elu").settings
        assert tuned == kind.Settings.read(agent, {**first.settings, "activation": "elu"})
    with pytest.raises(tfl.Error, match="no preset"):
        kind.from_preset("Taxi-v0")
