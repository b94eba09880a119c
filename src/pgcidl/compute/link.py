"""Messages between the processes that torchrun started: JSON and tensors, never a pickle."""

import atexit
import functools
import json
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, distributed

from pgcidl._errors import PgcidlError

LEADER = 0
Message = tuple[dict[str, Any], dict[str, Tensor]]

# The others wait while the leader checks slides or fits a head. A process that dies is noticed
# at once, by its closed connection.
_PATIENCE = timedelta(days=7)


class Link:
    """`mid_exchange` says that the others are not waiting for a new order."""

    def __init__(self) -> None:
        self._group: Any = None
        if distributed.is_initialized():  # the caller's own group may not be gloo
            self._group = distributed.new_group(backend="gloo", timeout=_PATIENCE)
        else:
            distributed.init_process_group("gloo", timeout=_PATIENCE)
            atexit.register(distributed.destroy_process_group)
        self.processes = distributed.get_world_size()
        self.followers = range(1, self.processes)
        self.mid_exchange = False

    def send(self, peer: int, header: Mapping[str, Any], **tensors: Tensor) -> None:
        packed = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
        packed["header"] = _as_tensor(json.dumps(header).encode())
        content = _as_tensor(safetensors.torch.save(packed))
        self._call(distributed.send, torch.tensor([len(content)]), peer)
        self._call(distributed.send, content, peer)

    def receive(self, peer: int) -> Message:
        length = torch.tensor([0])
        self._call(distributed.recv, length, peer)
        content = torch.empty(int(length), dtype=torch.uint8)
        self._call(distributed.recv, content, peer)
        tensors = safetensors.torch.load(content.numpy().tobytes())
        return json.loads(tensors.pop("header").numpy().tobytes()), tensors

    def copy_from_leader(self, tensor: Tensor) -> None:
        staged = tensor.cpu().contiguous()
        self._call(distributed.broadcast, staged, LEADER)
        tensor.copy_(staged)

    def sum_at_leader(self, tensor: Tensor) -> Tensor:
        staged = tensor.to("cpu", copy=True)
        self._call(distributed.reduce, staged, LEADER)
        return staged.to(tensor.device)

    def _call(self, operation: Callable[..., object], tensor: Tensor, peer: int) -> None:
        try:
            operation(tensor, peer, group=self._group)
        except RuntimeError as error:
            raise PgcidlError(
                "Another process of this job has stopped. Run the same command again to go on."
            ) from error


@functools.cache
def connect() -> Link:
    """One link for the life of the process, because torchrun's store serves only one."""
    return Link()


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
