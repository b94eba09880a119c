"""Runs that draw no pictures, for the benchmarks that want only numbers."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from pgcidl.reporting import slide_files
from pgcidl.workflows import scoring


@contextmanager
def no_pictures() -> Iterator[None]:
    """Each slide keeps its record, its table of tiles and any fine map."""
    with (
        patch.object(slide_files, "_write_examples"),
        patch.object(slide_files, "thumbnail_jpeg", return_value=b""),
        patch.object(slide_files, "write_overview"),
        patch.object(slide_files, "write_factor_regions"),
        patch.object(scoring, "write_overview"),
        patch.object(scoring, "write_report"),
    ):
        yield
