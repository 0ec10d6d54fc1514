"""Run the Python tests that need a GPU, without pytest. Here a skip is a failure."""

import sys
import unittest
from pathlib import Path

folder = Path(__file__).resolve().parent.parent / "python"
tests = unittest.defaultTestLoader.discover(str(folder), "test_cuda_gpu*.py")
result = unittest.TextTestRunner(verbosity=2).run(tests)
if result.skipped or not result.testsRun:
    sys.exit(f"every test must run, but {len(result.skipped)} were skipped")
sys.exit(not result.wasSuccessful())
