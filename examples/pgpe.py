"""PGPE finds a linear policy for CartPole."""

import tfagents_lite as tfl

agent = tfl.PGPE.from_preset("tf/CartPole-v1", seed=0)
agent.fit()
score = agent.evaluate("CartPole-v1", episodes=100, seed=0).mean_return
print(f"It scores {score:.0f} with the weights\n{agent.actor.get_weights()[0]}")
