"""Runs the pool's policy, and those that it is compared with, over a trace of many models in virtual time."""
