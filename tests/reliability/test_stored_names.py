"""The names that checkpoints store. A test here fails if a rename would make earlier checkpoints unreadable."""

import pytest
from support import train_run

USB_KEYS = {"model", "ema_model", "optimizer", "scheduler", "loss_scaler", "it", "epoch", "best_it", "best_eval_acc"}
RUN_KEYS = {
    "Reporter": {"metrics_size", "seconds", "wandb_id"},
    "usb_simis": {"format", "settings", "data", "ranks", "random", "rank_states", "epoch_ended"},
}
SIMIS_KEYS = {"added", "labels", "epochs_done"}


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("simis_la", {"SimiSHook": SIMIS_KEYS}),
        ("simis_plus", {"SimiSHook": SIMIS_KEYS | {"teacher", "head"}}),
        ("simpro", {"Shares": {"masses"}}),
        ("foc", {"PlateauHook": {"best", "gained_at", "dropped_at", "drops", "stalled_for"}}),
        ("cossl", {"ParamUpdateHook": {"optimizer", "started"}}),
    ],
)
def test_checkpoint_has_the_stored_hook_names(data, method, expected):
    checkpoint = train_run(data, "--method", method).checkpoint
    assert {name: set(state) for name, state in checkpoint.items() if name not in USB_KEYS} == RUN_KEYS | expected


def test_checkpoint_has_the_stored_head_and_fingerprint_names(data, stub_hub):
    checkpoint = train_run(data, "pretrained").checkpoint
    head = checkpoint["SimiSHook"]["head"]
    assert list(head) == ["blend", "offset", "log_shares", "added", "labels", "frozen_directions"]
    assert list(head["blend"]) == ["centre", "whitening", "directions", "weight"]
    assert list(checkpoint["usb_simis"]["data"]) == [
        *("classes", "labels", "labeled images", "unlabeled images", "validation images", "validation labels"),
        *("test images or their labels", "frozen backbone's weights"),
    ]
