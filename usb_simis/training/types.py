"""The types of what a managed run exchanges with USB."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NotRequired, Protocol, TypedDict

from torch import Tensor, nn

type StateDict = dict[str, Any]
type NetInput = Tensor | dict[str, Tensor]  # A batch of text is a dictionary.
type NetBuilder = Callable[..., nn.Module]
type LogDict = dict[str, object]
type StepOutput = tuple[dict[str, Tensor], LogDict]
type EvaluationSplit = Literal["val", "test"]


class LabeledBatch(TypedDict):
    """A batch of a labeled or an evaluation set. `row` has each image's index in the run's image store."""

    x_lb: NetInput
    y_lb: Tensor
    row: NotRequired[Tensor]


class UsbDataset(Protocol):
    """Any dataset whose items have the keys that USB's algorithms take."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> dict[str, Any]: ...


class ArrayDataset(UsbDataset, Protocol):
    """A dataset with the attributes of USB's `BasicDataset`, through which its items can be replaced."""

    data: Any
    targets: Any
    transform: Any
    is_ulb: bool
    alg: str


class Loader(Protocol):
    """Anything that yields the batches of `dataset`."""

    dataset: Any

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Any]: ...
