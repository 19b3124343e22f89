"""The rows of docs/results.md: what is trained, and what it is compared with."""

import dataclasses

# No row reports a seed that its preset was tuned on. The other rows start at 0.
_FIRST_UNTUNED_SEED = {
    "dqn-lunarlander": 1,
    "dqn-mountaincar": 5,
    "pgpe-swimmer": 1,
    "ppo-acrobot": 1,
    "ppo-lunarlander": 1,
}


@dataclasses.dataclass(frozen=True)
class Row:
    table: str
    agent: str
    # Where it trains. It is always scored on the Gymnasium env.
    env: str
    published: str = ""
    options: tuple[str, ...] = ()
    variant: str = ""
    # The total of steps at which the run is scored a second time.
    resumed_to: int = 0

    @property
    def task(self) -> str:
        return self.env.removeprefix("tf/").rpartition(":")[2]

    @property
    def name(self) -> str:
        parts = (self.agent, self.task.removeprefix("popgym-").split("-")[0], self.variant)
        return "-".join(filter(None, parts)).lower()

    @property
    def seeds(self) -> range:
        first = _FIRST_UNTUNED_SEED.get(self.name, 0)
        few = self.task.endswith("-v5") or self.table == "defaults"
        return range(first, first + (3 if few else 5))

    @property
    def episodes(self) -> int:
        # Pendulum's mean over 100 episodes moves by about 9 with the starting states.
        return 1000 if self.task == "Pendulum-v1" else 30 if self.table == "locomotion" else 100


# Sources: Z is RL Baselines3 Zoo, T is Tianshou, S is SLM Lab, P is pgpelib.
_PRESETS = [
    ("DQN", "CartPole-v1", "500 (Z, 50k)"),
    ("DQN", "tf/Acrobot-v1", "-76.6 (Z, 100k)"),
    ("DQN", "tf/MountainCar-v0", "-100.8 (Z, 120k)"),
    ("DQN", "LunarLander-v3", "154.4 (Z, 100k); 265.9 (S, 300k)"),
    ("DQN", "Taxi-v4", ""),
    ("A2C", "CartPole-v1", "500 (Z, 500k)"),
    ("A2C", "tf/Acrobot-v1", "-83.4 (Z, 500k)"),
    ("A2C", "tf/Pendulum-v1", "-163.0 (Z, 1M)"),
    ("A2C", "LunarLander-v3", "155.8 (Z, 200k)"),
    ("DDPG", "Pendulum-v1", "-152.1 (Z, 20k)"),
    ("DDPG", "tf/MountainCarContinuous-v0", "93.5 (Z, 300k)"),
    ("DDPG", "LunarLanderContinuous-v3", "230.2 (Z, 300k)"),
    ("DDPG", "HalfCheetah-v5", "11,719 (T, 1M)"),
    ("DDPG", "Hopper-v5", "2,197 (T, 1M)"),
    ("PGPE", "tf/CartPole-v1", "500 (P)"),
    ("PGPE", "tf/Acrobot-v1", "-82.9 (Z, ARS, 500k)"),
    ("PGPE", "tf/MountainCarContinuous-v0", "96.7 (Z, ARS, 500k)"),
    ("PGPE", "Swimmer-v5", "355.3 (Z, ARS, 2M)"),
    ("TD3", "Pendulum-v1", "-151.9 (Z, 20k)"),
    ("TD3", "HalfCheetah-v5", "10,201 (T, 1M)"),
    ("SAC", "Pendulum-v1", "-157.0 (Z, 20k)"),
    ("SAC", "HalfCheetah-v5", "12,139 (T, 1M)"),
    ("XQC", "Pendulum-v1", ""),
    ("PPO", "CartPole-v1", "500 (Z, 100k)"),
    ("PPO", "tf/Acrobot-v1", "-73.5 (Z, 1M)"),
    ("PPO", "LunarLander-v3", "242.1 (Z, 1M)"),
]
_DISCRETE = ("CartPole-v1", "Acrobot-v1", "MountainCar-v0")
_CONTINUOUS = ("Pendulum-v1", "MountainCarContinuous-v0")
_DEFAULTS = [
    ("DQN", _DISCRETE, 50_000),
    ("A2C", _DISCRETE + _CONTINUOUS, 300_000),
    ("PPO", _DISCRETE + _CONTINUOUS, 100_000),
    ("PGPE", _DISCRETE + _CONTINUOUS, 500_000),
    *((agent, _CONTINUOUS, 20_000) for agent in ("DDPG", "TD3", "SAC", "XQC")),
]
# Each task, and the mean of the published XQC on its v4, at full size.
LOCOMOTION = {"Hopper-v5": 2828, "Walker2d-v5": 3612, "Ant-v5": 3018, "HalfCheetah-v5": 8597}
# The steps that SAC takes in the time of XQC's 100,000.
SAC_AT_EQUAL_TIME = 300_000
_FALLING = "learning_rate=linear(0.001, 0, 300k)"
_WIDE = ("num_envs=32", "passes=3", "batch_size=1024", "learning_rate=0.002")
# The agent, the env, the steps, the settings of both rows, and those of the one with memory.
_MEMORY = [
    ("PPO", "hidden:CartPoleNoVelocity-v1", 100_000, (), ()),
    ("DQN", "hidden:CartPoleNoVelocity-v1", 100_000, (), ()),
    (
        "PPO",
        "hidden:PendulumNoVelocity-v1",
        300_000,
        ("gamma=0.95", "gae_lambda=0.9", _FALLING),
        ("memory_inputs=action",),
    ),
    ("SAC", "hidden:PendulumNoVelocity-v1", 50_000, ("gamma=0.95", "rollout_length=2"), ()),
    ("PPO", "popgym:popgym-RepeatFirstEasy-v0", 1_000_000, _WIDE, ("sequence_length=64",)),
]


def _rows() -> list[Row]:
    rows = [Row("presets", *row) for row in _PRESETS]
    for task in ("Pendulum-v1", "HalfCheetah-v5", "Hopper-v5"):
        for kind in ("layer", "none"):
            options = (f"--set=normalization={kind}",)
            rows.append(Row("normalization", "DDPG", task, options=options, variant=kind))
    for agent, tasks, steps in _DEFAULTS:
        options = ("--no-preset", f"--steps={steps}", f"--eval-every={steps // 10}")
        rows += [
            Row("defaults", agent, f"tf/{task}", options=options, variant="defaults")
            for task in tasks
        ]
    for task in LOCOMOTION:
        options = ("--no-preset", "--steps=100k", "--eval-every=10k", "--eval-episodes=2")
        rows.append(Row("locomotion", "XQC", task, "", options, "last"))
        rows.append(Row("locomotion", "SAC", task, "", options, "last", SAC_AT_EQUAL_TIME))
    for agent, env, steps, shared, own in _MEMORY:
        for variant, settings in (("gru", (*shared, *own, "memory=gru")), ("plain", shared)):
            options = (f"--steps={steps}", f"--eval-every={steps // 10}")
            options += tuple(f"--set={setting}" for setting in settings)
            rows.append(Row("memory", agent, env, "", options, variant))
    return rows


ROWS = {row.name: row for row in _rows()}
