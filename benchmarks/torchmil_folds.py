"""torchmil's ABMIL or CLAM on given folds, for `speed.py`: `MODEL FEATURES TABLE EPOCHS`.

It is a bare loop over standardised bags in memory, with our sizes and learning rates. Each fold
trains once and without validation, where pgcidl trains twice. Start-up and reading are not timed.
"""

import sys
import time
from pathlib import Path

import h5py
import pandas as pd
import torch
from torch.nn.functional import cross_entropy
from torchmetrics.functional.classification import binary_auroc
from torchmil import models


def build(name: str, width: int) -> tuple[torch.nn.Module, torch.optim.Optimizer]:
    layers = torch.nn.Linear(width, 500 if name == "abmil" else 512), torch.nn.ReLU()
    if name == "abmil":
        model = models.ABMIL((width,), feat_ext=torch.nn.Sequential(*layers))
        return model, torch.optim.Adam(model.parameters(), 5e-4, weight_decay=1e-4)
    embed = torch.nn.Sequential(*layers, torch.nn.Dropout(0.25))
    model = models.CLAM_SB((width,), att_dim=256, k_sample=8, gated=True, feat_ext=embed)
    del model.inst_loss_fn  # in 1.0.2, both of its own raise errors on these bags
    model.inst_loss_fn = lambda logits, truth: cross_entropy(logits, truth[:, 0].long())
    return model, torch.optim.Adam(model.parameters(), 2e-4, weight_decay=1e-5)


def main() -> None:
    name, folder, table, epochs = sys.argv[1:]
    table, bags = pd.read_csv(table), []
    for slide_id in table["slide_id"]:
        with h5py.File(Path(folder, f"{slide_id}.h5")) as file:
            bags.append(torch.tensor(file["features"][()]).float()[None])
    labels, folds = torch.tensor(pd.factorize(table["label"])[0]), torch.tensor(table["fold"])
    torch.manual_seed(0)
    started, logits = time.perf_counter(), torch.zeros(len(bags))
    for fold in folds.unique():
        train = (folds != fold).nonzero()[:, 0]
        std, mean = torch.std_mean(torch.cat([bags[n][0] for n in train]), 0)
        scaled, (model, optimiser) = [(bag - mean) / std for bag in bags], build(name, len(mean))
        for n in torch.cat([train[torch.randperm(len(train))] for _ in range(int(epochs))]):
            optimiser.zero_grad()
            sum(model.compute_loss(labels[n, None], scaled[n])[1].values()).backward()
            optimiser.step()
        with torch.no_grad():
            for n in (folds == fold).nonzero()[:, 0]:
                logits[n] = model.eval()(scaled[n])
    seconds, auc = time.perf_counter() - started, binary_auroc(logits, labels)
    print(f"  torchmil, fitting and predicting alone: {seconds:.1f} s, AUC {auc:.4f}")


if __name__ == "__main__":
    main()
