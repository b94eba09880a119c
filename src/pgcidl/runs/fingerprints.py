"""Recognising the slides and patients that a model has learnt from, without their names."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial

from pgcidl._names import spelling_key
from pgcidl.evaluation.predictions import SEEN_PATIENT, SEEN_SLIDE

_ROUNDS = 5000  # ids are short, so trying all of them must at least be slow


@dataclass(frozen=True)
class Fingerprints:
    """Hashes of the training slides' content, and salted hashes of their patients' ids."""

    salt: str = ""
    slides: tuple[str, ...] = ()
    patients: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, slides: Iterable[str], patient_ids: Iterable[str], threads: int = 1
    ) -> "Fingerprints":
        ordered = tuple(sorted(set(slides)))
        salt = hashlib.sha256("".join(ordered).encode()).hexdigest()
        with ThreadPoolExecutor(threads) as pool:
            patients = sorted(pool.map(partial(_hidden, salt=salt), set(patient_ids) - {""}))
        return cls(salt, ordered, tuple(patients))

    def overlap(self, slide: str, patient_id: str) -> str:
        """Say what the model has seen: `SEEN_SLIDE`, `SEEN_PATIENT`, or nothing."""
        if slide in self.slides:
            return SEEN_SLIDE
        known = self.patients and patient_id and _hidden(patient_id, self.salt) in self.patients
        return SEEN_PATIENT if known else ""


@lru_cache(2**16)  # several targets of one cohort have the same patients
def _hidden(patient_id: str, salt: str) -> str:
    text = spelling_key(patient_id).encode(errors="backslashreplace")
    return hashlib.pbkdf2_hmac("sha256", text, salt.encode(), _ROUNDS).hex()
