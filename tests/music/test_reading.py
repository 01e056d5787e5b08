"""Reading MIDI files: whose an event is, which release ends which note, and what is counted."""

import json
import struct
from pathlib import Path

import mido
import numpy as np
import pytest
import symusic
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from litrig.core.errors import UserError
from litrig.core.tokenizer import Tokenizer
from litrig.datamodules import TokenFiles
from litrig.datamodules.prepare import prepare_midi
from litrig.datamodules.prepare.demo import synthetic_piece
from litrig.datamodules.prepare.midi import events, scores
from litrig.datamodules.prepare.midi.reading import music_of, read_music
from litrig.workflows.music.takes import TICKS_PER_QUARTER, Grammar
from tests.music.midi_files import control, meta, note, off, on, program, save
from tests.projects import assert_same_weights, signal_at

REMI = Tokenizer.of_names(scores.event_names("remi"))


def notes_of(score):
    return sorted((n.time, n.duration, n.pitch, -1 if t.is_drum else t.program) for t in score.tracks for n in t.notes)


def read(*tracks):
    return read_music(save("read.mid", *tracks))


@given(
    st.lists(st.tuples(st.integers(1, 900), st.integers(1, 900)), min_size=2, max_size=8),
    st.data(),
)
def test_a_missing_note_off_changes_only_its_own_note(gaps_and_lengths, data):
    ticks = np.cumsum(gaps_and_lengths).reshape(-1, 2).tolist()
    lost = data.draw(st.integers(0, len(ticks) - 2))
    music = read([on(start) for start, _ in ticks] + [off(end) for n, (_, end) in enumerate(ticks) if n != lost])
    ticks[lost][1] = ticks[lost + 1][0]
    assert notes_of(music.score) == [(start, end - start, 60, 0) for start, end in ticks]
    assert music.changes == {"missing_note_offs": 1}


NOTE = st.tuples(st.integers(0, 2000), st.integers(1, 700), st.integers(60, 62))


@settings(max_examples=50)
@given(st.lists(st.lists(NOTE, min_size=1, max_size=8), min_size=1, max_size=3), st.booleans())
def test_a_well_formed_file_reads_as_in_symusic(tracks, share_a_channel):
    tracks = [[m for one in notes for m in note(*one, 0 if share_a_channel else n)] for n, notes in enumerate(tracks)]
    music = read(*tracks)
    assert notes_of(music.score) == notes_of(symusic.Score("read.mid")) and not music.changes


def test_an_event_acts_on_its_channel_from_any_track():
    notes = [on(0, 60, 2), *note(960, 480, 62, 2), *note(0, 480, 64, 5)]
    others = [program(0, 40, 2), off(480, 60, 2), program(960, 73, 2), control(0, 64, 127, 5), control(700, 64, 0, 5)]
    for tracks in ((notes, others), (others, notes), (notes + others[1:], others[:1])):
        score = read(*tracks).score
        assert (0, 480, 60, 40) in notes_of(score) and (0, 480, 64, 0) in notes_of(score)
        assert [(t.program, p.time, p.end) for t in score.tracks for p in t.pedals] == [(0, 0, 700)]
    assert (960, 480, 62, 73) in notes_of(read(notes, others).score)


def test_each_port_has_its_own_channels():
    second = [program(0, 40), *note(100, 480), meta("midi_port", 50, port=1)]
    assert notes_of(read([program(0, 24), *note(0, 480)], second).score) == [(0, 480, 60, 24), (100, 480, 60, 40)]


def test_odd_events_and_chunks_cost_no_note_and_no_time():
    bad_key, unknown_meta, running_status = b"\0\xff\x59\2\x0c\xff", b"\x60\xff\x60\1x", b"\0\x90<P\x60<\0"
    body = bad_key + unknown_meta + b"\0\xf0\2\x7e\xf7" + running_status
    content = b"MThd" + struct.pack(">IHHH", 6, 0, 1, 96) + b"XFIH\0\0\0\1?MTrk" + struct.pack(">I", len(body)) + body
    midi = events.parse_midi(content)
    assert notes_of(music_of(midi).score) == [(96, 96, 60, 0)]
    assert events.parse_midi(midi.to_bytes()) == midi


@given(st.data())
def test_a_damaged_file_is_read_or_refused(data):
    content = bytearray(synthetic_piece(0, bars=1).dumps_midi())
    for _ in range(data.draw(st.integers(1, 3))):
        content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    try:
        assert music_of(events.parse_midi(bytes(content))).score.note_num() > 0
    except UserError as error:
        assert str(error).startswith("it ")


