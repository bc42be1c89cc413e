"""vLLM's own verdict on a model's settings, with no GPU, no weights and no network.

It is asked in a process of its own: vLLM settles on a platform when it is imported, and logs freely.
"""

import json
import os
import re
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from serve_app.config.gpus import GPU_TYPES, GpuType
from serve_app.config.model import ModelSettings
from serve_app.core.errors import ConfigError, StartFailed
from serve_app.engines.vllm.arguments import engine_arguments, typed_arguments
from serve_app.engines.vllm.environment import set_environment
from serve_app.engines.vllm.failures import in_short, remedy_for
from serve_app.engines.vllm.hooks.planned_gpus import stand_in_for_gpus
from serve_app.models.hub import model_file

_TIMEOUT_S = 600
# Such a refusal may be of this machine, which has no driver, and not of the settings.
_OF_THE_MACHINE = re.compile(r"failed to be inspected|platform|CUDA|Triton|(?i:model runner)|MODEL_RUNNER")


def check_settings(model: ModelSettings, gpu: GpuType | None) -> list[str]:
    """Raise `ConfigError` for what vLLM would refuse on such a GPU, and name the checks that were skipped."""
    engine_arguments(model)
    if not find_spec("vllm"):  # as on a head node
        return ["vLLM's own checks of its arguments (vLLM is not installed)"]
    if gpu is None:  # a verdict for a guessed GPU could refuse what the real one runs
        typed_arguments(model)
        return ["vLLM's checks beyond names and types: the GPU's type is not known"]
    with TemporaryDirectory(prefix="forebay-check-") as folder:
        verdict = Path(folder, "verdict.json")
        try:
            asked = subprocess.run(
                [sys.executable, "-m", __name__, verdict],
                input=json.dumps([model.model_dump(mode="json"), gpu.name]),
                env={**os.environ, "HF_HUB_OFFLINE": "1"},
                capture_output=True,
                text=True,
                timeout=_TIMEOUT_S,
            )
        except subprocess.TimeoutExpired:
            return [f"vLLM's own checks: it did not answer in {_TIMEOUT_S} s"]
        if not verdict.exists():
            if asked.returncode < 0:
                return [f"vLLM's own checks: its process died ({signal.strsignal(-asked.returncode)})"]
            return [f"vLLM's own checks: {asked.stderr.strip().rpartition(chr(10))[2] or 'it crashed'}"]
        refusal, skipped = json.loads(verdict.read_bytes())
    if refusal:
        raise ConfigError(refusal)
    return list(skipped)


def _ask_vllm(model: ModelSettings) -> list[str]:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    arguments, skipped = typed_arguments(model), []
    if (folder := _folder_of(model)) is None:
        return ["vLLM's checks beyond names and types: the model's config.json has not been downloaded"]
    arguments |= {"model": folder, "tokenizer": folder, "revision": None, "tokenizer_revision": None}
    speculation = arguments.get("speculative_config") or {}
    if (draft := speculation.get("model")) and not str(speculation.get("method") or draft).startswith(
        "ngram"
    ):
        if draft_folder := _folder_of(ModelSettings(model=draft, revision=speculation.get("revision"))):
            arguments["speculative_config"] = {**speculation, "model": draft_folder}
        else:
            del arguments["speculative_config"]
            skipped.append(f"vllm.speculative_config: the config.json of {draft} has not been downloaded")
    try:
        AsyncEngineArgs(**arguments).create_engine_config(UsageContext.OPENAI_API_SERVER)
    except (ValueError, TypeError, AssertionError, NotImplementedError) as error:
        if model.gpus and _OF_THE_MACHINE.search(in_short(error)):
            raise
        raise ConfigError(f"vLLM refuses it: {remedy_for(error) or in_short(error)}") from None
    return skipped


def _folder_of(model: ModelSettings) -> str | None:
    try:
        path = model_file(model, "config.json", download=False)
    except StartFailed:
        return None
    return str(path.parent) if path else None


def _main() -> None:
    settings, gpu = json.load(sys.stdin)
    model = ModelSettings.model_validate(settings)
    set_environment()
    verdict: tuple[str, list[str]]
    try:
        if model.gpus:
            stand_in_for_gpus(model.gpus, GPU_TYPES[gpu])
        verdict = "", _ask_vllm(model)
    except ConfigError as error:
        verdict = str(error), []
    except Exception as error:
        verdict = "", [f"vLLM's checks beyond names and types, which fail on this machine: {in_short(error)}"]
    Path(sys.argv[1]).write_text(json.dumps(verdict), encoding="utf-8")


if __name__ == "__main__":
    _main()
