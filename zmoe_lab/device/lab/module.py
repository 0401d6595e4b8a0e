"""`torch.lab`: what torch and users expect of a device's module, as they do of `torch.cuda`."""

from contextlib import nullcontext

import torch
from torch import Tensor

from zmoe_lab.device.lab.distributed import flights
from zmoe_lab.device.lab.memory import account


class LabModule:
    def is_available(self) -> bool:
        return True

    def is_initialized(self) -> bool:
        return True

    def _is_in_bad_fork(self) -> bool:
        return False

    def device_count(self) -> int:
        return 1

    def current_device(self) -> int:
        return 0

    def set_device(self, device: object) -> None:
        """Each process has one."""

    def device(self, device: object) -> nullcontext[None]:
        return nullcontext()

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    def synchronize(self, device: object = None) -> None:
        flights.synchronize()

    def memory_allocated(self, device: object = None) -> int:
        return account.live

    def max_memory_allocated(self, device: object = None) -> int:
        return account.peak

    memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated  # nothing is cached

    def reset_peak_memory_stats(self, device: object = None) -> None:
        account.peak = account.live

    def empty_cache(self) -> None:
        """Nothing is cached."""

    # The device draws from the host's generator, so a seed gives the same numbers on both.

    def manual_seed_all(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    manual_seed = manual_seed_all

    def get_rng_state(self, device: object = None) -> Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, state: Tensor, device: object = None) -> None:
        torch.set_rng_state(state)
