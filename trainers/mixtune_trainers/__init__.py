"""Internal: the driver, the workers, and the model and step that they run."""

import os

# By default an idle OpenMP thread spins for milliseconds, and two busy programs on one machine all but stand still.
# This is long enough to bridge the gap between two kernels. It is read when torch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "2500")
