"""All that touches the internals of Ray, uvicorn and FastAPI. Check it first when one's version changes.

Each hook checks at start that it fits (`fit.py`). One for speed that does not steps aside, and `/status`
names it (`core/hooks.py`).

Runs in every process that Ray starts, and in the command line. May import every package but `cli`.
"""
