"""The settings that a search varies, and the values that each may take."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from optuna import distributions

from tfagents_lite.cli import runs
from tfagents_lite.cli.assignments import TABLES, plain_name
from tfagents_lite.cli.plan import Plan
from tfagents_lite.cli.sweeps import parse_grid, varied
from tfagents_lite.errors import SettingsError
from tfagents_lite.values import parse_number

_RANGE = re.compile(r"\b(log|uniform)\s*\(([^()]*)\)", re.IGNORECASE)
# Scores from different tasks cannot be compared.
_TASK = (*TABLES, "wrappers")
_FORMS = "NAME=A,B,C, NAME=uniform(LOW,HIGH) or NAME=log(LOW,HIGH)"


def default_space(agent: str, steps: int) -> dict[str, str]:
    """The settings that most often decide a run's score, as `--space` would give them."""
    gradient = {
        "learning_rate": f"linear(log(0.0002,0.005),0.00002,{steps})",
        "gamma": "0.9,0.95,0.98,0.99,0.995",
    }
    replay = gradient | {"batch_size": "32,64,128,256", "n_step": "1,3,5"}
    rollouts = gradient | {
        "gae_lambda": "0.8,0.9,0.95,1",
        "entropy_weight": "log(0.0001,0.05)",
        "activation": "tanh,relu",
    }
    critics = replay | {"tau": "log(0.002,0.05)"}
    normalized = critics | {"normalization": "batch,layer,none", "normalize_rewards": "true,false"}
    noisy = normalized | {"noise": "gaussian,ou", "noise_scale": "log(0.05,0.8)"}
    return {
        "DQN": replay
        | {
            "target_update_steps": "log(50,2000)",
            "epsilon": f"linear(1,log(0.01,0.3),{max(steps // 3, 1)})",
            "longest_repeat": "1,10,40",
            "activation": "tanh,relu",
            "dueling": "true,false",
        },
        "A2C": rollouts | {"rollout_length": "4,8,16,32,64", "normalize_advantages": "true,false"},
        "PPO": rollouts
        | {"rollout_length": "32,128,512", "batch_size": "64,128,256", "passes": "4,10,20"},
        "DDPG": noisy,
        "TD3": noisy,
        "SAC": normalized | {"temperature": "log(0.003,0.5)"},
        "XQC": critics | {"policy_delay": "1,2,3"},
        "PGPE": {
            "learning_rate": "log(0.02,1)",
            "sigma": "log(0.03,1)",
            "population_size": "16,32,64",
            "hidden_units": "[],[16],[32,32]",
        },
    }[agent]


def _refusal(plan: Plan, name: str, text: str) -> SettingsError | None:
    try:
        runs.check_settings(varied(plan, {name: text}, "--space"))
    except SettingsError as error:
        return error
    return None


@dataclasses.dataclass(frozen=True)
class Dimension:
    """One setting. What is drawn goes between `before` and `after`, as inside a schedule."""

    distribution: distributions.BaseDistribution
    before: str = ""
    after: str = ""

    def text(self, drawn: Any) -> str:
        short = float(f"{drawn:.3g}") if isinstance(drawn, float) else drawn
        return f"{self.before}{short}{self.after}"


def _range(plan: Plan, name: str, spec: str, found: re.Match[str]) -> Dimension:
    before, after, log = spec[: found.start()], spec[found.end() :], found[1].lower() == "log"
    try:
        low, high = (float(parse_number(end)) for end in found[2].split(","))
    except ValueError:
        raise SettingsError(f"--space {name}={spec}: expected {_FORMS}.") from None
    if not (0 if log else -math.inf) < low < high < math.inf or _RANGE.search(after):
        floor = " above 0 and" * log
        raise SettingsError(f"--space {name}={spec}: expected one range, LOW{floor} below HIGH.")
    for end in (low, high):
        if error := _refusal(plan, name, f"{before}{int(end) if end.is_integer() else end}{after}"):
            raise SettingsError(f"--space {name}={spec}: {error}")
    if low.is_integer() and _refusal(plan, name, f"{before}{min(low + 0.5, high)}{after}"):
        return Dimension(distributions.IntDistribution(int(low), int(high), log), before, after)
    return Dimension(distributions.FloatDistribution(low, high, log), before, after)


def _dimension(plan: Plan, name: str, spec: str) -> Dimension:
    if found := _RANGE.search(spec):
        return _range(plan, name, spec, found)
    (choices,) = parse_grid([f"{name}={spec}"], "--space").values()
    for choice in choices:
        if error := _refusal(plan, name, choice):
            raise SettingsError(f"--space {name}={spec}: {error}")
    if len(choices) < 2:
        raise SettingsError(
            f"--space {name}={spec} is one value. Fix it with --set, or give {_FORMS}."
        )
    return Dimension(distributions.CategoricalDistribution(choices))


class Space:
    def __init__(self, plan: Plan, specs: Mapping[str, str]) -> None:
        self._plan, self.specs = plan, dict(sorted(specs.items()))
        self.dimensions = {name: _dimension(plan, name, x) for name, x in self.specs.items()}

    def texts(self, drawn: Mapping[str, Any]) -> dict[str, str]:
        return {name: x.text(drawn[name]) for name, x in self.dimensions.items()}

    def plan_for(self, drawn: Mapping[str, Any]) -> Plan:
        return varied(self._plan, self.texts(drawn), "--space")


def gather(plan: Plan, arguments: Sequence[str], use_default: bool) -> Space:
    """The agent's own space, less what the user has fixed, and with each `--space` over it."""
    specs: dict[str, str] = {}
    for argument in arguments:
        name, _, spec = argument.partition("=")
        name = plain_name(name)
        if name.partition(".")[0] in _TASK:
            raise SettingsError(f"--space {name} would change the task that is scored. Use sweep.")
        if name in specs or name in plan.given:
            raise SettingsError(
                f"{name} is given twice. Either search it with one --space, or set it."
            )
        specs[name] = spec.strip()
    usual = default_space(plan.agent, plan.steps) if use_default else {}
    specs = {name: spec for name, spec in usual.items() if name not in plan.given} | specs
    if not specs:
        raise SettingsError(f"There is nothing to search. Add --space {_FORMS}.")
    return Space(plan, specs)
