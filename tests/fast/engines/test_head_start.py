import os
from multiprocessing import forkserver

from serve_app.engines.vllm.hooks import head_start


def test_the_engine_core_gets_the_variables_of_its_start_not_of_its_fork_server(monkeypatch, tmp_path):
    monkeypatch.setenv("BEFORE", "old")
    forkserver.ensure_running()
    monkeypatch.delenv("BEFORE")
    monkeypatch.setenv("AFTER", "new")
    seen = tmp_path / "seen"

    process = head_start._Context().Process(target=os.system, args=(f"echo $BEFORE$AFTER >'{seen}'",))
    process.start()
    process.join()

    assert seen.read_text() == "new\n"
