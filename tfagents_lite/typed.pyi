# Written by `make defaults` from each agent's Settings. Only type checkers and editors read it.
# mypy: disable-error-code="override"
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self, TypedDict, Unpack

from gymnasium import Space
from keras import Optimizer
from keras.optimizers.schedules import LearningRateSchedule

from tfagents_lite.algorithms import a2c, bandit, ddpg, dqn, iql, pgpe, ppo, sac, td3, xqc
from tfagents_lite.schedules import Schedule

class _AgentSettings(TypedDict, total=False):
    num_envs: int
    env_kwargs: Mapping[str, Any]
    wrappers: Sequence[Any]
    reset_options: Mapping[str, Any] | None
    observation_keys: Sequence[str] | None
    frame_stack: int
    subprocess: bool
    env_thread: Literal["auto", "caller", "any"]
    workers: int
    worker_timeout: float
    hidden_units: Sequence[int] | int
    activation: str | Callable[..., Any]
    memory: Literal["gru", "lstm"] | Callable[..., Any] | None
    memory_units: int | None
    memory_inputs: Sequence[Literal["action", "reward"]]
    learning_rate: float | str | Schedule | LearningRateSchedule
    optimizer: str | Optimizer
    normalize_observations: bool
    unit_free: bool
    jit_compile: bool | Literal["auto"]
    run_eagerly: bool
    device: str | None
    seed: int | None

class _GradientSettings(_AgentSettings, total=False):
    gamma: float
    rollout_length: int
    max_gradient_norm: float | None
    normalize_rewards: bool
    clip_rewards: bool
    exact_resume: bool | None
    encoder: Callable[..., Any] | None
    sequence_length: int | None
    cloning_steps: int
    competitive: bool | None
    averaging: float | None

class _ReplaySettings(_GradientSettings, total=False):
    batch_size: int
    replay_capacity: int
    warmup_steps: int
    updates_per_rollout: int
    n_step: int
    prioritized: bool
    priority_exponent: float
    importance_exponent: float | str | Schedule
    tau: float
    max_staleness: int
    burn_in: int | None
    hindsight: int
    conservatism: float | None
    overlap: bool

class _DQN(_ReplaySettings, total=False):
    double: bool
    dueling: bool
    loss: Literal["huber", "squared"]
    epsilon: float | str | Schedule
    longest_repeat: int
    q_network: Callable[..., Any] | None
    target_network: bool
    target_update_steps: int
    shrinkage: float
    curiosity: bool

class DQN(dqn.DQN):
    def __init__(
        self,
        env: Any = None,
        *,
        observation_space: Space[Any] | None = None,
        action_space: Space[Any] | None = None,
        masked: bool = False,
        **settings: Unpack[_DQN],
    ) -> None: ...
    @classmethod
    def from_preset(cls, env_id: str, **overrides: Unpack[_DQN]) -> Self: ...
    def configure(
        self, env: Any = None, *, replay: bool | None = None, **changes: Unpack[_DQN]
    ) -> None: ...

class _A2C(_GradientSettings, total=False):
    gae_lambda: float
    entropy_weight: float | str | Schedule
    value_weight: float
    normalize_advantages: bool
    initial_stddev: float
    shared_trunk: bool
    input_gain: float | None
    center_binary: bool
    actor: Callable[..., Any] | None
    critic: Callable[..., Any] | None
    central_critic: bool
    anchor_weight: float | None
    barrier_weight: float | None

class A2C(a2c.A2C):
    def __init__(
        self,
        env: Any = None,
        *,
        observation_space: Space[Any] | None = None,
        action_space: Space[Any] | None = None,
        masked: bool = False,
        **settings: Unpack[_A2C],
    ) -> None: ...
    @classmethod
    def from_preset(cls, env_id: str, **overrides: Unpack[_A2C]) -> Self: ...
    def configure(
        self, env: Any = None, *, replay: bool | None = None, **changes: Unpack[_A2C]
    ) -> None: ...

class _ActorCriticSettings(_ReplaySettings, total=False):
    normalization: Literal["batch", "layer", "none"]
    unit_norm: bool
    actor: Callable[..., Any] | None
    critic: Callable[..., Any] | None
    critic_learning_rate: float | str | Schedule | LearningRateSchedule | None
    fine_control: bool

class _DDPG(_ActorCriticSettings, total=False):
    noise: Literal["gaussian", "ou"]
    noise_scale: float | str | Schedule
    noise_theta: float

class DDPG(ddpg.DDPG):
    def __init__(
        self,
        env: Any = None,
        *,
        observation_space: Space[Any] | None = None,
        action_space: Space[Any] | None = None,
        masked: bool = False,
        **settings: Unpack[_DDPG],
    ) -> None: ...
    @classmethod
    def from_preset(cls, env_id: str, **overrides: Unpack[_DDPG]) -> Self: ...
    def configure(
        self, env: Any = None, *, replay: bool | None = None, **changes: Unpack[_DDPG]
    ) -> None: ...

class _PopulationSettings(_AgentSettings, total=False):
    population_size: int
    mirrored: bool
    mean_episodes: int
    max_episode_steps: int | None
    encoder: Callable[..., Any] | None

