"""Time and memory of `pgcidl train --epochs 1 --folds 1` on 200 and on 2,000 feature files.

Each has 2,000 × 768 random values, as 16-bit numbers: 6 GB in all.
"""

import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
from memory import peak_bytes

TILES, WIDTH = 2000, 768


def main() -> None:
    rng, costs = np.random.default_rng(0), []
    pool = rng.normal(size=(20 * TILES, WIDTH)).astype(np.float16)
    coords = 256 * np.stack(np.divmod(np.arange(TILES), 50), 1)
    for count in (200, 2000):
        with tempfile.TemporaryDirectory() as name:
            for number in range(count):
                path = Path(name, "bags", ("normal", "tumour")[number % 2], f"{number}.h5")
                path.parent.mkdir(parents=True, exist_ok=True)
                with h5py.File(path, "w") as file:
                    file.update(features=pool[rng.integers(len(pool), size=TILES)], coords=coords)
            flags = f"--out={name}/run", f"--cache={name}/cache", "--epochs=1", "--folds=1"
            command = [sys.executable, "-m", "pgcidl", "train", f"{name}/bags", *flags]
            started = time.perf_counter()
            peak = peak_bytes([*command, *sys.argv[1:]])
            costs.append(time.perf_counter() - started)
            print(f"{count} files: {costs[-1]:.0f} s, {peak / 1e9:.2f} GB", flush=True)
    print(f"{costs[1] / costs[0]:.1f} times the time")


if __name__ == "__main__":
    main()
