"""Acting with an exported policy, wherever it runs."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from tfagents_lite.envs.maker import EnvMaker
from tfagents_lite.errors import UsageError
from tfagents_lite.running.evaluation import Evaluation
from tfagents_lite.running.playable import Playable
from tfagents_lite.serving.converted import Converted
from tfagents_lite.serving.rest import Server
from tfagents_lite.serving.runtime import Runtime
from tfagents_lite.serving.wire import Wire, memory_inputs
from tfagents_lite.spaces.task import NEXT_STATE, Arrays, Task, read_state


class ExportedPolicy(Playable):
    """What `tfl.load_policy` returns. It is a context manager."""

    card: dict[str, Any] | None = None
    """The export's `card.json`, or None for a server, which does not hand it out."""
    _run: Runtime | Converted | Server

    def _inputs(self, observation: Any, mask: Any, batched: bool) -> Arrays:
        """The inputs that come from the observation and the mask."""
        raise NotImplementedError

    def _env_for(
        self,
        env: Any,
        extra: Mapping[str, Any],
        kwargs: Mapping[str, Any] | None = None,
        **shaping: Any,
    ) -> tuple[EnvMaker, Task]:
        """Any `kwargs` take the place of training's."""
        raise NotImplementedError

    def _act_from(
        self, observation: Any, mask: Any, deterministic: bool, state: Arrays
    ) -> tuple[Any, np.ndarray | None]:
        inputs = self._inputs(observation, mask, False) | memory_inputs(
            self._policy_memory(), state
        )
        outputs = self._choose(inputs, deterministic)
        return self._member(outputs), outputs.get(NEXT_STATE)

    def _choose(self, inputs: Arrays, deterministic: bool) -> Arrays:
        if not deterministic and "sample" not in self._run.signatures:
            if isinstance(self._run, Converted):
                raise UsageError(
                    "ONNX and LiteRT exports cannot sample. Draw from what predict gives, or "
                    "export a stochastic policy with format='savedmodel'."
                )
            raise UsageError("This policy is deterministic, so it cannot sample.")
        return self._run("serving_default" if deterministic else "sample", inputs)

    def _member(self, outputs: Arrays) -> Any:
        """The action in the first row of a signature's outputs."""
        raise NotImplementedError

    def predict(
        self, observations: Any, action_mask: Any = None, *, state: Any = None, reward: Any = None
    ) -> dict[str, np.ndarray]:
        """The outputs of the `details` signature, as `Agent.predict` gives them."""
        inputs, memory = self._inputs(observations, action_mask, True), self._policy_memory()
        field = read_state(memory, state, reward, len(next(iter(inputs.values()))))
        return self._run("details", inputs | memory_inputs(memory, field))

    def _wire_for(self, task: Task) -> Wire:
        return Wire(task, self._policy_memory())

    def _actions(self, task: Task, fields: Arrays, draw: int | None) -> Arrays:
        wire = self._wire_for(task)
        return wire.receive(self._choose(wire.send(fields), draw is None))

    def evaluate(
        self,
        env: Any,
        episodes: int = 10,
        seed: int | None = None,
        max_steps: int | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        deterministic: bool = True,
        options: Mapping[str, Any] | None = None,
        wrappers: Any = None,
    ) -> Evaluation:
        """Score the policy as `Agent.evaluate` does; one seed gives both the same episodes.

        For the env that a folder's policy was trained on, `env_kwargs` defaults to training's.
        An export lacks those that are not plain data, and text for your own env: pass just them,
        and the others are kept. The same holds for `options`. Training's `wrappers` apply too,
        and must be given again if any is your own. Samples ignore `seed`.
        """
        where = self._env_for(env, {}, env_kwargs, options=options, wrappers=wrappers)
        with self._evaluator(*where) as evaluator:
            return evaluator.run(episodes, seed, max_steps, deterministic)

    def close(self) -> None:
        self._run.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
