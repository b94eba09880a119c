"""Private. The PG-CIDL models: `v3` for classes, `number`, and the published one in `paper`."""

CITATION = "based on PG-CIDL; Li, Bozorgtabar, Ping, Huang and Qin"
OUTLINED_CAVEAT = (
    "The model learnt its map from the slides' labels and from the outlines that it was given. "
    "Tissue of a kind that those did not cover may get the wrong colour."
)
