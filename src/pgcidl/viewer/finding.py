"""Finding a run's slides and feature files again, where they were or where the user says."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from pgcidl._console import Warnings
from pgcidl._errors import PgcidlError
from pgcidl._names import is_feature_file, slide_id_of, spelling_key
from pgcidl.compute.cache import Cache
from pgcidl.dataset.files import find_files
from pgcidl.runs.origins import SlideOrigin, size_of
from pgcidl.slides.formats.dicom import one_path_per_slide


class Finder:
    def __init__(self, folders: Sequence[Path], cache: Cache) -> None:
        self._cache = cache
        self._given: dict[tuple[str, bool], list[Path]] = defaultdict(list)
        for path in one_path_per_slide(find_files(folders, Warnings())) if folders else ():
            self._given[_key(path.name)].append(path)

    def slide(self, slide_id: str, origin: SlideOrigin) -> Path:
        """Find a slide. A file of the same name and another size must not get this slide's map."""
        name = _name(origin.path) if origin.path else slide_id
        places = [*self._given[_key(name)], *([Path(origin.path)] if origin.path else [])]
        found = [path for path in places if path.exists()]
        matching = [path for path in found if origin.size in (None, size_of(path))]
        if origin.size is None and len(self._given[_key(name)]) > 1:
            raise PgcidlError(f"Several slides are named {name}. Give --slides only the right one.")
        if not matching:
            cause = f"{found[0]} is not the file that was predicted" if found else ""
            raise PgcidlError(
                f"{cause or f'{name} was not found'}. Start again with --slides and its folder."
            )
        return matching[0]

    def features(self, stored: str) -> Path | None:
        name = _name(stored)
        places = Path(stored), *self._given[_key(name)], self._cache.folder / "features" / name
        return next((path for path in places if path.is_file()), None)


def _name(path: str) -> str:
    return PureWindowsPath(path).name  # splits at both kinds of slash: a run may change systems


def _key(name: str) -> tuple[str, bool]:
    return spelling_key(slide_id_of(name)), is_feature_file(name)
