"""Registration is process-wide and its faults abort, so these tests have processes of their own."""

import subprocess
import sys
import textwrap
import time

import pytest

from tests.gpus import needs_virtual_cuda
from tests.kernels import running_kernel
from zmoe_lab import device

KERNEL_SETUP = """
import os, socket, pytest, torch
from zmoe_lab import device

os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))

device.warm_up()
assert device.current().name == "cpu" and not hasattr(torch, "lab")
torch.ones(1, requires_grad=True).sum().backward()  # autograd counts its devices now, without lab
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
lab = device.select("lab")
x = torch.ones(4, device="lab", requires_grad=True)

def chain(length):
    y = x
    for _ in range(length):
        y = y.view(2, 2).t().reshape(4) * 1
    return y.sum()

def gradient_is_right():
    x.grad = None
    lab.backward(chain(3))
    assert x.grad.tolist() == [1, 1, 1, 1]
"""


class Kernel:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def start(self, code):
        self.request = self.client.execute(textwrap.dedent(code), stop_on_error=False)

    def outcome(self):
        while (reply := self.client.get_shell_msg(timeout=120))["parent_header"]["msg_id"] != self.request:
            pass
        content = reply["content"]
        return content["status"] if content["status"] == "ok" else f"{content['ename']}: {content['evalue']}"

    def run(self, code):
        self.start(code)
        return self.outcome()

    def wait_for_output(self, text):
        while text not in self.client.get_iopub_msg(timeout=120)["content"].get("text", ""):
            pass


@pytest.fixture(scope="module")
def kernel():
    with running_kernel() as (manager, client):
        kernel = Kernel(manager, client)
        assert kernel.run(KERNEL_SETUP) == "ok"
        yield kernel


@pytest.mark.parametrize(
    "backward", ["loss.backward()", "lab.backward(loss)", "torch.autograd.grad(loss, x)"]
)
@pytest.mark.parametrize(
    "plant",
    [
        "y = x * 2; y.register_hook(fail)",
        "y = x * 2; y.grad_fn.register_prehook(fail)",
        "y = Failing.apply(x)",
    ],
)
def test_an_exception_in_backward_reaches_the_caller(kernel, plant, backward):
    code = f"""
        def fail(*gradients):
            raise LookupError("planted")

        class Failing(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x * 2)
            backward = staticmethod(fail)

        {plant}
        loss = y.sum()
        {backward}
    """
    assert kernel.run(code) == "LookupError: planted"
    assert kernel.run("gradient_is_right()") == "ok"


def test_an_exception_in_a_nested_backward_reaches_the_caller(kernel):
    code = """
        outer, inner = x * 2, x * 3
        inner_loss = inner.sum()
        inner.register_hook(lambda gradient: 1 / 0)
        outer.register_hook(lambda gradient: inner_loss.backward())
        outer.sum().backward()
    """
    assert kernel.run(code).startswith("ZeroDivisionError")


def test_a_gloo_job_that_began_before_lab_takes_its_tensors(kernel):
    code = """
        torch.distributed.all_reduce(x.detach())
        torch.distributed.barrier()
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to("lab"))(x).backward()
    """
    assert kernel.run(code) == "ok"


def test_interrupting_backward_leaves_the_kernel_alive(kernel):
    for attempt in range(5):
        kernel.start(f"""
            loss = chain(200)
            print("attempt {attempt}", flush=True)
            while True:
                loss.backward(retain_graph=True)
        """)
        kernel.wait_for_output(f"attempt {attempt}")
        time.sleep(0.05)
        kernel.manager.interrupt_kernel()
        assert kernel.outcome().startswith("KeyboardInterrupt")
    assert kernel.run("gradient_is_right()") == "ok"


@pytest.mark.skipif(sys.platform == "win32", reason="needs interval timers")
def test_no_moment_of_forward_or_backward_is_unsafe_for_a_signal(kernel):
    code = """
        import signal, time

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for attempt in range(600):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.0002 + attempt * 3e-6)
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    chain(5).backward()
                time.sleep(1)  # if this ends, the interrupt was swallowed
        gradient_is_right()
    """
    assert kernel.run(code) == "ok"


