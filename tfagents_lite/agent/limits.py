"""What `fit` and `export` say when a policy is not known to keep to its `cost_limit`."""

import warnings
from typing import TYPE_CHECKING, Any

from tfagents_lite.agent import saving
from tfagents_lite.running.evaluation import clearly_over, excess_cost
from tfagents_lite.running.reports import History
from tfagents_lite.values import score_text

if TYPE_CHECKING:
    from tfagents_lite.agent.agent import Agent

_ADVICE = "Train for longer, or check that any policy can meet it."


def warn_after_fit(agent: "Agent", history: History) -> None:
    limit, logs, best = agent.cost_limit, history.history, agent.best
    if limit is None:
        return
    name, greedy = f"cost_limit={limit:g}", logs.get("train/greedy_cost")
    if "eval/cost" in logs and best is not None and best.mean_cost is not None:
        if excess_cost(best.mean_cost, limit):
            _warn(f"No evaluation met {name}: the lowest cost was {score_text(best.mean_cost)}.")
    elif greedy and clearly_over(greedy[-1], limit):
        _warn(f"The policy's last episodes cost {score_text(greedy[-1])}, which is over {name}.")
    elif not greedy and "train/cost_multiplier" in logs:
        advice = "Train for longer, or give the env a time limit."
        _warn(f"{name} has not acted yet, since no episode that measures it has ended.", advice)


def warn_before_export(agent: "Agent", score: dict[str, Any] | None) -> None:
    limit, best, cost = agent.cost_limit, agent.best, (score or {}).get("mean_cost")
    if limit is None:
        return
    name = f"cost_limit={limit:g}"
    met = best is not None and not excess_cost(best.mean_cost, limit)
    if cost is None:
        advice = "Call evaluate first, or export the best that an Evaluate callback has kept."
        _warn(f"No evaluation has shown that this policy meets {name}.", advice)
    elif met and saving.holds_best(agent):
        # It was chosen close to the limit, so other episodes may put it just over.
        if clearly_over(cost, limit):
            advice = "It met that in training's evaluations, so give those more episodes."
            _warn(f"This policy costs {score_text(cost)}, which is over {name}.", advice)
    elif excess_cost(cost, limit):
        advice = "agent.best meets it: export inside agent.using_best()." if met else _ADVICE
        _warn(f"This policy costs {score_text(cost)}, which is over {name}.", advice)


def _warn(problem: str, advice: str = _ADVICE) -> None:
    warnings.warn(f"{problem} {advice}", stacklevel=4)
