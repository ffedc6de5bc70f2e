from hypothesis import given
from hypothesis import strategies as st

from usb_simis.functional.schedules import compute_epoch_index, compute_linear_lr_factor, list_remaining_epoch_steps


@given(st.integers(1, 60), st.integers(1, 60))
def test_epochs_cover_every_step_once(steps, epochs):
    epochs, visited_steps = min(steps, epochs), []
    for epoch in range(epochs):
        epoch_steps = list_remaining_epoch_steps(len(visited_steps), steps, epochs)
        assert {compute_epoch_index(step, steps, epochs) for step in epoch_steps} == {epoch}
        visited_steps += epoch_steps
    assert visited_steps == list(range(steps))


def test_linear_lr_factor_matches_known_values():
    assert [compute_linear_lr_factor(step, 6, 2) for step in range(7)] == [0.5, 1, 1, 0.75, 0.5, 0.25, 0]