@pytest.mark.exhaustive
def test_a_failed_self_test_is_a_clear_error():
    script = """
        import pytest
        from zmoe_lab import device
        from zmoe_lab.device.lab.identity import identity

        identity.dlpack_type = 1  # the host's
        with pytest.raises(RuntimeError, match='lab does not work with torch .*device="cpu"'):
            device.select("lab")
        with pytest.raises(RuntimeError, match="restart"):
            device.select("lab")
        assert device.select("cpu").name == "cpu"
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True, timeout=120)


@pytest.mark.exhaustive
@needs_virtual_cuda
def test_a_guard_that_does_not_fit_is_refused_and_crashes_only_a_child():
    script = """
        import pytest
        from zmoe_lab import device
        from zmoe_lab.device.lab import guard

        guard._addresses = lambda methods: dict.fromkeys(methods, 8)  # no code lies there
        for name in ("lab", "virtual"):
            with pytest.raises(RuntimeError, match='crashed in a child process.*device="cpu"'):
                device.select(name)
        assert device.select("cpu").name == "cpu"
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True, timeout=120)


ERRORS_AND_INTERRUPTS = """
import signal, sys, time, pytest, torch
if sys.argv[2] == "no compiler":
    sys.modules["zmoe_lab.device.lab._guard"] = None
from zmoe_lab import device

x = torch.ones(4, device=device.select(sys.argv[1]).device, requires_grad=True)
failing = x * 2
failing.register_hook(lambda gradient: 1 / 0)
with pytest.raises(ZeroDivisionError):
    failing.sum().backward()
signal.signal(signal.SIGALRM, signal.default_int_handler)

def work_for(seconds):
    signal.setitimer(signal.ITIMER_REAL, seconds)
    while signal.getitimer(signal.ITIMER_REAL)[0]:
        (x.view(2, 2).t() * 3).sum().backward()
    time.sleep(1)  # if this ends, the interrupt was swallowed

for attempt in range(500):
    pytest.raises(KeyboardInterrupt, work_for, 0.0002 + attempt * 3e-6)
x.grad = None
(x * 3).sum().backward()
assert x.grad.tolist() == [3] * 4 and signal.getsignal(signal.SIGINT) is signal.default_int_handler
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "build"), [pytest.param("virtual", "compiled", marks=needs_virtual_cuda), ("lab", "no compiler")]
)
def test_the_other_guards_survive_errors_and_interrupts_too(name, build):
    subprocess.run([sys.executable, "-c", ERRORS_AND_INTERRUPTS, name, build], check=True, timeout=120)


def test_selecting_again_keeps_options_and_listeners(lab, heard):
    assert device.select("cpu") is device.current() is device.select(None)
    assert device.select(lab.device) is device.select(None) is device.select("lab") is lab
    assert lab.options.strict
    lab.synchronize()
    assert len(heard) == 1


def test_looking_at_the_current_device_selects_nothing(lab, monkeypatch):
    monkeypatch.setattr(device, "_selected", None)
    assert device.current().name == "cpu"
    assert device.select(None) is lab


def test_auto_is_cuda_only_with_a_working_gpu_for_every_rank(monkeypatch):
    monkeypatch.setattr(device, "_made", {})
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    for driver, nccl in [(False, True), (True, False), (True, True)]:
        monkeypatch.setattr("torch.cuda.is_available", lambda works=driver: works)
        monkeypatch.setattr("torch.distributed.is_nccl_available", lambda works=nccl: works)
        gpu = "cuda" if driver and nccl else "lab"
        assert [device.resolve("auto", ranks) for ranks in (1, 2, 3)] == [gpu, gpu, "lab"]


@pytest.mark.parametrize("name", ["gpu", "cuda:first", 0])
def test_an_unknown_device_is_refused(name):
    with pytest.raises(ValueError, match='choose "auto"'):
        device.select(name)
