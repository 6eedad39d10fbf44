"""The outside programs that these tests use."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
RULES = DEPLOY / "prometheus" / "alerts.yml"

_FIRED = 'group by (%s) (last_over_time(ALERTS{alertstate="firing",alertname=~"%s"}[1d]))'
_PACKAGES = {"promtool": "Prometheus", "prometheus": "Prometheus", "docker-compose": "Docker Compose"}


def tool(name):
    if not (path := shutil.which(name)):
        missing = pytest.fail if os.environ.get("CI") else pytest.skip
        missing(f"This test needs `{name}`: install {_PACKAGES[name]}.")
    return path


def run_tool(name, *arguments, **options):
    result = subprocess.run([tool(name), *arguments], capture_output=True, text=True, timeout=120, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def assert_fired(folder, series, expectations, by="alertname"):
    """Evaluate the real rules on `series`, which have a value a minute in promtool's notation.

    `expectations` maps a minute and a pattern of alerts to the labels of all that have fired by then.
    """
    checks = [
        {
            "expr": _FIRED % (by, alerts),
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": f"{{{labels}}}", "value": 1} for labels in fired],
        }
        for (minute, alerts), fired in expectations.items()
    ]
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    (folder / "test.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [test]}))
    run_tool("promtool", "test", "rules", folder / "test.yml")
