"""Import a Keras model or a TensorFlow function, and run either by a plan."""

from remat_opt._support.extras import require_extra

require_extra("tensorflow", "tensorflow")

from remat_opt.tensorflow.api import wrap  # noqa: E402
from remat_opt.tensorflow.executor import PlannedFunction  # noqa: E402
from remat_opt.tensorflow.functions import from_function  # noqa: E402
from remat_opt.tensorflow.models import from_keras  # noqa: E402

__all__ = ["PlannedFunction", "from_function", "from_keras", "wrap"]
