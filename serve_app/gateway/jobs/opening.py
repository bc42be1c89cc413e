"""Open the store that the settings name."""

import os
from pathlib import Path

from serve_app.config.jobs import JobSettings
from serve_app.core.errors import StartFailed
from serve_app.gateway.jobs.sqlite_store import SqliteStore
from serve_app.gateway.jobs.store import Store


async def open_store(settings: JobSettings) -> Store:
    if settings.store == "off":
        raise StartFailed("jobs.store is 'off', so there is no job store to open.")
    if settings.store == "sqlite":
        folder = os.environ.get("FOREBAY_STATE_DIR") or "~/.local/state/forebay"
        return await SqliteStore.open(Path(settings.path or Path(folder, "jobs.db")).expanduser())
    if not (url := os.environ.get("FOREBAY_REDIS_URL", "").strip()):
        raise StartFailed("jobs.store is 'redis', but FOREBAY_REDIS_URL is not set. Set it on every gateway.")
    try:
        from serve_app.gateway.jobs.redis_store import RedisStore
    except ModuleNotFoundError as error:
        raise StartFailed(
            "jobs.store 'redis' needs an extra. In Forebay's folder: pip install '.[redis]'."
        ) from error
    return await RedisStore.open(url, may_forget=settings.redis_may_forget)
