"""Names: which files are inputs, how ids are compared, and names in outputs and messages."""

import os
import re
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from urllib.parse import unquote

FEATURE_SUFFIX = ".h5"
EMBEDDINGS_FOLDER = "slide_features_"  # TRIDENT ends it with the slide encoder's name
FEATURE_SUFFIXES = (FEATURE_SUFFIX, ".hdf5", ".pt", ".pth")
DICOM_SUFFIX = ".dcm"
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp")
TIFF_SUFFIXES = (
    *(".ome.tiff", ".ome.tif", ".ome.btf", ".ome.tf8"),
    *(".tiff", ".tif", ".btf", ".tf8", ".svs", ".qptiff"),
)
ZARR_SUFFIXES = (".ome.zarr", ".zarr")
TILE_SUFFIXES = (*IMAGE_SUFFIXES, ".tif", ".tiff")
READABLE_SUFFIXES = (
    *TIFF_SUFFIXES,
    *(".ndpi", ".mrxs", ".scn", ".bif", ".czi", ".svslide", ".avs", ".vms", ".vmu", DICOM_SUFFIX),
    ".vsi",
    *ZARR_SUFFIXES,
    *IMAGE_SUFFIXES,
)
# These are reported as slides that cannot be read.
UNSUPPORTED_SUFFIXES = (".isyntax", ".i2syntax", ".kfb", ".sdpc", ".nd2", ".lif", ".jp2")
SLIDE_SUFFIXES = READABLE_SUFFIXES + UNSUPPORTED_SUFFIXES

CONTACT_SHEET_MARK = "pgcidl contact sheet"
# As people type "no value". Any of these might also name a class.
MISSING_MARKS = ("na", "n/a", "nan", "null", "?", "unknown", "missing")
# What programs write for no value. Some count in one spelling only: "null" and "Na" are findings.
_EMPTY_MARKS = re.compile(
    r"""
    (?-i: NA | NULL | NaT | \\N )                               # R, pandas, SQL
    | n/a | [+-]?nan | np\.nan | NA_[a-z]+_ | [<(\[] (na|null) [>)\]]
    | \.[a-z_]?                                                 # Stata, SAS, SPSS
    | \# [¡¿]? [^\W\d] [\w/ .'-]* [!?]                          # a spreadsheet's errors
    | \# ([^\W\d]/[^\W\d] | nv | yok | hiányzik | není_k_dispozici | getting_data | \#{2,})
    | (err|erro|error|errore|fehler|fout|błąd|chyba|hiba|ошибка|错误|エラー) \ ?:\ ? 5[0-9]{2}
    | '?-- | not\ (reported|allowed\ to\ collect)               # the GDC, TCGA, cBioPortal
    | \[ (not\ (available|applicable|evaluated|reported) | unknown | discrepancy | pending) \]
    """,
    re.IGNORECASE | re.VERBOSE,
)
CENSORED_MARK = "+"  # after a time, as survival tables are printed

_SUFFIXES = "|".join(map(re.escape, (*SLIDE_SUFFIXES, *FEATURE_SUFFIXES)))
_KNOWN_SUFFIX = re.compile(rf"(?:{_SUFFIXES})\Z", re.IGNORECASE | re.ASCII)
_UNSAFE_IN_A_FILE_NAME = re.compile(r'[\x00-\x1f/\\:*?"<>|%]|^\.|[. ]$')
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|(com|lpt)[0-9¹²³]) *(\.|\Z)", re.IGNORECASE)
_LISTED_LETTERS = 20
MAX_NAME_BYTES = 255  # of a file or folder
MAX_ID_BYTES = MAX_NAME_BYTES - len(".geojson")


def without_suffix(name: str) -> str:
    """Remove a known file extension. Other dots stay, because ids such as TCGA's have them."""
    found = _KNOWN_SUFFIX.search(name, 1)
    return name[: found.start()] if found else name


def data_folder_of(slide: Path) -> Path | None:
    """The folder beside a MIRAX or VSI file that holds its pixels."""
    name = {".mrxs": slide.stem, ".vsi": f"_{slide.stem}_"}.get(slide.suffix.lower())
    return slide.with_name(name) if name else None


def is_tensor_file(name: str) -> bool:
    return name.lower().endswith((".pt", ".pth"))


def is_feature_file(name: str) -> bool:
    return name.lower().endswith(FEATURE_SUFFIXES)


def is_contact_sheet(path: Path) -> bool:
    """Whether this is a picture from `inspect --preview`, which must not pass for a slide."""
    if path.suffix.lower() != ".png" or not os.access(path, os.R_OK) or path.is_dir():
        return False
    with path.open("rb") as file:
        return CONTACT_SHEET_MARK.encode() in file.read(128)


def slide_id_of(file_name: str) -> str:
    stem = without_suffix(file_name)
    return unquote(stem) if is_feature_file(file_name) else stem


def safe_name(slide_id: str) -> str:
    """One path component for any id, by percent-encoding what a file system would interpret."""
    name = _UNSAFE_IN_A_FILE_NAME.sub(lambda found: f"%{ord(found[0]):02X}", slide_id)
    is_reserved = sys.platform == "win32" and _WINDOWS_DEVICE.match(name)
    return f"%{ord(name[0]):02X}{name[1:]}" if is_reserved else name


def spelling_key(text: str) -> str:
    """A key that is equal for texts that differ only in case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def id_key(text: str) -> str:
    """`spelling_key`, and also equal for 12 and 12.0, as pandas writes a column with a gap."""
    return re.sub(r"\A([0-9]+)\.0+\Z", r"\1", spelling_key(text))


def is_empty_mark(text: str) -> bool:
    """Whether this is what a program writes for no value, such as NA, .a or #DIV/0!."""
    return bool(_EMPTY_MARKS.fullmatch(" ".join(unicodedata.normalize("NFKC", text).split())))


def is_missing(text: str) -> bool:
    """Whether this marks a missing value. In a column of classes, it might name one instead."""
    return spelling_key(text) in (*MISSING_MARKS, "-") or text == "None" or is_empty_mark(text)


def natural_order(name: str) -> tuple[int, str]:
    """A key for sorting that puts fold 2 before fold 10."""
    return len(name) if name.isdigit() else 0, name


def number_text(value: float) -> str:
    """A number to three digits, or in whole units from 1000 up."""
    return f"{value:.0f}" if abs(value) >= 999.5 else f"{value:.3g}"


def patient_key(patient_id: str, slide_id: str) -> str:
    """Identify a slide's patient. A slide without one counts as its own patient."""
    return f"patient {patient_id}" if patient_id else f"slide {slide_id}"


def listed(words: Sequence[str], last: str = "and") -> str:
    """The words as a sentence lists them: "a, b and c"."""
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else "".join(words)


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def some_of(names: Iterable[str], limit: int = 8, separator: str = ", ") -> str:
    """The first few names, and a count of the rest, for a message."""
    names = list(names)
    if separator == ", ":  # a few long ids would bury the message
        lengths = accumulate(map(len, names[:limit]))
        limit = max(2, sum(length <= _LISTED_LETTERS * limit for length in lengths))
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return separator.join(names[:limit]) + rest
