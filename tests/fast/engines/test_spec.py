"""An engine is one folder and one spec, and Forebay asks it for no more than the spec promises."""

import re
import sys

import pytest
from pydantic import ValidationError

from serve_app import engines
from serve_app.config.engines import ENGINES
from serve_app.config.live import LiveSettings
from serve_app.config.model import ModelSettings
from serve_app.config.settings import Settings
from serve_app.core.engine import EngineSpec
from serve_app.core.errors import InvalidRequest
from serve_app.core.prompt import Regex
from serve_app.gateway.frontend.task import Task
from serve_app.local import local_service
from tests.support.programs import ROOT

MODEL = {"model": "m", "engine": "simulated"}


@pytest.fixture
def echo(monkeypatch, tmp_path):
    """The manual's engine. It takes a shipped engine's name, since the names are fixed at import."""
    section = (ROOT / "docs/architecture.md").read_text().partition("Adding an engine\n")[2]
    source, line = re.findall(r"```python\n(.*?)```", section, re.DOTALL)[:2]
    (tmp_path / "echo").mkdir()
    (tmp_path / "echo/__init__.py").write_text(source)
    monkeypatch.setattr(engines, "__path__", [*engines.__path__, str(tmp_path)])
    monkeypatch.setitem(ENGINES, "simulated", eval(f"{{{line}}}", {"EngineSpec": EngineSpec})["echo"])
    yield
    sys.modules.pop(f"{engines.__name__}.echo", None)


async def test_the_manuals_engine_serves_and_is_given_no_constraint(echo):
    async with local_service(Settings(models=[MODEL]), LiveSettings(), engines.create_engine) as service:
        (reply,) = await (await service.prepare(Task(prompts=["abc"], max_tokens=5))).collect()

        assert reply.text == "abcab"
        with pytest.raises(InvalidRequest, match="cannot constrain"):
            await (await service.prepare(Task(prompts=["abc"], constraint=Regex("[0-9]")))).collect()
        assert "takes only text on the" in service.served(None, "anonymous").vision.refusal


@pytest.mark.parametrize(
    ("setting", "cause"), [({"task": "embed"}, "cannot embed"), ({"lora": True}, "no adapters")]
)
def test_a_config_cannot_ask_for_what_the_spec_lacks(echo, setting, cause):
    with pytest.raises(ValidationError, match=cause):
        ModelSettings(**MODEL, **setting)
