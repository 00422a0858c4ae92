"""A device that computes on the CPU but is as strict as a GPU about what it is mixed with.

Importing this claims torch's one spare backend for good, so only a process of its own may.
"""

from functools import cache

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing

aten = torch.ops.aten
waits = []  # each operation that would make the host wait for a GPU


class Module(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.zeros(1)

    def set_rng_state(self, state, device=None):
        pass


backend_registration._setup_privateuseone_for_python_backend("pretend", Module())
DEVICE = torch.device("pretend", 0)
MAY_MIX = (aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class Pretend(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=DEVICE, **layout
        )
        tensor.held = held
        return tensor

    def __reduce_ex__(self, protocol):
        return self.held.detach().__reduce_ex__(protocol)

    def __repr__(self):
        return f"Pretend({self.held})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs, on_host = kwargs or {}, []
        plain = _unwrapped(args, on_host), {k: _unwrapped(v, on_host) for k, v in kwargs.items()}
        first = args[0][0] if args and isinstance(args[0], list) else next(iter(args), None)
        writes_host = op._schema.is_mutable and not isinstance(first, cls)
        indexes_host = op.overloadpacket in MAY_MIX[1:] and not isinstance(first, cls)
        mixed = writes_host or any(t.ndim for t in on_host)
        if indexes_host or (mixed and op.overloadpacket not in MAY_MIX):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
        leaves = torch.device(kwargs.get("device") or DEVICE).type == "cpu"
        if leaves or writes_host or op in (aten._local_scalar_dense.default, aten.nonzero.default):
            waits.append(op)
        result = op(*plain[0], **plain[1])
        if leaves or writes_host:
            return result
        if _reshapes(op):
            return return_and_correct_aliasing(op, args, kwargs, _wrapped(result))
        return _wrapped(result)


@cache
def _reshapes(op):
    return torch.Tag.inplace_view in op.tags


# These two run for every operation. With torch's pytrees, they took most of the time.
def _unwrapped(value, on_host):
    """It adds the tensors that were on the host already to `on_host`."""
    if isinstance(value, Pretend):
        return value.held
    if isinstance(value, list | tuple):
        return [_unwrapped(each, on_host) for each in value]
    if isinstance(value, torch.Tensor):
        on_host.append(value)
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _wrapped(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_wrapped, value))
    return Pretend(value) if isinstance(value, torch.Tensor) else value


def _made_here(op):
    return lambda *args, **kwargs: Pretend(op(*args, **kwargs | {"device": "cpu"}))


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")


library, torch.Generator = torch.library.Library("aten", "IMPL"), Generator
for op in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default):
    library.impl(op, _made_here(op), "PrivateUse1")
for op in (aten.arange.start, aten.arange.start_step, aten.linspace.default, aten.eye.default):
    library.impl(op, _made_here(op), "PrivateUse1")
