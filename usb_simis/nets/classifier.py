"""A backbone and a linear head, with the interface that USB requires of a net."""

from collections.abc import Callable
from typing import Literal, TypedDict, cast, overload

from torch import Tensor, nn


class NetOutput(TypedDict):
    """The output of a net with USB's interface, for a batch of N items."""

    logits: Tensor  # (N, num_classes)
    feat: Tensor  # (N, num_features)


class Classifier(nn.Module):
    """A net with USB's interface: a backbone, followed by the linear layer `classifier`.

    Args:
        features: The backbone, which maps a batch of N items to (N, `num_features`) features.
        num_features: The dimension of the backbone's output.
        num_classes: The number of logits for each item.
    """

    def __init__(self, features: nn.Module, num_features: int, num_classes: int) -> None:
        super().__init__()
        self.features = features
        self.num_features = num_features
        self.classifier = nn.Linear(num_features, num_classes)

    @overload
    def forward(
        self, x: Tensor, only_fc: Literal[False] = False, only_feat: Literal[False] = False, **_: object
    ) -> NetOutput: ...
    @overload
    def forward(self, x: Tensor, only_fc: Literal[True], only_feat: bool = False, **_: object) -> Tensor: ...
    @overload
    def forward(self, x: Tensor, only_fc: bool = False, *, only_feat: Literal[True], **_: object) -> Tensor: ...
    @overload
    def forward(self, x: Tensor, only_fc: bool = False, only_feat: bool = False, **_: object) -> NetOutput | Tensor: ...

    def forward(self, x: Tensor, only_fc: bool = False, only_feat: bool = False, **_: object) -> NetOutput | Tensor:
        """Return the logits and the features of a batch.

        Args:
            x: A batch of N items or, if `only_fc`, their (N, `num_features`) features.
            only_fc: Skip the backbone, and return only the logits. It takes precedence over `only_feat`.
            only_feat: Skip the linear layer, and return only the features.
            **_: Other options that USB's algorithms pass. They are ignored.
        """
        if only_fc:
            return cast(Tensor, self.classifier(x))
        features = self.features(x)
        return features if only_feat else NetOutput(logits=self.classifier(features), feat=features)

    def group_matcher(self, coarse: bool = False, prefix: str = "") -> Callable[[str], float]:
        """Return a function from a parameter's name to its depth. USB calls this for `layer_decay`.

        The backbone's layers come first, in order, and the heads last.

        Args:
            coarse: Whether a timm backbone is divided into stages instead of blocks.
            prefix: Ignored, because names are matched from `features.` onward.
        """
        from timm.models import group_parameters

        if build_matcher := getattr(self.features, "group_matcher", None):
            depths = group_parameters(self.features, build_matcher(coarse=coarse), reverse=True)
        else:
            depths = {name: 0 for name, _ in self.features.named_parameters()}
        return lambda name: depths.get(name.partition("features.")[2], float("inf"))
