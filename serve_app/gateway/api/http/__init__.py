"""What every API format shares: keys, origins, bodies, streaming and errors.

Runs in the gateway. May import `frontend` and what that imports, but no API format.
"""
