import pytest

from load.generator import fit
from load.trace import Arrival, TraceError, read_trace

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\r\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_trace_is_sorted_and_starts_at_zero(tmp_path, encoding):
    rows = "2023-11-16 18:15:50.5000000,396,109\r\n\r\n2023-11-16 18:15:46.0000000,374,44\r\n"
    (path := tmp_path / "trace.csv").write_bytes((HEADER + rows).encode(encoding))

    assert read_trace(path) == [Arrival(0, 374, 44), Arrival(4.5, 396, 109)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no column TIMESTAMP"),
        (HEADER, "holds no request"),
        (HEADER + "0,1,1\nnoon,1,1\n", "line 3"),
        (HEADER + "0,1\n", "line 2"),
        (HEADER + "0,-1,1\n", "line 2"),
    ],
)
def test_a_bad_trace_names_its_fault(tmp_path, content, message):
    (path := tmp_path / "trace.csv").write_text(content)

    with pytest.raises(TraceError, match=message):
        read_trace(path)


def test_a_request_beyond_the_context_loses_prompt_first():
    assert fit(Arrival(0, 5000, 96), 4096) == Arrival(0, 4000, 96)
    assert fit(Arrival(0, 10, 5000), 4096) == Arrival(0, 1, 4095)
    assert fit(Arrival(0, 10, 20), 4096) == Arrival(0, 10, 20)
