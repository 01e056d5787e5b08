"""Generating music: primers, lengths, takes, channels, sound, voices and copies. Random weights try every token."""

import base64
import io
import re
import shutil
import wave
from functools import cache
from itertools import pairwise
from pathlib import Path

import mido
import numpy as np
import pytest
import symusic
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.music_harmony import faults
from litrig import workflows
from litrig.core.errors import UserError
from litrig.core.tokenizer import Tokenizer
from litrig.datamodules.prepare.demo import synthetic_piece
from litrig.datamodules.prepare.midi import events, scores
from litrig.datamodules.prepare.midi.reading import read_music
from litrig.datamodules.prepare.midi.writing import new_midi
from litrig.datamodules.tokens.shards import Shard
from litrig.lit_models import MusicTransformer
from litrig.workflows.music import copying, harmony
from litrig.workflows.music.composition import compose
from litrig.workflows.music.primers import Primer
from litrig.workflows.music.sound import Synthesizer
from litrig.workflows.music.takes import Grammar
from litrig.workflows.reporting import music_sample
from tests.music.midi_files import control, heard, messages, meta, note, program, save, waltz
from tests.music.test_model import write_chorales, write_pieces

KINDS = pytest.mark.parametrize("kind", ["tsd", "remi", "chorale"])


@cache
def random_model(kind, model_class=MusicTransformer):
    torch.manual_seed(0)
    tokenizer = Tokenizer.of_names(scores.CHORALE_NAMES if kind == "chorale" else scores.event_names(kind))
    shape = {"layers": 1, "heads": 1, "width": 8, "context": 64, "period": 16 if kind == "chorale" else 1}
    model = model_class(vocab_size=tokenizer.vocab_size, **shape)
    torch.nn.init.normal_(model.net.head.weight, std=0.3)
    # Left to chance, time would pass in leaps of many beats, with hardly a note between them.
    grammar = Grammar(tokenizer)
    bias = torch.tensor(2 * grammar.is_shift - grammar.shifts / 24 + 2 * grammar.is_bar)
    bias -= torch.tensor(2 * np.isin(grammar.kinds, ("Pedal", "PedalOff", "Tempo")))
    model.net.head.register_forward_hook(lambda _, __, logits: logits + bias.float())
    model.tokenizer = tokenizer
    return model


def written(kind, primer=None, seed=0, **options):
    model = random_model(kind)
    primer = primer and Primer(read_music(primer), model)
    [piece] = compose(model, seed, primer=primer, **options)
    Path("out.mid").write_bytes(piece.midi.to_bytes())
    return "out.mid"


@KINDS
@pytest.mark.parametrize("ticks_per_beat", [480, 100])
def test_the_primer_comes_back_as_it_was_and_its_bars_go_on(kind, ticks_per_beat):
    primer = waltz(ticks_per_beat=ticks_per_beat)
    out = written(kind, primer, bars=5)
    [before], [after, *added] = messages(primer), messages(out)
    assert after[: len(before)] == before
    new = [*after[len(before) :], *(message for track in added for message in track)]
    assert not {"set_tempo", "time_signature", "key_signature"} & {message.type for message in new}
    notes = heard(out)[12:]
    assert notes and 12 * ticks_per_beat <= notes[0].start and max(one.end for one in notes) <= 27 * ticks_per_beat
    assert mido.MidiFile(out).length == pytest.approx(27 * 0.612345)


def test_a_remi_model_goes_on_in_the_primers_metre():
    model = random_model("remi")
    [piece] = compose(model, 0, primer=Primer(read_music(waltz()), model), bars=6)
    names = [scores.event_names("remi")[token] for token in piece.ids]
    assert {name for name in names if name.startswith("TimeSig")} == {"TimeSig_3/4"} and names.count("Bar_None") == 7


@KINDS
@pytest.mark.parametrize("length", [120, 240, 400, 560])
def test_detached_or_legato_notes_cost_no_beat_and_no_bar(kind, length):
    primer = save("primer.mid", [message for beat in range(8) for message in note(480 * beat, length, 64 + beat)])
    out = written(kind, primer, bars=1)
    assert mido.MidiFile(out).length == pytest.approx(12 * 0.5)
    if kind == "chorale":
        assert heard(out)[8].start == max(3840, 3360 + length)
        assert "Rest_None" not in Primer(read_music(primer), random_model(kind)).names[-64:]


