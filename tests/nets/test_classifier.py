import math

import torch
from torch import nn

from usb_simis.nets import Classifier


def test_forward_returns_the_outputs_that_its_flags_select():
    net, inputs = Classifier(nn.Linear(5, 4), num_features=4, num_classes=3), torch.randn(2, 5)
    outputs = net(inputs, unknown_option=True)
    assert {key: value.shape for key, value in outputs.items()} == {"logits": (2, 3), "feat": (2, 4)}
    assert torch.equal(net(inputs, only_feat=True), outputs["feat"])
    assert torch.equal(net(outputs["feat"], only_fc=True), outputs["logits"])


def test_group_matcher_orders_the_head_after_the_backbone():
    get_depth = Classifier(nn.Linear(5, 4), 4, 3).group_matcher()
    assert (get_depth("features.weight"), get_depth("classifier.weight")) == (0, math.inf)
