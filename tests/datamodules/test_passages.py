"""Passages and their triples: where names are mentioned, how heads are held out, and how names are swapped."""

import json
import unicodedata
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from litrig.core import UserError
from litrig.datamodules import ChainGraphs
from litrig.datamodules.graphs.augmentation import NameSwapper, mentions_by_role
from litrig.datamodules.prepare import prepare_graphs
from litrig.datamodules.prepare.graphs.head_split import split_by_head
from litrig.datamodules.prepare.graphs.mentions import MentionFinder
from tests.inputs import synthetic_sentences


def passages_of(folder, split):
    data = ChainGraphs(folder)
    return [stored.passage for stored in data.passages.read(data.store.numbers(split))]


def write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def decomposed(text):
    return unicodedata.normalize("NFD", text)


@pytest.mark.parametrize(
    ("name", "text", "mentions"),
    [
        ("Ada_Fenwick", "ADA  FENWICK met Ada Fenwick.", ["ADA  FENWICK", "Ada Fenwick"]),
        ("Paris_(band)", "Paris plays for Parisians.", ["Paris"]),
        ("Café Müller", decomposed("At Café Müller."), [decomposed("Café Müller")]),
        (decomposed("Beyoncé"), "By Beyoncé.", ["Beyoncé"]),
        ('"1908-05-02"', "Born on May 2nd, 1908, not May 3rd, 1908.", ["May 2nd, 1908"]),
        ("01 January 1977", "It began in 1977.", ["1977"]),
        ("02 January 1977", "It began in 1977.", []),
        ("1873.0", "It is 1,873 m long, not 11,873 or 1873.5.", ["1,873"]),
        ("12", "It has 120 rooms, 3.12 floors and 12.5 doors.", []),
        ("United_States", "In the U.S. today.", ["U.S."]),
        ("Abilene,_Texas", "It serves Abilene.", ["Abilene"]),
        ("Italy", "An Italian dish.", ["Italian"]),
        ("World_War_I", "He fought in World War II.", ["World War"]),
        ("東京", "私は東京に住む", ["東京"]),
        ("Oslo", "Nothing of the kind.", []),
    ],
)
def test_a_name_is_found_as_texts_write_it(name, text, mentions):
    assert [text[start:end] for start, end in MentionFinder(text, loose=True).find(name)] == mentions


def test_a_table_ties_heads_with_underscores_qualifiers_and_other_accents():
    Path("a.txt").write_text(decomposed("Ada Fenwick sings with Paris at Café Müller in Oslo."))
    Path("kg.csv").write_text("Ada_Fenwick,band,Paris\nParis (band),town,Oslo\nCafé Müller,town,Oslo")
    assert prepare_graphs("a.txt", "out", "kg.csv", val_fraction=0)["triples"]["tied"] == 3
    ((_, triples),) = passages_of("out", "train")
    assert {triple.head for triple in triples} == {"Ada_Fenwick", "Paris (band)", "Café Müller"}
    with pytest.raises(UserError, match="No triple could be tied"):
        prepare_graphs("a.txt", "older", "kg.csv", val_fraction=0, graph_rules=1)


def test_a_triple_belongs_to_its_sentence_alone_and_a_long_tail_stays_in_its_passage(litrig):
    motto = "one two three four five six seven eight nine"
    records = [
        {"body": "Ann lives in Oslo.", "triples": [{"sub": "Ann", "rel": "livesIn", "obj": "Oslo"}]},
        {"body": f"Ann, of Oslo, says {motto}.", "triples": [["Ann", "motto", motto], ["Bob", "knows", "Eve"]]},
    ]
    write_lines("s.jsonl", records)
    args = ["prepare", "graphs", "s.jsonl", "--out=out", "--val_fraction=0"]
    assert "Give --text_field one of its own: 'body'" in litrig(*args, status=2)
    printed = litrig(*args, "--text_field=body")
    assert "1 triples tied, 1 did not fit (1 with a tail of over 7 tokens), 1 have a head that is in no text" in printed
    first, second = passages_of("out", "train")
    assert [triple.tail for triple in first.triples] == ["Oslo"]
    assert [(triple.tail, len(triple.tail_mentions)) for triple in second.triples] == [(motto, 1), ("Eve", 0)]


def test_held_out_sentences_ask_about_heads_that_training_lacks():
    records = synthetic_sentences("once.jsonl", 100)
    write_lines("s.jsonl", [record | {"text": word + record["text"]} for record in records for word in ("", "So ")])
    meta = prepare_graphs("s.jsonl", "out", val_fraction=0.2, test_fraction=0.1)
    train, val, test = (
        {triple.head for passage in passages_of("out", split) for triple in passage.triples}
        for split in ("train", "val", "test")
    )
    assert meta["split_by"] == "head" and 30 <= meta["graphs"]["val"] <= 50 and test
    assert train.isdisjoint(val | test) and val.isdisjoint(test)
    lexicon = ChainGraphs("out").lexicon
    assert all(map(lexicon.has_head, train)) and not any(map(lexicon.has_head, val | test))
    swapped_in = {name for names in json.loads(Path("out/mentions.json").read_text()).values() for name in names}
    assert swapped_in.isdisjoint(head.replace("_", " ") for head in val | test)


