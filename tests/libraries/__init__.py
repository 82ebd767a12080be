"""Short jobs in real libraries. `nox -s libraries` installs those and runs these tests; the ordinary suite does not."""

import os

# Nothing here may reach the network. The libraries read these when they are imported.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", LITDATA_DISABLE_VERSION_CHECK="1")
