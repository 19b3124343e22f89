"""An env written in TensorFlow, so that the env and the agent compile into one program."""

import tensorflow as tf
from gymnasium import spaces

import tfagents_lite as tfl


class Homing(tfl.envs.Environment):
    """Steer a point to the origin through gusts of wind. Every step away costs its distance."""

    observation_space = spaces.Box(-2, 2, (2,))
    action_space = spaces.Box(-1, 1, (2,))
    max_episode_steps = 40

    def initial_state(self, key: tf.Tensor) -> tf.Tensor:
        return tf.random.stateless_uniform((self.num_envs, 2), key, -1, 1)

    def advance(self, state: tf.Tensor, action: tf.Tensor, key: tf.Tensor) -> tuple[tf.Tensor, ...]:
        wind = 0.01 * tf.random.stateless_normal((self.num_envs, 2), key)
        state = tf.clip_by_value(state + 0.1 * action + wind, -2, 2)
        distance = tf.norm(state, axis=1)
        return state, -distance, distance < 0.1


if __name__ == "__main__":
    print(tfl.check_env(Homing, steps=100))
    agent = tfl.PPO(Homing, seed=0)
    before = agent.evaluate(episodes=100, seed=0).mean_return
    agent.fit(40_000)
    score = agent.evaluate(episodes=100, seed=0).mean_return
    print(f"It scored {before:.1f}, and now {score:.1f}")
