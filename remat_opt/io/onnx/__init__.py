"""Graphs from ONNX models. Importing this package needs the extra `onnx`."""

from remat_opt._support.extras import require_extra

require_extra("onnx", "onnx")

from remat_opt.io.onnx.importer import read_constants, read_model  # noqa: E402
from remat_opt.io.onnx.loading import external_files  # noqa: E402

__all__ = ["external_files", "read_constants", "read_model"]
