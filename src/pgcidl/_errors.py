"""Errors that the user can mend. Each message names the thing, the cause and the remedy."""

OS_REMEDY = "Check the path, its permissions and the free space, then run it again."


class PgcidlError(Exception):
    """Bad input or usage: the job cannot be done as asked."""


class SlideError(PgcidlError):
    """One slide cannot be used; the others can. `status` is its short code in the output."""

    def __init__(self, status: str, message: str) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message

    def __str__(self) -> str:
        return self.message

    def without_traceback(self) -> "SlideError":
        """A copy to keep, because the frames of a traceback hold the slide's pixels."""
        return SlideError(self.status, self.message)


class FirstRankError(PgcidlError):
    """Raised on the other ranks under torchrun when rank 0 has failed, and reports it itself."""


def out_of_memory(name: str) -> SlideError:
    return SlideError(
        "too_large", f"{name} does not fit in memory. Use larger tiles, or a machine with more."
    )