def test_a_remi_model_sees_the_barlines_after_a_pickup():
    metres = [meta("time_signature", numerator=1, denominator=16), meta("time_signature", 120, numerator=3)]
    primer = save("primer.mid", metres + note(0, 120, 60) + note(120, 1440, 65))
    names = [name for name in Primer(read_music(primer), random_model("remi")).names if name[:3] in "BarTimPosPit"]
    bar = ["Bar_None", "TimeSig_3/4", "Position_0"]
    assert names == [*bar, "Position_66", "Pitch_60", *bar, "Pitch_65"]
    out = written("remi", primer, bars=2)
    assert heard(out)[2].start >= 1560 and mido.MidiFile(out).length == pytest.approx((120 + 3 * 1440) / 960)


def test_what_the_primer_leaves_held_bent_or_faded_is_undone():
    left = [
        control(0, 7, 127, 3),
        control(0, 7, 100, 3),
        control(5000, 7, 0, 3),
        control(5000, 64, 127, 3),
        meta("set_tempo", 9000, tempo=1),
    ]
    left += [mido.Message("pitchwheel", time=5000, channel=3, pitch=4000), control(9000, 7, 0, 3)]
    primer = Primer(read_music(waltz(more=left)), random_model("tsd"))
    new = symusic.Score(48)
    new.tracks.append(symusic.Track(notes=[symusic.Note(12 * 48, 48, 62, 90)]))
    Path("out.mid").write_bytes(primer.followed_by(new, None).to_bytes())
    [track] = messages("out.mid")
    undone = [control(5759, 7, 100, 3), control(5759, 64, 0, 3), mido.Message("pitchwheel", time=5759, channel=3)]
    assert track[-5:] == [*undone, *note(5760, 480, 62, 3, 90)]


@KINDS
@pytest.mark.parametrize("has_primer", [False, True])
def test_seconds(kind, has_primer):
    out = written(kind, waltz() if has_primer else None, seconds=7.5)
    # A tick of the tokens is 1/48 of a beat, and the slowest beat takes three seconds.
    assert mido.MidiFile(out).length == pytest.approx(7.5 + has_primer * 12 * 0.612345, abs=3 / 48)
    assert heard(out)


@KINDS
def test_bars(kind):
    out = written(kind, bars=3)
    metres = {one.time: one for one in messages(out)[0] if one.type == "time_signature"}
    tick, metre = 0, meta("time_signature")
    for _ in range(3):
        metre = metres.get(tick, metre)
        first_bar = tick or 1920 * metre.numerator // metre.denominator
        assert heard(out)[0].start < first_bar
        tick += 1920 * metre.numerator // metre.denominator
    assert {sum(message.time for message in track) for track in mido.MidiFile(out).tracks} == {tick}


def test_time_moves_on_though_the_model_would_stay():
    model = random_model.__wrapped__("tsd")
    is_shift = torch.from_numpy(Grammar(model.tokenizer).is_shift)
    model.net.head.register_forward_hook(lambda _, __, logits: logits - 1000 * is_shift)
    [piece] = compose(model, 0, seconds=0.01)
    assert 256 < len(piece.ids) < 300


@KINDS
def test_each_take_of_a_batch_is_the_one_that_its_seed_gives_alone(kind):
    model = random_model(kind)
    pieces = compose(model, 5, samples=3, bars=2)
    assert len({tuple(piece.ids) for piece in pieces}) == 3
    assert pieces == compose(model, 5, samples=3, bars=2, use_cache=False)
    assert pieces[2:] == compose(model, 5 + 2 * 0x9E3779B9, bars=2)


def test_a_subclasses_own_way_of_drawing_is_used():
    class Repeats(MusicTransformer):
        def generate_ids(self, prompt, max_new_tokens, **_):
            return [self.tokenizer.vocabulary[f"Pitch_{pitch}"] for pitch in (72, 67, 64, 48)] * 100

    [piece] = compose(random_model("chorale", Repeats), 0, bars=1)
    Path("out.mid").write_bytes(piece.midi.to_bytes())
    assert [one[:3] for one in heard("out.mid")] == [(0, 1920, pitch) for pitch in (48, 64, 67, 72)]


@settings(max_examples=20)
@given(count=st.integers(14, 50), seed=st.integers(0, 99))
def test_many_instruments_stay_apart_with_ports_or_without(count, seed):
    score, random = symusic.Score(480), np.random.default_rng(seed)
    for number in range(count):
        notes = [symusic.Note(240 * int(at), 240, 30 + number, 80) for at in random.choice(12, 3, replace=False)]
        score.tracks.append(symusic.Track("", 2 * number, number == 3, notes))
    Path("many.mid").write_bytes(new_midi(score).to_bytes())
    for knows_ports in (False, True):
        notes = heard("many.mid", knows_ports)
        assert len(notes) == 3 * count
        assert all(one.channel[1] == 9 if one.pitch == 33 else one.program == 2 * (one.pitch - 30) for one in notes)
    assert len({one.channel for one in notes}) == count
    assert len({part.instrument for part in read_music("many.mid").parts}) == count


