"""What scripts for GPUs do, on two ranks of virtual CUDA. Each scenario asserts in the ranks."""

import copy
import io
import os
import pickle
import sys
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import zmoe_lab as zl
from tests.gpus import needs_virtual_cuda
from tests.peers import deepspeed_path
from zmoe_lab import device

pytestmark = needs_virtual_cuda
VIRTUAL = zl.Lab(strict=True, cuda=True)


def ones(*shape):
    return torch.ones(*shape or (2,), device="cuda")


def tensors_are_on_this_ranks_gpu():
    mine = torch.device("cuda", dist.get_rank())
    made = [
        *(ones(), torch.ones(2).cuda(), torch.ones(2).to(mine.index), torch.cuda.FloatTensor([1, 1])),
        *(torch.ones(2).type("torch.cuda.FloatTensor"), pickle.loads(pickle.dumps(copy.deepcopy(ones())))),
    ]
    assert [(one.device, one.is_cuda, one.tolist()) for one in made] == [(mine, True, [1, 1])] * len(made)
    assert isinstance(ones(), torch.cuda.FloatTensor)
    assert (torch.cuda.device_count(), torch.accelerator.current_device_index()) == (2, mine.index)
    assert ThreadPoolExecutor().submit(ones).result().device.index == 0  # each thread starts on the first GPU
    with torch.cuda.device(1 - mine.index):
        assert ones().device.index == 1 - mine.index
    assert ones().device == mine


def misplaced_tensors_fail():
    mine, other = dist.get_rank(), 1 - dist.get_rank()
    with pytest.raises(RuntimeError, match=f"cuda:{mine} and cpu"):
        ones() + torch.ones(2)
    with pytest.raises(RuntimeError, match=f"cuda:{mine} and cuda:{other}"):
        ones() + ones().to(other)
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        ones().to("cuda:2")
    with pytest.raises(TypeError, match="cuda"):
        ones().numpy()
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))


def nccl_refuses_two_ranks_on_one_gpu():
    with pytest.raises(dist.DistBackendError, match=r"Duplicate GPU detected.*set_device"):
        dist.all_reduce(ones().to(0))
    os.environ["CUDA_VISIBLE_DEVICES"] = str(dist.get_rank())
    try:
        dist.all_reduce(ones().to(0))
    finally:
        del os.environ["CUDA_VISIBLE_DEVICES"]


def nccl_has_what_gloo_lacks():
    rank = dist.get_rank()
    dist.all_gather(parts := [ones(1), ones(2)], ones(1 + rank) * rank)
    assert [part.tolist() for part in parts] == [[0], [1, 1]]
    dist.all_to_all(parts := [ones(1 + rank), ones(1 + rank)], [ones(1) * rank, ones(2) * (rank + 2)])
    assert [part.tolist() for part in parts] == [[[0], [1]], [[2, 2], [3, 3]]][rank]
    dist.reduce_scatter_single(half := ones(1), whole := ones(2), dist._make_nccl_premul_sum(0.25))
    assert (half.tolist(), whole.tolist()) == ([0.5], [1, 1])
    with dist._coalescing_manager(device=whole.device):
        dist.all_reduce(whole)
        dist.all_reduce(half)
    assert (half.tolist(), whole.tolist()) == ([1], [2, 2])
    dist.all_reduce(sizes := torch.tensor([3, -3], device="cuda") * rank, dist.ReduceOp.AVG)
    assert sizes.tolist() == [1, -1]
    with pytest.raises(ValueError, match=r"ReduceOp\.BOR with NCCL"):
        dist.all_reduce(whole.long(), dist.ReduceOp.BOR)


def memory_is_counted_and_pinned():
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    ones(1000)
    device.current().take_peak_bytes()  # as a tracer does
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (before, before + 4000)
    free, total = torch.cuda.mem_get_info()
    assert (total - free, total) == (before, torch.cuda.get_device_properties(0).total_memory)
    assert "Allocated memory" in torch.cuda.memory_summary()
    pinned = [torch.empty(2, pin_memory=True), torch.empty(2).pin_memory(), torch.empty(2)]
    assert [tensor.is_pinned() for tensor in pinned] == [True, True, False]


def a_saved_tensor_returns_to_its_gpu():
    torch.save(ones(), file := io.BytesIO())
    places = [
        torch.load(io.BytesIO(file.getvalue()), map_location=to).device for to in (None, "cpu", "cuda:1")
    ]
    assert list(map(str, places)) == [f"cuda:{dist.get_rank()}", "cpu", "cuda:1"]


def training_in_fp32_gives_the_cpus_losses():
    def losses(where):
        torch.manual_seed(0)
        torch.cuda.manual_seed_all(0)
        layers = nn.Conv1d(2, 2, 3), nn.BatchNorm1d(2), nn.Dropout(0.5), nn.RMSNorm(4), nn.Linear(4, 3)
        model = nn.Sequential(*layers).to(where)
        optimizer, found = torch.optim.AdamW(model.parameters(), 0.1, fused=True), []
        for _ in range(3):
            loss = model(torch.randn(5, 2, 6, device=where)).log_softmax(-1)[..., 0].mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            found.append(loss.item())
        return found

    assert losses("cuda") == losses("cpu")


