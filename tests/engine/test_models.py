"""The teaching model and its text."""

import math

import pytest
import torch

from zmoe_lab.models import GPT, GPTConfig, Text


def test_a_text_file(tmp_path):
    path = tmp_path / "text"
    path.write_text("\ufeff" + "aé😀a" * 45 + "z" * 20, encoding="utf-8")
    text = Text(path)
    assert text.decode(text.encode("😀za")) == "😀za"
    shares = [90 / 200, 45 / 200, 45 / 200, 20 / 200]
    assert text.unigram_entropy == pytest.approx(-sum(p * math.log(p) for p in shares))
    training, held_out = (torch.cat(text.batches(50, 4, 5, held_out=flag)) for flag in (False, True))
    assert training.shape == (200, 6)
    assert set(text.decode(training.flatten())) == set("aé😀")
    assert set(text.decode(held_out.flatten())) == {"z"}


@pytest.mark.parametrize(
    ("content", "cause"), [(b"", "empty"), (b"ab\xff", "byte 2"), (b"short", "needs 650")]
)
def test_an_unusable_text_file(tmp_path, content, cause):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        Text(tmp_path / "text").batches(1)


def built(ep_size):
    torch.manual_seed(0)
    return GPT(GPTConfig(width=8, experts=4, ep_size=ep_size)).state_dict(), Text().batches(1)[0]


def test_the_model_is_the_same_at_any_ep_size_and_the_data_differs_by_rank(ranks):
    whole, _ = built(1)
    assert not torch.equal(*(whole[f"blocks.0.mlp.experts.{e}.up.weight"] for e in range(2)))
    (first, first_batch), (second, second_batch) = ranks(2).run(built, 2)
    torch.testing.assert_close({**first, **second}, dict(whole), rtol=0, atol=0)
    assert not torch.equal(first_batch, second_batch)
