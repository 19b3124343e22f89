"""The settings that an experience needs, or that several algorithms share."""

from typing import Annotated, Any, ClassVar, Self

import pydantic

from tfagents_lite.errors import SettingsError
from tfagents_lite.settings.base import AgentSettings
from tfagents_lite.settings.types import (
    Converted,
    Fixed,
    Free,
    Model,
    Normalization,
    Rate,
    ScheduledFraction,
)
from tfagents_lite.values import Count, Flag, Fraction, NonNegative, Positive, Sizes, Whole


class GradientSettings(AgentSettings):
    """For an agent that learns from rollouts."""

    # The deviation that `normalize_rewards` gives the discounted return.
    return_spread: ClassVar[float] = 1.0

    gamma: Free[Fraction] = 0.99
    rollout_length: Free[Count] = 1
    max_gradient_norm: Free[Positive | None] = None
    normalize_rewards: Converted[Flag] = True
    clip_rewards: Free[Flag] = False
    exact_resume: Free[Flag | None] = None
    encoder: Fixed[Model] = None
    sequence_length: Free[Count | None] = None
    cloning_steps: Free[Whole] = 50_000

    def longest_sequence(self) -> dict[str, int]:
        """The settings that `sequence_length` cannot exceed, and under `""` its default."""
        return {"": 32, "rollout_length": self.rollout_length}

    def steps_per_sequence(self) -> int:
        """`sequence_length`, or its default."""
        limits = self.longest_sequence()
        for name, limit in limits.items():
            if name and (self.sequence_length or 0) > limit:
                raise SettingsError(
                    f"sequence_length is {self.sequence_length}, but {name} is only {limit}. "
                    "Both count steps, so raise that too."
                )
        return self.sequence_length or min(limits.values())

    def defaults_for(self, num_envs: int) -> dict[str, Any]:
        # With fewer envs than the default, a longer rollout keeps the batch its size.
        length = max(self.rollout_length, self.rollout_length * self.num_envs // num_envs)
        return {"num_envs": num_envs, "rollout_length": length}

    def rows_per_update(self) -> int:
        return self.num_envs * self.rollout_length


class ReplaySettings(GradientSettings):
    """For an agent whose experience is a `Replay`."""

    with_memory: ClassVar = {"memory_units": 64, "batch_size": 128, "burn_in": 8}
    # Actions' values differ by far less than returns do, and must stand out from an update's noise.
    return_spread: ClassVar[float] = 10.0

    batch_size: Free[Count] = 64
    replay_capacity: Converted[Count] = 100_000
    warmup_steps: Free[Whole] = 1000
    updates_per_rollout: Free[Count] = 1
    n_step: Free[Annotated[Count, pydantic.Field(le=100)]] = 3
    prioritized: Converted[Flag] = False
    priority_exponent: Converted[Fraction] = 0.6
    importance_exponent: Free[ScheduledFraction] = 0.5
    tau: Free[Fraction] = 0.005
    max_staleness: Free[Whole] = 8
    burn_in: Free[Whole | None] = None
    hindsight: Free[Whole] = 0
    conservatism: Free[NonNegative] = 0.4

    @property
    def goals_per_real(self) -> int:
        return 0 if self._is_own("hindsight") else self.hindsight

    @pydantic.model_validator(mode="after")
    def _goals_agree(self) -> Self:
        if self.goals_per_real and self.has_memory:
            raise ValueError(
                "hindsight cannot go with memory, whose stored states depend on the real goal. "
                "Use frame_stack instead"
            )
        return self

    def longest_sequence(self) -> dict[str, int]:
        return {"": 16, "batch_size": self.batch_size}

    def rows_per_update(self) -> int:
        return self.batch_size


class ActorCriticSettings(ReplaySettings):
    """For an actor and Q-critics that learn from replay."""

    rate_settings = ("learning_rate", "critic_learning_rate")

    hidden_units: Fixed[Sizes] = (128, 128)
    normalization: Fixed[Normalization] = "none"
    unit_norm: Fixed[Flag] = False
    actor: Fixed[Model] = None
    critic: Fixed[Model] = None
    critic_learning_rate: Free[Rate | None] = None
    fine_control: Converted[Flag] = True

    @pydantic.model_validator(mode="after")
    def _enough_rows(self) -> Self:
        if self.normalization == "batch" and self.batch_size < 2:
            raise ValueError("Batch-norm needs a batch_size of at least 2")
        return self

    @pydantic.model_validator(mode="after")
    def _scale_has_an_encoder(self) -> Self:
        scale = vars(self)["input_scale"] if self.is_built_in("input_scale") else None
        if scale not in (None, 1) and self.encoder is not None:
            raise ValueError("input_scale shapes the default encoder, so it cannot go with yours")
        undone = self.normalization == "batch" and self.actor is None and self.critic is None
        if scale not in (None, 1) and undone and self.unit_free:
            raise ValueError("normalization='batch' would undo input_scale, so give only one")
        return self


class PopulationSettings(AgentSettings):
    """For an agent whose experience is `Generations`."""

    with_memory: ClassVar = {"memory_units": 8}

    population_size: Free[Annotated[Count, pydantic.Field(ge=2)]] = 32
    mirrored: Free[Flag] = True
    mean_episodes: Free[Count] = 1
    max_episode_steps: Free[Count | None] = None
    encoder: Fixed[Model] = None

    @pydantic.model_validator(mode="after")
    def _pairs(self) -> Self:
        if self.mirrored and self.population_size % 2:
            raise ValueError(
                f"mirrored pairs need an even population_size, not {self.population_size}"
            )
        return self
