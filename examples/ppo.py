"""PPO on Acrobot with the default settings, until it is good enough."""

import tfagents_lite as tfl

agent = tfl.PPO("Acrobot-v1", seed=0)
agent.fit(100_000, callbacks=[tfl.callbacks.StopAtReturn(-100)])
score = agent.evaluate(episodes=100, seed=0).mean_return
print(f"It scores {score:.0f} after {agent.steps:,} steps")
