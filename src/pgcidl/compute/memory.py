"""What one command keeps in memory, up to a budget."""

import threading
from collections.abc import Hashable
from typing import Any


class Memory:
    """Values by key. The first that fit the budget stay, and later ones are turned away.

    Nothing is evicted, because every epoch reads all bags: each would be dropped before its turn.
    """

    def __init__(self, budget_bytes: float) -> None:
        self.budget_bytes, self.used_bytes = budget_bytes, 0
        self._values: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        return self._values.get(key)

    def offer(self, key: Hashable, value: object, size_bytes: int, share: float = 1) -> bool:
        """Keep the value if all then fit this share of the budget, and say whether they do."""
        with self._lock:
            if fits := self.used_bytes + size_bytes <= share * self.budget_bytes:
                self._values[key] = value
                self.used_bytes += size_bytes
        return fits
