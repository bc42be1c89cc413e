"""The commands that call a running server over HTTP.

Runs in the command line. May import `config` and `core`.
"""
