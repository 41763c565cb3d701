"""TensorFlow Lite models, as TFLite Micro runs them. Importing this package needs the extra `tflite`."""

from remat_opt._support.extras import require_extra

require_extra("ai_edge_litert.schema_py_generated", "tflite")

from remat_opt.io.tflite.importer import read_constants, read_model  # noqa: E402
from remat_opt.io.tflite.writing import with_offline_plan  # noqa: E402

__all__ = ["read_constants", "read_model", "with_offline_plan"]
