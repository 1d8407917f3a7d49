#!/bin/sh
# Installs the last commit into a clean environment, from a wheel, a git URL and a zip, and trains a job with each.
set -eu
checkout=$(git rev-parse --show-toplevel)
python=$(cd "$(dirname "$1")" && pwd)/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$python" - "$scratch" <<'PYTHON'
import sys
from pathlib import Path

from tests.support.models import save_tiny_model
from tests.support.runs import mixed_spec

scratch = Path(sys.argv[1])
save_tiny_model(scratch / "tiny")
mixed_spec(scratch, scratch / "tiny", train={"steps": 3})
PYTHON

cd "$scratch"
git clone --quiet "$checkout" clone
"$python" -m build --wheel --outdir dist clone >build.log 2>&1 || { cat build.log; exit 1; }
git -C clone archive --prefix mixtune/ --output ../mixtune.zip HEAD
cp clone/constraints.txt .
rm -rf clone
"$python" -m venv env
sh "$checkout/scripts/install-torch.sh" env/bin/python

for origin in dist/*.whl "git+file://$checkout" ./mixtune.zip; do
    echo "== $origin"
    env/bin/pip install --disable-pip-version-check --quiet -c constraints.txt "$origin"
    RAY_ADDRESS=local env/bin/mixtune train job.json --output run --resume never
    test -s run/model/adapter_model.safetensors
    env/bin/pip uninstall --quiet --yes mixtune
    rm -rf run
done

echo "== the light client"
"$python" -m venv light
light/bin/pip install --disable-pip-version-check --quiet -c constraints.txt "git+file://$checkout#subdirectory=client"
light/bin/mixtune jobs --help >/dev/null
echo "Each installation trained a model, and the light client's environment has $(du -sm light | cut -f1) MB."
