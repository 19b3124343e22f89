import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.agents import ROOT

SCRIPT = Path(__file__).with_name("user_script.py")


@pytest.mark.parametrize(
    "checker",
    [["mypy", "--follow-imports=silent"], ["pyright", "--pythonpath", sys.executable]],
    ids=lambda checker: checker[0],
)
def test_a_checker_finds_each_wrong_setting_and_nothing_else(checker, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # Or it looks for a newer version.
    command = [sys.executable, "-m", *checker, str(SCRIPT)]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    found = {int(line) for line in re.findall(r"user_script.py:(\d+)[:\d]*[ -]*error", report)}
    lines = enumerate(SCRIPT.read_text().splitlines(), 1)
    assert found == {number for number, line in lines if line.endswith("# wrong")}, report
