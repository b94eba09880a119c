"""Feature extraction with a frozen encoder. Reading and encoding overlap, also across slides.

Each thread takes one batch from the file to its vectors. On a CPU that is faster than spreading
each matrix product over the cores, and the result does not depend on the number of threads.
"""

import copy
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from pgcidl._console import Advance
from pgcidl._errors import PgcidlError, SlideError
from pgcidl.compute.cell_coder import CellCoder
from pgcidl.compute.devices import (
    CPU_BFLOAT16,
    FULL,
    cpu_bfloat16_fallback,
    is_out_of_memory,
    log_fallback,
    torch_threads,
    use_in_this_thread,
)
from pgcidl.compute.memory import reuse_freed_memory
from pgcidl.encoders.cell_code import CellCode
from pgcidl.encoders.cells import CellLayout, TileCells, tile_cells
from pgcidl.encoders.cpu_kernels import for_inference, is_plain_linear, missing_instructions
from pgcidl.encoders.encoder import Encoder, exact_float32
from pgcidl.slides.pyramid import Pixels
from pgcidl.slides.stream import Tiles, batch_reader
from pgcidl.slides.synthetic import draw_slide

Features = NDArray[np.float32]
T = TypeVar("T")

_PACKED_LAYERS = "Packed oneDNN layers"
MIN_COSINE = 0.995  # with float32's features, for a lower precision to be used
FAILED_TRIAL = 0.0  # the cosine of a trial that met an error
_TRIAL_TILES = 12
_TRIAL_UM = 96
_MAX_CPU_BATCHES = 16  # at once; with more, the GIL and the activations' memory become limits
_MIN_PACKED_COSINE = 0.98  # with the plain network; rounding alone stays above it
_STREAMS_PER_GPU = 2  # one copies while the other computes


class Encoded(NamedTuple):
    """A slide's features (N, D), and the code of its cells if that was asked for."""

    features: Features
    cells: CellCode | None = None


class Replica:
    """The encoder on one device, in one precision. It halves its batch size when out of memory."""

    def __init__(self, encoder: Encoder, device: torch.device, precision: str) -> None:
        self.device = device
        self._dtype = getattr(torch, precision)
        if encoder.device != device:
            encoder = copy.deepcopy(encoder).to(device)
        self._encoder = encoder
        self._network = encoder.network
        self.batch_size = encoder.batch_size
        self.fallback = self._try_packed_layers()

    def __call__(self, tiles: Pixels) -> Features:
        return np.concatenate(self._in_batches(self._vectors, tiles))

    def with_cells(self, tiles: Pixels, layout: CellLayout) -> list[TileCells]:
        """The vectors and cells of the tiles, in one or more parts that stay on the device."""
        return self._in_batches(partial(self._cells, layout), tiles)

    def _in_batches(self, encode: Callable[[Pixels], T], tiles: Pixels) -> list[T]:
        while True:
            size = self.batch_size
            try:
                return [encode(tiles[start : start + size]) for start in range(0, len(tiles), size)]
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if size == 1:
                    raise PgcidlError(
                        f"{self.device} has no room for even one tile. Free its memory, or choose "
                        "another --device."
                    ) from error
                self.batch_size = size // 2

    def _vectors(self, tiles: Pixels) -> Features:
        pixels = self._encoder.pixels(tiles)
        with self._inferring():
            return self._network(self._encoder.normalised(pixels)).float().cpu().numpy()

    def _cells(self, layout: CellLayout, tiles: Pixels) -> TileCells:
        pixels = self._encoder.pixels(tiles)
        with self._inferring():
            return tile_cells(self._network, layout, pixels, self._encoder.normalised(pixels))

    @contextmanager
    def _inferring(self) -> Iterator[None]:
        precision: AbstractContextManager[object] = nullcontext()
        if self._dtype != torch.float32:
            # Threads would share the cache of cast weights, across their CUDA streams.
            precision = torch.autocast(self.device.type, self._dtype, cache_enabled=False)
        with torch.no_grad(), precision:
            yield

    def _try_packed_layers(self) -> str:
        """Switch to packed layers if they give the plain network's vector. Otherwise say why not.

        They rest on private calls, and one of timm's many architectures may not work with them.
        """
        if self.device.type != "cpu" or self._encoder.spec.is_module:
            return "only for encoders that pgcidl builds itself, on a CPU"
        side = self._encoder.tile_px
        tile = torch.randn(1, 3, side, side, generator=torch.Generator().manual_seed(0))
        try:
            if cause := missing_instructions(self._dtype):
                return cause
            packed = for_inference(self._network, self._dtype)
            with self._inferring():
                both = packed(tile).float(), self._network(tile).float()
            cosine = float(torch.cosine_similarity(*both))
        except (RuntimeError, AttributeError, TypeError) as error:
            return log_fallback(_PACKED_LAYERS, error)
        if not cosine > _MIN_PACKED_COSINE:
            return log_fallback(_PACKED_LAYERS, f"a cosine of {cosine:.3f} with the plain layers")
        self._network = packed
        return ""


