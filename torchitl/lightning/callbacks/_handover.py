"""Getting a callback's state out of the processes that `ddp_spawn` and `ddp_fork` start.

Lightning sends back only the weights and the logged values, and calls no hook in the process that
called `fit`.
"""

import json
import os
import tempfile
import uuid
import weakref
from multiprocessing.context import get_spawning_popen
from pathlib import Path
from typing import Any

from torchitl.lightning._packages import Trainer


class Handover:
    """A temporary file, named by the process that owns the callback and written by its child."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self.path = Path(tempfile.gettempdir(), f"torchitl-{uuid.uuid4().hex}.json")
        weakref.finalize(self, self.path.unlink, missing_ok=True)

    def write(self, trainer: Trainer, state: Any) -> None:
        if os.getpid() != self.owner and trainer.local_rank == 0:
            self.path.write_text(json.dumps(state))

    def read(self) -> Any:
        return json.loads(self.path.read_text()) if self.path.exists() else None

    def take(self) -> Any:
        """What a child has written, once. In a child it is None."""
        state = self.read() if os.getpid() == self.owner else None
        if state is not None:
            self.clear()
        return state

    def clear(self) -> None:
        self.path.unlink(missing_ok=True)

    def __reduce__(self) -> tuple:
        """A process that is being spawned shares the file, and any other copy gets its own."""
        if get_spawning_popen() is None:
            return Handover, ()
        return object.__new__, (Handover,), vars(self)
