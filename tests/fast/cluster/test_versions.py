"""What tells one version of Forebay from another."""

import pytest
from msgspec import defstruct

from serve_app.cluster.rollout.code import code_version, require_protocol
from serve_app.core.errors import StartFailed
from serve_app.protocol.version import version_of


def test_the_codes_version_covers_every_shipped_file_and_no_bytecode(tmp_path):
    versions = [code_version(tmp_path)]
    for name in ("a.py", "families.yaml", "ui/chat.js", "__pycache__/a.pyc"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text")
        versions.append(code_version(tmp_path))
    (tmp_path / "a.py").rename(tmp_path / "b.py")
    versions.append(code_version(tmp_path))
    assert [versions.index(each) for each in versions] == [0, 1, 2, 3, 3, 5]


def test_the_protocols_version_follows_a_field_deep_in_a_message():
    def message(*fields):
        return defstruct("Outer", [("parts", list[defstruct("Inner", fields)])])

    shapes = [[("a", int)], [("a", int)], [("a", str)], [("b", int)], [("a", int), ("b", int)]]
    versions = [version_of(message(*fields)) for fields in shapes]
    assert [versions.index(each) for each in versions] == [0, 0, 2, 3, 4]


@pytest.mark.parametrize("built_from", ["", "0123456789ab-0123456789ab"])
def test_a_process_of_another_protocol_than_its_applications_does_not_start(built_from, tmp_path):
    require_protocol(code_version(tmp_path))
    with pytest.raises(StartFailed, match="another protocol"):
        require_protocol(built_from)
