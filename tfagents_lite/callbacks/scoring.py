"""Callbacks that score the policy and act on the score."""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tfagents_lite.callbacks.periodic import Logs, Periodic
from tfagents_lite.envs.playing import StoppedError
from tfagents_lite.errors import SettingsError
from tfagents_lite.ops import derive_seed
from tfagents_lite.running.evaluation import Best, Evaluation, Evaluator, excess_cost
from tfagents_lite.running.games.scoring import GameEvaluator
from tfagents_lite.running.games.trainer import GameTrainer
from tfagents_lite.running.hooks import Callback, Stage
from tfagents_lite.values import score_text, whole_number

# `Evaluate` suggests sampling if its score is below training's by this share of the larger one.
_SAMPLING_GAP = 0.5
_OUTCOMES = ("wins", "draws", "losses")
_MONITORS = tuple(f"eval/{x}" for x in ("return", "return_std", "length", "success"))
_GAME_MONITORS = tuple(f"eval/{x}" for x in _OUTCOMES)


def _scores(result: Evaluation) -> dict[str, float]:
    scores = {
        "eval/return": result.mean_return,
        "eval/return_std": result.std_return,
        "eval/length": float(result.lengths.mean()),
    }
    shares = {"cost": result.mean_cost, "success": result.success_rate}
    shares |= {x: getattr(result, x) for x in _OUTCOMES}
    scores |= {f"eval/{name}": x for name, x in shares.items() if x is not None}
    return scores | {f"eval/return/{agent}": x for agent, x in result.agent_returns.items()}


def _limit_of(model: Any) -> float | None:
    return getattr(model, "cost_limit", None)  # A team has none.


def _game_tags(evaluator: Evaluator) -> list[str]:
    if not isinstance(evaluator, GameEvaluator):
        return []
    each = [f"eval/return/{agent}" for agent in evaluator.agents]
    return each + [*_GAME_MONITORS] * evaluator.competitive + ["eval/rating"] * evaluator.self_play


class _Rank(NamedTuple):
    within_limit: float
    """0, or minus the cost's excess."""
    monitored: float
    mean_return: float


class _Ranked(NamedTuple):
    """A policy with the key that it is compared by."""

    best: Best
    rank: _Rank


