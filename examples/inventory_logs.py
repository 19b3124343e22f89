"""From a shop's logs to a better ordering policy, with no simulator until the final check."""

import runpy
from pathlib import Path

import tfagents_lite as tfl

shop = runpy.run_path(str(Path(__file__).with_name("inventory.py")))
GAMMA = 0.95

if __name__ == "__main__":
    # This stands for the shop's past: a rule, which staff overrode on three days in ten.
    rule = shop["base_stock"](16)
    log = tfl.record(rule, shop["Inventory"], episodes=500, seed=0, epsilon=0.3)

    spaces = {"observation_space": log.observation_space, "action_space": log.action_space}
    agent = tfl.DQN(**spaces, seed=0, gamma=GAMMA)
    agent.fit_offline(log, 20_000, [tfl.callbacks.TensorBoard("runs/inventory-logs")])
    policy = tfl.load_policy(agent.export("runs/inventory-logs/savedmodel"))
    estimate = tfl.estimate_return(policy, log, gamma=1, updates=15_000)
    print(f"The logs earned {estimate.logged_return:.1f}. The estimate is {estimate:.1f}.")

    score, rule_score = shop["profit_of"](policy.act), shop["profit_of"](rule)
    print(f"In the shop it earns {score:.1f}, and the rule alone {rule_score:.1f}.")
