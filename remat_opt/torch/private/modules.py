"""A module's own tables, and its calls. The public iterators cost a tenth of a small model's step."""

from operator import attrgetter

import torch

MODULE_CALL = torch.nn.Module._call_impl.__code__  # a frame of it on the stack names a running layer

COMPILED_CALL = "_compiled_call_impl"  # where `Module.compile` puts its result

tables_of = attrgetter("_modules", "_parameters", "_buffers")
