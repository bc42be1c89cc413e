import asyncio
import re

from serve_app.gateway.api.app import create_app
from tests.support.local import serve_http, simulated_service
from tests.support.programs import ROOT
from tests.support.readme import run_curl


async def test_the_readmes_curl_streams_a_reply():
    async with simulated_service() as service, serve_http(create_app(service)) as url:
        assert await asyncio.to_thread(run_curl, url)


def test_every_link_in_the_manual_leads_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    links = [
        (page, link) for page in pages for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    ]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
