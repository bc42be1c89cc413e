"""Decisions as functions of a snapshot: no I/O, and time is an argument."""
