"""The HTTP app, with a folder for each API format.

Runs in the gateway. May import `jobs`, `frontend` and what they import. Only it imports FastAPI.
"""
