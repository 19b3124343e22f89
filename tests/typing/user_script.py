"""A user's program. A checker must complain of exactly the lines that end in `# wrong`."""

from typing import assert_type

import keras

import tfagents_lite as tfl

agent = tfl.PPO("CartPole-v1", seed=0, learning_rate=3e-4, hidden_units=[32, 32], target_kl=None)
agent.configure(entropy_weight=tfl.schedules.Linear(0.1, 0, 1000), optimizer=keras.optimizers.SGD())
assert_type(agent.settings.passes, int)
assert_type(agent.evaluate().success_rate, float | None)
assert_type(tfl.DQN.from_preset("CartPole-v1", epsilon="linear(1, 0, 10k)", loss="huber"), tfl.DQN)
parent: tfl.A2C = agent

tfl.PPO("CartPole-v1", learning_rat=3e-4)  # wrong
tfl.PPO("CartPole-v1", passes="many")  # wrong
tfl.A2C("CartPole-v1", passes=3)  # wrong
tfl.DQN("CartPole-v1", loss="absolute")  # wrong
tfl.SAC.from_preset("Pendulum-v1", temprature=0.1)  # wrong
agent.configure(gama=0.9)  # wrong
print(agent.settings.gama)  # wrong


class Cautious(tfl.DQN):
    class Settings(tfl.DQN.Settings):
        caution: float = 0.1

    def penalty(self) -> float:
        print(self.settings.cauton)  # wrong
        return self.settings.caution * self.settings.gamma
