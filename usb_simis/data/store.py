"""The shared array of decoded images, and the index subsets of it that datasets contain."""

import mmap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

if TYPE_CHECKING:  # `check` does not import torch.
    import torch

# A store is copied to a GPU only if that leaves most of the GPU's memory to the net.
MAX_GPU_MEMORY_FRACTION = 0.25
_MAX_RESIDENT_BYTES = 2**28
_ITERATION_CHUNK_SIZE, _RESIZE_CHUNK_SIZE = 256, 32


class Store:
    """A shared array, `pixels`, of (N, H, W, 3) uint8 images or (N, V, D) cached features of V views.

    A deep copy of a store is the store itself.
    """

    def __init__(self, pixels: NDArray[Any]) -> None:
        self._pixels = pixels
        self._gpu_pixels: torch.Tensor | None = None

    @property
    def pixels(self) -> NDArray[Any]:
        """The array in CPU memory."""
        return self._pixels

    @property
    def item_shape(self) -> tuple[int, ...]:
        """The shape of one entry."""
        return tuple(self._pixels.shape[1:])

    def read(self, indices: NDArray[np.int64]) -> NDArray[Any]:
        """Return a copy of the entries at `indices`."""
        return np.asarray(self.pixels[indices])

    def take(self, indices: NDArray[np.int64], device: torch.device) -> torch.Tensor:
        """Return the entries at `indices` on `device`. The first call for a GPU copies the store there if it fits."""
        import torch

        from ..augmentation.device import copy_to_device

        if device.type == "cuda" and self._gpu_pixels is None and self._fits_on_gpu(device):
            self._gpu_pixels = torch.tensor(self.pixels, device=device)
        if self._gpu_pixels is not None and self._gpu_pixels.device == device:
            return self._gpu_pixels[copy_to_device(indices, device)]
        return copy_to_device(self.read(indices), device)

    def _fits_on_gpu(self, device: torch.device) -> bool:
        import torch

        total_bytes: int = torch.cuda.get_device_properties(device).total_memory
        return self.pixels.nbytes < MAX_GPU_MEMORY_FRACTION * total_bytes

    def __deepcopy__(self, memo: object) -> Store:
        return self

    def __reduce__(self) -> tuple[type[Store], tuple[object, ...]]:
        return Store, (self.pixels,)


class FileStore(Store):
    """A store that memory-maps the .npy file at `path`. It stays readable if another run deletes the file."""

    def __init__(self, path: Path) -> None:
        array = np.load(path, mmap_mode="r")
        super().__init__(array)
        self.path, self._memory_map = path, array.base

    @property
    def pixels(self) -> NDArray[Any]:
        """The memory-mapped array. For a large store, each access first releases the resident pages."""
        # Pages that have been read count as this process's memory until they are released to the page cache.
        if self._pixels.nbytes > _MAX_RESIDENT_BYTES and hasattr(mmap, "MADV_DONTNEED"):
            self._memory_map.madvise(mmap.MADV_DONTNEED)
        return self._pixels

    def __reduce__(self) -> tuple[type[Store], tuple[object, ...]]:
        """Pickle only the path, so that a spawned loader worker maps the file again."""
        return FileStore, (self.path,)


def resize_stored_images(store: Store, indices: NDArray[np.int64], size: int) -> NDArray[np.uint8]:
    """Return the images of `store` at `indices`, resized to `size` pixels."""
    from ..augmentation.resize import resize_pixels

    pixels = np.empty((len(indices), size, size, 3), dtype=np.uint8)
    for start in range(0, len(indices), _RESIZE_CHUNK_SIZE):
        chunk = slice(start, start + _RESIZE_CHUNK_SIZE)
        pixels[chunk] = resize_pixels(store.read(indices[chunk]), size)
    return pixels


class StoreSubset:
    """The images of `store` at `indices`.

    USB's algorithms can index, copy and concatenate a subset as if it were an array, and no pixel is copied.
    """

    def __init__(self, store: Store, indices: ArrayLike) -> None:
        self.store = store
        self.indices = np.asarray(indices, dtype=np.int64)

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[NDArray[np.uint8]]:
        for start in range(0, len(self), _ITERATION_CHUNK_SIZE):
            yield from self.store.read(self.indices[start : start + _ITERATION_CHUNK_SIZE])

    @overload
    def __getitem__(self, index: int) -> NDArray[np.uint8]: ...
    @overload
    def __getitem__(self, index: slice | list[int] | NDArray[np.integer | np.bool_]) -> StoreSubset: ...
    def __getitem__(
        self, index: int | slice | list[int] | NDArray[np.integer | np.bool_]
    ) -> NDArray[np.uint8] | StoreSubset:
        indices = self.indices[index]
        return self.store.read(indices.reshape(1))[0] if np.ndim(indices) == 0 else StoreSubset(self.store, indices)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[np.uint8]:
        return np.asarray(self.store.read(self.indices), dtype=dtype)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[Sequence[StoreSubset | NDArray[np.uint8]]],
        kwargs: dict[str, Any],
    ) -> object:
        """Implement `np.concatenate`, which returns a subset if all of its inputs are subsets of one store."""
        if function is not np.concatenate:
            return NotImplemented
        arrays = args[0]
        indices = [array.indices for array in arrays if isinstance(array, StoreSubset) and array.store is self.store]
        if len(indices) == len(arrays):
            return StoreSubset(self.store, np.concatenate(indices))
        return np.concatenate([np.asarray(array) for array in arrays], **kwargs)
