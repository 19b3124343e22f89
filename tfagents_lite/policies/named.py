"""The seven class names in `.keras` files. Each is a `Policy` with one kind of head."""

from typing import Any

from tfagents_lite import heads
from tfagents_lite.networks import serializable
from tfagents_lite.policies.policy import Policy

_OF_HEAD = {
    **{name: name for name in ("actions", "best", "from_env", "log_stddev", "logits", "noise")},
    **{name: name for name in ("start_stddev_at", "stochastic", "to_env")},
    "draw": "sample",
    "draw_with_log_prob": "sample_with_log_prob",
    "explain": "details",
}


class _Named(Policy):
    """It also answers to the names that its head's methods had as a policy's."""

    def __getattr__(self, name: str) -> Any:
        if name not in _OF_HEAD:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self.head, _OF_HEAD[name])


NAMED: dict[type[heads.Head], type[Policy]] = {
    head: serializable(type(name, (_Named,), {"_implied_head": head, "__module__": __name__}))
    for name, head in {
        "QPolicy": heads.QValues,
        "GreedyPolicy": heads.Greedy,
        "CategoricalPolicy": heads.Categorical,
        "ClippedPolicy": heads.Clipped,
        "SquashedPolicy": heads.Squashed,
        "GaussianPolicy": heads.Gaussian,
        "SquashedGaussianPolicy": heads.SquashedGaussian,
    }.items()
}
