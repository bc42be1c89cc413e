"""The settings of the job store."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, PositiveFloat, PositiveInt

from serve_app.config.base import Section, any_case

# YAML reads a bare `off` as false.
_bare_off = BeforeValidator(lambda value: "off" if value is False else value)


class JobSettings(Section):
    """Where RunPod-style jobs are kept."""

    store: Annotated[Literal["sqlite", "redis", "off"], any_case, _bare_off] = "sqlite"
    """`sqlite` serves one machine. `redis` takes its address from `FOREBAY_REDIS_URL`."""
    path: str | None = None
    """The SQLite file. By default `jobs.db` in `FOREBAY_STATE_DIR`, or in `~/.local/state/forebay`."""
    max_jobs: PositiveInt = 10_000
    """The most jobs stored at once."""
    max_bytes: PositiveInt = 2**30
    """No job is accepted while the stored inputs and outputs would exceed this."""
    result_ttl_s: PositiveFloat = 1800
    """How long a finished job is kept."""
