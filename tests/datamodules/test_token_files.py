import json
import os
import pickle
import re
import shutil

import numpy as np
import pytest
import torch

from litrig.core import UserError
from litrig.core.tokenizer import Tokenizer
from litrig.datamodules import TokenFiles
from litrig.datamodules.loading.order import Draw
from litrig.datamodules.tokens.layouts import holds_tokens

TRAIN, VAL = np.arange(1200) % 251, np.arange(100)[::-1]


def llmc(path, ids, magic=20240520, version=1, dtype="<u2"):
    path.write_bytes(np.array([magic, version, len(ids)] + [0] * 253, "<i4").tobytes() + ids.astype(dtype).tobytes())


def numbered_npy(folder):
    for number, shard in enumerate(np.split(TRAIN, 12)):
        np.save(folder / f"train_tokens_{number}.npy", shard.astype(np.int64))
    np.save(folder / "test_tokens_0.npy", VAL.astype(np.int64))
    (folder / "vocab.json").write_text(Tokenizer.of_characters({chr(300 + n): n for n in range(251)}).definition)


def nanogpt(folder):
    TRAIN.astype("<u2").tofile(folder / "train.bin")
    VAL.astype("<u2").tofile(folder / "val.bin")
    stoi = {chr(300 + n): n for n in range(251)}
    (folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": 251, "stoi": stoi, "itos": dict(enumerate(stoi))}))


def build_nanogpt(folder):
    np.save(folder / "edufineweb_val_000000.npy", VAL.astype("<u2"))
    for number, shard in enumerate(np.split(TRAIN, 3), start=1):
        np.save(folder / f"edufineweb_train_{number:06d}.npy", shard.astype("<u2"))


def llmc_gpt2(folder):
    llmc(folder / "fineweb_train_000001.bin", TRAIN)
    llmc(folder / "fineweb_val_000000.bin", VAL)


def llmc_llama(folder):
    llmc(folder / "tiny_train.bin", TRAIN, 20240801, 7, "<u4")
    llmc(folder / "tiny_val.bin", VAL, 20240801, 7, "<u4")


def targets(windows):
    batch = windows.make_batch(Draw(np.arange(len(windows)), np.zeros(len(windows))))
    assert (batch["input_ids"][:, 1:] == batch["targets"][:, :-1])[batch["targets"][:, :-1] >= 0].all()
    return [token for token in batch["targets"].flatten().tolist() if token >= 0]


@pytest.mark.parametrize("write", [numbered_npy, nanogpt, build_nanogpt, llmc_gpt2, llmc_llama])
def test_every_layout_gives_the_same_tokens_in_place(tmp_path, write):
    write(tmp_path)
    before, has_tokenizer = sorted(tmp_path.iterdir()), write in (numbered_npy, nanogpt)
    data = TokenFiles(tmp_path, context=11, vocab_size=None if has_tokenizer else 251)
    assert targets(data.windows("train")) == TRAIN[1:].tolist()
    assert targets(data.windows("val")) == VAL[1:].tolist()
    assert data.model_settings == {"vocab_size": 251, "context": 11}
    assert not has_tokenizer or data.tokenizer.decode([0, 2]) == chr(300) + chr(302)
    assert sorted(tmp_path.iterdir()) == before
    with pytest.raises(UserError, match="has no test split"):
        data.test_dataloader()


def prepared(folder):
    nanogpt(folder)
    meta = {"kind": "litrig-tokens", "format": 1, "dtype": "<u2", "tokens": {"train": len(TRAIN), "val": len(VAL)}}
    (folder / "meta.json").write_text(json.dumps(meta))


@pytest.mark.parametrize("write", [prepared, numbered_npy, nanogpt, build_nanogpt, llmc_gpt2, llmc_llama])
def test_stray_files_change_no_token_and_the_visible_ones_are_named(tmp_path, write, capsys):
    write(tmp_path)
    for path in list(tmp_path.iterdir()):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7 Mac OS X")
    (tmp_path / "old_train.bin").mkdir()
    TokenFiles(tmp_path, vocab_size=251)
    assert capsys.readouterr().err == ""

    arrays = {"val_losses": np.ones(9), "train_val_log": {"loss": 1}, "test_guesses": [[1, 2]], "shard_7": TRAIN}
    for name, array in arrays.items():
        np.save(tmp_path / name, array)
    torch.save({"lr": 0.1}, tmp_path / "training_args.bin")
    (tmp_path / "model.bin").write_bytes(b"odd")
    data = TokenFiles(tmp_path, context=11, vocab_size=251)
    assert targets(data.windows("train")) == TRAIN[1:].tolist()
    assert targets(data.windows("val")) == VAL[1:].tolist()
    named = re.findall(r"(\S+)\.(?:npy|bin) \(", capsys.readouterr().err)
    assert sorted(named) == sorted([*arrays, "training_args", "model"])


def test_a_prepared_split_is_only_the_file_that_meta_json_lists(tmp_path, capsys):
    prepared(tmp_path)
    shutil.copy(tmp_path / "train.bin", tmp_path / "train copy.bin")
    np.save(tmp_path / "val_ids.npy", VAL)
    np.save(tmp_path / "test.npy", VAL[:50])
    data = TokenFiles(tmp_path, context=11)
    assert [data.windows(split).tokens for split in ("train", "val", "test")] == [1200, 100, 50]
    assert "train copy.bin (meta.json does not list it), val_ids.npy (meta" in capsys.readouterr().err


def test_integers_under_another_name_may_be_tokens_so_they_are_read_with_a_warning(tmp_path, capsys):
    nanogpt(tmp_path)
    np.save(tmp_path / "train_more.npy", VAL)
    assert TokenFiles(tmp_path, context=11).windows("train").tokens == 1300
    assert "named in different ways: train.bin, train_more.npy" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("edufineweb_train_000004.npy", lambda path: np.save(path, TRAIN / 1), "holds float64"),
        ("edufineweb_val_000000.npy", lambda path: np.save(path, VAL.reshape(2, -1)), r"holds int64 of shape \(2, 50"),
        ("books_train.npy", lambda path: path.write_bytes(b"\x93NUM"), "is truncated or no .npy file"),
        ("books_train.bin", lambda path: path.symlink_to("unmounted"), "is a link to a file that does not exist"),
    ],
)
def test_a_bad_file_that_may_be_a_shard_is_never_left_out(tmp_path, name, write, message):
    build_nanogpt(tmp_path)
    write(tmp_path / name)
    with pytest.raises(UserError, match=f"{name} {message}"):
        TokenFiles(tmp_path, vocab_size=251)


