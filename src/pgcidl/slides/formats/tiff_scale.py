"""Reading the scale that a TIFF states in its OME, Aperio, ImageJ or resolution tags."""

import re

import tifffile
from defusedxml import ElementTree

_MICRONS_IN = {
    **dict.fromkeys(("µm", "μm", "um", "micron", "microns", r"\u00b5m"), 1.0),
    **{"pm": 1e-6, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6, "in": 25400.0, "inch": 25400.0},
}
_TAG_UNITS = {2: "in", 3: "cm", 4: "mm", 5: "um"}


def stated_mpp(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> tuple[float, float] | None:
    """The µm/px across and down, or None. `page` holds the full-resolution image."""
    if tiff.ome_metadata and (found := _from_ome(tiff.ome_metadata, page)):
        return found
    if aperio := re.match(r"Aperio.*\| *MPP *= *(\d+(?:[.,]\d+)?)", page.description, re.DOTALL):
        mpp = float(aperio[1].replace(",", "."))
        return mpp, mpp
    unit = (tiff.imagej_metadata or {}).get("unit") or _TAG_UNITS.get(page.resolutionunit, "")
    microns = _MICRONS_IN.get(str(unit).lower())
    if not microns or "XResolution" not in page.tags or not all(page.resolution):
        return None
    across, down = page.resolution
    return microns / across, microns / down


def _from_ome(xml: str, page: tifffile.TiffPage) -> tuple[float, float] | None:
    size = str(page.imagewidth), str(page.imagelength)
    for pixels in ElementTree.fromstring(xml).iterfind(".//{*}Pixels"):
        if (pixels.get("SizeX"), pixels.get("SizeY")) == size:
            x, y = (
                float(pixels.get(f"PhysicalSize{axis}", 0))
                * _MICRONS_IN.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
                for axis in "XY"
            )
            return (x, y) if x and y else None
    return None
