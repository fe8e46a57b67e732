"""Makes the processes that tests start use the kit's own C library, if the tests do."""

import os
import sys

sys.executable = os.environ.get("KIT_PYTHON", sys.executable)
