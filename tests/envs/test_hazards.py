import gymnasium

from tests.helpers.envs import Counter
from tests.helpers.hazards import clock, warnings_by_stage


def test_a_normalizing_wrapper_gets_one_warning_at_construction():
    def env():
        return gymnasium.wrappers.NormalizeObservation(Counter())

    assert warnings_by_stage("normalize_observations=True", "A2C", env) == (1, 1)


def test_narrow_bounds_get_one_warning_at_construction():
    assert warnings_by_stage("float32 only", "A2C", clock("A2C", 1.7e9, 1.7e9 + 60)) == (1, 1)


def test_narrow_values_get_one_warning_in_training():
    assert warnings_by_stage("float32 only", "PGPE", clock("PGPE")) == (0, 1)
