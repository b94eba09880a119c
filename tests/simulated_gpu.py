"""Two GPUs that are not there, so that a tensor on the wrong device fails on any machine.

Every tensor really is on the CPU. One that is "on a GPU" has a mark on its storage, which views
and parameters share. A mode sees each call of PyTorch, reports the mark as the device, hands it
on to the results, and refuses what CUDA refuses. It does not see into a backward pass, and says
nothing of CUDA's kernels, rounding or memory.
"""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
# These take only a shape or a type from their other tensors.
_LIKE_THE_FIRST = {"view_as", "expand_as", "reshape_as", "copy_", "tensor_split"}
_UNCHECKED = {"__set__", "_parse_to", "_has_compatible_shallow_copy_type", "apply"}


class _Cuda(threading.local):
    """As in CUDA, each thread has its own current GPU, which is number 0 at first."""

    current = torch.device("cuda", 0)


def _tensors(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors(part)]
    return []


def _device_of(tensor):
    if tensor.layout != torch.strided:
        return CPU
    return getattr(tensor.untyped_storage(), "simulated_device", tensor.device)


def _common_device(name, tensors):
    devices = {_device_of(tensor) for tensor in tensors if tensor.ndim or _device_of(tensor) != CPU}
    if len(devices) > 1:
        raise RuntimeError(f"{name} expected all tensors on the same device, but found {devices}")
    return devices.pop() if devices else CPU


class _Mode(TorchFunctionMode):
    def __init__(self, gpus):
        super().__init__()
        self._gpus = gpus

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = function.__name__
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in _UNCHECKED:
            return function(*args, **kwargs)
        if name in ("to", "cpu", "type_as"):
            return self._moved(name, args, kwargs)
        if name == "pin_memory":
            self._gpus.start("cuda")
            return args[0].clone()
        if name in ("numpy", "__array__") and _device_of(args[0]) != CPU:
            raise TypeError("can't convert a tensor on a GPU to NumPy")
        given = _tensors([args, *kwargs.values()])
        device = self._result_device(name, args, kwargs, given)
        if device.type != "cuda":
            return function(*args, **kwargs)
        if kwargs.get("generator"):
            raise RuntimeError(f"{name} expected a generator of {device}")
        if kwargs.get("device"):
            kwargs["device"] = CPU
        result = function(*args, **kwargs)
        if name == "grad":
            for gradient, tensor in zip(result, _tensors(args[1]), strict=True):
                self._mark(gradient, _device_of(tensor))
            return result
        on_cpu = {id(tensor.untyped_storage()) for tensor in given if _device_of(tensor) == CPU}
        if any(id(tensor.untyped_storage()) in on_cpu for tensor in _tensors(result)):
            if name != "as_tensor":
                raise RuntimeError(f"{name} wrote values of {device} into a tensor on the CPU")
            result = result.clone()
        return self._mark(result, device)

    def _result_device(self, name, args, kwargs, given):
        if kwargs.get("device"):
            return self._gpus.start(kwargs["device"])
        if name in ("tensor", "as_tensor") and not isinstance(args[0], Tensor):
            return CPU
        if name in _LIKE_THE_FIRST or name.startswith("new_"):
            return _device_of(args[0])
        if name == "grad":
            return _device_of(given[0])
        if name not in ("__getitem__", "__setitem__"):
            return _common_device(name, given)
        indices = [index for index in _tensors(args[1]) if index.ndim]
        checked = [index for index in indices if _device_of(index) != CPU]
        if indices:  # into a slice, values are copied from any device
            checked += _tensors(args[2:])
        return _common_device(name, [args[0], *checked])

    def _attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        device = _device_of(tensor)
        known = {"device": device, "is_cuda": device.type == "cuda", "is_cpu": device == CPU}
        if name in known:
            return known[name]
        return self._mark(getter(tensor), device) if name == "grad" else getter(tensor)

    def _moved(self, name, args, kwargs):
        tensor, *wanted = args
        is_copy = kwargs.pop("copy", False)
        if name == "cpu":
            device, dtype = CPU, None
        elif wanted and isinstance(wanted[0], Tensor):
            device, dtype = _device_of(wanted[0]), wanted[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*wanted, **kwargs)
        device = self._gpus.start(device or _device_of(tensor))
        is_copy = is_copy or device != _device_of(tensor)
        return self._mark(tensor.to(dtype or tensor.dtype, copy=is_copy), device)

    def _mark(self, result, device):
        for tensor in _tensors(result) if device.type == "cuda" else ():
            tensor.untyped_storage().simulated_device = device
        return result


class SimulatedGpus:
    """Stands in for `torch.cuda`. `started` has the number of each GPU that was used at all."""

    def __init__(self):
        self.started = set()
        self._thread = _Cuda()

    def start(self, device):
        device = torch.device(device)
        if device.type == "cuda":
            device = self._thread.current if device.index is None else device
            self.started.add(device.index)
        return device

    def functions(self):
        return {
            "is_available": lambda: True,
            "device_count": lambda: 2,
            "get_arch_list": lambda: ["sm_80"],
            "get_device_capability": lambda device: (8, 0),
            "is_bf16_supported": lambda *_, **__: True,
            "is_current_stream_capturing": lambda: False,
            "mem_get_info": lambda device: (2**30, 2**30),
            "synchronize": self.start,
            "Stream": lambda device: SimpleNamespace(device=self.start(device)),
            "set_stream": lambda stream: self._set_device(stream.device),
            "set_device": self._set_device,
            "device": self._on_device,
            "manual_seed": lambda seed: None,
            "get_rng_state": lambda device: None,
            "set_rng_state": lambda state, device: None,
        }

    def _set_device(self, device):
        self._thread.current = self.start(device)

    @contextmanager
    def _on_device(self, device):
        before = self._thread.current
        self._set_device(device)
        try:
            yield
        finally:
            self._thread.current = before


@contextmanager
def simulated_gpus():
    gpus = SimulatedGpus()
    run = threading.Thread.run

    def run_in_mode(thread):  # a mode belongs to one thread
        with _Mode(gpus):
            run(thread)

    with pytest.MonkeyPatch.context() as patch, _Mode(gpus):
        patch.setattr(threading.Thread, "run", run_in_mode)
        # Optimisers ask the driver through this whether a graph is being captured.
        patch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: None)
        for name, function in gpus.functions().items():
            patch.setattr(torch.cuda, name, function)
        yield gpus
