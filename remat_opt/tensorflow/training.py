"""Putting a planned step under a Keras model's own `fit` and `train_on_batch`."""

import warnings
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import keras
import tensorflow as tf

from remat_opt.core.graph import Graph
from remat_opt.core.result import Result
from remat_opt.errors import OptionError
from remat_opt.frontends.planner import Planner
from remat_opt.tensorflow.batches import PlannedSteps


def train_by_plan(model: keras.Model, planner: Planner) -> None:
    """The model keeps its class and its config, so it saves and loads as a plain one."""
    if keras.backend.backend() != "tensorflow":
        raise OptionError(f"Keras is running on {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow.")
    if type(model).make_train_function is not keras.Model.make_train_function:
        raise OptionError(
            f"{type(model).__name__} has its own make_train_function, which a plan would replace. Move that "
            "code to train_step."
        )
    earlier = getattr(model.make_train_function, "keywords", None)  # if it is wrapped already
    # A model may have a `plan` or a `graph` of its own, which stays.
    free = earlier["free"] if earlier else [name for name in ("plan", "graph") if not hasattr(model, name)]
    vars(model).update(dict.fromkeys(free))
    model.make_train_function = partial(_make_train_function, model=model, planner=planner, free=free)
    model.train_function = None


def _make_train_function(
    force: bool = False, *, model: keras.Model, planner: Planner, free: list[str]
) -> Any:
    """Keras calls this before it trains, and drops `train_function` when it compiles."""
    _check_settings(model)
    if force or model.train_function is None:
        model.train_function = _TrainFunction(model, planner, free)
    return model.train_function


class _TrainFunction:
    """Takes each batch in Python, where its shape is known whatever the dataset declares."""

    def __init__(self, model: keras.Model, planner: Planner, free: list[str]) -> None:
        self.plan: Result | None = None
        self.graph: Graph | None = None
        self._model = model
        self._free = free
        self._steps = PlannedSteps(model.train_step, planner)

    def __call__(self, batches: Iterator[Any]) -> Any:
        logs = [self._steps(batch) for batch in islice(batches, self._model.steps_per_execution)]
        if not logs:
            raise StopIteration  # which ends Keras's epoch
        largest = self._steps.largest
        if largest is not None and largest.plan is not self.plan:
            self.plan, self.graph = largest.plan, largest.graph
            vars(self._model).update({name: getattr(self, name) for name in self._free})
        return logs[-1]


def _check_settings(model: keras.Model) -> None:
    if model.run_eagerly:
        raise OptionError(
            "A plan is for a traced step, and run_eagerly=True traces none. Compile without it, or leave out "
            "wrap while you debug."
        )
    if tf.distribute.has_strategy() or model.distribute_strategy is not tf.distribute.get_strategy():
        raise OptionError(
            "A plan is for one device. Build and fit the model outside the tf.distribute scope."
        )
    if model.jit_compile:
        cause = "XLA would merge a plan's reruns and choose its own order"
        if all(device.device_type == "CPU" for device in tf.config.list_physical_devices()):
            raise OptionError(f"{cause}. Compile without jit_compile=True.")
        # With an accelerator, the default of "auto" has become True, so this may not be the user's choice.
        warnings.warn(
            f"{cause}, so the step follows its plan without XLA. Compile with jit_compile=False.",
            stacklevel=2,
        )
