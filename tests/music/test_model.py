"""The Music Transformer, its data, and the files that it writes."""

import json
from collections import Counter
from pathlib import Path

import mido
import numpy as np
import pytest
import symusic
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from litrig import workflows
from litrig.core.tokenizer import Tokenizer
from litrig.datamodules import TokenFiles
from litrig.datamodules.prepare import prepare_midi
from litrig.datamodules.prepare.demo import synthetic_piece
from litrig.datamodules.prepare.midi import scores
from litrig.datamodules.tokens.music_vocabulary import MusicVocabulary
from litrig.lit_models import MusicTransformer
from litrig.lit_models.language.sampling import Decoder
from litrig.lit_models.nets.music import RelativeScores
from litrig.lit_models.nets.voice_leading import find_cues
from tests.projects import saved_bytes

POSITIONS = pytest.mark.parametrize("positions", ["relative", "rotary", "absolute"])
EVENTS = Tokenizer.of_names(scores.event_names())


def tiny(**settings):
    torch.manual_seed(0)
    shape = {"vocab_size": 20, "context": 16, "layers": 2, "width": 16, "heads": 2, "recent_tokens": 3, "period": 4}
    module = MusicTransformer(**shape | settings)
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return module


@given(keys=st.integers(1, 12), new=st.integers(1, 12), max_distance=st.integers(1, 14))
def test_the_skew_equals_the_definition(keys, new, max_distance):
    relative, new = RelativeScores(2, 4, max_distance), min(new, keys)
    table, query = torch.nn.init.normal_(relative.table.weight).view(-1, 2, 4), torch.randn(1, 2, new, 4)
    skewed = relative(query, keys)
    for row, i in enumerate(range(keys - new, keys)):
        direct = [(query[0, :, row] * table[min(i - j, max_distance)]).sum(-1) for j in range(i + 1)]
        torch.testing.assert_close(skewed[0, :, row, : i + 1], torch.stack(direct, 1))


@POSITIONS
def test_it_is_causal_and_its_cache_changes_nothing(positions):
    module, ids = tiny(positions=positions), torch.randint(20, (2, 16))
    torch.testing.assert_close(module(ids)[:, :9], module(ids[:, :9]))
    prompt = list(range(19))
    assert module.generate_ids(prompt, 50, seed=0) == module.generate_ids(prompt, 50, seed=0, use_cache=False)


def test_voice_leading_is_causal_and_its_cache_changes_nothing():
    module = tiny(context=256, period=16, voice_leading=True, convolution=3, value_embeddings_every=1)
    ids = torch.randint(3, (2, 48)).repeat(1, 5)
    for length in (1, 15, 16, 17, 100, 161):
        torch.testing.assert_close(module(ids)[:, :length], module(ids[:, :length]))
    with module.generating():
        decoder = Decoder(module.net, ids[0, :10].tolist(), 256, use_cache=True)
        decoder.select([0, 0])
        ids[1, :10] = ids[0, :10]
        for column in ids[:, 10:].T:
            decoder.append(column.tolist())
        decoder.select([1])
        decoder.append([2])
        torch.testing.assert_close(decoder.logits, module(torch.tensor([[*ids[1], 2]]))[:, -1])


def test_a_repeat_is_found_and_what_followed_it_is_looked_up():
    passage = torch.randint(2, 90, (1, 176), generator=torch.Generator().manual_seed(0))
    cues = find_cues(passage.repeat(1, 2), 176 + 143, 16)
    assert (cues.sequels[0, :-1] == passage[0, 144:, None]).all() and not cues.differences.any()
    assert find_cues(passage, 175, 16).differences.min() > 5


def test_generation_keeps_its_place_in_the_beat():
    module, windows = tiny(), []
    module.net.register_forward_pre_hook(lambda _, inputs: windows.append(inputs[0].size(1)))
    module.generate_ids(list(range(19)), 30, use_cache=False)
    assert [length % 4 for length in windows] == [(19 + n) % 4 for n in range(30)] and max(windows) == 16


def test_activation_checkpointing_keeps_less_for_the_same_gradients():
    ids, results = torch.randint(20, (2, 16)), []
    for recompute in (False, True):
        module = tiny(activation_checkpointing=recompute, dropout=0.1)
        kept, values = saved_bytes(lambda m=module: m.training_values({"input_ids": ids, "targets": ids}, False))
        results.append((kept, torch.autograd.grad(values["loss"], list(module.parameters()))))
    torch.testing.assert_close(results[0][1], results[1][1], rtol=0, atol=0)
    assert results[1][0] < results[0][0] / 3


