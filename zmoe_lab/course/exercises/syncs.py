"""Lesson 9: code that never makes the host wait."""

from collections.abc import Iterator

from torch import Tensor
from torch.nn import functional

from zmoe_lab import events
from zmoe_lab.course import bench
from zmoe_lab.course.contract import Contract
from zmoe_lab.course.verdict import Mistake, Trial
from zmoe_lab.moe.gate import top_k_gate
from zmoe_lab.zero.access.accessors import safe_get_full_grad

_COUNTING = Contract(
    no_wait="No size and no Python number may depend on the data. Try comparing with `torch.arange`."
)
_MASKING = Contract(
    no_wait="Keep every shape fixed, and every number on the device. Multiplying by the mask does both."
)


def count_tokens(answer: bench.Answer) -> Iterator[Trial]:
    for ranks, experts in ((2, 4), (4, 32)):  # with 32 experts some get no token
        by_rank = bench.run(_count, answer, experts, ranks=ranks, contract=_COUNTING)
        yours, right = max(by_rank, key=lambda pair: pair[0] != pair[1])
        hint = "" if yours == right else f"The layer counted {right}, and you {yours}."
        measured = f"no wait; the counts {'differ from' if hint else 'are'} the layer's"
        yield Trial(f"{ranks} ranks, {experts} experts", measured, hint)


def _count(answer: bench.Answer, experts: int) -> tuple[list[int], list[int]]:
    counts, seen = [], list[events.Event]()

    def gate(logits_TE: Tensor, k: int, capacity: int) -> tuple[Tensor, Tensor, Tensor]:
        choice = top_k_gate(logits_TE, k, capacity)
        result = answer(choice[0].flatten(), experts)
        counts.append(bench.as_tensor(result, (experts,), advice="It has one count per expert."))
        return choice

    engine = bench.tiny_engine(model={"experts": experts, "ep_size": 2, "k": 1}, gate=gate)
    engine.hooks.subscribe(seen.append)
    bench.backward(engine)
    routed = next(event for event in seen if isinstance(event, events.Routed))
    return counts[0].tolist(), routed.routed.tolist()


def masked_mean(answer: bench.Answer) -> Iterator[Trial]:
    for ranks, stage in ((2, 2), (3, 3)):
        by_rank = bench.run(_train, answer, stage, ranks=ranks, contract=_MASKING)
        yours, right, share, ratio = max(by_rank, key=lambda row: not bench.close(row[0], row[1]))
        suspects = {
            "": right,
            "That divides by all tokens, padding included. Divide by the number of real ones.": right * share,
        }
        hint = bench.first_match(yours, suspects, "It must equal `losses[mask].mean()`.")
        if not hint and not bench.close(ratio, 1):
            hint = "The value is right and the gradient is not. Do not detach anything."
        measured = f"no wait; loss {yours:.4f} against {right:.4f}; the gradient is {bench.in_words(ratio)}"
        yield Trial(f"{ranks} ranks, stage {stage}", measured, hint)


def _train(answer: bench.Answer, stage: int) -> tuple[float, float, float, float]:
    values, gradients = [], []
    for mean in (answer, lambda losses, mask: losses[mask].mean()):
        engine = bench.tiny_engine(stage)
        tokens = bench.batch()
        logits, targets = engine.predict(tokens[:, :-1])[0].flatten(0, 1), tokens[:, 1:].flatten()
        mask = targets >= bench.dice().randint(6, 11)
        loss = bench.as_tensor(mean(functional.cross_entropy(logits, targets, reduction="none"), mask), ())
        if not loss.requires_grad:
            raise Mistake("The result has no gradient. Do not detach anything.")
        engine.backward(loss)
        values.append(loss.item())
        gradients.append(safe_get_full_grad(engine.get_parameter("module.head.weight")))
    return values[0], values[1], mask.float().mean().item(), bench.factor(*gradients)  # type: ignore[arg-type]