def sound_of(content):
    with wave.open(io.BytesIO(content)) as file:
        frames = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, file.getnchannels())
        return frames.mean(1), file.getframerate()


@pytest.mark.parametrize("small", [False, True])
def test_the_sound_has_the_notes_pitch_and_time(small):
    flute = events.read_midi(save("a.mid", [program(0, 73), *note(960, 960, 69)]))
    sound, rate = sound_of(Synthesizer().wav(flute, small))
    assert len(sound) / rate == pytest.approx(2 + 1.5, abs=0.01) and not sound[: int(0.99 * rate)].any()
    assert np.abs(np.fft.rfft(sound[rate : 2 * rate])).argmax() == pytest.approx(440, abs=4)
    assert np.abs(sound).max() > 2**14


def test_what_is_no_soundfont_is_refused():
    Path("a.sf2").write_text("RIFF")
    for name, cause in (("a.sf2", "no whole .sf2"), ("b.sf2", "is no file")):
        with pytest.raises(UserError, match=cause):
            Synthesizer(name)


@pytest.mark.parametrize("lowered", [0, 24])
def test_harmonizing_keeps_the_melody_and_writes_under_it(lowered):
    tune = [*note(490, 400, 72 - lowered), *note(960, 490, 69 - lowered), *note(1440, 240, 71 - lowered)]
    music = read_music(
        save(
            "tune.mid",
            [program(0, 19), control(0, 7, 40), *tune, *note(1380, 60, 74 - lowered), *note(2400, 480, 67 - lowered)],
        )
    )
    melody = harmony.melody_of(music)
    assert np.where(melody < 0, 0, melody + lowered).tolist() == [
        *np.repeat([0, 72, 69, 71, 0, 67], [4, 4, 4, 2, 6, 4])
    ]
    pitches = harmony.harmonize(random_model("chorale"), melody, seed=0)
    assert (pitches[:, 0] == melody).all() and (pitches <= melody[:, None]).all()
    assert ((pitches < 0) == (melody[:, None] < 0)).all()
    Path("out.mid").write_bytes(harmony.with_voices(music, pitches).to_bytes())
    assert messages("out.mid")[0] == messages("tune.mid")[0]
    assert {(one.channel[1], one.program) for one in heard("out.mid")} == {(channel, 19) for channel in range(4)}
    assert all(control(0, 7, 40, channel) in track for channel, track in enumerate(messages("out.mid")))


def test_harmonizing_foresees_the_melody():
    class Foretells(torch.nn.Module):
        """The bass is 48 or 50 by chance, and the soprano then follows it, two octaves higher."""

        def __init__(self):
            super().__init__()
            self.unused = torch.nn.Parameter(torch.zeros(1))

        def forward(self, ids):
            logits = torch.zeros(*ids.shape, len(scores.CHORALE_NAMES))
            if ids.size(1) % 4 == 0:
                logits[..., [48 - 19, 50 - 19]] = 30
            elif ids.size(1) % 4 == 1:
                logits.scatter_(-1, (ids[..., None] + 24).clamp_max(89), 30)
            return logits

    model = random_model.__wrapped__("chorale")
    model.net = Foretells()
    melody = np.random.default_rng(0).choice([72, 74], 24)
    pitches = harmony.harmonize(model, melody, seed=0, use_cache=False, avoids_parallels=False)
    assert (pitches[:-1, 3] == melody[1:] - 24).all()


def test_harmonizing_avoids_parallels():
    melody, model = np.random.default_rng(0).integers(67, 76, 40), random_model("chorale")
    counts = [faults(harmony.harmonize(model, melody, 0, avoids_parallels=rule))[1:3].sum() for rule in (False, True)]
    assert counts[0] > 0 and counts[1] == 0
    # C to D major with every voice a step up has one pair of fifths and one of octaves. Then the tenor crosses.
    assert faults(np.array([[72, 64, 55, 48], [74, 66, 57, 50], [74, 66, 69, 50]])).tolist() == [7, 1, 1, 1, 1]


def test_chords_are_no_melody():
    with pytest.raises(UserError, match="two notes at once at beat 2"):
        harmony.melody_of(read_music(save("a.mid", note(0, 480) + note(480, 480, 64) + note(485, 480, 67))))


