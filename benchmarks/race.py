"""Train DQN on Gymnasium's CartPole-v1 until 20 episodes average 475. The caller times this.

Each library uses its own tuned settings, one thread, and an evaluation every 2,500 steps.
"""

import json
import sys

EVERY, EPISODES, GOAL, MAX_STEPS = 2500, 20, 475, 100_000


def ours(seed: int) -> tuple[int, float]:
    from tfagents_lite.cli.process import prepare_process

    prepare_process(threads=1)
    import tfagents_lite as tfl

    agent = tfl.DQN.from_preset("CartPole-v1", seed=seed)
    callbacks = [tfl.callbacks.Evaluate(episodes=EPISODES), tfl.callbacks.StopAtReturn(GOAL)]
    agent.fit(MAX_STEPS, callbacks, verbose=0, steps_per_epoch=EVERY)
    return agent.steps, agent.best.mean_return


def stable_baselines(seed: int) -> tuple[int, float]:
    import torch
    from stable_baselines3 import DQN
    from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)
    # The settings of RL Baselines3 Zoo, where exploration decays over 8,000 steps.
    model = DQN(
        "MlpPolicy",
        "CartPole-v1",
        learning_rate=2.3e-3,
        batch_size=64,
        buffer_size=100_000,
        learning_starts=1000,
        target_update_interval=10,
        train_freq=256,
        gradient_steps=128,
        exploration_fraction=8000 / MAX_STEPS,
        exploration_final_eps=0.04,
        policy_kwargs={"net_arch": [256, 256]},
        seed=seed,
    )
    envs, stop = make_vec_env("CartPole-v1", EPISODES, seed), StopTrainingOnRewardThreshold(GOAL)
    scorer = EvalCallback(envs, stop, n_eval_episodes=EPISODES, eval_freq=EVERY, verbose=0)
    model.learn(MAX_STEPS, scorer)
    return model.num_timesteps, float(scorer.best_mean_reward)


if __name__ == "__main__":
    steps, score = (ours if sys.argv[1] == "tfl" else stable_baselines)(int(sys.argv[2]))
    print(json.dumps({"steps": steps, "score": score}))
