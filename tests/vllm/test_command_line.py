"""`forebay serve` against vLLM's own parser."""

import json
import shlex

import pytest

from serve_app.cli.serve import command_line, flags
from serve_app.cli.serve.command_line import read_command_line
from serve_app.engines.vllm.arguments import typed_arguments
from serve_app.engines.vllm.hooks.flags import read_flags, vllm_parser
from tests.support.vllm_lines import PUBLIC_LINES, SPELLINGS, translated

# vLLM's server acts on these, and Forebay's gateway does in its place.
OF_THE_GATEWAY = {"served_model_name", "reasoning_parser", "generation_config"}
# Forebay sets these unless the line does.
FOREBAYS_OWN = {
    "distributed_executor_backend",
    "disable_log_stats",
    "runner",
    "structured_outputs_config",
    "tokenizer_mode",
    "worker_extension_cls",
}
# Left out, these are None on one side, and a value that stands for the same on the other.
UNSET = {"enable_lora", "mm_device_do_normalize", "reasoning_parser_plugin"}


@pytest.fixture(scope="module")
def parser(tmp_path_factory):
    parser = vllm_parser()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        # Offline, vLLM looks for each model in the cache. Otherwise it looks for nothing yet.
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        yield parser


def differences(parser, line):
    """The engine arguments that differ, after vLLM has filled in its defaults for both."""
    from vllm.engine.arg_utils import AsyncEngineArgs

    namespace = parser.parse_args(words := shlex.split(line))
    namespace.model = namespace.model_tag or namespace.model
    theirs = vars(AsyncEngineArgs.from_cli_args(namespace))
    ours = vars(AsyncEngineArgs(**typed_arguments(translated(line).config().settings.models[0])))
    compared = theirs.keys() - OF_THE_GATEWAY - ((FOREBAYS_OWN | UNSET) - read_command_line(words).keys())
    # vLLM leaves some values as text, and makes them enums later.
    return {
        name: (ours[name], theirs[name])
        for name in compared
        if ours[name] != theirs[name]
        and theirs[name] not in (getattr(ours[name], "name", ...), str(getattr(ours[name], "value", ...)))
    }


def test_the_table_has_this_vllms_flags():
    from vllm import __version__

    table, installed = json.loads(flags.FLAGS_FILE.read_text()), read_flags()
    assert installed.keys() <= table["flags"].keys(), "run python -m tests.support.vllm_flags"
    if __version__.partition("+")[0] == table["release"]:
        assert installed.items() <= table["flags"].items()


def test_a_flag_that_the_table_lacks_is_learned_from_the_installed_vllm_once(monkeypatch, tmp_path, capsys):
    table = json.loads(flags.FLAGS_FILE.read_text())
    # The first also begins another flag's name, so it could pass for an abbreviation.
    del table["flags"]["kv_cache_dtype"], table["flags"]["max_num_seqs"]
    (tmp_path / "table.json").write_text(json.dumps(table | {"release": "0.1.0"}))
    monkeypatch.setattr(flags, "FLAGS_FILE", tmp_path / "table.json")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def in_a_new_command(line):
        remembered = (flags._shipped, flags._flags_of, flags.known_flags, command_line._parser)
        try:
            [each.cache_clear() for each in remembered]
            return translated(line).config().settings.models[0], "Reading" in capsys.readouterr().err
        finally:
            [each.cache_clear() for each in remembered]

    assert in_a_new_command("m --enforce-eager")[1] is False
    model, asked = in_a_new_command("m --kv-cache-dtype fp8")
    assert (model.vllm, asked) == ({"kv_cache_dtype": "fp8"}, True)
    model, asked = in_a_new_command("m --max-num-seqs 3")
    assert (model.slots, asked) == (3, False)


@pytest.mark.parametrize("line", PUBLIC_LINES + SPELLINGS)
def test_a_line_gives_the_engine_arguments_that_vllm_gives(parser, line):
    assert differences(parser, line) == {}


def test_so_does_a_config_file_under_the_command_line(parser, tmp_path):
    (tmp_path / "c.yaml").write_text(
        "max-model-len: 4k\ntensor_parallel_size: 4\nenable-prefix-caching: false\nenforce-eager: true\n"
        "ignore-patterns: [a, b]\nspeculative-config: {method: ngram, num_speculative_tokens: 3}\n"
    )
    assert differences(parser, f"--model m --config {tmp_path / 'c.yaml'} -tp 2") == {}
