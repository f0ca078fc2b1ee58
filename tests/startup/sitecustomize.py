"""Python runs this in each process that a test starts. Hundreds of them import torch, do little, and end.

A third of such a process's time goes to searching the imports for garbage: as they load, and again at exit.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
