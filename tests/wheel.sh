#!/usr/bin/env bash
# Builds the wheel, installs it for the Python in $1, and runs the README outside the checkout.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"$root/.venv/bin/uv" build --quiet --wheel --out-dir "$work" "$root"
"$root/.venv/bin/uv" venv --quiet --python "$1" "$work/env"
"$root/.venv/bin/uv" pip install --quiet --python "$work/env/bin/python" "$work"/*.whl
cd "$work"
sed -n '/^```python/,/^```$/p' "$root/README.md" | grep -v '^```' > readme.py
env/bin/python readme.py
env/bin/tfagents-lite evaluate savedmodels/pendulum Pendulum-v1
cp -r "$root/tests/fixtures/v1/run" run
env/bin/tfagents-lite resume run --steps 2000
