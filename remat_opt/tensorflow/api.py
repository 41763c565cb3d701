"""`wrap`, for a Keras model or a function."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from remat_opt._support.files import PathLike
from remat_opt._support.units import Budget
from remat_opt.core.result import Result
from remat_opt.errors import OptionError
from remat_opt.frontends.planner import Planner
from remat_opt.tensorflow.executor import PlannedFunction
from remat_opt.tensorflow.functions import trace
from remat_opt.tensorflow.training import train_by_plan


def wrap(
    fn: Callable[..., Any],
    budget: Budget | None = None,
    specs: Sequence[Any] = (),
    *,
    plan: Result | PathLike | None = None,
    **options: Any,
) -> Any:
    """Make a Keras model train within a budget, or a function run within one.

    A model, given without `specs`, is changed in place and returned. It plans when `fit` or `train_on_batch`
    meets a batch, and then has a `plan` and a `graph`. Anything else gives a `PlannedFunction` with the
    results of `fn`, for arguments like `specs` and no others.

    plan: a saved plan to follow in place of solving. One made for another graph is refused.
    options: those of `remat_opt.solve`; here the defaults are 10 seconds and a gap of 0.001.
    """
    planner = Planner.of(budget, plan, options)
    if planner.pages:
        raise OptionError(
            "A TensorFlow plan cannot page. Leave out the storage, and use a method that recomputes."
        )
    specs = tf.nest.map_structure(
        lambda x: x if isinstance(x, tf.TypeSpec) else tf.type_spec_from_value(x),
        list(specs) if isinstance(specs, list | tuple) else [specs],
    )
    if isinstance(fn, keras.Model) and not specs:
        train_by_plan(fn, planner)
        return fn
    traced = trace(fn, specs)
    return PlannedFunction(traced, planner.plan(traced.graph), specs)
