"""Ray Serve LLM with one replica: `python -m load.bench.baselines.serve_llm MODEL PORT DEVICE ENGINE_JSON`.

It runs under its own interpreter, whose Ray may differ from Forebay's.
"""

import json
import os
import signal
import sys
from importlib import import_module


def main(model: str, port: str, device: str, engine_json: str) -> None:
    ray, serve, llm = (import_module(name) for name in ("ray", "ray.serve", "ray.serve.llm"))
    engine, placement = json.loads(engine_json), {}
    if device == "cpu":
        engine["distributed_executor_backend"] = "mp"
        placement["accelerator_config"] = {"kind": "cpu"}
    # Logical CPUs, so that a small machine can place the ingress beside the engine.
    ray.init(address="local", num_cpus=8, include_dashboard=False, _temp_dir=os.environ["RAY_TMPDIR"])
    try:
        serve.start(http_options={"host": "127.0.0.1", "port": int(port)})
        config = llm.LLMConfig(
            model_loading_config={"model_id": model, "model_source": model},
            deployment_config={"num_replicas": 1},
            engine_kwargs=engine,
            **placement,
        )
        serve.run(llm.build_openai_app({"llm_configs": [config]}))
        signal.pause()
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
