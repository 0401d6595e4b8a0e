"""A script that was written for GPUs, on virtual ones."""

import re
from pathlib import Path

import pytest

import zmoe_lab as zl
from tests.gpus import needs_virtual_cuda

pytestmark = needs_virtual_cuda
slow = pytest.mark.exhaustive
SET_UP = """
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
model = DDP(Net().cuda(), device_ids=[rank])
optimizer = adam(model)
"""
LOGGED = "while True:\n    loss = step(model, optimizer, device='cuda')\n    print(loss.item())\n"
SIDE_STREAM = """
side = torch.cuda.Stream()
while True:
    with torch.cuda.stream(side):
        x = batch().pin_memory().to("cuda", non_blocking=True) * 2
    {wait}
    model(x).sum().backward(); optimizer.step(); optimizer.zero_grad()
"""


def test_losses_are_the_cpus_and_each_step_has_its_wait(script):
    on_cpu = "dist.init_process_group('gloo'); model = DDP(Net()); optimizer = adam(model)\n"
    expected = zl.run_script(script(on_cpu + LOGGED.replace("cuda", "cpu")), ranks=2, device="cpu", steps=3)
    trace = zl.run_script(script(SET_UP + LOGGED), ranks=2, device="virtual", steps=3).trace
    assert list(trace.steps["loss"]) == list(expected.trace.steps["loss"])
    assert (trace.info.device, trace.info.clock, zl.diagnose(trace).errors) == ("cuda", "modelled", [])
    logging = trace.syncs[trace.syncs["code"] == "print(loss.item())"]
    assert list(logging.groupby("rank").size()) == [3, 3]  # the last comes after the last optimizer step


@slow
def test_the_summary_has_the_device_the_memory_and_the_waits(script, command):
    code, printed = command(f"--ranks 2 --profile a100 --steps 3 {script(SET_UP + LOGGED)}")
    assert code == 0
    assert 'time is modelled, on the profile "a100"' in printed
    assert "looked for only with --strict" in printed
    assert "ranks 0, 1: peak " in printed
    assert re.search(r" 3 × [\d.]+ .s train.py:\d+ print\(loss.item\(\)\)", printed)
    assert "zmoe_lab/" not in printed  # DDP's own waits lie at the script's line, not at ours


@slow
@pytest.mark.parametrize(
    ("options", "source", "line", "words"),
    [
        ("--device virtual", "step(model, optimizer, device='cuda') + batch()", "+ batch()`", "and cpu"),
        ("--device virtual", "dist.all_reduce(batch())", "`dist.all_reduce(batch())`", "cpu"),
        ("--strict", SIDE_STREAM.format(wait=""), "self.body(x)", "stream"),
        ("--capacity 1MB", "torch.ones(2**20).cuda()", "`torch.ones(2**20).cuda()`", "OutOfMemoryError"),
    ],
    ids=["a misplaced tensor", "a host tensor for NCCL", "a missing stream wait", "too little memory"],
)
def test_a_gpus_errors_come_with_their_line(script, command, options, source, line, words):
    code, printed = command(f"--ranks 2 {options} --save-trace kept {script(SET_UP + source)}")
    message = zl.diagnose(zl.load_trace("kept")).errors[0].message
    assert (code, line in printed, Path("report.html").exists()) == (1, True, True)
    assert line in message
    assert words in message.partition(", with ")[2]


@slow
def test_the_peak_includes_the_pass_that_ran_out_of_memory(script):
    source = """
def hoard(*_): return [torch.empty(10**5, dtype=torch.uint8, device="cuda") for _ in range(20)]
model.module.head.register_forward_hook(hoard)
"""
    with pytest.raises(zl.RankError, match="OutOfMemoryError") as caught:
        zl.run_script(script(SET_UP + source + LOGGED), device=zl.Lab(capacity=10**6))
    in_use = re.search(r"with ([\d,]+) of", str(caught.value))[1]
    assert caught.value.trace.memory["peak"].max() == int(in_use.replace(",", "")) > 900_000


@slow
def test_with_its_wait_the_side_stream_passes_strict_mode(script):
    waits = "torch.cuda.current_stream().wait_stream(side); x.record_stream(torch.cuda.current_stream())"
    run = zl.run_script(script(SET_UP + SIDE_STREAM.format(wait=waits)), ranks=2, device=zl.Lab(strict=True))
    assert not zl.diagnose(run.trace).errors


def test_the_script_chooses_its_gpu_itself(script):
    source = "assert (torch.cuda.device_count(), torch.cuda.current_device()) == (2, 0)"
    with pytest.warns(UserWarning, match="no training"):
        zl.run_script(script(source), ranks=2, device="virtual")


@slow
def test_a_recording_of_the_scripts_own_takes_no_peak_away(script):
    source = """
import zmoe_lab as zl
recording = zl.trace(model.module, optimizer=optimizer, folder="own")
model.module.head.register_forward_hook(lambda *_: print(torch.ones(2 * 10**6, device="cuda").shape))
"""
    trace = zl.run_script(script(SET_UP + source + LOGGED), device="virtual", steps=2).trace
    for one in (trace, zl.load_trace("own")):
        assert (one.memory.query("step < 2").groupby("step")["peak"].max() > 8 * 10**6).all()
