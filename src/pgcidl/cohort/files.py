"""From the paths that a user names to slide files or feature files."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from pgcidl._console import Warnings
from pgcidl._errors import PgcidlError
from pgcidl._names import READABLE_SUFFIXES, SLIDE_SUFFIXES, is_feature_file


def find_files(inputs: Sequence[Path], warnings: Warnings, skip: Path | None = None) -> list[Path]:
    """All slides, or else all feature files, sorted. Folders inside `skip` are not searched."""
    found: dict[Path, Path] = {}
    visited: set[Path] = set()
    for given in inputs:
        if not given.exists():
            raise PgcidlError(f"{given} does not exist. Check the path.")
        for path in _search(given, skip, visited, warnings) if given.is_dir() else [given]:
            # A link keeps its own name, which may be the one that the table uses.
            found.setdefault(path.parent.resolve() / path.name, path)
    paths = sorted(found.values())
    if not paths:
        raise PgcidlError(
            f"There are no slides or feature files in {', '.join(map(str, inputs))}. "
            f"Slides end in {', '.join(READABLE_SUFFIXES)}, and feature files in .h5."
        )
    slides = [path for path in paths if not is_feature_file(path.name)]
    if slides and len(slides) < len(paths):
        warnings.add(
            f"The input has both slides and .h5 files. The {len(paths) - len(slides)} .h5 files "
            "are left out; to use them, name their folder alone."
        )
    return slides or paths


def _search(
    root: Path, skip: Path | None, visited: set[Path], warnings: Warnings
) -> Iterator[Path]:
    def report(error: OSError) -> None:
        warnings.add(f"The folder {error.filename} cannot be searched ({error.strerror}).")

    skipped = skip.resolve() if skip else None
    for name, subfolders, files in os.walk(root, onerror=report, followlinks=True):
        folder = Path(name)
        if folder.resolve() in visited or (folder != root and folder.resolve() == skipped):
            subfolders.clear()
            continue
        visited.add(folder.resolve())
        subfolders[:] = sorted(sub for sub in subfolders if not sub.startswith("."))
        for file in files:
            wanted = file.lower().endswith(SLIDE_SUFFIXES) or is_feature_file(file)
            if wanted and not file.startswith("."):
                yield folder / file
