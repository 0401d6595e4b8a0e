import gc

import pytest
import torch

from zmoe_lab import device
from zmoe_lab.device import Lab


@pytest.fixture
def lab(monkeypatch):
    """A strict `lab` in this process, with the collector off so that only reference counts free memory."""
    monkeypatch.setattr(device, "_selected", None)
    accelerator = device.select(Lab(strict=True))
    accelerator.synchronize()
    torch.manual_seed(0)
    gc.disable()
    yield accelerator
    gc.enable()
    accelerator.synchronize()
    accelerator.configure(Lab())


class Heard(list):
    def of(self, kind):
        return [event for event in self if isinstance(event, kind)]


@pytest.fixture
def heard(lab):
    events = Heard()
    unsubscribe = lab.hooks.subscribe(events.append)
    yield events
    unsubscribe()
