"""TD3 swings up a pendulum."""

import tfagents_lite as tfl

agent = tfl.TD3.from_preset("Pendulum-v1", seed=0)
agent.fit(6000)
score = agent.evaluate(episodes=40, seed=0).mean_return
print(f"It scores {score:.0f}. Hanging still, it applies the torque {agent.act([-1, 0, 0])}")