@given(st.lists(st.sets(st.integers(0, 30), max_size=3), min_size=1, max_size=40), st.randoms())
def test_each_held_out_text_has_a_new_head_whatever_the_order(heads, random):
    heads = heads + heads[:3]
    digests = [str(sorted(one)) for one in heads]
    splits = split_by_head(heads, digests, 0.2, 0.1)
    order = random.sample(range(len(heads)), len(heads))
    shuffled = split_by_head([heads[n] for n in order], [digests[n] for n in order], 0.2, 0.1)
    assert shuffled == (splits and [splits[n] for n in order])
    if splits:
        trained = {head for one, split in zip(heads, splits, strict=True) if split == "train" for head in one}
        assert trained and {"val", "test"} <= set(splits)
        assert all(one - trained for one, split in zip(heads, splits, strict=True) if one and split != "train")


def test_swapped_names_keep_the_wording_and_their_places():
    synthetic_sentences("s.jsonl", 60)
    prepare_graphs("s.jsonl", "out", val_fraction=0)
    passages = passages_of("out", "train")
    mentions, random = mentions_by_role(passages), np.random.default_rng(0)

    def parts(passage):
        spans = sorted({span for one in passage.triples for span in one.head_mentions + one.tail_mentions})
        cuts = [0, *(position for span in spans for position in span), None]
        return [passage.text[start:end] for start, end in pairwise(cuts)]

    assert [NameSwapper(mentions, 0).swap(passage, random) for passage in passages] == passages
    swapped = [NameSwapper(mentions, 1).swap(passage, random) for passage in passages]
    assert sum(before != after for before, after in zip(passages, swapped, strict=True)) > 40
    for before, after in zip(map(parts, passages), map(parts, swapped), strict=True):
        assert before[::2] == after[::2]
        assert [name.isdigit() for name in before[1::2]] == [name.isdigit() for name in after[1::2]]
        assert all(any(name in names for names in mentions.values()) for name in after[1::2])


def test_training_joins_sentences_and_links_names_only_within_each():
    synthetic_sentences("s.jsonl", 60)
    prepare_graphs("s.jsonl", "out")
    data = ChainGraphs("out", batch_size=40, extract=True, join_rate=0.8, swap_rate=0)
    batch = next(iter(data.train_dataloader()))
    tokens = batch["passage_tokens"]
    sentence = (tokens == data.tokenizer.encode(".")[0]).cumsum(1)
    assert sentence[:, -1].max() >= 4 and sentence[:, -1].min() == 1
    for row, head, tail, _ in batch["links"].tolist():
        assert len(sentence[row, batch["mentions"][row, [head, tail]]].unique()) == 1
    assert sentence[batch["links"][:, 0], batch["mentions"][batch["links"][:, 0], batch["links"][:, 1], 0]].max() >= 3
    held_out = [passage.text.replace(" ", "") for passage in passages_of("out", "val") if passage.triples]
    texts = [data.tokenizer.decode(row[row >= 0].tolist()).replace(" ", "") for row in tokens]
    assert held_out and not any(one in text for one in held_out for text in texts)


def test_names_in_text_without_spaces_begin_and_end_with_a_token():
    names = [first + second for first in "王李张刘" for second in "伟芳娜敏静"]
    write_lines(
        "s.jsonl", [{"text": f"{name}出生于北京的小镇。", "triples": [[name, "born", "北京"]]} for name in names]
    )
    prepare_graphs("s.jsonl", "out")
    data = ChainGraphs("out", extract=True)
    batch = next(iter(data.val_dataloader()))
    for tokens, (_, (first, last)) in zip(batch["passage_tokens"], batch["mentions"], strict=True):
        assert data.tokenizer.decode(tokens[first : last + 1].tolist()).replace(" ", "") == "北京"


def test_sentences_whose_tails_are_all_long_still_train(litrig):
    tail = "a b c d e f g h i"
    write_lines("s.jsonl", [{"text": f"A{n} says {tail}", "triples": [[f"A{n}", "says", tail]]} for n in range(20)])
    options = ["--data.path=s.jsonl", "--data.extract=true", "--trainer.max_steps=1"]
    assert "0 triples tied, 20 did not fit" in litrig("fit", "--config=graphmert-demo", *options)


def test_a_folder_without_whole_passages_cannot_train_extraction():
    synthetic_sentences("s.jsonl", 40)
    prepare_graphs("s.jsonl", "old", graph_rules=1)
    with pytest.raises(UserError, match="needs the text of each graph"):
        ChainGraphs("old", extract=True)
    prepare_graphs("s.jsonl", "out")
    Path("out/passages.jsonl").write_text("{}")
    with pytest.raises(UserError, match="truncated"):
        ChainGraphs("out", extract=True)
