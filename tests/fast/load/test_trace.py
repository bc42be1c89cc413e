import json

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
        ("", "no header with each of the columns TIMESTAMP"),
        (HEADER, "holds no request"),
        (HEADER + "0,1,1\nnoon,1,1\n", "line 3"),
        (HEADER + "0,1\n", "line 2"),
        (HEADER + "0,-1,1\n", "line 2"),
        (HEADER + "0,1.5,1\n", "line 2: '1.5' is not a count"),
        (HEADER + "0,1,1\n1,1,200,44\n", "line 3: the header has 3 columns, and this row has 4"),
        (HEADER + "45355.41666,1,1\n45355.41671,1,1\n", "seconds, or days .*TIMESTAMP_days"),
        (HEADER + "0,1,1\n3600000,1,1\n", "more than a month.*TIMESTAMP_ms"),
        (HEADER + "3/4/2024 23:59:59,1,1\n3/5/2024 00:00:01,1,1\n", "line 3.*day could come first"),
        (HEADER + "3/4/2024 10:00,1,1\n", "no seconds"),
        (HEADER + "202403041000,1,1\n", "no seconds"),
        (HEADER + "59:58.5,1,1\n", "line 2.*not a time"),
        (HEADER + "2024-03-04 10:00:00 CST,1,1\n", "line 2.*not a time"),
        ('{"timestamp": 0, "input_length": 5}', "line 1: .*output_length"),
        ('{"timestamp": 0, "input_length": 5, "output_length": 1}\n{"times', "line 2"),
        ('{"time": "noon", "prompt_tokens": 5, "generated_tokens": 1}', "line 1"),
    ],
)
def test_a_bad_trace_names_its_fault(tmp_path, content, message):
    (path := tmp_path / "trace.csv").write_text(content)

    with pytest.raises(TraceError, match=message):
        read_trace(path)


@pytest.mark.parametrize(
    "content",
    [
        HEADER + "1709546399000,1200,44\n1709546403500,396,109",
        HEADER + "1709546399000000000,1200,44\n1709546403500000000,396,109",
        HEADER + "20240304095959,1200,44\n20240304100003.5,396,109",
        HEADER + "20240304095959000,1200,44\n20240304100003500,396,109",
        HEADER + "2024/03/04 09:59:59 UTC,1200.0,44.000\n2024/03/04 10:00:03.5 UTC,396.0,109.000",
        HEADER + '3/4/2024 9:59:59 AM,"1,200",44,\n3/4/2024 10:00:03.5 AM,396,109,',
        "Chat traffic;;\n;;\nTimestamp;Context Tokens;Generated Tokens\n0;1.200;44\n4,5;396;109",
        "TIMESTAMP (days)\tContextTokens\tGeneratedTokens\n45355.5\t1200\t44\n45355.50005208333\t396\t109",
        "TIMESTAMP_ms,ContextTokens,GeneratedTokens\n0,1200,44\n4500,396,109",
    ],
)
def test_a_trace_as_people_save_it_reads_as_the_clean_one(tmp_path, content):
    (path := tmp_path / "trace.csv").write_text(content)

    assert read_trace(path) == [Arrival(0, 1200, 44), Arrival(pytest.approx(4.5, abs=1e-3), 396, 109)]


def test_mooncakes_times_are_milliseconds(tmp_path):
    lines = [{"timestamp": at, "input_length": 9, "output_length": 4, "hash_ids": [0]} for at in (500, 3000)]
    (path := tmp_path / "trace.jsonl").write_text("".join(json.dumps(line) + "\r\n" for line in lines))

    assert read_trace(path) == [Arrival(0, 9, 4), Arrival(2.5, 9, 4)]


def test_an_access_log_gives_one_models_requests_in_order_of_arrival(tmp_path):
    rows = [("03.5", "a", 9), ("01", "a", 7), ("00", "a", 0), ("02", None, 0), ("02", "b", 5)]
    lines = [
        {"time": f"2026-01-01T00:00:{at}Z", "model": model, "prompt_tokens": tokens, "generated_tokens": 4}
        for at, model, tokens in rows
    ]
    (path := tmp_path / "access.log").write_text("\n".join(map(json.dumps, lines)))

    assert read_trace(path, "a") == [Arrival(0, 7, 4), Arrival(2.5, 9, 4)]
    with pytest.raises(TraceError, match=r"requests for a, b\. Name one with --model"):
        read_trace(path)


def test_a_request_beyond_the_context_loses_prompt_first():
    assert fit(Arrival(0, 5000, 96), 4096) == Arrival(0, 4000, 96)
    assert fit(Arrival(0, 10, 5000), 4096) == Arrival(0, 1, 4095)
    assert fit(Arrival(0, 10, 20), 4096) == Arrival(0, 10, 20)
