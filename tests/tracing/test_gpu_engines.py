"""What engines do only on a GPU, imitated without one: late downloads, FusedAdam, NVMe and the like."""

import sys
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import zmoe_lab as zl
from tests.peers import LATEST, deepspeed_path, import_deepspeed
from tests.tracing import test_deepspeed
from tests.tracing.runs import Net, batch, make_config, make_engine, trace_all, train
from zmoe_lab.device import Marker
from zmoe_lab.device.cuda import CudaAccelerator
from zmoe_lab.tracing.probes import optimizer as optimizer_probe
from zmoe_lab.tracing.probes import timeline
from zmoe_lab.tracing.probes.sampling import Positions, SampledValues


class LateDownloads(Marker):
    """A download lands only when the host waits for the copy stream, or when a later upload needs it."""

    def __init__(self, copy_async):
        self._copy_async, self._queued = copy_async, []

    def __call__(self, target, source):
        self._queued.append((target, source.clone()))
        return self

    def wait(self):
        if any(not target.is_cpu for target, _ in self._queued):
            self.synchronize()

    def synchronize(self):
        while self._queued:
            self._copy_async(*self._queued.pop(0)).synchronize()


def offload_with_late_downloads():
    config = make_config(stage=3)
    config["zero_optimization"]["offload_param"] = {"device": "cpu"}
    engine = make_engine(config, ep=0)
    with mock.patch.object(engine.accelerator, "copy_async", LateDownloads(engine.accelerator.copy_async)):
        train(engine, 1)
        with zl.trace(engine):
            train(engine, 2)


def test_offloaded_weights_are_read_after_they_have_arrived(ranks):
    trace = ranks(1).run(offload_with_late_downloads).trace
    assert not zl.diagnose(trace).errors
    assert (trace.weights["before"] != trace.weights["after"]).mean() > 0.5


def test_a_placeholder_is_not_read_past_its_end():
    values = SampledValues()
    values.add(Positions(np.array([0, 1]), np.array([0, 5])), torch.ones(5))
    assert not values


def counters_on_the_device():
    """Without `readable`, the probe reads `lab`'s tensors as it reads a GPU's."""
    model = Net().to("lab")
    del model.unused
    optimizer = torch.optim.AdamW(model.parameters())
    waits = []

    def step():
        model(batch(0, "lab")).backward()
        optimizer.step()

    def move_counters(device):
        for state in optimizer.state.values():
            state["step"] = state["step"].to(device)

    def read_before(probe, optimizer, **options):
        move_counters("lab")
        with mock.patch.object(optimizer_probe, "readable", lambda tensor: tensor), Reads(waits):
            real(probe, optimizer, **options)
        move_counters("cpu")

    real = optimizer_probe.OptimizerProbe.read_before
    for _ in range(3):
        step()
    patch = mock.patch.object(optimizer_probe.OptimizerProbe, "read_before", read_before)
    with patch, zl.trace(model, optimizer=optimizer):
        step()
    return waits


class Reads(torch.overrides.TorchFunctionMode):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("item", "tolist", "cpu", "__int__", "__float__") and not args[0].is_cpu:
            self.seen.append(function.__name__)
        return function(*args, **(kwargs or {}))


def test_step_counters_on_the_device_are_not_read_in_mid_step(ranks):
    run = ranks(1).run(counters_on_the_device)
    assert run[0] == []
    assert set(run.trace.updates["count"]) == {4}


def test_the_peak_is_read_without_resetting_the_jobs_own(monkeypatch):
    counters = {"current": 0, "peak": 0, "allocated": 0, "freed": 0}
    stats = lambda device: {"allocated_bytes": {"all": dict(counters)}}  # noqa: E731
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", stats)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", pytest.fail)
    gpu = CudaAccelerator()

    def peak_of(*changes):
        for change in changes:
            counters["allocated" if change > 0 else "freed"] += abs(change)
            counters["current"] += change
            counters["peak"] = max(counters["peak"], counters["current"])
        return gpu.take_peak_bytes()

    assert peak_of(10) is None  # there is no earlier reading to count from
    assert [peak_of(90, -80), peak_of(), peak_of(30), peak_of(-20)] == [100, 20, 50, 50]
    assert peak_of(40, -40) is None


