"""The three groups of tiles. This needs no PyTorch, so that checking a cohort does not."""

FACTORS = ("tumour", "microenvironment", "background")
