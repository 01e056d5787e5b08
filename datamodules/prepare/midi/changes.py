"""Counts and describes what reading and tokenizing a MIDI file mends, merges or drops."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ....core.messages import counted, say
from ....core.secrets import redact
from .scores import LONGEST_NOTE_BEATS, TEMPO_RANGE, Tokenization, has_token

if TYPE_CHECKING:
    from symusic import Score

#: By the names that meta.json has under "changes".
_DESCRIPTIONS = {
    "missing_note_offs": "notes with no note-off, ended at the key's next strike or with the piece",
    "stray_note_offs": "note-offs with no note, dropped",
    "merged_parts": "parts merged with another of the same instrument",
    "long_notes": f"notes shortened to {LONGEST_NOTE_BEATS} beats",
    "pedals": "pedal presses dropped, since an instrument keeps those of one part",
    "tempos": "tempos moved into {} to {} beats a minute".format(*TEMPO_RANGE),
    "time_signatures": "time signatures dropped, since only --tokenization remi keeps them",
    "odd_time_signatures": "time signatures dropped, which have no token",
    "placeholder_time_signatures": "time signatures of 1/4 for a whole piece, taken for 4/4",
    "key_signatures": "key signatures dropped",
    "pitch_bends": "pitch bends dropped",
    "controllers": "changes of other controllers dropped",
}


def lost_in_tokens(score: "Score", tokenization: Tokenization) -> Counter[str]:
    presses_by_instrument = defaultdict(list)
    for track in score.tracks:
        presses_by_instrument[track.is_drum, track.program].append(len(track.pedals))
    changes = Counter(
        merged_parts=len(score.tracks) - len(presses_by_instrument),
        long_notes=_long_notes(score, tokenization),
        pedals=sum(sum(presses) - max(presses) for presses in presses_by_instrument.values()),
        tempos=sum(not TEMPO_RANGE[0] <= round(tempo.qpm) <= TEMPO_RANGE[1] for tempo in score.tempos),
    )
    if tokenization == "remi":
        changes["odd_time_signatures"] = sum(not has_token(signature) for signature in score.time_signatures)
    else:
        changes["time_signatures"] = len(score.time_signatures)
    return changes


def _long_notes(score: "Score", tokenization: Tokenization) -> int:
    """In REMI a beat is the time signature's denominator, and in TSD always a quarter."""
    signatures = list(filter(has_token, score.time_signatures)) if tokenization == "remi" else []
    starts = np.array([signature.time for signature in signatures])
    beats = 4 * score.ticks_per_quarter / np.array([4, *(signature.denominator for signature in signatures)])
    notes = [track.notes.numpy() for track in score.tracks]
    return sum(
        int((part["duration"] > LONGEST_NOTE_BEATS * beats[np.searchsorted(starts, part["time"], "right")]).sum())
        for part in notes
    )


class Changes:
    """Adds up the changes to many files."""

    def __init__(self) -> None:
        #: For each kind of change: its ``count``, in how many ``files``, and the ``first`` of those.
        self.by_kind: dict[str, dict[str, Any]] = {}

    def add(self, name: str, counts: Mapping[str, int]) -> None:
        for kind, count in counts.items():
            if count:
                entry = self.by_kind.setdefault(kind, {"count": 0, "files": 0, "first": redact(name)})
                entry["count"] += count
                entry["files"] += 1

    def report(self) -> None:
        lines = [
            f"\n  {description}: {entry['count']:,} in {counted(entry['files'], 'file')}"
            for kind, description in _DESCRIPTIONS.items()
            if (entry := self.by_kind.get(kind))
        ]
        if lines:
            say(f"The tokens differ from the files:{''.join(lines)}")
