"""The settings of the job store."""

import os
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from serve_app.config.base import Section, any_case

# YAML reads a bare `off` as false.
_bare_off = BeforeValidator(lambda value: "off" if value is False else value)


class JobSettings(Section):
    """The store of RunPod-style jobs, responses, files, batches, usage and keys."""

    store: Annotated[Literal["sqlite", "redis", "off"], any_case, _bare_off] = "sqlite"
    """`sqlite` serves one machine. `redis` takes its address from `FOREBAY_REDIS_URL`."""
    path: str | None = None
    """The SQLite file. By default `jobs.db` in `FOREBAY_STATE_DIR`, or in `~/.local/state/forebay`."""
    deployment: str | None = Field(None, pattern=r"^[A-Za-z0-9_.-]{1,64}$")
    """The name under which this server keeps its part of the store. By default it finds its own."""
    redis_may_forget: bool = False
    """Accept a Redis that keeps nothing on disk."""
    max_jobs: PositiveInt = 10_000
    """The most jobs stored at once. Keys divide it, and each bound in bytes, among them."""
    max_bytes: PositiveInt = 2**30
    """No job is accepted while the stored jobs' inputs and outputs would exceed this."""
    result_ttl_s: PositiveFloat = 1800
    """How long a finished job is kept."""
    response_ttl_s: NonNegativeFloat = 30 * 24 * 3600
    """How long a response of `/v1/responses` is kept. With 0, none is stored."""
    responses_bytes: PositiveInt = 2**30
    """A key that has filled its part of this loses its own oldest finished responses."""
    file_ttl_s: PositiveFloat = 30 * 24 * 3600
    """The longest that a file or a finished batch is kept."""
    files_bytes: PositiveInt = 4 * 2**30
    """No file or batch is accepted while the stored files would exceed this."""
    file_bytes: PositiveInt = 200 * 2**20
    """The largest upload."""
    files_per_key: PositiveInt = 10_000
    """The most files, and the most batches, that one key may have stored."""
    batch_requests: PositiveInt = 50_000
    """The most requests in one batch."""
    batch_output_bytes: PositiveInt = 2 * 2**30
    """Once a batch's results are this large, its other requests fail."""
    unfinished_batches: PositiveInt = 100
    """The most batches that one key may have waiting or running."""

    @model_validator(mode="before")
    @classmethod
    def _store_of_the_cluster(cls, data: Any) -> Any:
        """So that a config which names no store uses the Redis that its cluster has."""
        if (
            isinstance(data, dict)
            and data.get("store") is None
            and (store := os.environ.get("FOREBAY_STORE"))
        ):
            return data | {"store": store}
        return data
