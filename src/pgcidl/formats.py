"""Every stored format's version and migrations, and the keys of the cache and of runs.

Files from every release must keep opening. To change what a format holds, raise its version and
add a migration from the one before. A key must never change for the same input, or caches would be
orphaned and finished runs refused. So keys list the stored names that they cover, and a new name
may enter a key only where its value differs from what older files meant.
"""

import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open

from pgcidl import _migrations
from pgcidl._atomic import atomic_path, write_text
from pgcidl._errors import PgcidlError

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
Record = Mapping[str, Any]  # an object's values, under the names that are stored
Rewrite = Callable[[dict[str, Any]], dict[str, Any]]
_adapter: Any = functools.cache(TypeAdapter)  # building one takes longer than reading a file
_TENSOR_RECORD = "pgcidl"  # its key in a safetensors file's metadata


@dataclass(frozen=True)
class Format:
    """One kind of stored JSON. `migrations[n]` turns content of version n into version n + 1."""

    version: int
    migrations: Mapping[int, Rewrite] = field(default_factory=dict)

    def dumps(self, content: Record, **style: Any) -> str:
        """The content as JSON. It may hold dataclasses."""
        return json.dumps({"format": self.version, **content}, default=entries, **style)

    def write(self, path: Path, content: Record) -> None:
        write_text(path, self.dumps(content, indent=2, allow_nan=False) + "\n")

    def read(self, path: Path, kind: type[T], arrange: Rewrite = dict) -> T:
        return self.parse(path.read_bytes(), kind, path, arrange)

    def parse(self, text: str | bytes, kind: type[T], source: Path, arrange: Rewrite = dict) -> T:
        """Migrate JSON to today's version, `arrange` it as the dataclass `kind`, and check it."""
        with blaming(source):
            content = json.loads(text)
            self.refuse_newer(content["format"], source)
            for version in range(content["format"], self.version):
                content = self.migrations[version](content) | {"format": version + 1}
            return as_record(arrange(content), kind)

    def refuse_newer(self, version: int, source: Path) -> None:
        if version > self.version:
            raise PgcidlError(
                f"{source} has format {version}, and this pgcidl reads up to {self.version}. "
                "Upgrade pgcidl."
            )


RUN = Format(2, {1: _migrations.run_as_records})  # run.json
# model.json, and each fold's head, calibration, profile and covariates
MODEL = Format(2, {1: _migrations.model_with_tiling_and_scale})
ENCODER = Format(2, {1: _migrations.with_whole_tiling})  # encoder*.safetensors
CHECKPOINT = Format(1)
FEATURES = Format(2, {1: _migrations.with_whole_tiling})  # the header of a feature file
SLIDE = Format(2, {1: _migrations.slide_with_scale_and_one_area})  # slide.json
METRICS = Format(2, {1: _migrations.metrics_with_notices})
ORIGINS = Format(1)
EVALUATED = Format(1)  # outline.json, and earlier releases' evaluated.json
REFITS = Format(1)  # refits/refits.json
EXPLORE = Format(1)  # explore.json
TISSUE_TYPES = Format(1)  # tissue-types/gallery.json
COMPARISON = Format(1)
TARGETS = Format(1)  # targets.json
REVIEW = Format(1)
CORRECTIONS = Format(1)
QUPATH_INDEX = Format(1)
# Names the cache's folder. Raise it when the same slide, tiles and weights would give other
# features, as after a change of resampling.
CACHE = Format(1)

_TILING = "tile_um", "tile_px", "keep_ink", "stain"
_ENCODER = "name", "weights_sha256", "width", "mean", "std"
_GEOMETRY = "width_px", "height_px", "mpp", "side_px", "in_microns"
# Names that came after the first release. Each enters a key only where it is set.
_LATER = "extra", "sides", "fine", "has_partial_tiles", "keep_blur", "keep_folds", "icc", "region"
_ROW = "slide_id", "label", "patient_id", "site", "path", "mpp", "split", "fold", "line"
_HEADER = (
    *("encoder", "precision", "tiling", "geometry", "tiles", "slide_sha256", "source"),
    *("bounds_origin", "encoder_saw_slide", "tiles_sha256", "damaged_tiles", "stain"),
)
_NESTED = {
    "encoder": ("EncoderIdentity", _ENCODER),
    "tiling": ("Tiling", _TILING),
    "geometry": ("Geometry", _GEOMETRY),
    "region": ("Region", ("name", "wkt")),
    "stain": ("StainMap", ("method", "matrix", "offset")),
}


@contextmanager
def blaming(source: Path) -> Iterator[None]:
    """Blame a fault in using a file's content on the file."""
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise PgcidlError(
            f"{source} is damaged or was not written by pgcidl. Restore it, or make it again."
        ) from error


def entries(record: Any) -> dict[str, Any]:
    """A dataclass's values by name. Unlike `asdict`, it copies nothing."""
    return {entry.name: getattr(record, entry.name) for entry in fields(record)}


