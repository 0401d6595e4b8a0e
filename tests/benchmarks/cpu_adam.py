"""CPUAdam beside DeepSpeed's, torch's and a loop that only moves the same bytes.

python -m tests.benchmarks.cpu_adam [--millions 64] [--rounds 15] [--no-deepspeed]
"""

import argparse
import ctypes
import subprocess
import tempfile
from pathlib import Path

import torch

from tests.benchmarks import harness
from tests.peers import import_deepspeed
from zmoe_lab.optim import CPUAdam, kernels, squared_norm

SETTINGS = {"lr": 1e-4, "weight_decay": 0.01}
OURS, STREAM = "CPUAdam", "streaming loop"
SCALE = 0.5


def build_stream():
    """Compiled for this very machine, so that the floor is as low as it can be."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "stream.so"
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, Path(__file__).with_name("stream.c"), "-o", library], check=True)
        return ctypes.CDLL(str(library))


def streaming(function, *tensors):
    arguments = [ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors]
    return lambda: function(*arguments, ctypes.c_size_t(tensors[0].numel()))


def parameters(sizes):
    params = [torch.nn.Parameter(torch.randn(size)) for size in sizes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def build_peers(params, deepspeed):
    """All contenders step the same weights and gradients; each has moments of its own."""
    peers = {"torch fused": torch.optim.AdamW(params, fused=True, **SETTINGS)}
    if deepspeed:
        peers["DeepSpeedCPUAdam"] = deepspeed.ops.adam.DeepSpeedCPUAdam(params, **SETTINGS)
    return peers


def lead_over(timings, peers):
    return min(timings[OURS].speedup_over(timings[name]) for name in peers)


def one_large_tensor(size, deepspeed, rounds):
    (param,) = params = parameters([size])
    ours, peers, stream = CPUAdam(params, **SETTINGS), build_peers(params, deepspeed), build_stream()
    scratch = [torch.ones(size) for _ in range(3)]

    contenders = {OURS: ours.step} | {name: peer.step for name, peer in peers.items()}
    contenders[STREAM] = streaming(stream.stream_fp32, *scratch, param.grad)
    timings = harness.interleave(contenders, rounds)
    harness.report(f"fp32 step, {size:,} parameters", timings, OURS)
    harness.verdict("Against the faster peer", lead_over(timings, peers), 1.1)
    harness.verdict("Against the streaming loop", timings[OURS].speedup_over(timings[STREAM]), 0.9)

    grad, copy = param.grad.bfloat16(), param.detach().bfloat16()

    def in_passes(peer):
        param.grad.copy_(grad).mul_(SCALE)
        peer.step()
        copy.copy_(param.detach())

    contenders = {OURS: lambda: ours.step(grads={param: grad}, grad_scale=SCALE, copies={param: copy})}
    contenders |= {name: lambda peer=peer: in_passes(peer) for name, peer in peers.items()}
    contenders[STREAM] = streaming(stream.stream_16bit, *scratch, grad, copy)
    timings = harness.interleave(contenders, rounds)
    harness.report("bf16 gradient in, scaled, bf16 weight out", timings, OURS)
    harness.verdict("Against the faster peer", lead_over(timings, peers), 2)

    for tensor in (param.grad, grad):
        contenders = {
            "squared_norm": lambda tensor=tensor: squared_norm([tensor]),
            "torch vector_norm": lambda tensor=tensor: torch.linalg.vector_norm(tensor),
        }
        harness.report(f"Norm of {tensor.dtype}", harness.interleave(contenders, rounds), "squared_norm")

    def step_with(kernel):
        ours.kernel = kernel
        ours.step()

    contenders = {name: lambda name=name: step_with(name) for name in kernels.AVAILABLE}
    harness.report("Each kernel, fp32", harness.interleave(contenders, 3, warmup=1), kernels.fastest())


def many_small_tensors(deepspeed, rounds):
    params = parameters([1001] * 500)
    optimizers = {OURS: CPUAdam(params, **SETTINGS)} | build_peers(params, deepspeed)
    timings = harness.interleave({name: optimizer.step for name, optimizer in optimizers.items()}, rounds)
    harness.report("500 tensors of 1,001 parameters", timings, OURS)
    harness.verdict("Against torch", lead_over(timings, ["torch fused"]), 1.1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--millions", type=float, default=64, help="parameters in the large tensor")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--no-deepspeed", action="store_true")
    args = parser.parse_args()
    deepspeed = None if args.no_deepspeed else import_deepspeed()
    print(f"{harness.machine()}, {torch.get_num_threads()} threads, kernel {kernels.fastest()}")
    one_large_tensor(int(args.millions * 1e6), deepspeed, args.rounds)
    many_small_tensors(deepspeed, args.rounds)


if __name__ == "__main__":
    main()
