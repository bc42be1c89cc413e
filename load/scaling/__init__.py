"""Runs autoscaling policies over a trace in virtual time."""
