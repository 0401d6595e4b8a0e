"""What makes the host wait on CUDA does so on `lab`, and nothing else does."""

import linecache

import pytest
import torch
from torch.nn import functional

from zmoe_lab.events import HostWaited, Transferred

WAITS = {
    "x.sum().item()": "item",
    "bool(x[0])": "item",
    "x[ids[0]]": "item",
    "functional.one_hot(ids)": "item",
    "x.tolist()": "copy to host",
    "x.to('cpu')": "copy to host",
    "pinned.copy_(x)": "copy to host",
    "host.copy_(x, non_blocking=True)": "copy to host",
    "host.to('lab')": "copy to device",
    "torch.tensor([1.0], device='lab')": "copy to device",
    "x.nonzero()": "nonzero",
    "x[x > 1]": "index",
    "x[host.long()]": "index",
    "x[x > 1] = x[0].clone()": "index_put",
    "x.masked_select(x > 1)": "masked_select",
    "x.masked_fill(x > 1, x[0])": "masked_fill_",
    "ids.bincount()": "bincount",
    "ids.unique()": "unique",
    "x.repeat_interleave(ids)": "repeat_interleave",
    "x.equal(x)": "equal",
    "x[0] = 5": "copy to device",
    "x[ids] = 5": "index_put",
    "x.where(x > 1, torch.tensor(0.5))": "where",
    "torch.normal(x, x)": "normal",
    "torch.linalg.eigh(x.diag())": "_linalg_eigh",
    "torch.isin(ids, ids.repeat(4))": "isin",
    "torch._grouped_mm(x.repeat(4, 1), x.repeat(1, 4, 1), ids[3:].int() + 1)": "_grouped_mm",
    "torch.ones(2**14 + 1).to('lab', non_blocking=True)": "copy to device",
    "torch.lab.synchronize()": "synchronize",
    "torch.accelerator.synchronize()": "synchronize",
}
NO_WAITS = [
    "x.to(x.device).half().clone()",
    "x[ids] = x[ids].cumsum(0)",
    "x[x > 1] = 0",
    "x[:1] = 5",
    "x.index_fill_(0, ids, 5).where(x > 1, 0.5)",
    "torch.isin(ids, ids)",
    "torch._grouped_mm(y := x.repeat(8, 2).bfloat16(), y[None], ids[3:].int() + 5)",
    "torch.ones(2**14 + 1).pin_memory().to('lab', non_blocking=True)",
    "x * torch.tensor(2.0)",
    "x.masked_fill(x > 1, 0).topk(2).values.sort()",
    "functional.one_hot(ids, 4)",
    "functional.cross_entropy(x.expand(4, 4), ids)",
    "x.repeat_interleave(ids, output_size=6).repeat_interleave(2)",
    "x.multinomial(2)",
    "x.requires_grad_().max().backward()",
    "torch.full((2,), 1.0, device='lab')",
    "pinned.copy_(x, non_blocking=True)",
    "x.to('cpu', non_blocking=True)",
    "host.to('lab', non_blocking=True)",
]
if torch.__version__ >= "2.16":  # it fills where earlier releases upload the number
    for line in ("x[0] = 5", "x[ids] = 5"):
        del WAITS[line]
        NO_WAITS.append(line)


def run_as_cell(code, monkeypatch):
    """Like a notebook's, its source is in `linecache` and not in a file."""
    monkeypatch.setitem(linecache.cache, "<cell 1>", (0, None, ["pass\n", code + "\n"], "<cell 1>"))
    names = {"torch": torch, "functional": functional, "host": torch.ones(4)}
    names |= {"x": torch.arange(4.0, device="lab"), "ids": torch.arange(4, device="lab")}
    exec(compile(f"pass\n{code}", "<cell 1>", "exec"), names | {"pinned": torch.ones(4).pin_memory()})


@pytest.mark.parametrize("code", WAITS)
def test_a_wait_is_reported_with_its_line(heard, monkeypatch, code):
    run_as_cell(code, monkeypatch)
    assert [(e.op, e.site, e.code) for e in heard.of(HostWaited)] == [(WAITS[code], "<cell 1>:2", code)]


@pytest.mark.parametrize("code", NO_WAITS)
def test_no_wait(heard, monkeypatch, code):
    run_as_cell(code, monkeypatch)
    assert heard.of(HostWaited) == []


def test_a_wait_lasts_until_the_queue_is_empty(lab, heard):
    x = torch.ones(256, 256, device="lab")
    total = (x @ x).sum()
    host_us, device_us = lab.now_us(), lab.stream_us()
    total.item()
    (wait,) = heard.of(HostWaited)
    assert wait.start_us == host_us < device_us - 500
    assert host_us + wait.duration_us == lab.now_us() == pytest.approx(device_us + lab.profile.launch_us)


def test_transfers_are_reported(lab, heard):
    x = torch.ones(8, device="lab")
    pinned = x.to("cpu", non_blocking=True)
    lab.copy_async(x, pinned).synchronize()
    x[:2].cpu()
    assert (pinned[1:].is_pinned(), pinned.clone().is_pinned(), x.is_pinned()) == (True, False, False)
    assert [(e.direction, e.nbytes, e.blocking, e.stream) for e in heard.of(Transferred)] == [
        ("to_host", 32, False, "compute"),
        ("to_device", 32, False, "copy"),
        ("to_host", 8, True, "compute"),
    ]
