"""`lab` gives the host's numbers, and keeps CUDA's rules."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from zmoe_lab.device import reduce_on_host
from zmoe_lab.events import HostWaited

pytestmark = pytest.mark.usefixtures("lab")


def rows(x):
    return torch.arange(3, device=x.device).flip(0)


def attend(x, **options):
    return functional.scaled_dot_product_attention(*[x.view(1, 2, 4, 3)] * 3, **options)


def dropped(x):
    return functional.dropout(x.sin(), 0.5)


def into_columns(x):
    target = torch.zeros(4, 12, device=x.device)
    torch.mul(x.detach(), 0.5, out=target[:, 3:9])
    return target.sum() * x


def grown_out(x):
    target = x.new_empty(0)
    view = target[:]
    torch.cumsum(x.detach(), 1, out=target)
    assert view.untyped_storage().nbytes() == target.nbytes
    return target * x


def conjugate_out(x):
    matrix = torch.complex(x[:, :4], x[:, 2:]).detach()
    factors = torch.linalg.lu_factor(matrix)
    return torch.linalg.lu_solve(*factors, matrix.mT, left=False, out=matrix.new_empty(0)).imag.sum() * x


CASES = {
    "numbers": lambda x: 2 ** (1 - x / 3) + x.half() * 0.1 + torch.tensor(2.0),
    "views": lambda x: x.t()[1:, ::2].unfold(0, 2, 1).reshape(-1),
    "indexing": lambda x: x.index_copy(0, rows(x), x[:3]).index_add(0, rows(x), x.index_select(0, rows(x))),
    "scatter": lambda x: x.scatter_add(1, x.argsort(1), x.gather(1, x.argsort(1)).cumsum(0)),
    "sorting": lambda x: x.topk(2).values + x.sort().values[:, :2],
    "a zero gradient with no memory": lambda x: x.sin().sgn() * x,
    "masks": lambda x: x[x > 0],
    "complex": lambda x: torch.fft.fft(x).conj().imag,
    "convolution": lambda x: functional.conv1d(x[None], x.view(2, 4, 3), x[0, :2]),
    "embedding": lambda x: functional.embedding(rows(x), x),
    "causal attention": lambda x: attend(x, is_causal=True),
    "masked attention": lambda x: attend(x, attn_mask=x[:, :4] > -1, scale=0.3),
    "attention with dropout": lambda x: attend(x, dropout_p=0.5),
    "reentrant checkpoint": lambda x: checkpoint(dropped, x, use_reentrant=True),
    "checkpoint": lambda x: checkpoint(dropped, x, use_reentrant=False),
    "lstm": lambda x: nn.LSTM(6, 3, 2).to(x.device)(x)[0],
    "gru": lambda x: nn.GRU(6, 3, bidirectional=True).to(x.device)(x)[0],
    "foreach": lambda x: torch.stack(torch._foreach_norm(torch._foreach_mul([x, x[0]], 2.0))),
    "generator": lambda x: x * torch.rand(6, device=x.device, generator=torch.Generator(x.device)),
    "strided out": into_columns,
    "resized out": grown_out,
    "conjugate out": conjugate_out,
}


@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients_are_the_hosts(case):
    def outcome(device):
        torch.manual_seed(0)
        x = torch.randn(4, 6, device=device, requires_grad=True)
        y = CASES[case](x)
        y.square().sum().backward()
        assert (type(y), y.device.type) == (torch.Tensor, device)
        return y.detach().cpu(), x.grad.cpu()

    torch.testing.assert_close(outcome("lab"), outcome("cpu"))


@pytest.mark.parametrize(
    "mix",
    [
        lambda device, host: device + host,
        lambda device, host: host + device[0],
        lambda device, host: host[0].add_(device[0]),
        lambda device, host: torch.cat([device, host]),
        lambda device, host: torch.neg(device, out=host),
        lambda device, host: host[device.long()],
        lambda device, host: device.index_select(0, host.long()),
        lambda device, host: nn.Linear(3, 2)(device),
        lambda device, host: torch._foreach_add_([device], [host]),
    ],
)
def test_host_and_device_tensors_do_not_mix(mix):
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        mix(torch.ones(3, device="lab"), torch.ones(3))


def test_a_foreach_list_may_span_devices():
    tensors = [torch.ones(3, device="lab"), torch.ones(3)]
    torch._foreach_mul_(tensors, 2.0)
    assert [tensor.tolist() for tensor in tensors] == [[2, 2, 2]] * 2


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}, {"foreach": False}])
def test_adamw_steps_without_a_wait(heard, options):
    def train(device):
        weight = nn.Parameter(torch.arange(5.0, device=device))
        optimizer = torch.optim.AdamW([weight], lr=0.1, **options)
        for _ in range(3):
            weight.square().sum().backward()
            nn.utils.clip_grad_norm_([weight], 1.0)
            optimizer.step()
        return weight.detach()

    weight = train("lab")
    assert not heard.of(HostWaited)
    torch.testing.assert_close(weight.cpu(), train("cpu"))


def test_autocast_casts_as_on_cuda():
    layer, x = nn.Linear(4, 4, device="lab"), torch.randn(2, 4, device="lab")
    with torch.autocast("lab", torch.bfloat16):
        y = layer(x)
        loss = functional.cross_entropy(y, torch.arange(2, device="lab"))
        lowered = y, x @ x.t(), y.relu(), attend(x.repeat(3, 1))
        raised = loss, y.softmax(1), y.sum(), functional.layer_norm(y, [4]), torch.addcmul(y, x, y)
        raised += functional.rms_norm(y, [4]), functional.interpolate(y[None], 8)
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            functional.binary_cross_entropy(y.sigmoid(), y.sigmoid())
    loss.backward()
    assert {tensor.dtype for tensor in lowered} == {torch.bfloat16}
    assert {tensor.dtype for tensor in (*raised, layer.weight.grad)} == {torch.float32}
    assert y.equal(functional.linear(x.bfloat16(), layer.weight.bfloat16(), layer.bias.bfloat16()))


def test_attention_works_under_torch_func():
    gradient, x = torch.func.grad(lambda x: attend(x).square().sum()), torch.randn(4, 6)
    torch.testing.assert_close(gradient(x.to("lab")).cpu(), gradient(x))


def test_integers_can_be_counted_as_on_cuda():
    assert torch.histc(torch.tensor([0, 2, 2], device="lab"), 3, 0, 2).tolist() == [1, 0, 2]


def test_a_padded_encoder_evaluates():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    x, padding = torch.randn(1, 3, 8), torch.tensor([[False, False, True]])
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)
        got = encoder.to("lab")(x.to("lab"), src_key_padding_mask=padding.to("lab"))
    torch.testing.assert_close(got[:, :2].cpu(), expected[:, :2])


def test_sparse_tensors_are_refused():
    embedding = nn.Embedding(4, 2, sparse=True, device="lab")
    with pytest.raises(NotImplementedError, match="lab has no sparse tensors"):
        embedding(torch.arange(2, device="lab")).sum().backward()
    with pytest.raises(NotImplementedError, match="lab has no sparse tensors"):
        torch.ones(2, device="lab").to_sparse()
    with pytest.raises(NotImplementedError, match="lab has no sparse tensors"):
        torch.eye(2, device="lab").to_sparse_bsr((1, 1))


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_copies_keep_views_together_and_leave_the_original(duplicate):
    x = torch.arange(4.0, device="lab")
    whole, tail = duplicate([x, x[2:]])
    tail.zero_()
    assert (whole.device, whole.tolist(), x.tolist()) == (x.device, [0, 1, 0, 0], [0, 1, 2, 3])


def test_pickling_keeps_the_device_unless_asked():
    class ToHost(pickle.Pickler):
        def reducer_override(self, value):
            return reduce_on_host(value)

    layer = nn.Linear(2, 2, device="lab")
    assert pickle.loads(pickle.dumps(layer)).weight.equal(layer.weight)
    file = io.BytesIO()
    ToHost(file).dump((layer, layer.weight * 2, layer.weight.device))
    arrived, doubled, device = pickle.loads(file.getvalue())
    assert (type(arrived.weight), device.type) == (nn.Parameter, "cpu")
    assert doubled.equal(arrived.weight * 2)
    assert arrived.weight.equal(layer.weight.cpu())


@pytest.mark.peer
def test_an_unmodified_gpt2_trains_and_generates():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_positions=16, n_embd=16, n_layer=2, n_head=2)

    def outcome(device):
        torch.manual_seed(0)
        model, tokens = transformers.GPT2LMHeadModel(config).to(device), torch.randint(50, (2, 6)).to(device)
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        text = model.eval().generate(tokens, max_new_tokens=5, do_sample=True, pad_token_id=0)
        return loss.item(), text.cpu(), [parameter.grad.cpu() for parameter in model.parameters()]

    torch.testing.assert_close(outcome("lab"), outcome("cpu"))