@settings(max_examples=30)
@given(
    pieces=st.lists(
        st.lists(st.tuples(st.integers(0, 2), st.integers(1, 2)), min_size=2, max_size=25), min_size=2, max_size=4
    ),
    kind=st.sampled_from(["tsd", "remi"]),
    block=st.sampled_from([7, 1000]),
)
def test_the_longest_copy_is_found_in_any_key_and_place(pieces, kind, block):
    tokenizer = random_model(kind).tokenizer

    def ids(piece, key, delay):
        score, onsets = symusic.Score(480), delay + 240 * np.cumsum([gap for _, gap in piece])
        notes = [symusic.Note(int(at), 100, key + pitch, key) for at, (pitch, _) in zip(onsets, piece, strict=True)]
        score.tracks.append(symusic.Track(notes=notes))
        return [tokenizer.vocabulary[name] for name in ["BOS_None", *scores.encode_events(score, kind)]]

    def runs(piece):
        steps = [(b[0] - a[0], b[1]) for a, b in pairwise(piece)]
        return {tuple(steps[start:stop]) for stop in range(len(steps) + 1) for start in range(stop + 1)}

    sample, *training = pieces
    tokens = np.array([token for piece in training for token in ids(piece, 60, 0)], "<u2")
    tokens.tofile("train.bin")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(copying, "_BLOCK_TOKENS", block)
        shards = [Shard(Path("train.bin"), "<u2", 0, len(tokens))]
        found = copying.longest_copies(Grammar(tokenizer), shards, [ids(sample, 65, 360)])
    assert found == [1 + max(len(run) for piece in training for run in runs(piece) & runs(sample))]


def test_takes_sound_and_report_from_the_command_line(litrig, monkeypatch):
    monkeypatch.setitem(music_sample._OPTIONS, "max_new_tokens", 100)
    write_pieces("midi")
    litrig("fit", "--config=music-pop", "--data.path=midi", "--data.context=32", "--trainer.max_steps=2", "--run_dir=a")
    shutil.move("a", "run")
    generate = ["generate", "run", "--seed=1", "--bars=1", "--samples=2", "--max_new_tokens=60"]
    printed = litrig(*generate, "--out=take.wav")
    assert len(re.findall(r"Wrote take-\d.wav: .* the training data has too, in any key, is \d+ note", printed)) == 2
    assert workflows.generate("run", out="b.wav", seed=1, bars=1, samples=2, max_new_tokens=60).splitlines() == [
        "b-1.wav",
        "b-2.wav",
    ]
    assert Path("b-2.wav").read_bytes() == Path("take-2.wav").read_bytes() != Path("take-1.wav").read_bytes()
    Path("take-1.wav").unlink()
    for options, cause in {
        "--out=take.wav": "take-2.wav already exists",
        "--out=c.mid --seconds=3": "--seconds or --bars, not both",
        "--out=c.mid --samples=0": "--samples must be above 0",
        "--out=c.mid --soundfont=a.sf2": "--soundfont is for sound",
        "--out=c.mid --harmonize=a.mid": "trained on chorales",
    }.items():
        assert cause in litrig(*generate, *options.split(), status=2)
    assert not Path("take-1.wav").exists()

    tuning = ["--data.path=midi", "--trainer.max_steps=1", "--data.context=32", "--init_from=run"]
    litrig("fit", "--config=music-pop", *tuning, "--data.tokenization=tsd", "--run_dir=tuned")
    assert "Bar_None" in workflows.load("tuned").tokenizer.vocabulary

    page = workflows.report("run").read_text()
    picture, sound = (base64.b64decode(text) for text in re.findall(r'src="data:[\w/]+;base64,([^"]+)"', page))
    assert picture.startswith(b"\x89PNG") and sound_of(sound)[0].any()
    shutil.rmtree("run/data")
    assert "training data is not at hand" in litrig(*generate, "--out=d.mid")
    shutil.rmtree("run/checkpoints")
    assert "No sample: " in workflows.report("run").read_text()


def test_chorales_from_the_command_line(litrig):
    write_chorales()
    litrig("fit", "--config=music-chorales", "--data.path=jsb.json", "--data.context=64", "--trainer.max_steps=2")
    generate = ["generate", "runs/music-chorales", "--seed=1"]
    tune = save("tune.mid", note(0, 480, 72) + note(480, 480, 74))
    litrig(*generate, f"--harmonize={tune}", "--out=four.mid")
    litrig(*generate, "--primer=four.mid", "--bars=1", "--out=longer.mid")
    for before, after in zip(messages("four.mid"), messages("longer.mid"), strict=True):
        assert after[: len(before)] == before and len(after) > len(before)
    litrig(*generate, f"--primer={tune}", "--bars=1", "--out=solo.mid")
    assert [one.pitch for one in heard("solo.mid") if one.start < 960] == [72, 74]
    assert "Leave --bars out" in litrig(*generate, f"--harmonize={tune}", "--bars=1", "--out=x.mid", status=2)
    Path("piano.mid").write_bytes(synthetic_piece(0).dumps_midi())
    assert "Cannot use the melody piano.mid" in litrig(*generate, "--harmonize=piano.mid", "--out=x.mid", status=2)