def test_stray_files_do_not_turn_a_folder_of_text_into_tokens(tmp_path):
    (tmp_path / "novel.txt").write_text("Call me Ishmael.")
    (tmp_path / "._train.bin").write_bytes(b"\0\5\26\7")
    np.save(tmp_path / "embeddings.npy", np.ones((3, 4)))
    torch.save({}, tmp_path / "pytorch_model.bin")
    assert not holds_tokens(tmp_path)
    np.save(tmp_path / "ids.npy", TRAIN)
    assert holds_tokens(tmp_path)
    with pytest.raises(UserError, match=r"Rename them.*move .*ids\.npy.* away"):
        TokenFiles(tmp_path)


def test_ids_above_65535_do_not_wrap(tmp_path):
    llmc(tmp_path / "train.bin", TRAIN + 100_000, 20240801, 7, "<u4")
    assert targets(TokenFiles(tmp_path, context=11, vocab_size=128_000).windows("train"))[:2] == [100_001, 100_002]


@pytest.mark.parametrize(
    ("write", "name", "cut"),
    [
        (llmc_gpt2, "fineweb_train_000001.bin", 2),
        (build_nanogpt, "edufineweb_train_000002.npy", 2),
        (nanogpt, "val.bin", 1),
    ],
)
def test_a_truncated_shard_is_named(tmp_path, write, name, cut):
    write(tmp_path)
    os.truncate(tmp_path / name, (tmp_path / name).stat().st_size - cut)
    with pytest.raises(UserError, match=f"{name} is truncated"):
        TokenFiles(tmp_path, vocab_size=251)


def test_our_own_folder_knows_its_length_and_format(tmp_path, tokens):
    folder = shutil.copytree(tokens, tmp_path / "copy")
    os.truncate(folder / "train.bin", 1000)
    with pytest.raises(UserError, match=r"train\.bin is truncated"):
        TokenFiles(folder)
    (folder / "meta.json").write_text(json.dumps({"kind": "litrig-tokens", "format": 99}))
    with pytest.raises(UserError, match=r"format 99.*Upgrade litrig"):
        TokenFiles(folder)


def test_what_is_missing_or_wrong_is_named(tmp_path):
    build_nanogpt(tmp_path)
    with pytest.raises(UserError, match=r"no tokenizer.*at least vocab_size"):
        TokenFiles(tmp_path)
    with pytest.raises(UserError, match=r"train_000001\.npy has the id 250, outside the vocabulary of 200"):
        TokenFiles(tmp_path, context=8, vocab_size=200).setup("fit")
    with pytest.raises(UserError, match=r"val split .* has 100 tokens, and a window needs 101"):
        TokenFiles(tmp_path, context=100, vocab_size=251).setup("fit")


def test_raw_wide_integers_are_not_misread(tmp_path):
    TRAIN.astype("<u4").tofile(tmp_path / "train.bin")
    with pytest.raises(UserError, match="wider integers"):
        TokenFiles(tmp_path, vocab_size=251)


def test_meta_pkl_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    nanogpt(tmp_path)
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(UserError, match="runs no code"):
        TokenFiles(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_pickling_for_a_worker_does_not_copy_the_tokens(tmp_path):
    np.save(tmp_path / "train.npy", np.tile(TRAIN, 100))
    windows = TokenFiles(tmp_path, context=11, vocab_size=251).windows("train")
    expected = targets(windows)
    assert len(pickle.dumps(windows)) < 2000
    assert targets(pickle.loads(pickle.dumps(windows))) == expected


def test_later_epochs_cut_the_windows_elsewhere(tmp_path):
    np.save(tmp_path / "train.npy", np.arange(1000))
    windows = TokenFiles(tmp_path, context=64, vocab_size=1000).windows("train")
    batches = [windows.make_batch(Draw(np.arange(len(windows)), np.zeros(1), epoch)) for epoch in range(6)]
    assert len({int(batch["input_ids"][0, 0]) for batch in batches}) > 3
    assert all((batch["targets"] == batch["input_ids"] + 1).all() for batch in batches)
