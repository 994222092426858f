"""A mock GPU. Tensors stay on the CPU, and operations fail where they would on the real device."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
_CROSS_DEVICE_FUNCTIONS = {"copy_", "view_as", "expand_as", "__set__", "_has_compatible_shallow_copy_type"}
_FUNCTIONS_WITHOUT_CPU_SCALARS = {"stack", "cat"}


class FakeAccelerator(TorchFunctionMode):
    """Marks the storages that are on the mock device, so that views have the device of their base tensor."""

    def __init__(self, kind):
        super().__init__()
        self.device = torch.device(kind, 0)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__":
            return self._get_attribute(func, args[0])
        if name == "_parse_to":
            return func(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, args[0], args[1:], kwargs)
        tensors = _list_tensors(args, kwargs)
        on_device = any(map(_is_marked, tensors))
        if kwargs.get("device") is not None:
            on_device, kwargs["device"] = torch.device(kwargs["device"]) != CPU, CPU
        elif name in _CROSS_DEVICE_FUNCTIONS:
            return func(*args, **kwargs)
        elif on_device:
            self._check_devices(func, args, tensors)
        if on_device and kwargs.get("generator") is not None:
            raise RuntimeError(f"{name} got a CPU generator for {self.device}")
        result = func(*args, **kwargs)
        if on_device:
            input_storages = {tensor.untyped_storage() for tensor in tensors}
            for tensor in _list_tensors(result):
                if tensor.untyped_storage() not in input_storages:
                    self._mark(tensor)
        return result

    def _check_devices(self, func, args, tensors):
        name = func.__name__
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        pools_on_mps = func is F.adaptive_avg_pool2d and self.device.type == "mps"
        if pools_on_mps and any(side % args[1] for side in args[0].shape[-2:]):
            raise RuntimeError("Adaptive pool MPS: input sizes must be divisible by output sizes")
        if name in ("__getitem__", "__setitem__"):  # indices may stay on the CPU
            tensors = _list_tensors(args[0], args[2:])
        writes = name.startswith(("__i", "__setitem")) or (name.endswith("_") and not name.endswith("__"))
        for tensor in tensors:
            scalar = (
                not tensor.ndim
                and name not in _FUNCTIONS_WITHOUT_CPU_SCALARS
                and not (writes and tensor is args[0])
            )
            if not _is_marked(tensor) and not scalar:
                raise RuntimeError(
                    f"{name} expected all tensors on one device, but found {self.device} and cpu"
                )

    def _get_attribute(self, getter, tensor):
        name, value = getter.__self__.__name__, getter(tensor)
        if not _is_marked(tensor):
            return value
        if name == "grad" and value is not None:
            self._mark(value)
        return {"device": self.device, "is_cpu": False, f"is_{self.device.type}": True}.get(name, value)

    def _move(self, name, tensor, args, kwargs):
        copy, layout = kwargs.pop("copy", False), kwargs.get("memory_format", torch.preserve_format)
        on_device, dtype = {"cpu": False, "cuda": True}.get(name, _is_marked(tensor)), None
        if args and isinstance(args[0], Tensor):
            on_device, dtype = _is_marked(args[0]), args[0].dtype
        elif name == "to":
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
            on_device = on_device if device is None else device != CPU
        moved = tensor.to(CPU, dtype, copy=copy or on_device != _is_marked(tensor), memory_format=layout)
        return self._mark(moved) if on_device else moved

    def _mark(self, tensor):
        if tensor.dtype == torch.float64 and self.device.type == "mps":
            raise TypeError("MPS doesn't support float64")
        tensor.untyped_storage().on_accelerator = True
        return tensor


def _is_marked(tensor):
    return hasattr(tensor.untyped_storage(), "on_accelerator")


def _list_tensors(*trees):
    return [tensor for tensor in tree_leaves(trees) if isinstance(tensor, Tensor)]
