"""What a search's trials show."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import optuna
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter
from optuna.trial import FrozenTrial

from tfagents_lite.cli.tables import write_table
from tfagents_lite.cli.tuning.space import Dimension, Space
from tfagents_lite.cli.tuning.study import last_score, outcome
from tfagents_lite.reporting.plotting import save_figure
from tfagents_lite.values import printable

# With fewer, the best quarter would be a single trial.
LEAST_FOR_IMPORTANCE = 5
_COLUMNS = 4
_STYLES: dict[str, dict[str, Any]] = {
    "pruned": {"s": 14, "facecolors": "none", "edgecolors": "0.6"},
    "complete": {"s": 16, "color": "C0"},
    "best": {"s": 110, "color": "C1", "marker": "*"},
}


def write_trials(trials: Sequence[FrozenTrial], space: Space, path: Path) -> None:
    rows = [[x.number, outcome(x), last_score(x), *space.texts(x.params).values()] for x in trials]
    write_table(path, [["trial", "outcome", "score", *space.dimensions], *rows])


def importances(trials: Sequence[FrozenTrial]) -> dict[str, float]:
    """How far each setting's values in the best quarter are from an even spread (PED-ANOVA)."""

    def merit(trial: FrozenTrial) -> tuple[int, float]:
        score = last_score(trial)
        return (0, 0.0) if score is None else (max(trial.intermediate_values), score)

    # Optuna would leave out the pruned and the diverged, which show best what does harm.
    ranked = optuna.create_study(direction="maximize")
    for rank, x in enumerate(sorted(trials, key=merit)):
        ranked.add_trial(
            optuna.create_trial(params=x.params, distributions=x.distributions, value=rank)
        )
    # Against the whole space, or a setting on which the search has settled would seem idle.
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(
        target_quantile=0.25, evaluate_on_local=False
    )
    return optuna.importance.get_param_importances(ranked, evaluator=evaluator)


def _scatter(
    axes: Axes, name: str, dimension: Dimension, groups: dict[str, list[FrozenTrial]]
) -> None:
    choices = getattr(dimension.distribution, "choices", None)
    for kind, trials in groups.items():
        places = [x.params[name] for x in trials]
        if choices:  # Spread a little, so that equal trials do not hide each other.
            places = [choices.index(x.params[name]) + 0.05 * (x.number % 7 - 3) for x in trials]
        axes.scatter(places, np.array(list(map(last_score, trials))), label=kind, **_STYLES[kind])
    if choices:
        axes.set_xticks(range(len(choices)), list(map(printable, choices)), parse_math=False)
        axes.set_xlim(-0.5, len(choices) - 0.5)
    elif getattr(dimension.distribution, "log", False):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
    inside = f"\n{dimension.before}x{dimension.after}" if dimension.before else ""
    axes.set_xlabel(name + inside, parse_math=False)


def plot_importance(
    trials: Sequence[FrozenTrial], best: FrozenTrial, space: Space, title: str, path: Path
) -> None:
    """Bars for how much each setting mattered, and below them each trial's score against it."""
    shares = importances(trials)
    columns = min(len(shares), _COLUMNS)
    heights = [1 + 0.25 * len(shares), *[2.3] * math.ceil(len(shares) / columns)]
    figure = Figure(figsize=(11, sum(heights)), layout="constrained")
    above, below = np.ravel(
        cast(Any, figure.subfigures(2, height_ratios=[heights[0], sum(heights[1:])]))
    )
    bars = above.subplots()
    bars.bar_label(
        bars.barh(list(shares)[::-1], list(shares.values())[::-1]), fmt="{:.0%}", padding=3
    )
    title = f"{printable(title)}: which settings mattered, in {len(trials)} trials"
    bars.set_title(title, parse_math=False)
    bars.set_xticks([])
    bars.spines[["top", "right", "bottom"]].set_visible(False)
    groups = {kind: [x for x in trials if outcome(x) == kind] for kind in _STYLES} | {
        "best": [best]
    }
    panels = below.subplots(len(heights) - 1, columns, sharey=True, squeeze=False)
    for axes, name in zip(panels.flat, shares, strict=False):
        _scatter(axes, name, space.dimensions[name], groups)
        axes.spines[["top", "right"]].set_visible(False)
    for axes in panels.flat[len(shares) :]:
        axes.remove()
    for axes in panels[:, 0]:
        axes.set_ylabel("last score")
    bars.legend(
        *panels[0, 0].get_legend_handles_labels(), loc="lower right", frameon=False, ncols=3
    )
    save_figure(figure, path)
