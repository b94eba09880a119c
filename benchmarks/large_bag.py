"""Peak memory of a whole process in which one model predicts one large bag."""

import argparse
import sys

from memory import peak_bytes

from pgcidl.models.registry import MODELS

PREDICT = """
import sys, torch, pgcidl
from pgcidl.models.classifier import Classifier
from pgcidl.models.bag import Bag
from pgcidl.models.ensemble import Ensemble

model, tiles = Classifier(pgcidl.create_model(sys.argv[1], 768, 2)).eval(), int(sys.argv[2])
cells = torch.stack([torch.arange(tiles) % 250, torch.arange(tiles) // 250], 1)
Ensemble([model], [Bag(torch.randn(tiles, 768), cells)]).explain()
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiles", default="50000")
    tiles = parser.parse_args().tiles
    for name in MODELS:
        peak = peak_bytes([sys.executable, "-c", PREDICT, name, tiles])
        print(f"{name}: {peak / 1e9:.1f} GB", flush=True)


if __name__ == "__main__":
    main()
