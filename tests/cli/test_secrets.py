"""A secret reaches the env and no file, and a user's text is shown only by name."""

import shlex
import zipfile
from pathlib import Path

import pytest

import tfagents_lite as tfl
from tests.helpers.commands import JobsHere, run
from tfagents_lite.cli import runs, tuning
from tfagents_lite.cli.run_files import read_changes
from tfagents_lite.cli.settings_file import SettingsFile, parse_assignments

ENV = """
import gymnasium
from tests.helpers.envs import Counter

def shop(api_key, db, branch=None):
    assert (api_key, db) == ("hunter" + "2", {"port": 5, "password": "hunter" + "3"})
    def trouble(env):
        if branch == "closed":
            raise KeyError(f"no such key: {api_key}")
    return Counter(trouble=trouble)

class Signed(gymnasium.Wrapper):
    def __init__(self, env, token, by):
        assert (token, by) == ("hunter" + "4", "zanzi" + "bar")
        super().__init__(env)
"""
SECRETS = ["--set=env_kwargs.api_key=hunter2", '--set=env_kwargs.db={port=5, password="hunter3"}']
SECRETS += ['--wrapper=mine.py:Signed(token="hunter4", by="zanzibar")']
QUICK = [f"--set={x}" for x in ("jit_compile=false", "hidden_units=4", "eval_episodes=1")]
OWN = ["a2c", "mine.py:shop", "--steps=40", "--out=out", *QUICK, *SECRETS]


@pytest.fixture(autouse=True)
def own_env(in_scratch_folder, monkeypatch):
    Path("mine.py").write_text(ENV)
    monkeypatch.setattr("tfagents_lite.cli.sweeps.open_jobs", JobsHere)
    monkeypatch.setattr(tuning, "open_jobs", JobsHere)


def files_with(text):
    def content(path):
        if not zipfile.is_zipfile(path):
            return path.read_bytes()
        with zipfile.ZipFile(path) as archive:
            return b"".join(map(archive.read, archive.namelist()))

    paths = list(Path("out").rglob("*"))
    assert not [path for path in paths if text in str(path)]
    found = (path for path in paths if path.is_file() and text.encode() in content(path))
    return {path.suffix for path in found}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*episodes")
def test_resume_asks_for_the_secrets_and_its_printed_command_takes_them(capsys):
    assert run("train", *OWN, "--set=env_kwargs.branch=timbuktu") == 0
    command = runs.resume_command(Path("out"), runs.read_plan(Path("out")))
    assert "zanzibar" not in command
    with pytest.raises(tfl.Error, match="env_kwargs.api_key, env_kwargs.db.password, .*token"):
        run(*shlex.split(command)[1:], "--steps=200")
    for secret in ("hunter2", "hunter3", "hunter4"):
        command = command.replace("<secret>", secret, 1)
    assert run(*shlex.split(command)[1:], "--steps=200") == 0
    assert [change.setting for change in read_changes(Path("out"))] == ["steps"]
    assert run(*shlex.split(command)[1:], "--steps=400", "--set=env_kwargs.branch=atlantis") == 0
    assert "env_kwargs" in {change.setting for change in read_changes(Path("out"))}
    assert run("evaluate", "out", "mine.py:shop", "--episodes=1", *SECRETS) == 0
    assert not files_with("hunter")
    assert files_with("atlantis") == files_with("zanzibar") == {".toml", ".tfl"}
    printed = str(capsys.readouterr())
    assert not [x for x in ("hunter", "timbuktu", "atlantis", "zanzibar") if x in printed]


@pytest.mark.slow
def test_a_sweep_hands_secrets_to_its_runs_and_numbers_a_users_text(capsys):
    command = ["sweep", *OWN, "--seeds=0"]
    assert run(*command, "--grid=env_kwargs.branch=timbuktu") == 0
    assert run(*command, "--grid=env_kwargs.branch=atlantis,timbuktu") == 0
    assert run("plot", "out", "--out=out/all.svg") == 0
    printed = str(capsys.readouterr())
    assert "1 of 2 runs to do" in printed
    assert "env_kwargs.branch=<text-2>" in printed
    assert not [x for x in ("hunter", "timbuktu") if x in printed]
    assert (files_with("hunter"), files_with("timbuktu")) == (set(), {".toml", ".tfl"})
    with pytest.raises(tfl.Error, match="holds a secret"):
        run(*command, "--grid=env_kwargs.branch=sql://me:hunter5@host/db,other")


@pytest.mark.slow
def test_arguments_can_be_dropped_from_beside_a_secret(monkeypatch):
    monkeypatch.setattr(tfl.Agent, "export", lambda self, base: base)
    Path("mine.py").write_text("from tests.helpers.envs import *\nshop = lambda **_: Counter()")
    assert run("train", *OWN[:-2], "--set=env_kwargs.size=3") == 0
    only = '--set=env_kwargs={api_key="hunter2"}'
    assert run("resume", "out", "--env=mine.py:shop", "--steps=200", only) == 0
    assert list(tfl.load("out").settings.env_kwargs) == ["api_key"]


@pytest.mark.slow
def test_a_search_keeps_a_secret_out_of_its_journal_even_when_the_env_tells_it(capsys):
    with pytest.raises(tfl.Error, match="no such key: <secret>"):
        run("tune", *OWN, "--set=env_kwargs.branch=closed", "--set=run_eagerly=true")
    assert not files_with("hunter")
    assert "hunter" not in str(capsys.readouterr())


@pytest.mark.parametrize(
    "line",
    ['api_key = "hunter2', "password: hunter#2", "api_key = hunter,2", "url = a://b:hunter@c#d"],
)
def test_a_refusal_does_not_quote_a_secret(line):
    Path("s.toml").write_text(f"[env_kwargs]\n{line}")
    with pytest.raises(tfl.Error, match="line 2") as in_file:
        SettingsFile(Path("s.toml"))
    with pytest.raises(tfl.Error, match="env_kwargs") as in_argument:
        parse_assignments([f"env_kwargs={{{line}"])
    assert "hunter" not in f"{in_file.value}{in_argument.value}"
