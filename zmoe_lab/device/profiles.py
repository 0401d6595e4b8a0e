"""What `lab` pretends to be: hardware profiles, and the options that select one."""

from dataclasses import dataclass, fields
from math import isfinite


@dataclass(frozen=True)
class Profile:
    """The costs behind modelled time. Rates are in 1e9 a second, one way for a link."""

    name: str
    gflops: float  # fp32 matrix products
    half_gflops: float  # 16-bit matrix products
    memory_gbps: float  # bytes through device memory
    link_gbps: float  # between ranks
    copy_gbps: float  # between host and device
    host_gbps: float  # bytes through host memory, per rank
    launch_us: float = 5.0  # what enqueuing anything costs the host
    kernel_us: float = 2.0  # the shortest kernel
    hop_us: float = 3.0  # one step round a ring of ranks
    copy_us: float = 5.0  # the shortest copy
    memory_gb: float = 80  # what virtual CUDA says that it has, unless a capacity is set
    compute_capability: float = 9.0
    message_us: float = 100.0  # a small message from host to host, over TCP

    def __post_init__(self) -> None:
        for field in fields(self)[1:]:
            value = getattr(self, field.name)
            is_time = field.name.endswith("_us")
            if not (
                isinstance(value, int | float) and isfinite(value) and (value >= 0 if is_time else value > 0)
            ):
                raise ValueError(f"Profile.{field.name} must be a positive number, not {value!r}")

    def compute_time(self, nbytes: int, flops: int = 0, half: bool = False) -> float:
        """The roofline: a kernel is bound by memory or by arithmetic, whichever is slower."""
        rate = self.half_gflops if half else self.gflops
        return self.kernel_us + max(nbytes / self.memory_gbps, flops / rate) / 1e3

    def copy_time(self, nbytes: int) -> float:
        return self.copy_us + nbytes / self.copy_gbps / 1e3

    def host_time(self, nbytes: int) -> float:
        return nbytes / self.host_gbps / 1e3

    def collective_time(self, op: str, nbytes: int, ranks: int) -> float:
        """A ring moves (N-1)/N of the tensor per pass, and an all-reduce takes two passes."""
        if op in ("send", "recv"):
            hops, share = 1, 1.0
        elif op in ("broadcast", "reduce"):
            hops, share = ranks - 1, float(ranks > 1)
        else:
            passes = 2 if op in ("all_reduce", "barrier") else 1
            hops, share = passes * (ranks - 1), passes * (ranks - 1) / ranks
        return self.kernel_us + hops * self.hop_us + share * nbytes / self.link_gbps / 1e3


# The GPUs have their datasheets' peak rates, with no TF32 and no sparsity. "teaching" is no real machine:
# it is slowed until a model of width 64 keeps it as busy as a large model keeps a GPU.
PROFILES = {
    profile.name: profile
    for profile in (
        Profile("teaching", 50, 200, 20, 0.3, 0.5, 4, launch_us=40, kernel_us=6, hop_us=20, copy_us=15),
        Profile("t4", 8_100, 65_000, 320, 16, 16, 25, hop_us=8, memory_gb=16, compute_capability=7.5),
        Profile("a100", 19_500, 312_000, 2_039, 300, 32, 50, compute_capability=8.0),
        Profile("a100-ethernet", 19_500, 312_000, 2_039, 3.125, 32, 50, hop_us=30, compute_capability=8.0),
        Profile("h100", 67_000, 989_000, 3_350, 450, 64, 75),
    )
}


@dataclass(frozen=True)
class Lab:
    """The `lab` device with options, for `launch(device=)` and `initialize(device=)`.

    `profile` names the hardware whose time is modelled. Past `capacity` bytes, an allocation raises
    `torch.OutOfMemoryError`. `strict` makes it an error to touch memory that an unfinished asynchronous
    copy or collective is using. With `cuda`, the device poses as a GPU: tensors are on `cuda:0`, and
    `torch.cuda` and "nccl" work. The string "virtual" is short for that.
    """

    profile: str | Profile = "teaching"
    capacity: int | float | None = None
    strict: bool = False
    cuda: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.profile, Profile) or self.profile in tuple(PROFILES)):
            raise ValueError(f"unknown lab profile {self.profile!r}; choose one of {', '.join(PROFILES)}")
        capacity = self.capacity
        if capacity is not None and not (type(capacity) in (int, float) and capacity > 0):
            raise ValueError(f"capacity must be a positive number of bytes or None, not {capacity!r}")

    @property
    def hardware(self) -> Profile:
        return PROFILES[self.profile] if isinstance(self.profile, str) else self.profile
