"""Schemas, regexes and forced calls as grammars, and checking replies against them.

Runs in the gateway and its checker processes. May import `core` and the rest of `text`.
"""
