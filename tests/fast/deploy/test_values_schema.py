import json

import pytest
import yaml
from jsonschema import Draft7Validator

from deploy.manifests import CHART
from serve_app.config.file import read_config
from tests.support.programs import ROOT

SCHEMA = Draft7Validator(json.loads((CHART / "values.schema.json").read_text()))
DEFAULTS = yaml.safe_load((CHART / "values.yaml").read_text())


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/**/*.yaml")), ids=lambda path: path.stem)
def test_a_shipped_configs_parts_are_valid_values(path):
    application = read_config(path).application
    args = dict(application["args"])
    live = application["deployments"][0].get("user_config", {})

    SCHEMA.validate(DEFAULTS | {"models": args.pop("models"), "args": args, "user_config": live})
