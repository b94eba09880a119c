"""`pgcidl doctor`."""

from collections.abc import Iterator

from pgcidl._options import command
from pgcidl.compute import diagnosis
from pgcidl.settings import DoctorSettings


@command(DoctorSettings)
def doctor(settings: DoctorSettings) -> Iterator[diagnosis.Finding]:
    """Yield each finding as soon as it is made. A check that fails does not stop the others."""
    reinstall, own = "Install pgcidl again, in a new environment.", "a folder of your own"
    for topic, findings, remedy in (
        ("Readers", diagnosis.check_readers(), reinstall),
        ("Devices", diagnosis.check_devices(settings.device), "Try --device cpu."),
        ("Weights", diagnosis.check_weights(), "Check $HF_HOME."),
        ("Cache", diagnosis.check_cache(settings.cache), f"Give --cache or $PGCIDL_CACHE {own}."),
        ("Extras", diagnosis.check_extras(), reinstall),
        ("Speed", diagnosis.check_speed(settings.device), "Mend the above, or try --device cpu."),
    ):
        try:
            yield from findings
        except Exception as error:  # a broken library can fail in any way
            yield diagnosis.Finding(topic, f"{type(error).__name__}: {error}", remedy, "BROKEN")
