"""Where features are kept between runs, and under what key."""

import hashlib
import os
from dataclasses import astuple
from pathlib import Path

import platformdirs

from pgcidl._atomic import write_text
from pgcidl.encoders.spec import EncoderIdentity
from pgcidl.slides.grid import TiledSlide
from pgcidl.slides.reader import companion_folder

# Raise this when the same slide, tiles and weights would give other features, as after a change
# of resampling.
_VERSION = 1


class Cache:
    def __init__(self, folder: Path | None) -> None:
        chosen = folder or os.environ.get("PGCIDL_CACHE") or platformdirs.user_cache_dir("pgcidl")
        self.folder = Path(chosen).expanduser() / f"v{_VERSION}"

    def content_hash(self, path: Path) -> str:
        """SHA-256 of a slide's bytes, wherever it lies and whatever it is called."""
        folder = companion_folder(path)
        if folder is None:
            return self._file_hash(path)
        parts = sorted(part for part in folder.glob("[!.]*") if part.is_file())
        return digest_of([self._file_hash(part) for part in (path, *parts)])

    def feature_path(self, slide: TiledSlide, encoder: EncoderIdentity, precision: str) -> Path:
        key = digest_of(
            self.content_hash(slide.path),
            astuple(slide.tiling),
            astuple(slide.geometry),
            hashlib.sha256(slide.kept.tobytes()).hexdigest(),
            astuple(encoder),
            precision,
        )
        return self.folder / "features" / f"{key}.h5"

    def _file_hash(self, path: Path) -> str:
        """Read a file once. Its change time shows an edit even if the modified time was kept."""
        stat = path.stat()
        state = digest_of(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        memo = self.folder / "hashes" / state
        if memo.exists():
            return memo.read_text()
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()
        write_text(memo, content)
        return content


def digest_of(*parts: object) -> str:
    """A hash of plain values: numbers, text, and lists or tuples of them."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()
