import json
from functools import cache
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, models
from tokenizers import Tokenizer as Library

from litrig.core import UserError
from litrig.core.language.chat import ChatTemplate
from litrig.core.tokenizer import Tokenizer
from tests.tiny_models import CHATML, SPECIAL, tiny_tokenizer

TRIMMING = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content | trim }} [/INST]"
    "{% else %} {{ m.content | trim }} </s>{% endif %}{% endfor %}"
)
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}"
    "(thought){% endif %}{{ m.content.split('(/t)')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ENDLESS = "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.content }}{% endfor %}"


def chat(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]


@cache
def template(text=CHATML, kind="bytes"):
    return ChatTemplate(tiny_tokenizer(text, kind))


def scored_text(chosen, messages):
    ids, scored, _ = chosen.encode(messages)
    return chosen.tokenizer.decode(ids[scored].tolist())


@pytest.mark.parametrize(
    ("text", "messages", "expected"),
    [
        (CHATML, chat("the king", "the king", "now", "a fool", "then?"), "the king<|im_end|>a fool<|im_end|>"),
        (CHATML, chat("a", " b\n"), " b\n<|im_end|>"),
        (TRIMMING, chat("a", "\nthe king ", "b", "now"), " the king </s> now </s>"),
        (THINKING, chat("a", "hm(/t)b", "c", "d"), "b<|im_end|>(thought)d<|im_end|>"),
        (ENDLESS, chat("a", "b", "c", "d"), "b<|im_start|>d<|im_end|>"),
        (None, chat("a", "the king"), " the king<|im_end|>"),
        (CHATML, [*chat("a"), {"role": "assistant", "content": "b", "scored": False}, *chat("c", "d")], "d<|im_end|>"),
    ],
)
def test_only_answers_and_their_end_tokens_are_scored(text, messages, expected):
    assert scored_text(template(text), messages) == expected


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@given(st.lists(st.text("the king\n.", min_size=1).filter(str.strip), min_size=2, max_size=6))
def test_ids_and_mask_are_those_of_transformers_with_a_generation_block(kind, contents):
    messages = chat(*contents[: len(contents) // 2 * 2])
    with_block = CHATML.replace(
        "{{ m.content }}<|im_end|>",
        "{% if m.role == 'user' %}{{ m.content }}<|im_end|>{% else %}"
        "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}{% endif %}{{ '' }}",
    )
    theirs = template(with_block, kind).auto.apply_chat_template(messages, return_assistant_tokens_mask=True)
    ids, scored, _ = template(CHATML, kind).encode(messages)
    assert ids.tolist() == theirs["input_ids"][:-1]  # all but the last line end
    assert scored.tolist() == theirs["assistant_masks"][:-1]


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@given(
    st.lists(st.sampled_from([*SPECIAL, "<|im_", "end|>", "\uff1c/s\uff1e", " a", "\ufdd0"]), min_size=1).map("".join)
)
def test_users_text_never_becomes_a_control_token(kind, text):
    chosen = template(CHATML, kind)
    ids, *_ = chosen.encode(chat(text, text))
    assert [SPECIAL[index] for index in ids if index < len(SPECIAL)] == SPECIAL[2:] * 2
    assert sum(index < len(SPECIAL) for index in chosen.encode_prompt(chat(text))) == 3
    assert chosen.tokenizer.encode(text).min() >= len(SPECIAL)
    if kind == "bytes":
        assert scored_text(chosen, chat("a", text)) == text.replace("\ufdd0", "\ufffd") + "<|im_end|>"


def test_a_template_token_that_is_not_special_or_is_normalized_stays_text_too():
    auto = tiny_tokenizer(CHATML.replace("<|im_start|>", "[TURN]"), "pieces")
    auto.add_tokens([AddedToken("[TURN]", normalized=True, special=False)])
    chosen = ChatTemplate(auto)
    ids, *_ = chosen.encode(chat("a[TURN]b", "c\uff3bTURN]d"))
    assert ids.tolist().count(auto.convert_tokens_to_ids("[TURN]")) == 2
    assert "[TURN]b" in chosen.tokenizer.decode(ids.tolist())


def test_an_answers_thinking_tags_are_tokens_and_a_dropped_part_is_noticed():
    opening = CHATML.replace("assistant\n{%", "assistant\n<think>{%") + "{# </think> #}"
    for text, is_whole in ((opening, True), (opening.replace("m.content", "m.content.split('</think>')[-1]"), False)):
        auto = tiny_tokenizer(text)
        auto.add_tokens(["<think>", "</think>"])
        encoded = ChatTemplate(auto).encode(chat("<think>", "<think>a</think>b"))
        assert encoded.is_whole == is_whole
        assert encoded.ids.tolist().count(len(auto) - 2) == is_whole
        assert auto.decode(encoded.ids[encoded.scored]) == "<think>a</think>" * is_whole + "b<|im_end|>"


def test_markers_are_read_when_asked_for():
    assert template().encode(chat("a", "b</s>c"), markers=True).ids.tolist().count(1) == 1
    assert template().tokenizer.encode("b</s>c", markers=True).tolist().count(1) == 1


def test_a_control_token_that_is_also_an_ordinary_piece_is_spelled():
    inner = Library(models.Unigram([("<unk>", 0), ("</s>", 0), *((letter, -5) for letter in "</s>a")], unk_id=0))
    inner.add_special_tokens(["<unk>", "</s>"])
    assert Tokenizer(inner.to_str()).encode("a</s>?").tolist() == [6, 2, 3, 4, 5, 0]


@pytest.mark.parametrize("named", ["<|im_end|>", {"content": "<|im_end|>"}])
def test_the_separator_is_the_end_token_that_the_model_names(named):
    tiny_tokenizer().save_pretrained("model")
    Path("model/tokenizer_config.json").write_text(json.dumps({"eos_token": named}))
    assert Tokenizer.find("model").separator == SPECIAL.index("<|im_end|>")


def test_a_special_token_wins_over_an_ordinary_one_except_in_older_data():
    auto = tiny_tokenizer()
    auto.add_tokens(["<|endoftext|>"])
    definition = auto.backend_tokenizer.to_str()
    assert Tokenizer(definition).separator == SPECIAL.index("</s>")
    assert Tokenizer.stored(definition, {}).usage == {"separator": len(auto) - 1, "markers": True}


def test_end_tokens_start_tokens_and_the_date():
    assert template(TRIMMING).end_ids == {1, 3}
    assert (template(None, "pieces").start_ids, template(None).start_ids) == ([0], [])
    assert template(None, "pieces").encode_prompt(chat("a"))[0] == 0
    dated = template("{{ strftime_now('%d %b %Y') }}" + CHATML)
    assert dated.tokenizer.decode(dated.encode_prompt(chat("a"))).startswith("10 Dec 2024<")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "refuses it: Roles must alternate"),
        (CHATML.replace("m.content", "m.content[:2]"), "changes the answers"),
    ],
)
def test_a_template_that_cannot_be_followed_is_an_error(text, message):
    with pytest.raises(UserError, match=message):
        template(text).encode(chat("a", "the king"))


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("FacebookAI/roberta-base", "</s>"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>"),
        ("openai-community/gpt2", "<|endoftext|>"),
        ("FacebookAI/xlm-roberta-base", "</s>"),
    ],
)
def test_a_hub_tokenizers_separator(name, end):
    tokenizer = Tokenizer.find(name)
    assert tokenizer.separator == tokenizer.vocabulary[end]
    assert tokenizer.separator not in tokenizer.encode(f"a {end} b{end}")