def notes_of(score):
    tracks = score.resample(24).tracks
    return sorted((-1 if t.is_drum else t.program, n.time, n.pitch, n.duration) for t in tracks for n in t.notes)


NOTE = st.tuples(st.sampled_from([-1, 0, 40]), st.integers(0, 2000), st.integers(0, 127), st.integers(1, 48))


@given(st.lists(NOTE, min_size=1, max_size=20, unique_by=lambda note: (note[0], note[2])))
def test_notes_survive_the_tokens(notes):
    score = symusic.Score(480)
    for program, time, pitch, duration in notes:
        score.tracks.append(symusic.Track("", max(program, 0), program < 0))
        score.tracks[-1].notes.append(symusic.Note(20 * time, 20 * duration, pitch, 90))
    written = scores.decode_events(scores.encode_events(score)).dumps_midi()
    assert notes_of(symusic.Score.from_midi(written)) == sorted(notes)


def test_pedal_and_tempo_survive_the_tokens():
    score = symusic.Score.from_midi(synthetic_piece(0).dumps_midi())
    back = symusic.Score.from_midi(scores.decode_events(scores.encode_events(score)).dumps_midi()).resample(480)
    assert [(p.time, p.duration) for p in back.tracks[0].pedals] == [(1920 * bar, 1440) for bar in range(16)]
    assert [(t.time, t.qpm) for t in back.tempos] == [(t.time, pytest.approx(t.qpm, rel=0.012)) for t in score.tempos]


def test_a_long_pedal_on_another_track_swallows_no_press_nor_does_a_quick_change():
    score = symusic.Score(480)
    for presses in ([(0, 9000)], [(0, 959), (960, 958), (1920, 480)]):
        score.tracks.append(symusic.Track())
        score.tracks[-1].notes.append(symusic.Note(0, 480, 60 + len(presses), 80))
        score.tracks[-1].pedals = [symusic.Pedal(*press) for press in presses]
    pedals = scores.decode_events(scores.encode_events(score)).resample(480).tracks[0].pedals
    assert [(pedal.time, pedal.duration) for pedal in pedals] == [(0, 940), (960, 940), (1920, 480)]


def played_notes(path):
    """Read by another library, which also checks that each key is let go before it is pressed again."""
    total = 0
    for track in mido.MidiFile(path).tracks:
        down = Counter()
        for message in (message for message in track if message.type in ("note_on", "note_off")):
            is_on = message.type == "note_on" and message.velocity > 0
            down[message.channel, message.note] += 1 if is_on else -1
            total += is_on
            assert down[message.channel, message.note] in (0, 1)
        assert not any(down.values())
    return total


@settings(max_examples=30)
@given(seed=st.integers(0, 1000), pitches=st.sampled_from([2, 128]))
def test_any_tokens_give_a_file_with_no_hanging_note(tmp_path_factory, seed, pitches):
    vocabulary, random, ids = MusicVocabulary(EVENTS), np.random.default_rng(seed), [1]
    may_follow = vocabulary.may_follow()
    may_follow[:, np.flatnonzero(vocabulary.kinds == "Pitch")[pitches:]] = False
    for _ in range(300):
        kind = random.choice(np.unique(vocabulary.kinds[may_follow[ids[-1]]]))
        ids.append(random.choice(np.flatnonzero(may_follow[ids[-1]] & (vocabulary.kinds == kind))))
    path = tmp_path_factory.mktemp("midi") / "any.mid"
    path.write_bytes(scores.decode_events([vocabulary.names[token] for token in ids]).dumps_midi())
    assert played_notes(path) > 0


def test_transposing_spares_drums_and_stretching_moves_onsets():
    score, vocabulary = synthetic_piece(1), MusicVocabulary(EVENTS)
    score.tracks.append(symusic.Track("", 0, True))
    score.tracks[-1].notes.append(symusic.Note(0, 480, 36, 90))
    ids = np.array([EVENTS.vocabulary[name] for name in scores.encode_events(score)])

    def notes(ids):
        return np.array(notes_of(scores.decode_events([vocabulary.names[token] for token in ids])))

    assert (notes(vocabulary.transposed(ids, -3)) - notes(ids))[:, 2].tolist() == [0] + [-3] * (score.note_num() - 1)
    assert notes(vocabulary.transposed(ids, 100))[:, 2].max() == 127
    assert np.abs(notes(vocabulary.stretched(ids, 1.05)) - notes(ids) * [1, 1.05, 1, 1.05]).max() <= 0.501


