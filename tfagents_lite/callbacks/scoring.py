"""Callbacks that score the policy and act on the score."""

import contextlib
import dataclasses
from typing import Any

from tfagents_lite.callbacks.periodic import Logs, Periodic
from tfagents_lite.envs.episodes import StoppedError
from tfagents_lite.errors import SettingsError
from tfagents_lite.running.evaluation import Best, Evaluation, Evaluator
from tfagents_lite.running.hooks import Callback
from tfagents_lite.seeds import derive_seed
from tfagents_lite.values import whole_number


class Evaluate(Periodic):
    """Score the deterministic policy in envs of its own, and keep the best as `agent.best`.

    It logs `eval/return`, `eval/return_std` and `eval/length`. Every evaluation plays the
    same episodes, and of equal scores the latest counts as best. A best that comes from
    elsewhere, such as an earlier `fit` or another `Evaluate`, is scored again first.

    Args:
        env: Where to play. By default, new copies of the agent's env.
        every: Steps between evaluations. By default, each epoch.
        episodes: How many to play each time.
        max_steps: Cuts each episode, as in `Agent.evaluate`.
        restore_best_weights: When `fit` ends, put the best weights back into the agent.
    """

    turn = -2
    tags = ("eval/return", "eval/return_std", "eval/length")

    def __init__(
        self,
        env: Any = None,
        every: int | None = None,
        episodes: int = 10,
        max_steps: int | None = None,
        restore_best_weights: bool = False,
    ) -> None:
        super().__init__(every)
        self.env, self.episodes = env, whole_number("episodes", episodes)
        self.max_steps = None if max_steps is None else whole_number("max_steps", max_steps)
        self.restore_best_weights = restore_best_weights
        self._evaluator: Evaluator | None = None
        # What it last put in `agent.best`, and the highest of those. They differ only when
        # another `Evaluate` has had its say in between.
        self._scored: Best | None = None
        self._highest: Best | None = None

    def on_train_begin(self, logs: Logs | None = None) -> None:
        super().on_train_begin()
        self._open()
        self.overdue = self.model.unscored_step == self.model.steps

    def _open(self) -> None:
        self.release()
        self._evaluator = self.model.evaluator(self.env)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if not (self._due(self.params["steps_per_epoch"]) or self.overdue):
            return
        agent = self.model
        # Stays set if the evaluation is cut short, so that the next fit makes up for it.
        agent.unscored_step, self.overdue = agent.steps, False
        with contextlib.suppress(StoppedError):
            result = self._compete()
            scores = (result.mean_return, result.std_return, float(result.lengths.mean()))
            logs.update(zip(self.tags, scores, strict=True))
            agent.unscored_step = None

    def _compete(self) -> Evaluation:
        """Score the present weights, and make them the best if they are."""
        agent = self.model
        self.rescore_best()
        result = self._play()
        if agent.best is None or result.mean_return >= agent.best.mean_return:
            self._set_best(Best(result.mean_return, agent.steps, agent.get_weights()))
        return result

    def has_scored_best(self) -> bool:
        """Whether `agent.best` has its score from this callback, under the present settings."""
        if self._new_changes():
            self._open()
        return self._scored is not None and self._scored is self.model.best

    def rescore_best(self) -> None:
        """A score holds only for the env and the episodes that gave it."""
        agent = self.model
        if not self.has_scored_best() and agent.best is not None:
            with agent.using_best():
                score = self._play().mean_return
            self._set_best(dataclasses.replace(agent.best, mean_return=score))

    def _set_best(self, best: Best) -> None:
        self.model.best = self._scored = best
        if self._highest is None or best.mean_return >= self._highest.mean_return:
            self._highest = best

    def _play(self) -> Evaluation:
        agent = self.model
        seed = derive_seed(agent.seed, "periodic evaluation")
        hooks = (lambda: agent.stop_training, self.params["report"])
        assert self._evaluator is not None
        return self._evaluator.run(self.episodes, seed, self.max_steps, *hooks)

    def on_train_end(self, logs: Logs | None = None) -> None:
        agent = self.model
        if not self.restore_best_weights or agent.best is None:
            return
        if not self.has_scored_best() and self._highest is None:
            with contextlib.suppress(StoppedError):
                self._compete()
        if self._highest is not None:
            agent.best = self._scored = self._highest
            agent.set_weights(agent.best.weights)

    def release(self) -> None:
        evaluator, self._evaluator = self._evaluator, None
        self._scored = self._highest = None
        if evaluator is not None:
            evaluator.close()


class StopAtReturn(Callback):
    """Stop once a return reaches `target`.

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
        if self._tag in logs and logs[self._tag] >= self.target:
            self.model.stop_training = True
