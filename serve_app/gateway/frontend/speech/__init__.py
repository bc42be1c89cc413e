"""Speech to text: an upload becomes pieces of sound, each piece a generation, and its tokens timed text.

Runs in the gateway, and `decoder_main.py` in a process of its own. May import what `frontend` may.
"""
