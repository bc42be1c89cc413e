"""All that touches the internals of Ray, uvicorn and FastAPI. Check it first when one's version changes.

Runs in every process that Ray starts, and in the command line. Each hook checks at start that it fits
(`fit.py`). One for speed then steps aside, and `/status` names it (`core/hooks.py`).
"""
