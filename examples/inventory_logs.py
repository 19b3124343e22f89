"""From a shop's logs to a better ordering policy, with no simulator until the final check."""

import runpy
from pathlib import Path

import tfagents_lite as tfl

shop = runpy.run_path(str(Path(__file__).with_name("inventory.py")))
GAMMA = 0.95

if __name__ == "__main__":
    # This stands for the shop's past: a rule, which staff overrode on three days in ten.
    rule = shop["base_stock"](16)
    log = tfl.record(rule, shop["Inventory"], episodes=700, seed=0, epsilon=0.3)

    train, test = log.split(0.3, seed=0)
    agent = tfl.DQN(train, seed=0, gamma=GAMMA)
    agent.fit_offline(train, 20_000, [tfl.callbacks.TensorBoard("runs/inventory-logs")])
    policy = tfl.load_policy(agent.export("runs/inventory-logs/savedmodel"))
    estimate = tfl.estimate_return(policy, test, gamma=1)
    print(estimate)

    score, rule_score = shop["profit_of"](policy.act), shop["profit_of"](rule)
    print(f"In the shop it earns {score:.1f}, and the rule alone {rule_score:.1f}.")
