"""Where paged tensors go: from an accelerator to host memory, and otherwise to files."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from remat_opt.errors import FileError
from remat_opt.files import PathLike


class _Page(NamedTuple):
    layout: tuple[torch.Size, tuple[int, ...], int]
    dtype: torch.dtype
    device: torch.device
    size: int
    copy: torch.Tensor | Path


class Pager:
    """The pages of one step. Its folder goes when it is closed or collected."""

    def __init__(self, directory: PathLike | None) -> None:
        self._directory = directory
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._pages: dict[str, _Page] = {}

    def write(self, name: str, tensor: torch.Tensor) -> None:
        data = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
        copy = data.cpu() if tensor.device.type != "cpu" and self._directory is None else self._to_file(data)
        layout = (tensor.shape, tensor.stride(), int(tensor.storage_offset()))
        self._pages[name] = _Page(layout, tensor.dtype, tensor.device, len(data), copy)

    def read(self, name: str) -> torch.Tensor:
        page = self._pages[name]
        data = page.copy
        if isinstance(data, Path):
            path, data = data, torch.empty(page.size, dtype=torch.uint8)
            with path.open("rb") as file:
                if file.readinto(memoryview(data.numpy())) != page.size:
                    raise FileError(
                        f"The page {path} was cut short. Give a page_directory that nothing else cleans."
                    )
        shape, strides, offset = page.layout
        storage = data.to(page.device).untyped_storage()
        return torch.empty(0, dtype=page.dtype, device=page.device).set_(storage, offset, shape, strides)

    def close(self) -> None:
        self._pages.clear()
        if self._folder is not None:
            self._folder.cleanup()

    def _to_file(self, data: torch.Tensor) -> Path:
        try:
            self._folder = self._folder or tempfile.TemporaryDirectory(
                prefix="remat-opt-", dir=self._directory
            )
            path = Path(self._folder.name) / str(len(self._pages))
            path.write_bytes(memoryview(data.cpu().numpy()))
        except OSError as cause:
            raise FileError(
                f"Cannot page to a file: {cause.strerror}. Give another page_directory."
            ) from cause
        return path
