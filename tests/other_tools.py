"""Feature files in the layouts of CLAM, TRIDENT, STAMP and Slideflow.

Each writer takes top-left corners in level-0 pixels of a slide at `MPP`, for tiles of `SIDE_PX`.
"""

import json

import h5py
import numpy as np
import torch

MPP, SIDE_PX = 0.5, 32


def write_h5(path, datasets, attributes=()):
    """`attributes` maps a dataset's name, or "/", to its attributes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(datasets)
        for name in attributes:
            file[name].attrs.update(attributes[name])
    return path


def save_tensor(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, path)
    return path


def clam(root, name, features, corners):
    tiling = {"patch_size": SIDE_PX // 4, "patch_level": 1, "downsample": [4.001, 4.002]}
    write_h5(root / "patches" / f"{name}.h5", {"coords": corners}, {"coords": tiling})
    save_tensor(root / "pt_files" / f"{name}.pt", torch.tensor(features))
    (root / "masks").mkdir(exist_ok=True)
    (root / "masks" / f"{name}.jpg").touch()
    datasets = {"features": features, "coords": corners.astype(np.int32)}
    return write_h5(root / "h5_files" / f"{name}.h5", datasets)


def trident(root, name, features, corners, encoder="uni_v1", zoom=10):
    tiling = {"patch_size": 16, "patch_size_level0": SIDE_PX, "target_magnification": zoom}
    tiling |= {"level0_magnification": 20, "level0_width": 320, "level0_height": 256}
    write_h5(root / "patches" / f"{name}_patches.h5", {"coords": corners}, {"coords": tiling})
    write_h5(root / "slide_features_titan" / f"{name}.h5", {"features": features[0]})
    return write_h5(
        root / f"features_{encoder}" / f"{name}.h5",
        {"features": features, "coords": corners},
        {"coords": tiling, "features": {"encoder": encoder}},
    )


def stamp(root, name, features, corners, size_key="tile_size_um"):
    stated = {"extractor": "uni", "unit": "um", size_key: SIDE_PX * MPP, "tile_size_px": 224}
    datasets = {"feats": features.astype(np.float16), "coords": (corners * MPP).astype(np.float32)}
    path = write_h5(root / f"{name}.h5", datasets, {"/": stated})
    path.with_suffix(".jpg").touch()
    return path


def slideflow(root, name, features, corners, normalizer=None):
    path = save_tensor(root / f"{name}.pt", torch.tensor(features))
    np.savez(root / f"{name}.index.npz", corners + SIDE_PX // 2)
    config = {"extractor": {"class": "slideflow.CTransPath", "kwargs": {}}, "tile_px": 224}
    config |= {"tile_um": SIDE_PX * MPP, "normalizer": normalizer}
    (root / "bags_config.json").write_text(json.dumps(config))
    return path


WRITERS = [clam, trident, stamp, slideflow]