def write_pieces(folder, count=10):
    Path(folder).mkdir()
    for seed in range(count):
        name = f"pièce [{seed}] 曲{('.mid', '.MID', '.midi')[seed % 3]}"
        Path(folder, name).write_bytes(synthetic_piece(seed, bars=2 + seed).dumps_midi())


def test_prepare_skips_and_lists_what_is_broken(litrig):
    write_pieces("midi")
    whole = synthetic_piece(0).dumps_midi()
    broken = {"empty": b"", "cut": whole[:200], "text": b"hello", "silent": symusic.Score(480).dumps_midi()}
    for name, content in broken.items():
        Path(f"midi/{name}.mid").write_bytes(content)
    printed = litrig("prepare", "midi", "midi", "--out=out", "--test_fraction=0.2")
    assert all(f"{name}.mid: it " in printed for name in broken) and "pieces: 7 train, 1 val, 2 test" in printed
    assert "No file can be used" in litrig("prepare", "midi", "midi/cut.mid", "--out=none", status=2)
    Path("one.mid").write_bytes(whole)
    assert "too few different pieces" in litrig("prepare", "midi", "one.mid", "--out=none", status=2)
    assert not Path("none").exists()


def test_only_training_is_augmented_and_each_token_is_scored_once():
    write_pieces("midi")
    prepare_midi("midi", "out", val_fraction=0.3)
    plain, augmented = (TokenFiles("out", 64, 1000, transpose=n, time_stretch=n / 20) for n in (0, 3))
    validation = next(iter(augmented.val_dataloader()))
    tokens = np.fromfile("out/val.bin", "<u2")
    assert validation["targets"][validation["targets"] != -100].tolist() == tokens[tokens != 1].tolist()
    first, second = (next(iter(data.train_dataloader())) for data in (plain, augmented))
    assert not torch.equal(first["targets"], second["targets"])
    assert not np.isin(second["targets"], [0, 1]).any() and not (second["input_ids"][:, 1:] == 1).any()


def write_chorales():
    random = np.random.default_rng(0)
    pieces = [
        np.repeat(random.integers(-2, 3, (n, 4)) + np.array([72, 65, 57, 48]), 4, 0).tolist() for n in range(3, 12)
    ]
    pieces[0][0][0] = -1
    Path("jsb.json").write_text(json.dumps({"test": pieces[:1], "train": pieces[3:], "valid": pieces[1:3]}))
    return pieces


def test_chorales_keep_their_splits_voices_and_beats(litrig):
    pieces = write_chorales()
    assert prepare_midi("jsb.json", "out")["pieces"] == {"train": 6, "val": 2, "test": 1}
    data = TokenFiles("out", 64, 100)
    targets = next(iter(data.val_dataloader()))["targets"]
    assert (targets[targets != -100] + 19).tolist() == np.concatenate(pieces[1:3]).ravel().tolist()
    targets = next(iter(data.train_dataloader()))["targets"] + 19
    assert ((targets[:, ::4] >= 70) | (targets[:, ::4] < 0)).all() and data.model_settings["period"] == 16
    names = scores.chorale_names(np.array(pieces[0]))
    assert scores.encode_chorale(symusic.Score.from_midi(scores.decode_chorale(names).dumps_midi())) == names
    Path("chords.json").write_text(json.dumps({"train": [[[60, 55, 48], [60, 55, 52, 48]]]}))
    assert "piece 1 of train" in litrig("prepare", "midi", "chords.json", "--out=none", status=2)


@pytest.mark.parametrize("source", ["midi", "jsb.json"])
def test_generate(litrig, source):
    write_pieces("midi")
    write_chorales()
    litrig("fit", "--config=music-demo", f"--data.path={source}", "--data.context=64", "--trainer.max_steps=20")
    generate = ["generate", "runs/music-demo", "--seed=1", "--max_new_tokens=200"]
    litrig(*generate, "--out=first.mid", "--plot")
    litrig(*generate, "--out=second.mid", "--primer=first.mid")
    assert 0 < played_notes("first.mid") < played_notes("second.mid")
    assert Path("first.png").read_bytes().startswith(b"\x89PNG")
    workflows.generate(workflows.export("runs/music-demo", "export"), out="again.mid", seed=1, max_new_tokens=200)
    assert Path("again.mid").read_bytes() == Path("first.mid").read_bytes()
    assert "already exists" in litrig(*generate, "--out=first.mid", status=2)
    assert "Give --out FILE.mid" in litrig(*generate, status=2)
    assert "Cannot use the primer jsb.json" in litrig(*generate, "--out=x.mid", "--primer=jsb.json", status=2)