def test_prepare_counts_what_it_merges_and_drops(litrig):
    first = [meta("time_signature", numerator=11, denominator=16), on(0), *note(480, 9000), off(10, 50)]
    first += [control(0, 64, 127), control(100, 64, 0), control(200, 64, 127), control(0, 7, 90)]
    second = [*note(0, 480, 70, 1), control(0, 64, 127, 1), mido.Message("pitchwheel"), meta("set_tempo", tempo=1000)]
    save("a.mid", first, second)
    printed = litrig("prepare", "midi", "a.mid", "--out=out", "--val_fraction=0", "--tokenization=remi")
    changes = json.loads(Path("out/meta.json").read_text())["changes"]
    once = "missing_note_offs stray_note_offs merged_parts long_notes pedals tempos odd_time_signatures pitch_bends"
    assert {kind: entry["count"] for kind, entry in changes.items()} == dict.fromkeys([*once.split(), "controllers"], 1)
    assert printed.count(": 1 in 1 file") == 9 and changes["tempos"]["first"].endswith("a.mid")


METRE = st.sampled_from([(beats, unit) for unit, all_beats in scores.TIME_SIGNATURES.items() for beats in all_beats])


@settings(max_examples=40)
@given(st.lists(st.tuples(METRE, st.lists(st.integers(0, 23), max_size=3, unique=True)), min_size=1, max_size=5))
def test_remi_keeps_bars_and_notes_and_its_tokens_tell_the_time(bars):
    score, tick = symusic.Score(480), 0
    score.tracks.append(symusic.Track())
    for (beats, unit), places in [*bars, (bars[-1][0], [0])]:
        score.time_signatures.append(symusic.TimeSignature(tick, beats, unit))
        step = 80 // unit
        for place in places:
            score.tracks[0].notes.append(symusic.Note(tick + place * beats * step, step, 40 + place, 80))
        tick += 24 * beats * step
    names = scores.encode_events(score, "remi")
    assert notes_of(scores.decode_events(names, "remi").resample(480)) == notes_of(score)
    assert [name for name in names if "TimeSig" in name][:-1] == ["TimeSig_{}/{}".format(*metre) for metre, _ in bars]
    grammar, ids = Grammar(REMI), np.array([REMI.vocabulary[name] for name in ["BOS_None", *names]])
    assert grammar.may_follow[ids[:-1], ids[1:]].all()
    onsets = grammar.ticks(ids)[grammar.is_note[ids]] * 480 // TICKS_PER_QUARTER
    assert onsets.tolist() == [onset for onset, *_ in notes_of(score)]


def test_one_four_throughout_is_no_metre():
    music = read([meta("time_signature", numerator=1), *note(0, 480), *note(1920, 480)])
    assert scores.encode_events(music.score, "remi").count("TimeSig_4/4") == 2
    assert music.changes == {"placeholder_time_signatures": 1}


def test_remi_is_not_stretched():
    prepare_midi(save("a.mid", note(0, 480)), "out", val_fraction=0, tokenization="remi")
    with pytest.raises(UserError, match="out of their bars"):
        TokenFiles("out", 16, time_stretch=0.05)


def test_a_run_from_before_the_rules_had_a_number_keeps_them(litrig):
    Path("in").mkdir()
    for pitch in range(60, 64):
        save(f"in/{pitch}.mid", [program(0, 40)], [on(0, pitch), *note(480, 9, pitch), *note(4800, 9, pitch)])
    fit = ["fit", "--config=music-demo", "--data.path=in", "--data.context=16", "--trainer.max_steps=3"]
    litrig(*fit, "--run_dir=whole", "--data.midi_rules=1")
    litrig(*fit, "--run_dir=run", "--data.midi_rules=1", signal_at("on_after_backward", 0), status=143)
    for path in Path("run/checkpoints").glob("*.ckpt"):
        checkpoint = torch.load(path)
        config = checkpoint["litrig"]["config"]["data"]["init_args"]
        for recorded in (config, checkpoint["datamodule_hyper_parameters"]):
            del recorded["midi_rules"], recorded["tokenization"]
        torch.save(checkpoint, path)
    litrig(*fit, "--run_dir=run")
    assert_same_weights("whole", "run")
    litrig(*fit, "--run_dir=new")
    violin = scores.event_names().index("Program_40")
    tokens = [np.fromfile(next(Path(run, "data").glob("*/train.bin")), "<u2") for run in ("run", "new")]
    assert [violin in ids for ids in tokens] == [False, True]
