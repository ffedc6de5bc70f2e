"""Helpers for tests that inspect an algorithm object."""

from semilearn.core.utils import ALGORITHMS

from usb_simis.testing.toy_runs import SHORT_RUN
from usb_simis.training.builder import build_algorithm
from usb_simis.training.launch import configure_run

BROKEN_ALGORITHMS = ("sequencematch", "multimatch")  # These also fail to train in USB's GitHub version.
BASE_ALGORITHMS = [name for name in ALGORITHMS.keys() if name not in BROKEN_ALGORITHMS and "foc" not in name]  # noqa: SIM118


def create_algorithm(data, method=None, *, net_builder=None, **settings):
    """Return an untrained algorithm for the scratch preset on `data`, with `settings` over `SHORT_RUN`.

    `method` is the value of `--method`. `net_builder` replaces the builder that the `net` setting selects.
    """
    return build_algorithm(configure_run("scratch", SHORT_RUN | settings, data, method), net_builder)


def train_algorithm(data, **settings):
    """Call `create_algorithm`, train the algorithm, and return it."""
    algorithm = create_algorithm(data, **settings)
    algorithm.train()
    return algorithm


def get_net_settings(base):
    """Return the net settings that the algorithm `base` requires. CRMatch supports only USB's nets."""
    return {"net": "wrn_28_2", "img_size": 32, "batch_size": 2} if base == "crmatch" else {}


def load_first_batches(algorithm):
    """Return the first labeled batch and the first unlabeled batch of `algorithm`."""
    return tuple(next(iter(algorithm.loader_dict[name])) for name in ("train_lb", "train_ulb"))
