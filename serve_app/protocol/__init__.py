"""What crosses a process boundary: assignments and reports, the link that carries them, and heartbeats.

Runs in every process. May import `core`, `policy` and `metrics`.
"""
