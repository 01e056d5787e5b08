import pytest
import torch

from litrig.core import UserError
from litrig.core.tokenizer import Tokenizer
from litrig.lit_models import GPT
from litrig.lit_models.language.sampling import sample_token
from litrig.lit_models.nets.layers import KVCache

FORMS = [{"form": "gpt2"}, {"form": "modern"}, {"form": "modern", "ngram_order": 4, "ngram_buckets": 97}]


def random_gpt(**settings):
    """With every weight random: the modern form starts with zeros that would hide most faults."""
    model = GPT(**{"vocab_size": 23, "context": 12, "layers": 2, "heads": 2, "width": 16, **settings})
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model.eval()


def assert_logits_match(reference):
    config = reference.config
    model = GPT(
        vocab_size=config.vocab_size,
        context=config.n_positions,
        layers=config.n_layer,
        heads=config.n_head,
        width=config.n_embd,
    ).eval()
    model.net.load_gpt2(reference.state_dict())
    ids = torch.randint(config.vocab_size, (2, 32))
    with torch.no_grad():
        torch.testing.assert_close(model(ids), reference.eval()(ids).logits, atol=1e-4, rtol=0)


def test_logits_equal_transformers_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    reference = GPT2LMHeadModel(GPT2Config(vocab_size=99, n_positions=32, n_embd=48, n_layer=3, n_head=4))
    for parameter in reference.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    assert_logits_match(reference)


@pytest.mark.hub
def test_logits_equal_pretrained_gpt2():
    from transformers import GPT2LMHeadModel

    assert_logits_match(GPT2LMHeadModel.from_pretrained("openai-community/gpt2"))


def test_default_shape_is_gpt2_small():
    with torch.device("meta"):
        assert sum(p.numel() for p in GPT(vocab_size=50257, context=1024).parameters()) == 124_439_808


@pytest.mark.parametrize("settings", FORMS)
def test_a_token_changes_no_earlier_logit(settings):
    model, ids = random_gpt(**settings), torch.randint(23, (3, 12))
    for place in range(1, 12):
        changed = ids.clone()
        changed[:, place] = (ids[:, place] + 1) % 23
        assert torch.equal(model(ids)[:, :place], model(changed)[:, :place])
        assert not torch.equal(model(ids)[:, place], model(changed)[:, place])


@pytest.mark.parametrize("settings", FORMS)
def test_cached_logits_equal_uncached(settings):
    model, ids, cache = random_gpt(**settings), torch.randint(23, (2, 12)), KVCache()
    pieces = [model.net(piece, cache) for piece in ids.split([4, 1, 3, 1, 3], dim=1)]
    torch.testing.assert_close(torch.cat(pieces, dim=1), model(ids))


@pytest.mark.parametrize("settings", FORMS)
@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"seed": 3, "top_k": 9, "top_p": 0.9}])
def test_generation_past_the_context_is_the_same_without_the_cache(settings, sampling):
    model, prompt = random_gpt(**settings), list(range(15))
    cached = model.generate_ids(prompt, 40, **sampling)
    assert len(cached) == 40
    assert cached == model.generate_ids(prompt, 40, use_cache=False, **sampling)


def test_the_seed_decides_the_sample():
    model = random_gpt(dropout=0.5).train()
    assert model.generate_ids([1], 30, seed=1) == model.generate_ids([1], 30, seed=1)
    assert model.generate_ids([1], 30, seed=1) != model.generate_ids([1], 30, seed=2)
    assert model.generate_ids([1], 30) != model.generate_ids([1], 30)
    assert model.net.training


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "expected"),
    [
        (1, None, None, [0.1, 0.5, 0.15, 0.25]),
        (1, 2, None, [0, 2 / 3, 0, 1 / 3]),
        (1, None, 0.8, [0, 0.5 / 0.9, 0.15 / 0.9, 0.25 / 0.9]),
        (1, 99, 0.01, [0, 1, 0, 0]),
        (0.5, None, None, [0.01 / 0.345, 0.25 / 0.345, 0.0225 / 0.345, 0.0625 / 0.345]),
        (0, None, None, [0, 1, 0, 0]),
    ],
)
def test_sampling_frequencies(temperature, top_k, top_p, expected):
    logits, random = torch.tensor([0.1, 0.5, 0.15, 0.25]).log(), torch.Generator().manual_seed(0)
    drawn = torch.tensor([sample_token(logits, temperature, top_k, top_p, random) for _ in range(3000)])
    frequencies = (drawn.bincount(minlength=4) / 3000).tolist()
    assert frequencies == pytest.approx(expected, abs=0.03)
    assert [value == 0 for value in frequencies] == [value == 0 for value in expected]


def test_ids_of_a_padded_vocabulary_are_never_drawn():
    model = random_gpt()
    model.tokenizer = Tokenizer.of_characters({"a": 0, "b": 1})
    assert set(model.generate_ids([0], 50, temperature=5, seed=0)) == {0, 1}
    with pytest.raises(UserError, match=r'"é" \(U\+00E9\)'):
        model.generate("aéb")


@pytest.mark.parametrize("seed", range(5))
def test_text_is_handed_on_as_it_is_written_in_whole_characters(seed):
    model = random_gpt(vocab_size=257)
    model.tokenizer = Tokenizer.train_bpe(["a"], 257)  # random bytes are seldom a character
    passes, pieces = [], []
    model.net.register_forward_hook(lambda *_: passes.append(len(pieces)))
    text = model.generate("né", 30, seed=seed, on_text=pieces.append)
    assert "".join(pieces) == text == model.generate("né", 30, seed=seed)
    assert passes[:30] == list(range(30))


@pytest.mark.parametrize("settings", FORMS[:2])
def test_activation_checkpointing_gives_the_same_gradients(settings):
    batch, gradients = {"input_ids": torch.randint(23, (2, 12)), "targets": torch.randint(23, (2, 12))}, []
    for recompute in (False, True):
        torch.manual_seed(0)
        model = random_gpt(dropout=0.2, activation_checkpointing=recompute, **settings).train()
        model.training_values(batch, logged=False)["loss"].backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
