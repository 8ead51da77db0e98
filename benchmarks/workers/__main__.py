"""`python -m benchmarks.workers MODULE JSON` prints the result of that module's `measure`."""

import importlib
import json
import sys

module = importlib.import_module(f"benchmarks.workers.{sys.argv[1]}")
print("\nresult:", json.dumps(module.measure(**json.loads(sys.argv[2]))), flush=True)
