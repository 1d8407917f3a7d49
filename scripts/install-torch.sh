#!/bin/sh
# Installs the pinned torch for the given Python. Without a GPU it takes the CPU build, which spares gigabytes of CUDA.
set -eu
python=$1
pin=$(grep '^torch==' "$(dirname "$0")/../constraints.txt")
install() { "$python" -m pip install --disable-pip-version-check --quiet "$@"; }

if "$python" -m pip freeze --disable-pip-version-check | grep -q "^$pin"; then
    exit 0
fi
if [ "$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then
    if [ -e /dev/kfd ]; then
        echo "This machine has an AMD GPU. To use it, install a ROCm build of $pin with $python -m pip." >&2
    fi
    # First wherever pip is set up to look, then PyTorch's own index.
    install "$pin+cpu" 2>/dev/null && exit 0
    install "$pin+cpu" --extra-index-url https://download.pytorch.org/whl/cpu && exit 0
    echo "No CPU build of torch can be had, so the default one is installed." >&2
fi
install "$pin"
