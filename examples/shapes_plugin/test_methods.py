"""Runs the contract suite on this package's methods: `pip install "usb-simis[testing]" .`, then `pytest`."""

from usb_simis.testing import MethodContract


class TestBalancedHead(MethodContract):
    method = "balanced_head"


class TestExpandingFixMatch(MethodContract):
    method = "growing_fixmatch"
