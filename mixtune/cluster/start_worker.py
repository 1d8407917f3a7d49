"""What the embedded Ray runs to start a worker, in the place of its own `setup_worker.py`."""

import argparse
import json
import os
import sys

from mixtune.cluster.forked import run_forked


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--serialized-runtime-env-context", dest="context", type=json.loads, default={})
    parser.add_argument("--language")
    options, worker = parser.parse_known_args()
    variables = options.context.pop("env_vars", None) or {}
    only_variables = all(not value or value == sys.executable for value in options.context.values())
    if only_variables and not any("$" in value for value in variables.values()):  # Ray would expand those.
        run_forked(worker, os.environ | variables)
    setup = ["-P", "-m", "ray._private.workers.setup_worker"] if options.language else []
    os.execv(sys.executable, [sys.executable, *setup, *sys.argv[1:]])


if __name__ == "__main__":
    main()
