"""Drive an agent from your own loop. It never sees the env, only its spaces."""

import gymnasium

import tfagents_lite as tfl

env = gymnasium.make("CartPole-v1")
agent = tfl.PPO(observation_space=env.observation_space, action_space=env.action_space, seed=0)

observation, _ = env.reset(seed=0)
for _ in range(10_000):
    action = agent.act(observation, deterministic=False)
    next_observation, reward, terminated, truncated, _ = env.step(action)
    agent.observe(observation, action, reward, next_observation, terminated, truncated)
    if logs := agent.update():
        print(f"step {agent.steps}: critic loss {logs['loss/critic']:.3f}")
    observation = env.reset()[0] if terminated or truncated else next_observation

score = agent.evaluate("CartPole-v1", seed=0).mean_return
print(f"It scores {score:.0f}")
