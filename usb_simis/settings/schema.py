"""The schemas of the settings that are not one method's own. USB's settings have USB's defaults."""

from typing import Annotated, Literal, Self

from charset_normalizer.constant import IANA_SUPPORTED
from charset_normalizer.utils import iana_name
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from .. import limits
from .traits import DEFAULT_ALGORITHM, AlgorithmTraits, get_builtin_traits

FOC = "foc"
FOLDER_DATASET = "folder"


def _check_ratio(ratio: float) -> float:
    if abs(ratio) < 1:
        raise ValueError("a ratio is at least 1; USB writes a reversed order as a negative ratio, such as -100")
    return ratio


def _check_keep_classes(value: int | list[str] | None) -> int | list[str] | None:
    if isinstance(value, int) and value < 1:
        raise ValueError("it should be a number of classes above 0, or a list of their names")
    return value


def _check_encoding(name: str) -> str:
    if (encoding := iana_name(name, strict=False)) not in IANA_SUPPORTED:
        raise ValueError("it should name a text encoding, such as cp1250, cp1251, shift_jis or gbk")
    return encoding


def _convert_to_paths(paths: object) -> list[str]:
    return [str(path) for path in (paths if isinstance(paths, list | tuple) else [paths]) if path]


Ratio = Annotated[float, AfterValidator(_check_ratio)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
RepeatCount = Annotated[int, Field(ge=1, le=100)]
Momentum = Annotated[float, Field(ge=0, lt=1)]
DeviceName = Literal["auto", "cpu", "cuda", "mps"]
NetInput = Literal["rgb", "sobel", "both"]
Fit = Literal["pad", "crop"]
Symmetry = Literal["none", "mirror", "flip", "half", "flips", "rotations", "all"]
Size = Annotated[int, Field(ge=8, le=limits.MAX_INPUT_SIZE)]
# Top, right, bottom and left, or one number for all four.
Margin = Annotated[
    list[NonNegativeInt],
    BeforeValidator(lambda sides: sides if isinstance(sides, list | tuple) else [sides or 0] * 4),
    Field(min_length=4, max_length=4),
]
Names = Annotated[list[str], BeforeValidator(lambda names: names if isinstance(names, list | tuple) else [names])]
Paths = Annotated[list[str], BeforeValidator(_convert_to_paths)]


class SettingsGroup(BaseModel):
    """An immutable group of settings. Validation takes the group's keys from a mapping, and ignores the others."""

    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False, frozen=True)


class MethodSettings(SettingsGroup):
    """The base class of a method's own settings: pydantic fields, each with a default.

    Every field is a key in YAML files and on the command line, and is saved with the run.
    """

    def adjust_traits(self, traits: AlgorithmTraits) -> AlgorithmTraits:
        """Return the run's `traits`, changed where they depend on these settings."""
        return traits


class TableSettings(SettingsGroup):
    """How to read labels from tables and directories. A value of None is detected from the data."""

    image_column: str | None = None
    label_column: str | None = None
    split_column: Annotated[str | None, BeforeValidator(lambda name: "False" if name is False else name)] = None
    group_column: str | None = None
    sheet: str | None = None
    encoding: Annotated[str, AfterValidator(_check_encoding)] | None = None
    split_directories: dict[str, Literal["train", "val", "test", "unlabeled", "class"]] = {}
    class_depth: PositiveInt | Literal["leaf"] | None = None
    no_label_names: Names | None = None
    new_classes: Names = []
    votes: Literal["long", "wide", "counts"] | None = None
    vote_agreement: Fraction = 1.0
    extra_labels: Paths = []
    merge_classes: dict[str, Names] = {}
    keep_classes: Annotated[
        int | Names | None, Field(union_mode="left_to_right"), AfterValidator(_check_keep_classes)
    ] = None


class DeviceSettings(SettingsGroup):
    """Where a net runs."""

    device: Annotated[DeviceName, BeforeValidator(str)] = "auto"


class DataSettings(TableSettings):
    """How to read labels and decode images."""

    fit: Fit = "pad"
    margin: Margin = [0, 0, 0, 0]
    white_level: PositiveFloat | None = None
    decoder_version: Annotated[int, Field(ge=1, le=2)] = 2


