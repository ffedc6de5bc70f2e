"""The contract suite on every method of this package. Registering a method adds it to these tests."""

import pytest
from semilearn.core.utils import ALGORITHMS, IMB_ALGORITHMS

from usb_simis.extension import Method
from usb_simis.testing import MethodContract

METHODS = [
    name
    for registry in (ALGORITHMS, IMB_ALGORITHMS)
    for name in registry.keys()  # noqa: SIM118 (not a dict)
    if issubclass(registry[name], Method) and (name == "fixmatch_foc" or not name.endswith("_foc"))
    if name != "fullysupervised_la"  # This upper bound reads the hidden labels by design.
]


def test_method_discovery_includes_the_plugin_methods():
    assert set(METHODS) >= {"simis", "simis_la", "abc_simis", "daso_simis", "cossl_simis"}
    assert set(METHODS) >= {"supervised_la", "posthoc_la", "foc", "fixmatch_foc"}


class TestBuiltinMethods(MethodContract):
    @pytest.fixture(autouse=True, params=METHODS)
    def _select_method(self, request):
        self.method = request.param

    def test_trainer_converges(self):
        labeled_set = self.fit_with_trainer()
        assert (len(labeled_set) > 27) == ("simis" in self.method)
