"""A device that computes on the CPU but is as strict as a GPU about what it is mixed with.

Importing this claims torch's one spare backend for good, so only a process of its own may.
"""

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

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
        kwargs = kwargs or {}
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        on_host = [t for t in tensors if not isinstance(t, cls)]
        writes_host = op._schema.is_mutable and not isinstance(tree_leaves(args)[0], cls)
        indexes_host = op.overloadpacket in MAY_MIX[1:] and not isinstance(args[0], cls)
        mixed = writes_host or any(t.ndim for t in on_host)
        if indexes_host or (mixed and op.overloadpacket not in MAY_MIX):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
        leaves = torch.device(kwargs.get("device") or DEVICE).type == "cpu"
        if leaves or writes_host or op in (aten._local_scalar_dense.default, aten.nonzero.default):
            waits.append(op)
        result = op(*tree_map(_on_host, args), **tree_map(_on_host, kwargs))
        if leaves or writes_host:
            return result
        wrapped = tree_map_only(torch.Tensor, cls, result)
        reshapes = torch.Tag.inplace_view in op.tags
        return return_and_correct_aliasing(op, args, kwargs, wrapped) if reshapes else wrapped


def _on_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.held if isinstance(value, Pretend) else value


def _made_here(op):
    return lambda *args, **kwargs: Pretend(op(*args, **tree_map(_on_host, kwargs)))


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")


library, torch.Generator = torch.library.Library("aten", "IMPL"), Generator
for op in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default):
    library.impl(op, _made_here(op), "PrivateUse1")
for op in (aten.arange.start, aten.arange.start_step, aten.linspace.default, aten.eye.default):
    library.impl(op, _made_here(op), "PrivateUse1")
