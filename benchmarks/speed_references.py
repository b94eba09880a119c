"""What `speed.py` compares pgcidl with: the limits, and the peers. None of it uses pgcidl.

Each function runs in a process of its own, and a peer's in that peer's environment, where it
imports its library. Networks have random weights, which are no slower.
"""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import pandas as pd
import torch

TILE_PX = 96
BATCH = 32
_ARCHITECTURES = {
    "convnext-tiny-mid": ("convnext_tiny", {}),
    "swin-tiny-mid": ("swin_tiny_patch4_window7_224", {"img_size": TILE_PX, "window_size": 3}),
}
_FOLDS = 5
_EPOCHS = 10


def read_bag(path: Path) -> torch.Tensor:
    if path.suffix == ".pt":
        return torch.load(path)["features"]
    with h5py.File(path) as file:
        return torch.from_numpy(file["features"][()])


def read_once(folder: str) -> None:
    for path in Path(folder).iterdir():
        read_bag(path)


class BareEncoder(torch.nn.Module):
    """timm's network as it is, cut after the third stage as pgcidl's preset is."""

    def __init__(self, preset: str) -> None:
        import timm

        super().__init__()
        name, settings = _ARCHITECTURES[preset]
        self.stages = timm.create_model(name, features_only=True, out_indices=(0, 1, 2), **settings)
        self.axes = (1, 2) if name.startswith("swin") else (2, 3)
        self.eval()

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return torch.cat([stage.mean(self.axes) for stage in self.stages(pixels)], 1)

    def encode(self, batches: int, precision: str) -> None:
        """Encode tensors that are in memory. A batch for each core is the fastest way."""
        pixels = torch.randn(BATCH, TILE_PX, TILE_PX, 3).permute(0, 3, 1, 2)

        @torch.inference_mode()
        def one(_) -> None:
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
                self(pixels)

        torch.set_num_threads(1)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(one, range(batches)))


def torchmil_folds(inputs: str, labels: str, out: str) -> None:
    """Five folds of torchmil's ABMIL at its default sizes, with all bags in memory.

    It is a bare loop, without validation, maps or a report. It writes the held-out logits to `out`.
    """
    from torchmil.models import ABMIL

    table = pd.read_csv(labels)
    bags = [read_bag(Path(inputs, f"{name}.h5"))[None] for name in table.slide_id]
    truth = torch.tensor((table.label == "tumour").tolist()).float()
    folds = torch.arange(len(bags)) % _FOLDS
    torch.manual_seed(0)
    for fold in range(_FOLDS):
        model = ABMIL((bags[0].shape[-1],))
        optimiser = torch.optim.Adam(model.parameters(), 1e-3)
        training = (folds != fold).nonzero()[:, 0]
        for _ in range(_EPOCHS):
            for slide in training[torch.randperm(len(training))]:
                optimiser.zero_grad()
                _, losses = model.compute_loss(truth[slide, None], bags[slide])
                sum(losses.values()).backward()
                optimiser.step()
        with torch.no_grad():
            for slide in (folds == fold).nonzero()[:, 0].tolist():
                table.loc[slide, "logit"] = model.eval()(bags[slide]).item()
    table.to_csv(out, index=False)


def lazyslide_extract(slide: str, preset: str, out: str) -> None:
    """LazySlide with its defaults, so in float32. It writes the number of tiles to `out`."""
    import lazyslide
    from torchvision import transforms
    from wsidata import open_wsi

    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.45, 0.22)])
    with tempfile.TemporaryDirectory() as folder:
        wsi = open_wsi(slide, store=f"{folder}/out.zarr", reader="openslide")
        lazyslide.pp.find_tissues(wsi)
        lazyslide.pp.tile_tissues(wsi, TILE_PX, mpp=1.0)
        features = lazyslide.tl.feature_extraction(
            wsi, BareEncoder(preset), transform=transform, device="cpu", return_features=True
        )
        wsi.write()
    Path(out).write_text(str(len(features)))
