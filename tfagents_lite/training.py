"""Former homes of public names, such as `tfagents_lite.training.history.History`."""

import sys

from tfagents_lite.reporting import history
from tfagents_lite.running import evaluation

sys.modules |= {f"{__name__}.history": history, f"{__name__}.evaluation": evaluation}
