"""Saves the global random generators, so that a random operation can be repeated."""

import random
from collections.abc import Iterable

import numpy as np
import torch


class RandomState:
    """The global generators of Python, NumPy, torch's CPU and some devices."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.devices = set(devices)
        self._host = random.getstate(), np.random.get_state(), torch.get_rng_state()
        modules = {x: getattr(torch, x.type, None) for x in self.devices if x.type != "cpu"}
        self._others = [
            (module, device, module.get_rng_state(device))  # type: ignore[union-attr]
            for device, module in modules.items()
            if hasattr(module, "get_rng_state") and hasattr(module, "set_rng_state")
        ]

    def restore(self) -> None:
        random.setstate(self._host[0])
        np.random.set_state(self._host[1])
        torch.set_rng_state(self._host[2])
        for module, device, state in self._others:
            module.set_rng_state(state, device)  # type: ignore[union-attr]
