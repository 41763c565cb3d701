"""The uses of a tensor that leave no operation in a trace."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import TorchFunctionMode

from remat_opt.torch.tensors import tensors_in
from remat_opt.torch.traced.sites import is_foreign, module_of

_READERS = ("item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__index__", "__int__")
_VALUES = frozenset(getattr(torch.Tensor, name) for name in _READERS)
_MAKERS = frozenset({torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor})
_FREEZING = (torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__)
_GRADIENT = (torch.Tensor.grad.__get__, torch.Tensor.grad.__set__)
_NOTABLE = frozenset({*_FREEZING, *_GRADIENT, torch.Tensor.data.__set__})


class TensorUse(TorchFunctionMode):
    def __init__(
        self,
        refuse: Callable[[FrameType, str, str], None],
        is_state: Callable[[torch.Tensor], bool],
    ) -> None:
        super().__init__()
        self._refuse, self._is_state = refuse, is_state
        self.reads_values = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _VALUES:
            self.reads_values = True
        elif func in _MAKERS:
            self.reads_values |= any(tensors_in(x) for x in args if isinstance(x, list | tuple))
        elif func in _NOTABLE:
            self._note(func, args, kwargs or {}, sys._getframe(1))
        return func(*args, **(kwargs or {}))

    def _note(self, func: Any, args: Any, kwargs: dict[str, Any], frame: FrameType) -> None:
        x, remedy = args[0], "Do that outside the model"
        if func in _FREEZING:
            wanted = next(iter([*args[1:], *kwargs.values()]), True)
            if wanted != x.requires_grad and (not is_fake(x) or self._is_state(x)):
                self._refuse(frame, "the code sets requires_grad, which a plan would not repeat", remedy)
        elif func in _GRADIENT:
            if not is_foreign(module_of(frame)) and (not is_fake(x) or self._is_state(x)):
                self._refuse(frame, "the code uses the .grad of a tensor, which a trace cannot see", remedy)
        else:
            self._refuse(frame, "the code assigns .data, which a trace cannot see", "Use copy_ on a buffer")
