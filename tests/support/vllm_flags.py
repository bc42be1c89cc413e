"""Running this brings Forebay's table of the flags of `vllm serve` up to the installed vLLM."""

import json

from serve_app.cli.serve.flags import FLAGS_FILE
from serve_app.engines.vllm.hooks.flags import read_flags

if __name__ == "__main__":
    from vllm import __version__

    # A flag that this release has dropped stays, since earlier releases are still allowed.
    flags = json.loads(FLAGS_FILE.read_bytes())["flags"] | read_flags()
    rows = ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in sorted(flags.items()))
    FLAGS_FILE.write_text(f'{{"release": "{__version__.partition("+")[0]}", "flags": {{\n{rows}\n}}}}\n')
