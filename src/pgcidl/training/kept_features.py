"""The training bags' features while the encoder changes. A step renews only a few of them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pgcidl.features.loading import BagLoader
from pgcidl.models.bag import Bag


@dataclass(frozen=True)
class KeptFeatures:
    """The `frozen` bags, with the rows that have been `renewed`, which a checkpoint stores."""

    frozen: BagLoader
    renewed: dict[str, Tensor]

    def bag(self, name: str) -> Bag:
        bag = self.frozen(name)
        if f"{name}/rows" not in self.renewed:
            return bag
        rows = self.renewed[f"{name}/rows"].to(bag.stored.device)
        vectors = self.renewed[f"{name}/vectors"].to(bag.stored)
        return replace(bag, stored=bag.stored.index_copy(0, rows, vectors))

    def renew(self, name: str, rows: Tensor, vectors: Tensor) -> None:
        rows = rows.cpu()
        vectors = vectors.detach().cpu()
        earlier = self.renewed.get(f"{name}/rows", rows[:0])
        stays = ~torch.isin(earlier, rows)
        kept = self.renewed.get(f"{name}/vectors", vectors[:0])[stays]
        self.renewed[f"{name}/rows"] = torch.cat([earlier[stays], rows])
        self.renewed[f"{name}/vectors"] = torch.cat([kept, vectors])


def brought_up_to_date(bag: Bag, rows: Tensor, vectors: Tensor, chances: Tensor) -> Bag:
    """The bag with new `vectors` in these `rows`, which were drawn with these `chances`.

    The other tiles move as those did on average. Otherwise the loss of a large slide would never
    show what the encoder has learnt, and would go on pushing it the same way.
    """
    stands_for = (1 / chances) / (1 / chances).sum()
    moved = bag.stored + stands_for @ (vectors - bag.stored[rows])
    return replace(bag, stored=moved.index_copy_(0, rows, vectors))