def the_grad_scaler_skips_an_overflow():
    layer, scaler = nn.Linear(2, 2).cuda(), torch.amp.GradScaler(init_scale=2.0**17)
    optimizer, moved = torch.optim.SGD(layer.parameters(), 1.0), []
    for _ in range(3):
        before = layer.bias.tolist()
        with torch.autocast("cuda"):
            output = layer(ones())
        scaler.scale(output.softmax(0, dtype=torch.float32)[0] * 0 + output.float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        moved.append(layer.bias.tolist() != before)
    assert (output.dtype, moved) == (torch.float16, [False, False, True])  # fp16 holds 2**15, but not 2**16


def the_gpu_can_be_seeded_on_its_own():
    def draws(gpu_seed):
        torch.manual_seed(0)
        torch.cuda.manual_seed(gpu_seed)
        return torch.rand(2, device="cuda").tolist(), torch.rand(2).tolist()

    (first, host), (second, same_host) = draws(1), draws(2)
    assert (first != second, host, draws(1)[0]) == (True, same_host, first)
    for seed in (torch.manual_seed, torch.cuda.manual_seed):
        seed(3)
        state, drawn = torch.cuda.get_rng_state(), torch.rand(2, device="cuda")
        torch.cuda.set_rng_state(state)
        assert torch.rand(2, device="cuda").equal(drawn)
        assert not torch.rand(2, device="cuda").equal(drawn)


def a_state_restores_the_gpus_numbers_in_a_new_process():
    from zmoe_lab.device.virtual.generator import generator

    for seed in (torch.manual_seed, torch.cuda.manual_seed):
        for order in (1, -1):
            seed(4)
            torch.rand(2, device="cuda")
            saved = [(torch.set_rng_state, torch.get_rng_state())]
            saved += [(torch.cuda.set_rng_state, torch.cuda.get_rng_state())]
            first = torch.rand(2, device="cuda").tolist(), torch.rand(2).tolist()
            generator.__init__()
            for restore, state in saved[::order]:
                restore(state)
            assert (torch.rand(2, device="cuda").tolist(), torch.rand(2).tolist()) == first


def a_script_can_limit_its_own_memory():
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(1e-6)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            ones(50_000)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert (ones(50_000).numel(), torch.cuda.get_device_properties(0).total_memory) == (50_000, total)


def sync_debug_mode_reports_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        total = ones().sum()
        with pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
            total.item()
    finally:
        torch.cuda.set_sync_debug_mode(0)


def compiled_code_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="CUDA graphs"):
        torch.cuda.CUDAGraph()
    library = torch.library.Library("somebody", "DEF")
    library.define("fast(Tensor x) -> Tensor")
    with pytest.raises(NotImplementedError, match=r"compiled operator somebody\.fast"):
        torch.ops.somebody.fast(ones())
    with pytest.raises(NotImplementedError, match="DataParallel"):
        nn.DataParallel(nn.Linear(2, 2).to(0))(ones(2, 2).to(0))


def compile_runs_eagerly_and_says_so():
    layer = nn.Linear(2, 2).cuda()
    with pytest.warns(UserWarning, match="eagerly"):
        compiled = torch.compile(layer, backend=lambda *_: 1 / 0)
    assert (compiled._orig_mod, compiled(ones()).tolist()) == (layer, layer(ones()).tolist())


def a_scripts_own_profiler_works():
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    with pytest.warns(UserWarning, match="only the host"):
        (seen := torch.profiler.profile(activities=activities)).start()
    with torch.cuda.nvtx.range("product"):
        ones(2, 2) @ ones(2, 2)
    seen.stop()
    assert "aten::mm" in {event.name for event in seen.events()}


def fsdp2_initialises_each_shard_differently():
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    layer = fully_shard(nn.Linear(4, 4, device="meta")).to_empty(device="cuda")
    layer.reset_parameters()
    weight = layer.weight.full_tensor()
    assert not weight[:2].equal(weight[2:])
    layer(ones(4)).sum().backward()
    assert layer.weight.grad.full_tensor().unique().tolist() == [1]


def gpu_only_paths_of_torch_give_the_cpus_numbers():
    torch.manual_seed(0)
    x, recurrent = torch.randn(5, 2, 4), nn.LSTM(4, 4)
    for compute in (
        lambda x: copy.deepcopy(recurrent).to(x.device)(x)[0],
        lambda x: functional.ctc_loss(x.log_softmax(2), x.new_ones(2, 1, dtype=torch.long), [5, 5], [1, 1]),
        lambda x: x.half().softmax(0, dtype=torch.float32),
    ):
        torch.testing.assert_close(compute(x.cuda()).cpu(), compute(x))
    expected = functional.scaled_dot_product_attention(x[None], x[None], x[None])
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        assert functional.scaled_dot_product_attention(*[x[None].cuda()] * 3).cpu().equal(expected)


