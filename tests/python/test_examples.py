import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.mark.parametrize("offline", [False, True])
def test_demo(offline, tmp_path):
    environment = os.environ | ({"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)} if offline else {})
    output = subprocess.check_output([sys.executable, EXAMPLES / "demo.py"], env=environment, text=True)
    assert ("out of reach" in output) == offline
    assert re.search(r"faster\?\n +\S+  A compiler can", output)
    assert float(re.search(r"difference: (\S+)", output)[1]) < 1e-4
