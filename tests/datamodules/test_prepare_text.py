import gzip
import io
import json
import tracemalloc
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from litrig.core import UserError
from litrig.core.tokenizer import Tokenizer
from litrig.datamodules.prepare import prepare_text
from litrig.datamodules.prepare.text import corpus as text_module
from litrig.datamodules.prepare.text import documents
from tests.inputs import synthetic_text

DOCUMENTS = [f"Café {number}\n{synthetic_text(80, number)}" for number in range(12)]
JOINED = "<|endoftext|>".join(DOCUMENTS)
BPE = Tokenizer.train_bpe([synthetic_text(3000), "a  b\n\n c   \n"] * 9, 300)


def decoded(folder, *splits):
    tokenizer, dtype = Tokenizer.find(str(folder)), json.loads(Path(folder, "meta.json").read_text())["dtype"]
    files = [Path(folder, f"{split}.bin") for split in splits or ("train", "val")]
    return tokenizer.decode(np.concatenate([np.fromfile(file, dtype) for file in files]).tolist())


def json_lines(field="text"):
    return "".join(json.dumps({"url": "x", field: document}) + "\n" for document in DOCUMENTS)


def as_folder():
    Path("in/.hidden").mkdir(parents=True)
    Path("in/.hidden/notes.txt").write_text("not this")
    Path("in/picture.png").write_bytes(b"\x89PNG")
    for number, document in enumerate(DOCUMENTS):
        Path(f"in/part [{number}].{'MD' if number % 2 else 'txt'}").write_text(document)
    return "in"


def as_glob_on_a_mac():
    for number, document in enumerate(DOCUMENTS):
        Path(f"{number}.txt").write_text(document)
        Path(f"._{number}.txt").write_bytes(b"\0\5\26\7")
    return "*.txt"


def as_untidy_jsonl():
    Path("a.JSONL").write_bytes(b"\xef\xbb\xbf" + json_lines("Text").replace("}\n", "}\r\n\r\n").encode())
    return "a.JSONL"


def as_parquet():
    pq.write_table(pa.table({"id": range(13), "text": [None, *DOCUMENTS]}), "a.parquet", row_group_size=5)
    return "a.parquet"


def as_remote_glob():
    lines = json_lines().splitlines(keepends=True)
    for number in range(12):
        fsspec.filesystem("memory").pipe(f"/c4/c4-train.{number}.json.gz", gzip.compress(lines[number].encode()))
    return "memory://c4/c4-train.*.json.gz"


@pytest.mark.parametrize("tokenizer", ["char", "bpe"])
@pytest.mark.parametrize("write", [as_folder, as_glob_on_a_mac, as_untidy_jsonl, as_parquet, as_remote_glob])
def test_every_format_gives_the_same_text(write, tokenizer):
    assert prepare_text(write(), "out", tokenizer)["documents"] == 12
    assert decoded("out") == JOINED


def test_the_last_shares_are_held_out():
    text = synthetic_text(1000)
    Path("a.txt").write_text(text)
    assert prepare_text("a.txt", "default", "char")["tokens"] == {"train": 900, "val": 100}
    prepare_text("a.txt", "three", "bpe", val_fraction=0.2, test_fraction=0.1)
    assert [decoded("three", split) for split in ("train", "val", "test")] == [text[:700], text[700:900], text[900:]]


def test_bpe_sees_only_the_first_training_documents(monkeypatch):
    monkeypatch.setattr(text_module, "BPE_DOCUMENTS", 2)
    Path("a.jsonl").write_text("".join(json.dumps({"text": word * 50}) + "\n" for word in (" aa", " bb", " cc", " dd")))
    Path("a.txt").write_text(" aa" * 90 + " dd" * 10)
    for name, expected in (("a.jsonl", {"Ġaa", "Ġbb"}), ("a.txt", {"Ġaa"})):
        prepare_text(name, f"{name}-out", vocab_size=400)
        assert {token for token in Tokenizer.find(f"{name}-out").vocabulary if len(token) == 3} == expected


