"""bitsandbytes' 8-bit AdamW. Importing this file imports that library."""

from typing import Any

from bitsandbytes import optim


class AdamW8bit(optim.AdamW8bit):
    """Keeps 32 bits for the group of embeddings, whose rare rows have gradients too uneven for 8.

    The setting counts only when a state is made. A run that began with 8 bits there goes on with them.
    """

    def get_config(self, gindex: int, pindex: int, group: dict[str, Any]) -> dict[str, Any]:
        config = super().get_config(gindex, pindex, group)
        return config | {"optim_bits": 32} if group.get("name") == "embedding" else config