class Evaluate(Periodic):
    """Score the policy in envs of its own, and keep the best as `agent.best`.

    It logs `eval/return`, `eval/return_std`, `eval/length` and, if the env tells, `eval/success`
    and `eval/cost`. Every evaluation plays the same episodes. Ties go to the higher return, and
    then to the latest. A best from elsewhere, such as an earlier `fit`, is scored again first.
    Under a `cost_limit` it is the best within that, or if there is none, the least costly.

    Against an opponent it also logs `eval/wins`, `eval/draws` and `eval/losses`. In self-play it
    logs `eval/rating`, and returns within two standard errors of the highest count as ties.

    Args:
        env: Where to play. By default, new copies of the agent's env.
        every: Steps between evaluations. By default, each epoch.
        episodes: How many to play each time. The default is 10, or 100 against an opponent or
            under a `cost_limit`.
        max_steps: Cuts each episode, as in `Agent.evaluate`.
        restore_best_weights: When `fit` ends, put the best weights back into the agent.
        deterministic: As in `Agent.evaluate`.
        options: Passed to `reset`, in place of the setting `reset_options`.
        monitor: The tag by which the best is chosen.
        mode: Whether its `"max"` or its `"min"` is best. By default the highest return or
            success, wins or draws, and the lowest of the others.
        opponent: As in `Agent.evaluate`.
    """

    stage = Stage.SCORE
    tags: Sequence[str] = (*_MONITORS, *_GAME_MONITORS, "eval/rating", "eval/cost")

    def __init__(
        self,
        env: Any = None,
        every: int | None = None,
        episodes: int | None = None,
        max_steps: int | None = None,
        restore_best_weights: bool = False,
        deterministic: bool | None = None,
        options: Mapping[str, Any] | None = None,
        monitor: str = "eval/return",
        mode: str | None = None,
        opponent: Any = None,
    ) -> None:
        super().__init__(every)
        self.deterministic, self.options, self.opponent = deterministic, options, opponent
        self.monitor = "eval/" + str(monitor).strip().lower().removeprefix("eval/")
        known = _MONITORS + _GAME_MONITORS
        if self.monitor not in known or mode not in (None, "max", "min"):
            raise SettingsError(
                f"Evaluate keeps the best by one of {', '.join(known)}, at its 'max' or "
                f"'min'; not by {monitor!r} at {mode!r}."
            )
        usual = (
            "max"
            if self.monitor in ("eval/return", "eval/success", "eval/wins", "eval/draws")
            else "min"
        )
        self._sign = 1 if (mode or usual) == "max" else -1
        self._greedy_and_training: tuple[float, float] | None = None
        self.env, self.episodes = (
            env,
            None if episodes is None else whole_number("episodes", episodes),
        )
        self.max_steps = None if max_steps is None else whole_number("max_steps", max_steps)
        self.restore_best_weights = restore_best_weights
        self._evaluator: Evaluator | None = None
        # What this callback last put in `agent.best`, and the best that it has ever put there.
        # They differ only if another `Evaluate` has replaced `agent.best` in between.
        self._latest: _Ranked | None = None
        self._highest: _Ranked | None = None

    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin()
        if not (self._greedy or self._stochastic):
            name = type(self.model).__name__
            raise SettingsError(f"{name}'s policy is deterministic, so Evaluate cannot sample it.")
        self._greedy_and_training, self._played, self._seen_monitor = None, False, False
        self._open()
        assert self._evaluator is not None
        if self.monitor == "eval/success" and not self._evaluator.has_info:
            raise SettingsError(
                "Evaluate cannot keep the best by eval/success, since a TensorFlow env has no info "
                "to tell of it. Give Evaluate a Gymnasium env, or use monitor='eval/return'."
            )
        if self.monitor in _GAME_MONITORS and not self._evaluator.competitive:
            raise SettingsError(
                f"Evaluate cannot keep the best by {self.monitor} without an opponent."
            )
        self.tags = (*_MONITORS, "eval/cost", *_game_tags(self._evaluator))
        self.overdue = self.model.unscored_step == self.model.timeline_step

    def _open(self) -> None:
        self.release()
        self._evaluator = self.model.evaluator(
            self.env, opponent=self.opponent, options=self.options
        )

    @property
    def _greedy(self) -> bool:
        return self.deterministic is None or self.deterministic

    def _how(self) -> tuple[Any, ...]:
        """The arguments of an evaluator's `run` that follow the seed."""
        stop = lambda: self.model.stop_training  # noqa: E731
        return self.max_steps, self.deterministic, stop, self.params["report"]

    def _count(self) -> int:
        competitive = self._evaluator and self._evaluator.competitive
        return self.episodes or (100 if competitive or _limit_of(self.model) is not None else 10)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if not (self._due(self.params["steps_per_epoch"]) or self.overdue):
            return
        agent = self.model
        # Stays set if the evaluation is cut short, so that the next fit makes up for it.
        agent.unscored_step, self.overdue = agent.timeline_step, False
        with contextlib.suppress(StoppedError):
            logs.update(_scores(self._score_present()))
            evaluator, trainer = self._evaluator, self._trainer
            if isinstance(evaluator, GameEvaluator) and evaluator.competitive:
                if evaluator.self_play and isinstance(trainer, GameTrainer):
                    logs["eval/rating"] = trainer.rate(evaluator, self._count(), *self._how())
            elif "train/return" in logs and self.env is None and self.options is None:
                self._greedy_and_training = logs["eval/return"], logs["train/return"]
            agent.unscored_step = None

    def _score_present(self) -> Evaluation:
        """Score the present weights, and make them the best if they are."""
        agent = self.model
        self.rescore_best()
        result = self._play()
        if agent.best is None or self._latest is None or self._rank(result) >= self._latest.rank:
            self._set_best(agent.timeline_step, agent.get_weights(), result)
        return result

    def _rank(self, result: Evaluation) -> _Rank:
        # An env may set the key only when it succeeds, so its absence is no error here.
        score = self._sign * _scores(result).get(self.monitor, 0.0)
        excess = excess_cost(result.mean_cost, _limit_of(self.model))
        rank = _Rank(-excess, score, result.mean_return)
        if self._highest and self._evaluator and self._evaluator.self_play:
            # Beating random play is soon mastered, and luck must not keep an early policy.
            error = result.std_return / len(result.returns) ** 0.5
            if self.monitor == "eval/return" and score + 2 * error >= self._highest.rank.monitored:
                return max(rank, self._highest.rank)
        return rank

    def has_scored_best(self) -> bool:
        """Whether `agent.best` has its score from this callback, under the present settings."""
        if any([self._new_changes(), self._envs_changed()]):
            self._open()
        return self._latest is not None and self._latest.best is self.model.best

    def rescore_best(self) -> None:
        """Score `agent.best` again, unless its score is from this callback's env and episodes."""
        agent = self.model
        if not self.has_scored_best() and agent.best is not None:
            with agent.using_best():
                result = self._play()
            self._set_best(agent.best.steps, agent.best.weights, result)

    def _set_best(self, steps: int, weights: list[Any], result: Evaluation) -> None:
        best = Best(result.mean_return, steps, weights, result.mean_cost)
        self.model.best, self._latest = best, _Ranked(best, self._rank(result))
        if self._highest is None or self._latest.rank >= self._highest.rank:
            self._highest = self._latest

    def _play(self) -> Evaluation:
        seed = derive_seed(self.model.seed, "periodic evaluation")
        assert self._evaluator is not None
        result = self._evaluator.run(self._count(), seed, *self._how())
        if result.costs is None and _limit_of(self.model) is not None:
            raise SettingsError(
                "cost_limit needs a number in info['cost'], which Evaluate's env does not give."
            )
        self._seen_monitor |= self.monitor in _scores(result)
        self._played = True
        return result

    def _warn_of_misleading_scores(self) -> None:
        if self._played and not self._seen_monitor:
            warnings.warn(
                "No evaluated episode ended with is_success or success in its info, so all "
                "policies tied at no success, and the best is the one with the highest return.",
                stacklevel=2,
            )
        if self._greedy_and_training and self._greedy and self._stochastic:
            greedy, training = self._greedy_and_training
            if training - greedy > _SAMPLING_GAP * max(abs(training), abs(greedy)):
                warnings.warn(
                    f"The policy scores {score_text(greedy)} with its likeliest actions, but "
                    f"{score_text(training)} in training, where it samples. It may need to sample: "
                    "evaluate with deterministic=False, or --sample on the command line.",
                    stacklevel=2,
                )

    def on_train_end(self, logs: Logs | None = None) -> None:
        agent = self.model
        self._warn_of_misleading_scores()
        if not self.restore_best_weights or agent.best is None:
            return
        if not self.has_scored_best() and self._highest is None:
            with contextlib.suppress(StoppedError):
                self._score_present()
        if self._highest is not None:
            agent.best, self._latest = self._highest.best, self._highest
            agent.set_weights(agent.best.weights)

    def release(self) -> None:
        evaluator, self._evaluator = self._evaluator, None
        self._latest = self._highest = None
        if evaluator is not None:
            evaluator.close()


class StopAtReturn(Callback):
    """Stop once a return reaches `target`, at a cost within any `cost_limit`.

    Args:
        target: The return to reach.
        monitor: The tag to watch. By default `eval/return` if `Evaluate` is among the
            callbacks, and otherwise `train/return`.
    """

    def __init__(self, target: float, monitor: str | None = None) -> None:
        super().__init__()
        self.target, self.monitor = float(target), monitor

    def on_train_begin(self, logs: Logs | None = None) -> None:
        evaluated = any(isinstance(other, Evaluate) for other in self.params["callbacks"])
        self._tag = self.monitor or ("eval/return" if evaluated else "train/return")
        if not self._tag.startswith(("train/", "info/", "eval/" if evaluated else "train/")):
            raise SettingsError(
                f"StopAtReturn would wait for ever: no callback logs {self._tag!r}."
            )

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        cost = logs.get("eval/cost" if self._tag.startswith("eval/") else "train/greedy_cost")
        allowed = not excess_cost(cost, _limit_of(self.model))
        if allowed and self._tag in logs and logs[self._tag] >= self.target:
            self.model.stop_training = True