def test_max_documents_stops_before_the_next_file():
    Path("a.jsonl").write_text(json_lines())
    Path("b.jsonl").write_text("broken")
    prepare_text(["a.jsonl", "b.jsonl"], "out", "char", max_documents=3)
    assert decoded("out") == "<|endoftext|>".join(DOCUMENTS[:3])


def test_a_tokenizer_file_with_more_than_65536_ids():
    Path("wide.json").write_text(Tokenizer.of_characters({"a": 0, "b": 70_000}).definition)
    Path("a.txt").write_text("ab" * 50)
    assert prepare_text("a.txt", "out", "wide.json")["dtype"] == "<u4"
    assert decoded("out") == "ab" * 50


@pytest.mark.hub
def test_a_hub_tokenizer_gives_transformers_ids():
    from transformers import AutoTokenizer

    text = synthetic_text(200_000) + "naïve 😀"
    Path("a.txt").write_text(text)
    prepare_text("a.txt", "out", "openai-community/gpt2", val_fraction=0)
    ids = np.fromfile("out/train.bin", "<u2")
    assert ids.tolist() == AutoTokenizer.from_pretrained("openai-community/gpt2")(text).input_ids
    assert Tokenizer.find("out").token_bytes[ids].sum() == len(text.encode())


@given(st.lists(st.tuples(st.sampled_from(["king", "é", "the", "it's", "1."]), st.sampled_from(" \n")), max_size=80))
def test_cutting_a_long_text_into_pieces_changes_no_token(words):
    text = "".join(word + blank for word, blank in words)
    with mock.patch.object(documents, "PIECE_CHARACTERS", 16):
        pieces = list(documents._pieces(io.StringIO(text)))
    assert [token for piece in pieces for token in BPE.encode(piece)] == BPE.encode(text).tolist()


@given(st.text(min_size=1))
def test_any_text_survives_and_its_bytes_are_counted(text):
    for tokenizer in (BPE, Tokenizer.of_characters({char: n for n, char in enumerate(set(text))})):
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids.tolist()) == text
        assert tokenizer.token_bytes[ids].sum() == len(text.encode())


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_named_and_then_read(encoding):
    Path("a.txt").write_bytes(("cafe\r\n" if encoding == "utf-16-le" else "café\r\n").encode(encoding) * 1)
    with pytest.raises(UserError, match=r"a\.txt is not utf-8 text.* encoding"):
        prepare_text("a.txt", "out", "char")
    prepare_text("a.txt", "out", "char", encoding=encoding)
    assert decoded("out") in ("café\n", "cafe\n")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", None, "a.txt does not exist"),
        ("*.txt", None, "Nothing matches"),
        ("a.txt", b"", "a.txt is empty"),
        ("a.txt", b"x", "too few"),
        ("a.jsonl", b'{"text": "fine"}\n{"text": ', "Line 2 of .*a.jsonl is not JSON"),
        ("a.jsonl", b'{"body": "x"}\n', "no field 'text', only 'body'.*with text_field"),
        ("a.jsonl", b'{"text": 3}\n', "is not text"),
        ("a.jsonl.gz", gzip.compress(json_lines().encode())[:-20], "Cannot read .*a.jsonl.gz"),
        ("a.parquet", b"PAR1 and no more", "Cannot read .*a.parquet"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(tmp_path, name, content, message):
    if content is not None:
        Path(name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        prepare_text(name, "out", "char")
    assert [path.name for path in tmp_path.iterdir()] == ([] if content is None else [name])


def test_an_existing_folder_is_not_overwritten():
    Path("a.txt").write_text(JOINED)
    prepare_text("a.txt", "out", "char")
    with pytest.raises(UserError, match="out already exists"):
        prepare_text("a.txt", "out", "bpe")
    assert decoded("out") == JOINED


def test_memory_does_not_grow_with_the_corpus():
    peaks = []
    for megabytes in (2, 20):
        Path("a.txt").write_text(synthetic_text(100_000) * 10 * megabytes)
        tracemalloc.start()
        prepare_text("a.txt", f"out-{megabytes}", "char")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]
