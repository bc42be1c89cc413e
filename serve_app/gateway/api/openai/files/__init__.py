"""The Files API, for the input and the results of batches.

Runs in the gateway. May import `api.http`, `jobs` and `frontend`, but no other API format.
"""