def without_device_times():
    engine = make_engine(make_config())
    with (
        mock.patch.object(timeline, "is_real_gpu", return_value=True),
        mock.patch.object(timeline, "runs_on_gpu", return_value=True),
        zl.trace(engine),
    ):
        train(engine)


@pytest.mark.exhaustive
def test_a_step_that_was_not_profiled_can_be_checked_and_drawn(ranks, tmp_path):
    trace = ranks(2, "cpu").run(without_device_times).trace
    assert trace.collectives["end_us"].isna().all()
    assert not zl.diagnose(trace).errors
    trace.to_html(tmp_path / "report.html")
    trace.to_perfetto(tmp_path / "timeline.json")
    zl.views.bucket_flushes(trace, upto=2)


def adam_kernel(chunk, flag, lists, lr, beta1, beta2, eps, step, adamw, corrects, decay):
    for grad, weight, m, v in zip(*([tensor.data for tensor in some] for some in lists), strict=True):
        m.lerp_(grad, 1 - beta1)
        v.lerp_(grad**2, 1 - beta2)
        weight -= lr * (m / (1 - beta1**step) / ((v / (1 - beta2**step)).sqrt() + eps) + decay * weight)


def fused_adam_traced_late(miscount):
    deepspeed = import_deepspeed()
    module = sys.modules[deepspeed.ops.adam.FusedAdam.__module__]
    module.FusedAdamBuilder = lambda: SimpleNamespace(
        load=lambda: SimpleNamespace(multi_tensor_adam=adam_kernel)
    )
    deepspeed.init_distributed("gloo")
    model = Net()
    params = list(model.parameters())
    engine = deepspeed.initialize(model=model, model_parameters=params, config=make_config(stage=0))[0]
    test_deepspeed.train(engine, 5)
    with zl.trace(engine):
        test_deepspeed.train(engine, 1)
        engine.optimizer.state[params[-1]]["step"] += miscount
        test_deepspeed.train(engine, 2)


def swapped_to_nvme():
    """The swapper leaves a placeholder in one parameter until the update, and in another after it."""
    engine = test_deepspeed.make_engine(LATEST, make_config(stage=3))
    early, late = engine.module.first.weight.ds_tensor, engine.module.last.weight.ds_tensor
    on_disk, status = {}, type(early.status)

    def swap_out(shard):
        on_disk[id(shard)] = shard.data
        shard.data, shard.status = torch.tensor(1.0), status.NOT_AVAILABLE

    def swap_in(shard):
        shard.data, shard.status = on_disk.pop(id(shard)), status.AVAILABLE

    def step(real_step):
        real_step()
        swap_out(late)

    engine.step = partial(step, engine.step)
    engine.optimizer.optimizer.register_step_pre_hook(lambda *_: swap_in(early))
    with zl.trace(engine):
        for number in range(2):
            engine.backward(engine(batch(number)))
            swap_out(early)
            engine.step()
            swap_in(late)


@pytest.mark.peer
def test_deepspeeds_gpu_only_parts():
    deepspeed_path()
    scenarios = {
        "late": partial(fused_adam_traced_late, 0),
        "miscounts": partial(fused_adam_traced_late, 3),
        "nvme": swapped_to_nvme,
    }
    trace_of = trace_all(scenarios, ranks=1)
    errors = {name: [one.check for one in zl.diagnose(trace_of(name)).errors] for name in scenarios}
    assert errors == {"late": [], "miscounts": ["update"], "nvme": []}
    assert set(trace_of("late").updates["count"]) - {0} == {6, 7, 8}
    assert len(trace_of("nvme").weights)
