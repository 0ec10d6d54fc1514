"""Run the Python tests that need a GPU, without pytest. Here a skip is a failure."""

import sys
import unittest
from pathlib import Path

root = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(root))
files = sorted(root.glob("tests/python/cuda/test_gpu*.py"))
tests = unittest.defaultTestLoader.loadTestsFromNames(f"tests.python.cuda.{f.stem}" for f in files)
result = unittest.TextTestRunner(verbosity=2).run(tests)
if result.skipped or not result.testsRun:
    sys.exit(f"every test must run, but {len(result.skipped)} were skipped")
sys.exit(not result.wasSuccessful())
