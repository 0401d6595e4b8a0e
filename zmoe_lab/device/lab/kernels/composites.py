"""Operators for which the host has no kernel that `lab` could borrow as it is."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from zmoe_lab.device.lab.identity import identity
from zmoe_lab.device.lab.kernels.operators import aten, run, run_view
from zmoe_lab.device.lab.kernels.rules import mark_as_number
from zmoe_lab.device.lab.memory import host_alias, on_lab


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    **options: Any,
) -> Tensor:
    """Use the host's fused kernel where the host would, so that no tokens × tokens matrix is kept."""
    operands = [tensor for tensor in (query, key, value, mask) if tensor is not None]
    if all(map(on_lab, operands)) and not torch._C._are_functorch_transforms_active():  # they hide storages
        aliases = [host_alias(tensor).requires_grad_(tensor.requires_grad) for tensor in operands]
        # A script may have allowed only kernels that the host lacks.
        with (
            sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]) if identity.is_cuda else nullcontext()
        ):
            choice = aten._fused_sdp_choice(*aliases, dropout_p=dropout, is_causal=causal, **options)
        same_dtype = query.dtype == key.dtype == value.dtype
        usable_mask = mask is None or mask.dtype in (torch.bool, query.dtype)
        if choice == SDPBackend.FLASH_ATTENTION.value and same_dtype and usable_mask and query.numel():
            if mask is not None and mask.dtype == torch.bool:
                mask = query.new_zeros(mask.shape).masked_fill_(~mask, -torch.inf)
            fused = aten._scaled_dot_product_flash_attention_for_cpu.default
            return fused(query, key, value, dropout, causal, attn_mask=mask, scale=options.get("scale"))[0]
    plain = aten.scaled_dot_product_attention.default
    key_of_plain = torch._C.DispatchKey.CompositeImplicitAutograd
    return plain._op_dk(key_of_plain, query, key, value, mask, dropout, causal, **options)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def lstm_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    keep_new, keep_old, new, show = gates.chunk(4, 1)
    cell = keep_old.sigmoid() * cell + keep_new.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def gru_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    x_reset, x_update, x_new = _biased(from_input, input_bias).chunk(3, 1)
    h_reset, h_update, h_new = _biased(from_hidden, hidden_bias).chunk(3, 1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return new + (x_update + h_update).sigmoid() * (hidden - new), new


def convolution_backward(gradient: Tensor, source: Tensor, weight: Tensor, *rest: Any) -> Any:
    return run("convolution_backward", gradient, source, weight, [gradient.shape[1]], *rest)


def histogram(values: Tensor, *args: Any) -> Tensor:
    """CUDA counts integers too, which MoE code relies on."""
    if values.is_floating_point():
        return run("histc", values, *args)
    return run("histc", values.double(), *args).to(values.dtype)


def scalar_tensor(*args: Any, **kwargs: Any) -> Tensor:
    """torch puts the 0 of `x[mask] = 0` on the device, unless that is CUDA. Remember where it came from."""
    return mark_as_number(run("scalar_tensor", *args, **kwargs))


def can_take_data(tensor: Tensor, data: Tensor) -> bool:
    """Allow `p.data = p.to("lab")`. Otherwise `Module.to` makes new parameters, which unties weights."""
    return all(t.layout == torch.strided and (t.is_cpu or on_lab(t)) for t in (tensor, data))


def set_empty(tensor: Tensor) -> Tensor:
    return run_view("set_.source_Tensor", tensor, tensor.new_empty(0))


def refuse_sparse(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        f"{identity.name} has no sparse tensors. Use dense ones (sparse=False for an embedding) "
        'or device="cpu"'
    )


# These are made of differentiable operators and run before autograd, so they need no backward formula.
DIFFERENTIABLE = {
    "scaled_dot_product_attention": attention,
    "_thnn_fused_lstm_cell": lstm_cell,
    "_thnn_fused_gru_cell": gru_cell,
    "_has_compatible_shallow_copy_type": can_take_data,
}
KERNELS = {
    "convolution_overrideable": lambda *args: run("convolution", *args),
    "convolution_backward_overrideable": convolution_backward,
    "histc": histogram,
    "scalar_tensor": scalar_tensor,
    # The host's result has no memory, only a flag that says "all zeros", which relabelling would lose.
    "_efficientzerotensor": lambda *args, **kwargs: aten.zeros.default(*args, **kwargs),
    "set_": set_empty,
    # Saying no keeps TransformerEncoder off its shortcut through nested tensors.
    "_nested_tensor_from_mask_left_aligned": lambda tokens, mask: False,
    "record_stream": lambda tensor, stream: None,  # freed memory is never reused in mid-copy here
    **dict.fromkeys(
        (f"_to_sparse{kind}" for kind in ("", ".sparse_dim", "_csr", "_csc", "_bsr", "_bsc")), refuse_sparse
    ),
}
