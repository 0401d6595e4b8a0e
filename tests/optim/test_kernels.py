"""Every kernel against float64 Adam, and against torch's own conversions."""

import ctypes
import math
import sys
import threading
import time

import pytest
import torch

from zmoe_lab.optim import CPUAdam, kernels, squared_norm

NATIVE = [name for name in kernels.AVAILABLE if name != kernels.FALLBACK]
every_kernel = pytest.mark.parametrize("kernel", kernels.AVAILABLE)
every_dtype = pytest.mark.parametrize("dtype", kernels.FLOATS, ids=str)
LR, BETAS, EPS, DECAY, SCALE = 0.1, (0.8, 0.95), 1e-3, 0.3, 0.37  # large, so that every term shows
GUARD = 7.0


@pytest.fixture(autouse=True)
def threads():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)


def adam_in_float64(w, grads, adamw_mode=True, amsgrad=False, bias_correction=True):
    w = w.double()
    m, v, largest = torch.zeros(3, *w.shape, dtype=torch.float64)
    for step, grad in enumerate(grads, 1):
        g = grad.double() * SCALE + (0 if adamw_mode else DECAY * w)
        m = BETAS[0] * m + (1 - BETAS[0]) * g
        v = BETAS[1] * v + (1 - BETAS[1]) * g * g
        largest = torch.maximum(largest, v) if amsgrad else v
        c1, c2 = (1 - beta**step if bias_correction else 1 for beta in BETAS)
        w = w * (1 - LR * DECAY if adamw_mode else 1) - LR * (m / c1) / ((largest / c2).sqrt() + EPS)
    return w, m, v


def build(params, kernel, **options):
    optimizer = CPUAdam(params, lr=LR, betas=BETAS, eps=EPS, weight_decay=DECAY, **options)
    optimizer.kernel = kernel
    return optimizer


def assert_close(actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=2e-6, atol=2e-6)


def test_the_c_code_is_built():
    assert "portable" in NATIVE
    assert CPUAdam([torch.zeros(1)]).kernel == NATIVE[0]
    if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        assert NATIVE[0] == torch.backends.cpu.get_cpu_capability().lower()