class _Slide:
    """One slide's features and cells, filled by batches in any order. An error skips the rest."""

    def __init__(self, tiles: Tiles, width: int, coder: CellCoder | None) -> None:
        self.files = ExitStack()
        self.error: SlideError | None = None
        self.features = np.empty((len(tiles), width), np.float32)
        self._coder = coder
        try:
            self._read = self.files.enter_context(batch_reader(tiles))
        except SlideError as error:
            self.error = error

    def fill(self, rows: slice, idle: Callable[[], AbstractContextManager[Replica]]) -> None:
        """Read these tiles, and then encode them as soon as a replica is `idle`."""
        if self.error:
            return
        try:
            tiles = self._read(rows)
            with idle() as replica:
                self._encode(rows.start, tiles, replica)
        except SlideError as error:
            self.error = error

    def outcome(self) -> Encoded | SlideError:
        return self.error or Encoded(self.features, self._coder.code if self._coder else None)

    def _encode(self, start: int, tiles: Pixels, replica: Replica) -> None:
        if not self._coder:
            self.features[start : start + len(tiles)] = replica(tiles)
            return
        for part in replica.with_cells(tiles, self._coder.layout):
            stop = start + len(part.vectors)
            self.features[start:stop] = part.vectors.cpu().numpy()
            self._coder.add(start, part)
            start = stop


class Pipeline:
    """A pool of `pool_size` threads that read and encode slides, on one or several devices."""

    def __init__(
        self, encoder: Encoder, devices: Sequence[torch.device], precision: str, workers: int
    ) -> None:
        reuse_freed_memory()
        replicas = [Replica(encoder, device, precision) for device in devices]
        self._width = encoder.width
        self.batch_size = replicas[0].batch_size
        # A user's module may not be thread-safe.
        most = 1 if encoder.spec.is_module else _MAX_CPU_BATCHES
        self._threads_each = math.ceil(workers / most) if devices[0].type == "cpu" else 1
        at_once = {"cpu": workers // self._threads_each, "cuda": min(most, _STREAMS_PER_GPU)}
        self._idle: SimpleQueue[tuple[Replica, torch.cuda.Stream | None]] = SimpleQueue()
        for _ in range(at_once.get(devices[0].type, 1)):
            for replica in replicas:
                self._idle.put((replica, _new_stream(replica.device)))
        self.pool_size = max(self._idle.qsize(), workers // self._threads_each)

    def encode(
        self, slides: Iterable[Tiles], advance: Advance, layout: CellLayout | None = None
    ) -> Generator[Encoded | SlideError, None, None]:
        """Yield each slide's outcome in order, while already working on the next.

        Given the encoder's `layout`, the same pass also codes the cells.
        """
        ahead: deque[tuple[_Slide, slice, Future[None]]] = deque()

        def finish_oldest() -> Iterator[Encoded | SlideError]:
            slide, rows, future = ahead[0]
            future.result()
            ahead.popleft()
            advance(len(slide.features[rows]))
            if rows.stop >= len(slide.features):
                slide.files.close()
                yield slide.outcome()

        with ExitStack() as files, self._threads() as pool:
            for tiles in slides:
                coder = layout and CellCoder(layout, len(tiles), self._width, self.batch_size)
                slide = _Slide(tiles, self._width, coder)
                files.enter_context(slide.files)
                for start in range(0, len(tiles), self.batch_size):
                    rows = slice(start, start + self.batch_size)
                    ahead.append((slide, rows, pool.submit(slide.fill, rows, self._idle_replica)))
                    if len(ahead) > 3 * self.pool_size:
                        yield from finish_oldest()
            while ahead:
                yield from finish_oldest()

    @contextmanager
    def _idle_replica(self) -> Iterator[Replica]:
        replica, stream = self._idle.get()
        try:
            use_in_this_thread(replica.device)
            if stream:  # for good: going back to the thread's first stream would start GPU 0
                torch.cuda.set_stream(stream)
            yield replica
        finally:
            self._idle.put((replica, stream))

    @contextmanager
    def _threads(self) -> Iterator[ThreadPoolExecutor]:
        pool = ThreadPoolExecutor(self.pool_size)
        with torch_threads(self._threads_each), exact_float32():
            try:
                yield pool
            finally:
                pool.shutdown(cancel_futures=True)


def fidelity(encoder: Encoder, device: torch.device, precision: str) -> float:
    """The mean cosine with float32's features, on synthetic tiles so that no cohort affects it."""
    tiles = _drawn_tiles(encoder.tile_px)
    try:
        lower = torch.from_numpy(Replica(encoder, device, precision)(tiles))
    except RuntimeError as error:  # a layer that lacks this precision, or a fault of the device
        log_fallback(precision, error)
        return FAILED_TRIAL
    full = encoder.encode(np.array_split(tiles, _TRIAL_TILES // 4)).cpu()
    return float(torch.cosine_similarity(lower, full).nan_to_num().mean())


def check_fast_paths(encoder: Encoder) -> dict[str, str]:
    """Try each fast path on the CPU, and say why it is not used. The text is empty if it is."""
    bfloat16 = cpu_bfloat16_fallback()
    if not bfloat16:
        cosine = fidelity(encoder, encoder.device, "bfloat16")
        bfloat16 = f"a cosine of {cosine:.3f} with {FULL}" if cosine < MIN_COSINE else ""
    packed = "the encoder has no linear layers"
    if any(map(is_plain_linear, encoder.modules())):
        packed = Replica(encoder, encoder.device, FULL if bfloat16 else "bfloat16").fallback
    return {_PACKED_LAYERS: packed, CPU_BFLOAT16: bfloat16}


def _drawn_tiles(tile_px: int) -> Pixels:
    rng = np.random.default_rng(0)
    slide = Image.fromarray(draw_slide(rng, lesion=True))
    corners = rng.uniform(0.25, 0.65, (_TRIAL_TILES, 2)) * slide.size
    boxes = np.hstack([corners, corners + _TRIAL_UM]).round().tolist()
    return np.array([slide.resize((tile_px, tile_px), box=tuple(box)) for box in boxes])


def _new_stream(device: torch.device) -> "torch.cuda.Stream | None":
    if device.type != "cuda":
        return None
    torch.cuda.synchronize(device)  # the weights were copied on another stream
    return torch.cuda.Stream(device)
