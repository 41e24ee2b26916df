"""A device named `mock` that computes on the CPU, and refuses to mix its tensors with others, as CUDA does.

Meta tensors have no values, so they cannot get through validation or beam search. Importing this module
changes torch for the whole process.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("mock")
DEVICE, aten = torch.device("mock", 0), torch.ops.aten
torch.mock.get_amp_supported_dtype = lambda: [torch.bfloat16]
TAKE_CPU_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
READ_BY_HOST = {aten._local_scalar_dense, aten.nonzero, aten._unique2, aten.masked_select, aten.is_nonzero}
waits = []  # The operations for which a real device would have had to finish its queue.


class MockTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=DEVICE, **layout)
        tensor.on_cpu = values
        return tensor

    def tolist(self):
        waits.append("tolist")
        return self.on_cpu.tolist()

    def __repr__(self):
        return f"MockTensor({self.on_cpu})"

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return compute(operation, *args, **kwargs or {})


def compute(operation, *args, **kwargs):
    if operation.overloadpacket not in (aten.copy_, aten._to_copy):
        checked = (args[0], *args[2:]) if operation.overloadpacket in TAKE_CPU_INDICES else (args, kwargs)
        for tensor in tree_leaves(checked):
            if isinstance(tensor, torch.Tensor) and tensor.is_cpu and tensor.dim():
                raise RuntimeError(f"{operation} got tensors on two devices, mock and cpu.")
    if operation.overloadpacket in READ_BY_HOST or (kwargs.get("device") or DEVICE).type == "cpu":
        waits.append(operation)
    if (
        operation is aten.copy_.default
        and args[1].is_cpu
        and not any([*args[2:], kwargs.get("non_blocking")])
    ):
        waits.append("a blocking upload")
    if operation.overloadpacket in TAKE_CPU_INDICES:
        waits.extend("an index" for at in args[1] if at is not None and (at.is_cpu or at.dtype == torch.bool))
    given = {id(unwrap(leaf)): leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
    result = operation(*tree_map(unwrap, args), **tree_map(unwrap, kwargs))
    if (kwargs.get("device") or DEVICE).type == "cpu":
        return result
    in_place = given if operation._schema.is_mutable else {}
    return tree_map_only(
        torch.Tensor, lambda made: in_place[id(made)] if id(made) in in_place else MockTensor(made), result
    )


def unwrap(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.on_cpu if isinstance(value, MockTensor) else value


def copy_from(source, target, non_blocking=False):
    if not non_blocking:
        waits.append("a blocking copy")
    unwrap(target).copy_(unwrap(source))
    return target


library = torch.library.Library("aten", "IMPL")
library.impl("_copy_from", copy_from, "PrivateUse1")
for factory in (
    *(aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, aten.linspace.default),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step, aten.randperm.default),
):
    library.impl(factory, lambda *args, op=factory, **kwargs: compute(op, *args, **kwargs), "PrivateUse1")
