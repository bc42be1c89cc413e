import subprocess
import sys

import pytest

from serve_app.config.file import read_config
from serve_app.core.errors import ConfigError
from tests.support.programs import ROOT

SIM = (ROOT / "configs/sim.yaml").read_text()


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
    return read_config(tmp_path / "config.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_a_config_saved_on_windows_reads_as_the_clean_one(tmp_path, encoding):
    assert read(tmp_path, "# café\r\n" + SIM.replace("\n", "\r\n"), encoding) == read(tmp_path, SIM)


@pytest.mark.parametrize("encoding", ["cp1252", "cp1251"])
def test_an_encoding_that_would_have_to_be_guessed_is_refused(tmp_path, encoding):
    name = "модель" if encoding == "cp1251" else "café"
    with pytest.raises(ConfigError, match="Save it as UTF-8"):
        read(tmp_path, SIM.replace("slots: 16", f"aliases: [{name}]"), encoding)


def test_an_indent_pasted_from_a_web_page_is_an_indent(tmp_path):
    assert read(tmp_path, SIM.replace("  ", "\u00a0 ")) == read(tmp_path, SIM)


def test_card_and_engine_names_take_any_case(tmp_path):
    model = read(
        tmp_path, SIM.replace("engine: simulated", "engine: vLLM\n          gpu: a10g")
    ).settings.models[0]
    assert (model.engine, model.gpu) == ("vllm", "A10G")


@pytest.mark.parametrize(
    ("name", "written", "meant"),
    [
        ("revision", "1234567", "1234567"),
        ("revision", "2024-05-13", "2024-05-13"),
        ("aliases", "gpt-4o", ["gpt-4o"]),
        ("aliases", "[4, o1]", ["4", "o1"]),
        ("aliases", "4", ["4"]),
    ],
)
def test_a_value_is_read_as_it_was_meant(tmp_path, name, written, meant):
    model = read(tmp_path, SIM.replace("slots: 16", f"{name}: {written}")).settings.models[0]
    assert getattr(model, name) == meant


def test_an_empty_value_in_rays_part_means_the_default(tmp_path):
    lines = [line for line in SIM.splitlines() if not line.startswith("proxy_location")]
    assert read(tmp_path, "\n".join(["proxy_location:", *lines])) == read(tmp_path, "\n".join(lines))


def test_own_prefix_cache_may_only_ask_for_what_every_key_gets(tmp_path):
    def with_share(share):
        return read(
            tmp_path, SIM.replace("user_config:", f"user_config:\n          shares: {{ada: {share}}}")
        ).live

    assert with_share("{own_prefix_cache: true}") == with_share("{}")
    with pytest.raises(ConfigError, match="cache_group"):
        with_share("{own_prefix_cache: false}")


def test_vllms_names_for_shared_settings_are_honoured(tmp_path):
    assert read(tmp_path, SIM.replace("slots: 16", "vllm: {max-num-seqs: 9}")).settings.models[0].slots == 9


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("slots: 16", "slot: 16", r"args.models\[0\]: unknown key 'slot'. Did you mean 'slots'"),
        ("max_replicas", "max_replica", "Did you mean 'max_replicas'"),
        ("slots: 16", "max_replicas: 4", "live setting"),
        ("slots: 16", "slots: many", r"slots: .*integer.*'many'"),
        ("slots: 16", "slots: 16\n          slots: 8", "'slots' is set twice"),
        ("slots: 16", "slots: 16\n          vllm: {max_num_seqs: 8}", "one setting and differ"),
        ("slots: 16", "slots: yes", "slots: this takes a number"),
        ("slots: 16", "vllm: {max_num_seqs: on}", "slots: this takes a number"),
        ("slots: 16", "slots: 04000", r"line \d+: YAML reads 04000 in base 8"),
        ("min_replicas: 1", "idle_s: 5:00", "5:00 in base 60"),
        ("slots: 16", "revision: 1.10", "revision: .*quotes"),
        ("slots: 16", "revision: 2024-13-01", "month .*quotes"),
        ("slots: 16", "aliases: a, b", "aliases: .*list"),
        ("slots: 16", "gpu: H10", "Did you mean 'H100'"),
        ("slots: 16", "shared_cache: ~/kv", "absolute path"),
        ("slots: 16", "shared_cache_gib: 50", "needs a folder"),
        (
            "user_config:",
            f"user_config:\n          shares: {{a: {{priority: {10**20}}}}}",
            "priority: .*less",
        ),
        ("min_replicas: 1", "min_replicas: 9", "above max_replicas"),
        ("            sim:", "            sym:", "no model is named 'sym'. Did you mean 'sim'"),
        ("name: Gateway", "name: Worker-sim", "autoscaler"),
        ("    args:", "    autoscaling_policy: {policy_function: a.b}\n    args:", "autoscaler"),
        ("  port: 8000", "\tport: 8000", "line 6.*tabs"),
        ("serve_app:build", "other:app", "import_path"),
    ],
)
def test_a_mistake_is_named(tmp_path, old, new, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, SIM.replace(old, new))


def test_importing_the_package_imports_no_ray():
    code = "import sys, serve_app, serve_app.cli.main; print(sorted({'ray', 'torch'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT).strip() == "[]"
