"""TensorFlow twins of Gymnasium's classic-control tasks. States match Gymnasium's `state`."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from tfagents_lite.envs.environment import Environment

Outcome = tuple[tf.Tensor, tf.Tensor, tf.Tensor]


def _box(high: Sequence[float], low: Sequence[float] | None = None) -> spaces.Box:
    top = np.array(high, np.float32)
    return spaces.Box(-top if low is None else np.array(low, np.float32), top)


def _wrap(angle: tf.Tensor) -> tf.Tensor:
    return angle - 2 * math.pi * tf.floor(angle / (2 * math.pi) + 0.5)


class _Twin(Environment):
    _start_center: Sequence[float] | float = 0.0
    _start_radius: Sequence[float]

    def initial_state(self, key: tf.Tensor) -> tf.Tensor:
        shape = [self.num_envs, len(self._start_radius)]
        spread = tf.random.stateless_uniform(shape, key, -1.0, 1.0)
        return spread * self._start_radius + self._start_center


class CartPole(_Twin):
    """`tf/CartPole-v1`: balance a pole by pushing its cart left or right."""

    _TRACK, _TILT = 2.4, math.radians(12)
    _start_radius = (0.05,) * 4
    observation_space = _box([2 * _TRACK, math.inf, 2 * _TILT, math.inf])
    action_space = spaces.Discrete(2)
    max_episode_steps = 500

    def advance(self, state: tf.Tensor, action: tf.Tensor, key: tf.Tensor) -> Outcome:
        pole_mass, mass, half_length = 0.1, 1.1, 0.5
        _, speed, angle, spin = tf.unstack(state, axis=1)
        sin, cos = tf.sin(angle), tf.cos(angle)
        force = 20.0 * tf.cast(action, tf.float32) - 10.0
        push = (force + pole_mass * half_length * spin * spin * sin) / mass
        turn = (9.8 * sin - cos * push) / (half_length * (4 / 3 - pole_mass / mass * cos * cos))
        slide = push - pole_mass * half_length / mass * turn * cos
        state += 0.02 * tf.stack([speed, slide, spin, turn], axis=1)
        fallen = (tf.abs(state[:, 0]) > self._TRACK) | (tf.abs(state[:, 2]) > self._TILT)
        return state, tf.ones(self.num_envs), fallen


class Pendulum(_Twin):
    """`tf/Pendulum-v1`: swing a pendulum up with limited torque, under gravity `g`."""

    _start_radius = (math.pi, 1.0)
    observation_space = _box([1, 1, 8])
    action_space = _box([2])
    max_episode_steps = 200

    def __init__(self, g: float = 10.0) -> None:
        self.g = g

    def advance(self, state: tf.Tensor, action: tf.Tensor, key: tf.Tensor) -> Outcome:
        angle, spin = tf.unstack(state, axis=1)
        torque = tf.clip_by_value(action[:, 0], -2.0, 2.0)
        cost = tf.square(_wrap(angle)) + 0.1 * tf.square(spin) + 0.001 * tf.square(torque)
        spin += 0.05 * (1.5 * self.g * tf.sin(angle) + 3.0 * torque)
        spin = tf.clip_by_value(spin, -8.0, 8.0)
        state = tf.stack([angle + 0.05 * spin, spin], axis=1)
        return state, -cost, tf.zeros(self.num_envs, tf.bool)

    def observe(self, state: tf.Tensor) -> tf.Tensor:
        angle, spin = tf.unstack(state, axis=1)
        return tf.stack([tf.cos(angle), tf.sin(angle), spin], axis=1)


class Acrobot(_Twin):
    """`tf/Acrobot-v1`: swing the tip of a two-link arm above a line, driving only the elbow."""

    _TOP_SPINS = (4 * math.pi, 9 * math.pi)
    _start_radius = (0.1,) * 4
    observation_space = _box([1, 1, 1, 1, *_TOP_SPINS])
    action_space = spaces.Discrete(3)
    max_episode_steps = 500

    @staticmethod
    def _rates(state: tf.Tensor, torque: tf.Tensor) -> tf.Tensor:
        # Sutton and Barto's equations with unit masses, lengths and inertias put in.
        shoulder, elbow, shoulder_spin, elbow_spin = tf.unstack(state, axis=1)
        sin, cos = tf.sin(elbow), tf.cos(elbow)
        inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
        outer = 4.9 * tf.sin(shoulder + elbow)
        inner = (
            14.7 * tf.sin(shoulder) + outer - sin * elbow_spin * (0.5 * elbow_spin + shoulder_spin)
        )
        elbow_turn = (
            torque + coupling / inertia * inner - 0.5 * tf.square(shoulder_spin) * sin - outer
        ) / (1.25 - tf.square(coupling) / inertia)
        shoulder_turn = -(coupling * elbow_turn + inner) / inertia
        return tf.stack([shoulder_spin, elbow_spin, shoulder_turn, elbow_turn], axis=1)

    def advance(self, state: tf.Tensor, action: tf.Tensor, key: tf.Tensor) -> Outcome:
        torque, dt = tf.cast(action, tf.float32) - 1.0, 0.2
        rate = total = self._rates(state, torque)
        for reach, weight in ((0.5, 2.0), (0.5, 2.0), (1.0, 1.0)):  # Runge-Kutta, fourth order
            rate = self._rates(state + reach * dt * rate, torque)
            total += weight * rate
        state += dt / 6 * total
        angles, top = _wrap(state[:, :2]), tf.constant(self._TOP_SPINS)
        height = -tf.cos(angles[:, 0]) - tf.cos(angles[:, 0] + angles[:, 1])
        state = tf.concat([angles, tf.clip_by_value(state[:, 2:], -top, top)], axis=1)
        return state, tf.cast(height > 1.0, tf.float32) - 1.0, height > 1.0

    def observe(self, state: tf.Tensor) -> tf.Tensor:
        shoulder, elbow, *spins = tf.unstack(state, axis=1)
        angles = [tf.cos(shoulder), tf.sin(shoulder), tf.cos(elbow), tf.sin(elbow)]
        return tf.stack([*angles, *spins], axis=1)


class _Car(_Twin):
    _start_center, _start_radius = (-0.5, 0.0), (0.1, 0.0)
    observation_space = _box([0.6, 0.07], low=[-1.2, -0.07])

    def __init__(self, goal_velocity: float = 0.0) -> None:
        self.goal_velocity = goal_velocity

    def _drive(self, state: tf.Tensor, push: tf.Tensor, goal: float) -> tuple[tf.Tensor, tf.Tensor]:
        place, speed = tf.unstack(state, axis=1)
        speed = tf.clip_by_value(speed + push - 0.0025 * tf.cos(3.0 * place), -0.07, 0.07)
        place = tf.clip_by_value(place + speed, -1.2, 0.6)
        speed = tf.where(place <= -1.2, tf.maximum(speed, 0.0), speed)
        return tf.stack([place, speed], axis=1), (place >= goal) & (speed >= self.goal_velocity)


class MountainCar(_Car):
    """`tf/MountainCar-v0`: rock a weak car out of a valley, in few steps."""

    action_space = spaces.Discrete(3)
    max_episode_steps = 200

    def advance(self, state: tf.Tensor, action: tf.Tensor, key: tf.Tensor) -> Outcome:
        state, arrived = self._drive(state, 0.001 * (tf.cast(action, tf.float32) - 1.0), 0.5)
        return state, -tf.ones(self.num_envs), arrived


class MountainCarContinuous(_Car):
    """`tf/MountainCarContinuous-v0`: rock a weak car out of a valley, with little fuel."""

    action_space = _box([1])
    max_episode_steps = 999

    def advance(self, state: tf.Tensor, action: tf.Tensor, key: tf.Tensor) -> Outcome:
        throttle = action[:, 0]
        state, arrived = self._drive(state, 0.0015 * tf.clip_by_value(throttle, -1.0, 1.0), 0.45)
        return state, 100.0 * tf.cast(arrived, tf.float32) - 0.1 * tf.square(throttle), arrived


TWINS: dict[str, type[Environment]] = {
    "tf/Acrobot-v1": Acrobot,
    "tf/CartPole-v1": CartPole,
    "tf/MountainCar-v0": MountainCar,
    "tf/MountainCarContinuous-v0": MountainCarContinuous,
    "tf/Pendulum-v1": Pendulum,
}
