from torch import Tensor

class DASOFeatureQueue:
    feat_dim: int
    max_size: int
    prototypes: Tensor
    def __init__(self, num_classes: int, feat_dim: int, queue_length: int) -> None: ...
    def enqueue(self, features: Tensor, labels: Tensor) -> None: ...
