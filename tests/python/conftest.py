import os

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Every test compiles for real. The cache's own tests switch it back on.
os.environ["TREADLE_CACHE_MB"] = "0"


@pytest.fixture(params=["native", "x86-64-v3"] if os.uname().machine == "x86_64" else ["native"])
def target(request):
    return request.param
