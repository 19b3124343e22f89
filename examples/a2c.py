"""A2C on CartPole's TensorFlow twin, scored on the real Gymnasium env."""

import tfagents_lite as tfl

agent = tfl.A2C.from_preset("tf/CartPole-v1", seed=0)
agent.fit().plot("runs/a2c.png")
score = agent.evaluate("CartPole-v1", episodes=100, seed=0).mean_return
print(f"It scores {score:.0f}. Its curves are in runs/a2c.png")
