"""LazySlide's side of `extraction.py`, with its defaults. Random weights are no slower."""

import json
import sys
import tempfile
import time

import lazyslide
import timm
from torchvision import transforms
from wsidata import open_wsi

slide, (architecture, settings), side = sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3])
started = time.perf_counter()
network = timm.create_model(architecture, num_classes=0, **settings).eval()
transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.45, 0.22)])
with tempfile.TemporaryDirectory() as folder:
    wsi = open_wsi(slide, store=f"{folder}/out.zarr", reader="openslide")
    lazyslide.pp.find_tissues(wsi)
    lazyslide.pp.tile_tissues(wsi, side, mpp=1.0)
    features = lazyslide.tl.feature_extraction(
        wsi, network, transform=transform, device=sys.argv[4], pbar=False, return_features=True
    )
    wsi.write()
print(json.dumps([len(features), time.perf_counter() - started]))
