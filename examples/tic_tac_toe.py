"""Play tic-tac-toe in the terminal, against a policy that learnt by playing itself.

It was made by `tfl.PPO(tictactoe_v3.env, seed=4).fit(4_200_000)`. Add --second to let it begin.
"""

import sys
from pathlib import Path

import numpy as np
from pettingzoo.classic import tictactoe_v3

import tfagents_lite as tfl

policy = tfl.load_policy(Path(__file__).parents[1] / "savedmodels" / "ppo_tictactoe")
you = "player_2" if "--second" in sys.argv else "player_1"


def show(observation: dict[str, np.ndarray]) -> None:
    yours, theirs = observation["observation"].reshape(9, 2).T
    marks = ["X" if yours[i] else "O" if theirs[i] else str(i + 1) for i in range(9)]
    print("", *(" | ".join(marks[row : row + 3]) for row in (0, 3, 6)), sep="\n")


def ask(observation: dict[str, np.ndarray]) -> int:
    free = [str(square + 1) for square in np.flatnonzero(observation["action_mask"])]
    while (typed := input("Your X goes on: ").strip()) not in free:
        print(f"Type one of {', '.join(free)}.")
    return int(typed) - 1


env = tictactoe_v3.env()
env.reset()
for agent in env.agent_iter():
    observation, reward, over, _, _ = env.last()
    if agent == you:
        show(observation)
    if over:
        if agent == you:
            print({1: "You win.", 0: "A draw.", -1: "You lose."}[reward])
        env.step(None)
    else:
        env.step(ask(observation) if agent == you else policy.act(observation, agent_id=agent))
