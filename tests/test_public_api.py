"""What the package exports."""

import inspect
import re

import tfagents_lite as tfl
from tests.helpers.agents import ROOT, python


def test_every_exported_name_resolves():
    modules = [x for name in tfl.__all__ if inspect.ismodule(x := getattr(tfl, name))]
    assert len(modules) == 13
    assert [(x, name) for x in modules for name in x.__all__ if not hasattr(x, name)] == []


def test_importing_the_package_does_not_import_tensorflow():
    code = "import sys, tfagents_lite as tfl; tfl.Error; print('tensorflow' in sys.modules)"
    assert python("-c", code).stdout.strip() == "False"


def test_the_reference_names_exactly_what_is_exported():
    listed = re.findall(r"^::: tfagents_lite\.(\S+)", (ROOT / "docs/api.md").read_text(), re.M)
    without_new_methods = {"A2C", "DDPG", "DQN", "IQL", "PPO", "SAC", "TD3", "XQC", "Error"}
    assert set(listed) == set(tfl.__all__) - without_new_methods
