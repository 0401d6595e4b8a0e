"""What `device` means for a script. A script asks for "cuda" itself, so `lab` becomes virtual CUDA."""

from dataclasses import replace

from zmoe_lab.device import Lab, check_virtual_cuda
from zmoe_lab.device.cuda import can_serve
from zmoe_lab.tables.data import RunInfo


def for_script(device: object, local_ranks: int) -> Lab | str:
    """Virtual CUDA with its options, or "cuda" for real GPUs, or "cpu"."""
    if isinstance(device, Lab):
        return _virtual(device)
    if device not in ("auto", "virtual", "lab", "cuda", "cpu"):
        raise ValueError(f'unknown device {device!r}; choose "auto", "virtual", "cuda", "cpu" or a Lab(...)')
    if device == "cpu":
        return "cpu"
    if device in ("auto", "cuda") and can_serve(local_ranks):
        return "cuda"
    if device == "cuda":
        raise ValueError(
            f'The device "cuda" needs a GPU for each rank ({local_ranks} in all), a recent driver and a CUDA '
            'build of torch. Start fewer ranks, or use the device "virtual".'
        )
    return _virtual(Lab())


def _virtual(options: Lab) -> Lab:
    try:
        check_virtual_cuda()
    except RuntimeError as error:  # refuse the choice once, before every rank would fail for it
        raise ValueError(str(error)) from None
    return replace(options, cuda=True)


def describe(device: Lab | str, world_size: int, run_id: str) -> RunInfo:
    """What is known of a run before its training has been found."""
    info = RunInfo(source="script", device=str(device), world_size=world_size, run_id=run_id)
    if isinstance(device, Lab):
        return replace(info, device="cuda", clock="modelled", hardware=device.hardware.name)
    return info
