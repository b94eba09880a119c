"""Reading the tensors and NumPy arrays that `torch.save` wrote, without running any code."""

import pickle
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgcidl._errors import SlideError
from pgcidl.features import arrays

_PARTS_OF_ARRAYS = (
    *("numpy.ndarray", "numpy.dtype", "builtins.bytes"),
    *("numpy.core.multiarray._reconstruct", "numpy.core.multiarray.scalar"),  # of NumPy 1
    *("numpy._core.multiarray._reconstruct", "numpy._core.multiarray.scalar"),
)
_allowing = threading.Lock()  # PyTorch has one list of allowed names for all threads


class _Recorded:
    """Stands in for NumPy's constructors, and only records what a pickle gives them.

    The real ones can be made to take a file's bytes for pointers to Python objects.
    """

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = ()

    def __setstate__(self, state: Any) -> None:
        self.state = state


def load_tensor_file(path: Path) -> Any:
    """The file's content. Give any part of it to `as_array`."""
    with arrays.reporting_damage(path):
        arrays.check_shape(path, (1, path.stat().st_size // 8))  # at least this many values
        try:
            return _unpickled(path)
        except pickle.UnpicklingError as error:
            raise SlideError(
                "unsupported",
                f"{path.name} holds more than plain tensors and arrays, and opening it could run "
                "code. Give the .h5 file instead, or save the features as one tensor.",
            ) from error
        except (OSError, MemoryError):
            raise
        except Exception as error:  # on a damaged file, unpickling can fail in any way
            raise arrays.damaged(path) from error


def as_array(path: Path, value: Any) -> NDArray[Any]:
    import torch

    if isinstance(value, _Recorded) and value.state:
        return _rebuilt(path, value)
    if isinstance(value, np.ndarray):  # the caller has allowed PyTorch to load those
        return value
    if not isinstance(value, torch.Tensor) or value.is_complex():
        raise _no_numbers(path)
    arrays.check_shape(path, tuple(value.shape))
    return (value.detach().float() if value.is_floating_point() else value).numpy()


def _unpickled(path: Path) -> Any:
    import torch

    with suppress(pickle.UnpicklingError):
        return torch.load(path, map_location="cpu", weights_only=True)
    stand_ins: list[Any] = [(_Recorded, name) for name in _PARTS_OF_ARRAYS]
    with _allowing, torch.serialization.safe_globals(stand_ins):
        return torch.load(path, map_location="cpu", weights_only=True)


def _rebuilt(path: Path, array: _Recorded) -> NDArray[Any]:
    _, shape, kind, is_fortran, data = array.state
    byte_order = kind.state[1]
    dtype = np.dtype(f"{byte_order}{kind.arguments[0]}")
    if dtype.kind not in "fiu":
        raise _no_numbers(path)
    if isinstance(data, _Recorded):  # empty bytes are pickled as a call
        data = b""
    return np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C")


def _no_numbers(path: Path) -> SlideError:
    return SlideError("unsupported", f"{path.name} holds no tensor of features. Leave it out.")
