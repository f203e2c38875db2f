"""A rank under torchrun. On the first attempt rank 0 finishes, and then rank 1 is killed."""

import os
import signal
import sys
import time

import numpy as np

import quantd

rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
session = quantd.connect(sys.argv[1]).session("restarted", expected_writers=2)
with session.writer() as writer:
    # New data each time, which must not be skipped.
    writer.observe("a", np.full((1, 2), 10 * attempt + rank, np.float32))
    writer.flush()
    if (rank, attempt) == (1, 0):
        while not any(each["state"] == "STATE_FINISHED" for each in session.writers()):
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)
