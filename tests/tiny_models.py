"""Tiny pretrained models with random weights, and synthetic chats."""

import json
import random
import string
from functools import cache
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.inputs import WORDS, synthetic_text

#: Has no generation block, as SmolLM2's has none.
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
_SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
ARCHITECTURES = {
    "llama": {**_SHAPE, "num_key_value_heads": 1, "max_position_embeddings": 256, "tie_word_embeddings": True},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 96},
    "bloom": {"hidden_size": 64, "n_layer": 2, "n_head": 2},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 1, "state_size": 4},
    "gemma2": {**_SHAPE, "num_key_value_heads": 1, "head_dim": 16, "sliding_window": 8, "final_logit_softcapping": 1.0},
    "bert": _SHAPE,
}


@cache
def _definition(kind):
    if kind == "bytes":
        inner = Tokenizer(models.BPE())
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        # As SentencePiece's: it normalizes, marks words' starts, and begins a text with <s>.
        inner = Tokenizer(models.BPE(unk_token="<unk>"))
        inner.normalizer = normalizers.NFKC()
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        inner.decoder = decoders.Metaspace(prepend_scheme="first")
        inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
        alphabet = [*map(chr, range(33, 127)), "\n"]
    special = SPECIAL if kind == "bytes" else [*SPECIAL, "<unk>"]
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    inner.train_from_iterator([synthetic_text(2000), "user assistant system"] * 3, trainer)
    return inner.to_str()


def tiny_tokenizer(template=CHATML, kind="bytes", eos_token="<|im_end|>"):
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer.from_str(_definition(kind))
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token=eos_token, chat_template=template)


def tiny_model(folder="tiny", architecture="llama", seed=0, shape=None, **tokenizer_options):
    """Saves a model with its tokenizer, and returns the folder's name."""
    from transformers import AutoConfig, AutoModelForCausalLM, logging

    logging.disable_progress_bar()
    tokenizer = tiny_tokenizer(**tokenizer_options)
    ids = {"bos_token_id": 0, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    config = AutoConfig.for_model(architecture, vocab_size=320, **ids, **ARCHITECTURES[architecture] | (shape or {}))
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def synthetic_chats(count=40, seed=0):
    """The answer repeats the question's last words. Lengths differ widely."""
    draw = random.Random(seed)
    chats = []
    for number in range(count):
        words = draw.choices(WORDS, k=draw.choice([1, 2, 4, 8, 30]))
        question = {"role": "user", "content": f"{number} {' '.join(words)}"}
        chats.append([question, {"role": "assistant", "content": " ".join(words[-draw.randint(1, 4) :])}])
    return chats


def write_chats(path="chats.jsonl", chats=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats or synthetic_chats()))
    return str(path)


def tiny_bert(folder="bert"):
    """Saves a masked language model whose WordPiece tokens spell the synthetic sentences, and returns it."""
    import transformers

    letters = [*string.ascii_lowercase, *string.digits]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "in", *letters, *(f"##{one}" for one in letters)]
    transformers.BertTokenizer({token: number for number, token in enumerate(tokens)}).save_pretrained(folder)
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(tokens) + 1, **shape)).eval()
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model
