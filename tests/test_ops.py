import numpy as np
import pytest
import tensorflow as tf

from tfagents_lite import ops


@pytest.fixture(params=["eager", "xla"])
def run(request):
    def call(function, *arrays, **constants):
        def bound(*tensors):
            return function(*tensors, **constants)

        bound = bound if request.param == "eager" else tf.function(bound, jit_compile=True)
        return tf.nest.map_structure(np.asarray, bound(*map(np.float32, arrays)))

    return call


def column(*values):
    return np.float32(values)[:, None]


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"), [(0, 1, [2.5, 3]), (1, 0, [1.5, 1]), (1, 1, [1.5, 1])]
)
def test_gae_bootstraps_time_limits_only_and_stops_at_the_episodes_end(
    run, terminated, truncated, expected
):
    flags = column(0, terminated, 1), column(0, truncated, 0)
    values = column(0, 0, 0), column(0, 4, 0)
    advantage = run(ops.gae, column(1, 1, 100), *values, *flags, gamma=0.5, gae_lambda=1.0)
    assert advantage[:2, 0] == pytest.approx(expected)


@pytest.mark.parametrize("length", [5, 40])
def test_gae_matches_its_definition(run, length):
    rng = np.random.default_rng(0)
    reward, value, next_value = rng.normal(size=(3, length, 2))
    terminated, truncated = rng.random((2, length, 2)) < 0.1
    errors = reward + 0.9 * ~terminated * next_value - value
    expected = np.zeros((length, 2))
    for start, env in np.ndindex(length, 2):
        for time in range(start, length):
            expected[start, env] += 0.72 ** (time - start) * errors[time, env]
            if terminated[time, env] or truncated[time, env]:
                break
    arrays = reward, value, next_value, terminated, truncated
    assert run(ops.gae, *arrays, gamma=0.9, gae_lambda=0.8) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [(0, 1, [1.5, 0.25, 1]), (1, 0, [1.5, 0, 1]), (0, 0, [26.5, 0.125, 2])],
)
def test_n_step_return_stops_at_the_episodes_end(run, terminated, truncated, expected):
    flags = column(0, terminated, 0), column(0, truncated, 0)
    result = run(ops.n_step_return, column(1, 1, 100), *flags, gamma=0.5)
    assert np.concatenate(result) == pytest.approx(expected)


def test_double_q_target_values_the_selectors_choice(run):
    assert run(ops.double_q_target, [1], [0.5], [[40, 6]], [[0, 9]]) == pytest.approx([4])


def test_targets_ignore_illegal_actions(run):
    q, mask = [[1, 100, 3]], [[1, 0, 1]]
    assert run(ops.q_target, [0], [0.5], q, mask) == pytest.approx([1.5])
    assert run(ops.double_q_target, [0], [0.5], q, q, mask) == pytest.approx([1.5])


def test_a_terminal_state_needs_no_legal_action(run):
    q, mask = [[1, 100, 3]], [[0, 0, 0]]
    assert run(ops.q_target, [7], [0], q, mask) == pytest.approx([7])
    assert run(ops.double_q_target, [7], [0], q, q, mask) == pytest.approx([7])


def test_huber_is_quadratic_then_linear(run):
    assert run(ops.huber, [-3, 0.5]) == pytest.approx([2.5, 0.125])


def test_moving_average(run):
    assert run(ops.moving_average, 0, 10, rate=0.1) == pytest.approx(1)
    assert run(ops.moving_average, 1e9, 0.1, rate=1) == np.float32(0.1)


def test_tied_returns_share_a_rank(run):
    assert run(ops.centered_ranks, [5, 1, 5, 9, 0]) == pytest.approx(
        [1 / 8, -0.25, 1 / 8, 0.5, -0.5]
    )
    assert not run(ops.centered_ranks, [-200] * 8).any()


@pytest.mark.parametrize("mirrored", [False, True])
def test_pgpe_gradients_match_the_analytic_ones_on_a_quadratic(run, mirrored):
    mean, sigma, curvature = np.array([[1.0, -2.0], [0.5, 0.8], [1.0, 3.0]])
    noise = sigma * np.random.default_rng(0).normal(size=(400_000, 2))
    noise = np.concatenate([noise, -noise]) if mirrored else noise
    fitness = -(curvature * (mean + noise) ** 2).sum(axis=1)
    for_mean, for_sigma = run(ops.pgpe_gradients, noise, fitness - fitness.mean(), sigma)
    assert for_mean == pytest.approx(sigma**2 * -2 * curvature * mean, rel=0.05)
    assert for_sigma == pytest.approx(sigma**2 * -2 * curvature * sigma, rel=0.1)


def test_folded_keys_differ_by_label_and_order():
    key = tf.constant([3, 4])
    a, b = ops.fold_key(key, "a"), ops.fold_key(key, "b")
    keys = [key, a, b, ops.fold_key(a, "b"), ops.fold_key(b, "a")]
    assert len({float(ops.normal_like(tf.zeros(1), k)[0]) for k in keys}) == 5


def test_projection_shares_mass_between_neighbours_and_keeps_it_at_the_ends(run):
    values, chances = [[-9, 0, 0.5], [2, 2, 7]], [[0.2, 0.4, 0.4], [0.1, 0.2, 0.7]]
    found = run(ops.project, values, chances, [-2, 0, 2])
    assert found == pytest.approx(np.array([[0.2, 0.7, 0.1], [0, 0, 1]]))


def test_permutations_order_the_rows_as_a_sort_of_their_draws_does(run):
    def both(key):
        key = tf.cast(key, tf.int32)
        return ops.permutations(2, 9000, key), tf.random.stateless_uniform([2, 9000], key)

    orders, draws = run(both, [5, 6])
    assert len(np.unique(draws[0])) < 9000  # Some tie.
    np.testing.assert_array_equal(orders, np.argsort(draws, kind="stable"))