@pytest.mark.parametrize(
    "scenario",
    [
        tensors_are_on_this_ranks_gpu,
        misplaced_tensors_fail,
        nccl_refuses_two_ranks_on_one_gpu,
        nccl_has_what_gloo_lacks,
        memory_is_counted_and_pinned,
        a_saved_tensor_returns_to_its_gpu,
        training_in_fp32_gives_the_cpus_losses,
        the_grad_scaler_skips_an_overflow,
        the_gpu_can_be_seeded_on_its_own,
        a_state_restores_the_gpus_numbers_in_a_new_process,
        a_script_can_limit_its_own_memory,
        sync_debug_mode_reports_waits,
        compiled_code_is_refused_by_name,
        compile_runs_eagerly_and_says_so,
        gpu_only_paths_of_torch_give_the_cpus_numbers,
        pytest.param(a_scripts_own_profiler_works, marks=pytest.mark.exhaustive),
        pytest.param(fsdp2_initialises_each_shard_differently, marks=pytest.mark.exhaustive),
    ],
)
def test_on_two_ranks(ranks, scenario):
    ranks(2, VIRTUAL).run(scenario)


def test_a_device_mesh_chooses_the_gpu_of_a_script_that_has_not(tmp_path):
    (script := tmp_path / "mesh.py").write_text(
        "import torch, torch.distributed as dist\n"
        "torch.manual_seed(0)\n"
        "assert torch.cuda.is_available() and not torch.cuda.is_initialized()\n"
        "dist.init_device_mesh('cuda', (2,))\n"
        "assert torch.cuda.is_initialized() and torch.cuda.current_device() == dist.get_rank()\n"
    )
    with pytest.warns(UserWarning, match="train"):
        zl.run_script(script, ranks=2, device="virtual")


TRITON = """
class KernelInterface:
    def __getitem__(self, grid):
        raise RuntimeError("0 active drivers")

class JITFunction(KernelInterface):
    def __init__(self, fn):
        self.fn = fn

class Autotuner(KernelInterface):
    __init__ = JITFunction.__init__
"""


def test_a_triton_kernel_is_refused_by_name(tmp_path):
    (tmp_path / "triton" / "runtime").mkdir(parents=True)
    (tmp_path / "triton" / "__init__.py").touch()
    (tmp_path / "triton" / "runtime" / "jit.py").write_text(TRITON)

    def launch_a_kernel():
        sys.path.insert(0, str(tmp_path))
        for name in [name for name in sys.modules if name.split(".")[0] == "triton"]:
            del sys.modules[name]
        from triton.runtime import jit

        def add_kernel():
            pass

        jit.Autotuner(jit.JITFunction(add_kernel))[1,](ones())

    with pytest.raises(zl.RankError, match=r"cannot run the Triton kernel \S*add_kernel"):
        zl.launch(launch_a_kernel, ranks=1, device="virtual")


def deepspeeds_adams_equal_torchs(folder):
    sys.path.insert(0, folder)
    warnings.simplefilter("ignore")
    from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
    from deepspeed.ops.lamb import FusedLamb

    def trained(make, where):
        torch.manual_seed(0)
        weight = nn.Parameter(torch.randn(5).to(where))
        optimizer = make([weight], lr=0.1, weight_decay=0.1)
        for _ in range(3):
            weight.grad = torch.randn(5).to(where)
            optimizer.step()
        return weight.detach().cpu()

    for decoupled, plain in ((True, torch.optim.AdamW), (False, torch.optim.Adam)):
        for kind, switch, where in (
            (FusedAdam, "adam_w_mode", "cuda"),
            (DeepSpeedCPUAdam, "adamw_mode", "cpu"),
        ):
            make = lambda *args, **options: kind(*args, **options, **{switch: decoupled})  # noqa: B023, E731
            torch.testing.assert_close(trained(make, where), trained(plain, "cpu"))
    with pytest.raises(NotImplementedError, match="fused_lamb"):
        FusedLamb([nn.Parameter(ones())])


@pytest.mark.peer
def test_deepspeeds_compiled_optimizers_have_equivalents():
    zl.launch(deepspeeds_adams_equal_torchs, str(deepspeed_path()), ranks=1, device="virtual")


def test_an_installation_that_cannot_have_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr("zmoe_lab.device.lab.guard.compiled", None)
    with pytest.raises(RuntimeError, match="no C compiler"):
        device.check_virtual_cuda()
    monkeypatch.setattr(torch, "version", types.SimpleNamespace(cuda="12.8", hip=None))
    with pytest.raises(RuntimeError, match=r"CPU build.*pip install .*whl/cpu"):
        device.check_virtual_cuda()
