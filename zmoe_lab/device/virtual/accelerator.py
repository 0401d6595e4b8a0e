"""Virtual CUDA as the engine and the tracer see it."""

import torch

from zmoe_lab.device.cuda import CudaAccelerator
from zmoe_lab.device.lab.accelerator import LabAccelerator


class VirtualCuda(CudaAccelerator, LabAccelerator):
    """The engine takes the very code path that it takes on a GPU. Time and waits come from `lab`'s model."""

    clock = "modelled"
    # `torch.cuda` could tell these too, but more slowly, and only by resetting the script's own peak.
    allocated_bytes = LabAccelerator.allocated_bytes
    take_peak_bytes = LabAccelerator.take_peak_bytes

    def __init__(self) -> None:
        super().__init__()
        self.device = torch.device("cuda")  # until `use` has chosen one

    @staticmethod
    def forget_choice() -> None:
        """Leave CUDA as a new process finds it, so that a script that forgets to choose its GPU shows it."""
        torch.cuda.set_device(0)
        torch.cuda._initialized = False
