"""Former homes of public names, such as `tfagents_lite.agents.dqn.DQN`."""

import sys

from tfagents_lite import loading
from tfagents_lite.agent import agent
from tfagents_lite.algorithms import a2c, ddpg, dqn, pgpe, ppo, sac, td3, xqc

for _module in (a2c, agent, ddpg, dqn, loading, pgpe, ppo, sac, td3, xqc):
    sys.modules[f"{__name__}.{_module.__name__.rpartition('.')[2]}"] = _module