class _PGPE(_PopulationSettings, total=False):
    fitness: Literal["ranks", "raw"]
    baseline_rate: float
    sigma: float
    sigma_learning_rate: float
    max_sigma_change: float
    min_sigma: float
    input_gain: float | None
    actor: Callable[..., Any] | None

class PGPE(pgpe.PGPE):
    def __init__(
        self,
        env: Any = None,
        *,
        observation_space: Space[Any] | None = None,
        action_space: Space[Any] | None = None,
        masked: bool = False,
        **settings: Unpack[_PGPE],
    ) -> None: ...
    @classmethod
    def from_preset(cls, env_id: str, **overrides: Unpack[_PGPE]) -> Self: ...
    def configure(
        self, env: Any = None, *, replay: bool | None = None, **changes: Unpack[_PGPE]
    ) -> None: ...

class _SAC(_ActorCriticSettings, total=False):
    input_scale: float | None
    temperature: float
    learn_temperature: bool
    target_entropy: float | None
    noise_theta: float | None
    drift_share: float
    cost_limit: float | None

class SAC(sac.SAC):
    def __init__(
        self,
        env: Any = None,
        *,
        observation_space: Space[Any] | None = None,
        action_space: Space[Any] | None = None,
        masked: bool = False,
        **settings: Unpack[_SAC],
    ) -> None: ...
    @classmethod
    def from_preset(cls, env_id: str, **overrides: Unpack[_SAC]) -> Self: ...
    def configure(
        self, env: Any = None, *, replay: bool | None = None, **changes: Unpack[_SAC]
    ) -> None: ...

class _XQC(_ActorCriticSettings, total=False):
    actor_units: Sequence[int] | int | None
    atoms: int
    max_value: float
    policy_delay: int
    temperature: float
    target_entropy: float | None
    noise_theta: float | None
    drift_share: float

class XQC(xqc.XQC):
    def __init__(
        self,
        env: Any = None,
        *,
        observation_space: Space[Any] | None = None,
        action_space: Space[Any] | None = None,
        masked: bool = False,
        **settings: Unpack[_XQC],
    ) -> None: ...
    @classmethod
    def from_preset(cls, env_id: str, **overrides: Unpack[_XQC]) -> Self: ...
    def configure(
        self, env: Any = None, *, replay: bool | None = None, **changes: Unpack[_XQC]
    ) -> None: ...

class _IQL(_ReplaySettings, total=False):
    expectile: float | None
    shrinkage: float
    actor: Callable[..., Any] | None
    critic: Callable[..., Any] | None

class IQL(iql.IQL):
    def __init__(
        self,
        env: Any = None,
        *,
        observation_space: Space[Any] | None = None,
        action_space: Space[Any] | None = None,
        masked: bool = False,
        **settings: Unpack[_IQL],
    ) -> None: ...
    @classmethod
    def from_preset(cls, env_id: str, **overrides: Unpack[_IQL]) -> Self: ...
    def configure(
        self, env: Any = None, *, replay: bool | None = None, **changes: Unpack[_IQL]
    ) -> None: ...

class _Bandit(_ReplaySettings, total=False):
    greed: float
    epsilon: float
    shrinkage: float

class Bandit(bandit.Bandit):
    def __init__(
        self,
        env: Any = None,
        *,
        observation_space: Space[Any] | None = None,
        action_space: Space[Any] | None = None,
        masked: bool = False,
        **settings: Unpack[_Bandit],
    ) -> None: ...
    @classmethod
    def from_preset(cls, env_id: str, **overrides: Unpack[_Bandit]) -> Self: ...
    def configure(
        self, env: Any = None, *, replay: bool | None = None, **changes: Unpack[_Bandit]
    ) -> None: ...

class _TD3(_DDPG, total=False):
    input_scale: float | None
    policy_delay: int
    target_noise: float
    target_noise_clip: float

class TD3(td3.TD3, DDPG):
    def __init__(
        self,
        env: Any = None,
        *,
        observation_space: Space[Any] | None = None,
        action_space: Space[Any] | None = None,
        masked: bool = False,
        **settings: Unpack[_TD3],
    ) -> None: ...
    @classmethod
    def from_preset(cls, env_id: str, **overrides: Unpack[_TD3]) -> Self: ...
    def configure(
        self, env: Any = None, *, replay: bool | None = None, **changes: Unpack[_TD3]
    ) -> None: ...

class _PPO(_A2C, total=False):
    batch_size: int
    passes: int
    clip_range: float | str | Schedule
    target_kl: float | None
    cost_limit: float | None
    curiosity: bool

class PPO(ppo.PPO, A2C):
    def __init__(
        self,
        env: Any = None,
        *,
        observation_space: Space[Any] | None = None,
        action_space: Space[Any] | None = None,
        masked: bool = False,
        **settings: Unpack[_PPO],
    ) -> None: ...
    @classmethod
    def from_preset(cls, env_id: str, **overrides: Unpack[_PPO]) -> Self: ...
    def configure(
        self, env: Any = None, *, replay: bool | None = None, **changes: Unpack[_PPO]
    ) -> None: ...
