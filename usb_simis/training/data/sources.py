"""Calls the function of a registered dataset, and checks what it returns."""

from ...data import Source
from ...data.source import check_class_count
from ...errors import InputError
from ...registry import DATASETS
from ...settings.schema import FOLDER_DATASET, DataSettings, Settings

_FOLDER_KEYS = {"dataset", "data_dir", "num_classes", *DataSettings.model_fields}
# A plugin's dataset may read any setting, except those that are decided from its size.
_KEYS_DERIVED_FROM_DATA = {"num_train_iter", "num_warmup_iter", "num_eval_iter", "frozen_size", "compile"}


class SourceReader:
    """Keeps the last source that it read, so that sizing a run and loading its data read the files once."""

    def __init__(self) -> None:
        self._cache: tuple[object, Source] | None = None

    def read_source(self, settings: Settings) -> Source:
        """Return the source of the registered dataset that `settings` name."""
        if settings.dataset == FOLDER_DATASET:
            key = settings.model_dump(include=_FOLDER_KEYS), settings.traits.requires_labels
        else:
            key = settings.model_dump(exclude=_KEYS_DERIVED_FROM_DATA), True
        if self._cache is None or self._cache[0] != key:
            self._cache = key, _read_checked_source(settings)
        return self._cache[1]


def _read_checked_source(settings: Settings) -> Source:
    source, name = DATASETS[settings.dataset](settings), f"dataset '{settings.dataset}'"
    if not isinstance(source, Source):
        raise InputError(f"{name} must return a usb_simis.data.Source, not {type(source).__name__}")
    check_class_count(source.classes, name)
    if settings.num_classes not in (None, len(source.classes)):
        raise InputError(f"num_classes is {settings.num_classes}, and the data has {len(source.classes)} classes")
    return source
