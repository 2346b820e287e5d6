#!/usr/bin/env bash
# Install the wheel in dist/ into a new environment, and use it from outside the checkout.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

"$root/.venv/bin/python" -m venv core
core/bin/pip install --quiet --no-compile --constraint "$root/constraints.txt" "$root"/dist/*.whl
core/bin/python "$root/tests/installed/core.py"

# torch is several GB, so it comes from the development environment, and jrl from the new one.
PYTHONPATH=$(core/bin/python -c 'import site; print(site.getsitepackages()[0])') \
  "$root/.venv/bin/python" "$root/tests/installed/with_torch.py"