def as_record(content: Record, kind: type[T]) -> T:
    """Check stored values against the dataclass `kind`, and ignore those that it lacks."""
    return _adapter(kind).validate_python(content)


def storable(tensors: Mapping[str, "Tensor"]) -> dict[str, "Tensor"]:
    """The tensors as safetensors takes them. It refuses shared memory, as tied layers have."""
    plain = {}
    storages = set()
    for name, tensor in tensors.items():
        tensor = tensor.cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        plain[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    return plain


def write_tensors(path: Path, tensors: Mapping[str, "Tensor"], record: Any, stored: Format) -> None:
    """Write tensors with a versioned JSON record, in one safetensors file."""
    from safetensors.torch import save_file

    text = stored.dumps(entries(record))
    plain = storable(tensors)
    with atomic_path(path) as partial:
        try:
            save_file(plain, partial, metadata={_TENSOR_RECORD: text})
        except SafetensorError as error:  # how it reports a full disk
            raise OSError(f"{path} cannot be written ({error})") from error


def read_tensor_record(path: Path, kind: type[T], stored: Format, what: str) -> T:
    """Read the record alone, without the tensors and without importing PyTorch."""
    try:
        with safe_open(path, "numpy") as file:
            text = (file.metadata() or {}).get(_TENSOR_RECORD)
    except SafetensorError as error:
        raise PgcidlError(f"{path} is damaged ({error}). Restore it, or make it again.") from error
    if text is None:
        raise PgcidlError(f"{path} is not {what} that pgcidl wrote. Check the path.")
    return stored.parse(text, kind, path)


def digest(*parts: object) -> str:
    """SHA-256 of plain values: numbers, text, None, and lists, tuples or dicts of them."""
    return hashlib.sha256(_literal(parts).encode("ascii", "backslashreplace")).hexdigest()


def tiles_digest(geometry: Record | None, side_px: int, kept_bits: bytes, reading: str = "") -> str:
    """Identify which tiles of a slide were chosen, and any `reading` that corrects their pixels."""
    grid = _named("Geometry", geometry, _GEOMETRY)
    return hashlib.sha256(f"{grid}{side_px}{reading}".encode() + kept_bits).hexdigest()


def features_key(slide: str, tiling: Record, tiles: str, encoder: Record, variant: str) -> str:
    """Name a cached feature file. `slide` and `tiles` are digests, and `variant` the precision."""
    return digest(slide, _values(tiling, _TILING), tiles, _values(encoder, _ENCODER), variant)


def fidelity_key(encoder: Record, tile_px: int, precision: str, device: str, torch: str) -> str:
    """Name the cached result of trying an encoder in a lower precision."""
    return digest("fidelity", _values(encoder, _ENCODER), tile_px, precision, device, torch)


def file_state_key(files: Iterable[Path]) -> str:
    """Name a cached content hash. The change time shows an edit that kept the modified time."""
    stats = {str(file.resolve()): file.stat() for file in files}
    return digest([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats.items()])


def checkpoint_key(fold_index: int, train: Iterable[str], val: Iterable[str]) -> str:
    """Name the folder of one fold's checkpoint."""
    return digest(fold_index, list(train), list(val))[:16]


def input_key(row: Record, content: str, tiles: str, header: Record | None) -> tuple[object, ...]:
    """What one slide adds to `inputs_digest`, leaving out where its files and its row are."""
    header = header and {**header, "source": ""}
    cells = _values({**row, "path": "", "line": 0}, _ROW)
    return cells, content, tiles, _named("FeatureHeader", header, _HEADER)


def inputs_digest(weights: str | list[str], slides: Iterable[tuple[object, ...]]) -> str:
    """Identify all that a run reads: the weights' digests, and each slide's `input_key`."""
    return digest([weights, *slides])


def _values(record: Record, names: Iterable[str]) -> tuple[Any, ...]:
    return tuple(record[name] for name in _with_later(record, names))


def _with_later(record: Record, names: Iterable[str]) -> list[str]:
    return [*names, *filter(record.get, _LATER)]


def _named(title: str, record: Record | None, names: Iterable[str]) -> str:
    """Spell a record as `title(name=value, ...)`. The titles are fixed words, not class names."""
    if record is None:
        return "None"

    def text(name: str) -> str:
        if isinstance(value := record[name], dict):
            return _named(_NESTED[name][0], value, _NESTED[name][1])
        return _literal(value)

    return f"{title}({', '.join(f'{name}={text(name)}' for name in _with_later(record, names))})"


def _literal(value: object) -> str:
    """Spell a plain value as a Python literal. Objects are refused, as their text may change."""
    match value:
        case None | int() | float():
            return str(value)
        case str():
            return f"{value!r}"
        case list():
            return f"[{', '.join(map(_literal, value))}]"
        case tuple():
            return f"({', '.join(map(_literal, value))}{',' * (len(value) == 1)})"
        case dict():
            return f"{{{', '.join(f'{_literal(k)}: {_literal(v)}' for k, v in value.items())}}}"
    raise TypeError(f"A key cannot hold a {type(value).__name__}.")