class Settings(DataSettings, DeviceSettings):
    """The common settings of a run, which docs/settings.md describes.

    A default of None is decided from the data, the net or the hardware, and is saved with the run.
    """

    algorithm: str = DEFAULT_ALGORITHM
    imb_algorithm: str | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 1

    save_dir: str = "./saved_models"
    save_name: Annotated[str, Field(min_length=1)] | None = None
    resume: bool = False
    load_path: str | None = None
    overwrite: bool = False
    use_tensorboard: bool = False
    use_wandb: bool = False
    use_aim: bool = False

    epoch: PositiveInt = 1
    num_train_iter: PositiveInt = 20
    num_warmup_iter: NonNegativeInt = 0
    num_eval_iter: PositiveInt = 10
    num_log_iter: PositiveInt = 5
    batch_size: PositiveInt = 8
    uratio: PositiveInt = 1
    eval_batch_size: PositiveInt = 16
    ulb_loss_ratio: NonNegativeFloat = 1.0
    la_smoothing: Momentum = 0
    ema_m: Momentum = 0.999
    ema_warmup: bool = True

    optim: Literal["SGD", "AdamW"] = "SGD"
    lr: NonNegativeFloat = 0.03
    lr_schedule: Literal["cosine", "linear", "constant"] | None = None
    momentum: Annotated[float, Field(gt=0, lt=1)] = 0.9
    weight_decay: NonNegativeFloat = 5e-4
    layer_decay: PositiveFraction = 1.0
    clip_grad: NonNegativeFloat = 0

    net: str = "wrn_28_2"
    net_from_name: bool = False
    use_pretrain: bool | None = None
    pretrain_path: str | None = None
    freeze_backbone: bool = False
    frozen_net: str | None = None
    frozen_path: str | None = None
    frozen_size: Size = 224
    frozen_weight: Fraction | None = None
    feature_version: Annotated[int, Field(ge=1, le=2)] = 2

    dataset: str = "cifar10"
    data_dir: str = "./data"
    num_classes: Annotated[int, Field(ge=2, le=limits.MAX_CLASSES)] | None = None
    num_labels: PositiveInt | None = None
    lb_imb_ratio: Ratio = 1
    ulb_num_labels: NonNegativeInt | None = None
    ulb_imb_ratio: Ratio = 1
    labeled_fraction: PositiveFraction | None = None
    max_labels: PositiveInt | None = None
    include_lb_to_ulb: bool = True
    train_sampler: Literal["RandomSampler"] = "RandomSampler"
    num_workers: NonNegativeInt = 1
    img_size: Size = 32
    crop_ratio: PositiveFraction = 0.875
    symmetry: Symmetry | Literal["auto"] | None = None
    max_length: PositiveInt = 512
    max_length_seconds: Annotated[float, Field(gt=0)] = 4.0
    sample_rate: PositiveInt = 16000

    fast: bool = True
    amp: bool | None = None
    use_cat: bool | None = None
    detach_weak: bool | None = None
    compile: bool | None = None
    cuda_graph: bool = False

    gpu: NonNegativeInt | None = None
    world_size: int = 1
    rank: int = 0
    distributed: bool = False
    multiprocessing_distributed: bool = False
    dist_url: str = "tcp://127.0.0.1:11111"
    dist_backend: str = "nccl"

    _traits: AlgorithmTraits | None = PrivateAttr(None)

    @property
    def traits(self) -> AlgorithmTraits:
        """The combined traits of `algorithm` and `imb_algorithm`."""
        return self._traits or get_builtin_traits(self.algorithm)

    def with_traits(self, traits: AlgorithmTraits) -> Self:
        """Return a copy with these `traits`, which are known only once the algorithms' classes are imported."""
        settings = self.model_copy()
        settings._traits = traits
        return settings

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.epoch > self.num_train_iter:
            raise ValueError(f"epoch ({self.epoch}) is more than num_train_iter ({self.num_train_iter})")
        if self.use_aim:
            raise ValueError("use_aim: aim has no build for this Python; use use_tensorboard or use_wandb")
        if self.net_from_name:
            raise ValueError("net_from_name does not work in USB; write net: timm/<name> instead")
        if self.labeled_fraction and self.num_labels:
            raise ValueError("labeled_fraction and num_labels both choose the labels; set one of them to None")
        if self.freeze_backbone and self.frozen_net:
            raise ValueError(
                f"freeze_backbone=True conflicts with frozen_net={self.frozen_net!r}. "
                "Set frozen_net=None, or use the frozen preset"
            )
        if self.symmetry == "auto" and not (self.freeze_backbone or self.frozen_net):
            raise ValueError("symmetry=auto needs a frozen backbone. Set symmetry to none, mirror or another group")
        if (self.merge_classes or self.keep_classes) and self.dataset != FOLDER_DATASET:
            raise ValueError(f"merge_classes and keep_classes apply to --data, and not to dataset {self.dataset!r}")
        return self


class RunSettings(Settings):
    """The settings of a run whose data is loaded: nothing is `auto`, and no default is undecided."""

    save_name: str
    lr_schedule: Literal["cosine", "linear", "constant"]
    use_pretrain: bool
    num_classes: int
    symmetry: Symmetry
    amp: bool
    use_cat: bool
    detach_weak: bool
    compile: bool


# The keys that USB lacks. Setting any of them makes a run a managed one.
PLUGIN_KEYS = {
    *("fast", "device", "compile", "cuda_graph", "detach_weak", "ema_warmup", "lr_schedule", "la_smoothing"),
    *("labeled_fraction", "max_labels", "symmetry", *DataSettings.model_fields),
    *("freeze_backbone", "frozen_net", "frozen_path", "frozen_size", "frozen_weight", "feature_version"),
}
# The keys that describe one start of a run, and are not saved with it.
LAUNCH_KEYS = {
    *("resume", "load_path", "overwrite", "device", "gpu", "world_size", "rank", "distributed"),
    *("multiprocessing_distributed", "dist_url", "dist_backend"),
}
# The keys that may change when a run is resumed. The data is compared by its content, wherever it is.
RESUMABLE_KEYS = {
    *("save_dir", "save_name", "data_dir", "pretrain_path", "use_tensorboard", "use_wandb", "use_aim"),
    *("num_train_iter", "epoch", "num_eval_iter", "num_log_iter", "eval_batch_size", "num_workers", "compile"),
    *("cuda_graph", "num_classes", "frozen_path", "num_warmup_iter", *TableSettings.model_fields),
}
