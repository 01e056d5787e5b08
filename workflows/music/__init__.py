"""Turns what a model of music writes into MIDI files, sound and piano rolls."""
