"""XQC swings up a pendulum, and tells what it expects to earn."""

import tfagents_lite as tfl

agent = tfl.XQC.from_preset("Pendulum-v1", seed=0)
agent.fit(6000)
score = agent.evaluate(episodes=40, seed=0).mean_return
upright, hanging = agent.value([[1, 0, 0], [-1, 0, 0]])
print(f"It scores {score:.0f}, and values upright at {upright:.0f} and hanging at {hanging:.0f}")
