"""How many replicas a model should have, and why."""

from serve_app.policy.scaling.autoscaler import Autoscaler
from serve_app.policy.scaling.snapshot import Bounds, Decision, Observation

__all__ = ["Autoscaler", "Bounds", "Decision", "Observation"]