@every_kernel
@every_dtype
def test_every_tail_length_and_alignment(kernel, dtype):
    spans = [(offset, length) for offset in range(16) for length in range(34)]
    inside = torch.zeros(len(spans), 64, dtype=torch.bool)  # a row for each tensor
    for row, (offset, length) in enumerate(spans):
        inside[row, offset : offset + length] = True

    def views(table):
        return [table[row, offset : offset + length] for row, (offset, length) in enumerate(spans)]

    start, grads = torch.randn(inside.shape), torch.randn(3, *inside.shape).to(dtype)
    w = start.masked_fill(~inside, GUARD)
    m, v = torch.zeros(2, *inside.shape).masked_fill(~inside, GUARD)
    copy = torch.full(inside.shape, GUARD, dtype=dtype)
    params = views(w)
    optimizer = build(params, kernel)
    for param, exp_avg, exp_avg_sq in zip(params, views(m), views(v), strict=True):
        optimizer.state[param] = {"exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    copies = dict(zip(params, views(copy), strict=True))
    for grad in grads:
        optimizer.step(grads=dict(zip(params, views(grad), strict=True)), grad_scale=SCALE, copies=copies)

    for actual, expected in zip((w, m, v), adam_in_float64(start, grads), strict=True):
        assert_close(actual, expected.masked_fill(~inside, GUARD))
    assert torch.equal(copy, w.to(dtype))
    expected_norm = grads[0][inside].double().square().sum().item()
    assert squared_norm(views(grads[0]), kernel) == pytest.approx(expected_norm, rel=1e-12)


@every_kernel
@pytest.mark.parametrize(
    "options", [{"adamw_mode": False}, {"amsgrad": True}, {"bias_correction": False}], ids=str
)
def test_each_variant_on_a_3d_tensor(kernel, options):
    start = torch.randn(3, 5, 7)
    grads = torch.randn(6, 3, 5, 7) * torch.tensor([5, 1, 0.1, 0.1, 2, 0.1]).view(6, 1, 1, 1)
    param = start.clone()
    optimizer = build([param], kernel, **options)
    for grad in grads:
        param.grad = grad.clone()
        optimizer.step(grad_scale=SCALE)
        assert torch.equal(param.grad, grad)
    assert_close(param, adam_in_float64(start, grads, **options)[0])
    assert (param - adam_in_float64(start, grads)[0]).abs().max() > 1e-3


def test_kernels_and_thread_counts_give_the_same_bits():
    start, grad = torch.randn(2, 200_003)
    results = []
    for kernel, count in [(name, 1) for name in NATIVE] + [(NATIVE[0], 3)]:
        torch.set_num_threads(count)
        param = start.clone()
        build([param], kernel).step(grads={param: grad}, grad_scale=SCALE)
        results.append((param, squared_norm([grad], kernel)))
    assert_close(results[0][0], adam_in_float64(start, [grad])[0])
    assert all(torch.equal(param, results[0][0]) for param, _ in results)
    assert results[-1][1] == results[0][1]


@pytest.mark.parametrize("kernel", NATIVE)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_is_read_and_rounded_as_torch_does(kernel, dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    param = torch.zeros(len(every))
    optimizer = CPUAdam([param], betas=(0, 0))  # exp_avg is then the gradient itself
    optimizer.kernel = kernel
    optimizer.step(grads={param: every})
    torch.testing.assert_close(
        optimizer.state[param]["exp_avg"], every.float(), rtol=0, atol=0, equal_nan=True
    )

    exact = every.double()
    ties = ((exact[1:] + exact[:-1]) / 2).float()
    near = [ties.nextafter(torch.tensor(side)) for side in (math.inf, -math.inf)]
    edges = torch.tensor([65519.996, 65520, 65536, 1e10, 3.4e38, 1e-30])
    weights = torch.cat([exact.float(), ties, *near, edges, -edges])
    weights = torch.cat([weights, torch.tensor([0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)])
    param, copy = weights.clone(), torch.empty_like(weights, dtype=dtype)
    optimizer = CPUAdam([param], lr=0)
    optimizer.kernel = kernel
    optimizer.step(grads={param: torch.zeros_like(param)}, copies={param: copy})
    assert torch.equal(param[weights.isfinite()], weights[weights.isfinite()])
    torch.testing.assert_close(copy, param.to(dtype), rtol=0, atol=0, equal_nan=True)


@every_kernel
def test_the_norm_stays_accurate_on_a_large_tensor(kernel):
    values = torch.full((5_000_001,), 0.1)  # a sum in floats would drift
    assert squared_norm([values], kernel) == pytest.approx(len(values) * values[0].item() ** 2, rel=1e-10)


@every_kernel
@every_dtype
def test_the_norm_is_finite_exactly_when_every_element_is(kernel, dtype):
    values = torch.full((37,), torch.finfo(dtype).max, dtype=dtype)
    assert math.isfinite(squared_norm([values], kernel))
    for index in range(len(values)):
        for bad in (math.inf, -math.inf, math.nan):
            spoiled = values.clone()
            spoiled[index] = bad
            assert not math.isfinite(squared_norm([values, spoiled], kernel))


@every_kernel
def test_the_norm_of_nothing_is_zero(kernel):
    assert squared_norm([], kernel) == squared_norm([torch.empty(0)], kernel) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux builds of torch use GNU OpenMP")
def test_the_openmp_that_c_looks_up_is_torchs_own():
    found = ctypes.CDLL(None)  # the same global lookup as in csrc/threads.c
    torch.set_num_threads(3)
    assert found.GOMP_parallel
    assert found.omp_get_max_threads() == 3


def test_python_threads_run_during_a_call():
    values, ticks, stop = torch.ones(1 << 22), [], threading.Event()

    def tick():
        while not stop.wait(0.001):
            ticks.append(time.perf_counter())

    thread = threading.Thread(target=tick)
    thread.start()
    start = time.perf_counter()
    squared_norm([values] * 500)
    quarter = (time.perf_counter() - start) / 4
    stop.set()
    thread.join()
    assert any(start + quarter < moment < start + 3 * quarter for moment in ticks)
