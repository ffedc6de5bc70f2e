"""The training step as one CUDA graph."""

import pytest
import torch
from semilearn.core.utils import ALGORITHMS
from support import train_run

from usb_simis.testing.toy_runs import CONVERGING_RUN
from usb_simis.training.cuda_graph import StepResult, compute_relative_error
from usb_simis.training.launch import configure_run

FIXMATCH = ALGORITHMS["fixmatch"]
FALLBACK_MESSAGE = "Continuing without cuda_graph"


@pytest.fixture
def replay_calls(monkeypatch):
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (calls.append(None), replay(graph)))
    return calls


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, True),
        ({"imb_algorithm": "simpro"}, True),
        ({"cuda_graph": False}, False),
        ({"fast": False}, False),
        ({"algorithm": "flexmatch"}, False),
        ({"imb_algorithm": "daso_simis"}, False),
    ],
)
def test_configure_run_enables_cuda_graph_only_for_supported_methods(settings, expected):
    assert configure_run("demo", {"amp": False, "cuda_graph": True} | settings).settings.cuda_graph is expected


def test_compute_relative_error_returns_the_larger_error():
    def make_result(loss, *gradients):
        return StepResult(torch.tensor(loss), [None, *(torch.tensor([value]) for value in gradients)], {})

    expected = make_result(2.0, 3.0, 4.0)
    assert compute_relative_error(make_result(2.2, 3.0, 5.0), expected) == pytest.approx(1 / 5)
    assert compute_relative_error(make_result(3.0, 3.0, 5.0), expected) == pytest.approx(1 / 2)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["fixmatch", "supervised_la", "simis_la", "simis_plus", "simpro"])
def test_graphed_step_trains_to_the_eager_weights(data, method, replay_calls):
    settings = {"num_train_iter": 18, "epoch": 3, "amp": False, "la_smoothing": 0.1, "lr": 0.003}
    eager = train_run(data, "--method", method, cuda_graph=False, out="eager", **settings)
    graphed = train_run(data, "--method", method, cuda_graph=True, out="graphed", **settings)
    assert FALLBACK_MESSAGE not in graphed.log
    assert len(replay_calls) == 15
    torch.testing.assert_close(graphed.checkpoint["model"], eager.checkpoint["model"], atol=5e-3, rtol=1e-2)
    assert graphed.read_metric("train/sup_loss") == pytest.approx(eager.read_metric("train/sup_loss"), abs=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("get_loss_weight", "expected_cause"),
    [
        (lambda algorithm, _: 1 + algorithm.it % 2, "relative error"),
        (lambda _, loss: 1 + (float(loss) < 0), "synchroniz"),
    ],
    ids=["python value", "synchronization"],
)
def test_graphed_step_falls_back_to_eager(data, monkeypatch, get_loss_weight, expected_cause):
    def process_out_dict(algorithm, loss, **_):
        return {"loss": get_loss_weight(algorithm, loss.detach()) * loss}

    monkeypatch.setattr(FIXMATCH, "process_out_dict", process_out_dict)
    run = train_run(data, "--method", "fixmatch", cuda_graph=True, **CONVERGING_RUN)
    assert FALLBACK_MESSAGE in run.log
    assert expected_cause in run.log
    assert run.results["test"]["balanced_accuracy"] > 0.9
