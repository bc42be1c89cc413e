import subprocess
import sys

import httpx
import pytest
from huggingface_hub import errors

from serve_app.config.model import ModelSettings
from serve_app.core.errors import StartFailed
from serve_app.engines import create_engine
from serve_app.models.failures import explaining_failure

RESPONSE = httpx.Response(404, request=httpx.Request("GET", "http://127.0.0.1/"))


@pytest.mark.parametrize("engine", ["vllm", "transformers"])
def test_a_missing_library_names_its_extra(monkeypatch, engine):
    monkeypatch.setitem(sys.modules, engine, None)

    with pytest.raises(StartFailed, match=rf"pip install '\.\[{engine}\]'"):
        create_engine(ModelSettings(model="org/model", engine=engine))


@pytest.mark.parametrize(
    ("cause", "advice"),
    [
        (errors.GatedRepoError("", response=RESPONSE), "gated.*HF_TOKEN"),
        (errors.RepositoryNotFoundError("", response=RESPONSE), "no such model"),
        (errors.RevisionNotFoundError("", response=RESPONSE), "no revision 'v9'"),
        (errors.LocalEntryNotFoundError(""), "not in the local cache"),
        (OSError(28, "Full"), "disk is full.*HF_HOME"),
        (KeyError(), "two lines$"),
    ],
)
def test_the_cause_is_found_beneath_a_librarys_own_error(cause, advice):
    model = ModelSettings(model="org/model", revision="v9")

    with pytest.raises(StartFailed, match=f"'org/model': .*{advice}"), explaining_failure(model):
        raise OSError("two\nlines") from cause


def test_an_engine_imports_its_library_only_when_it_starts():
    script = (
        "import sys, serve_app.engines.transformers.engine, serve_app.engines.vllm.engine, "
        "serve_app.engines.vllm.arguments; print({'torch', 'transformers', 'vllm'} & set(sys.modules))"
    )

    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
