"""The entry point of a worker process. It needs only the standard library, since LeRobot has its own environment."""

import importlib
import json
import os
import resource
import sys
import time
from typing import Any


class RoundTimer:
    """Times the rounds of a worker, and reports each as a line of JSON on standard output."""

    def __init__(self) -> None:
        # The harness parses standard output, so all other output is redirected to standard error.
        self._report_stream = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)
        self._start_time = time.perf_counter()

    def end_round(self, **values: Any) -> None:
        """Report the round's duration, the peak memory and `values`, then block until the harness starts the next.

        The first round is the setup.
        """
        torch = sys.modules.get("torch")
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
            peak_bytes = torch.cuda.max_memory_allocated()
        report = {"seconds": time.perf_counter() - self._start_time, "peak_bytes": peak_bytes, **values}
        print(json.dumps(report), file=self._report_stream)
        if not sys.stdin.readline():
            sys.exit()
        self._start_time = time.perf_counter()


if __name__ == "__main__":
    module_name, _, function_name = sys.argv[1].partition(":")
    # The timer redirects standard output, so it is created before any library is imported.
    timer = RoundTimer()
    module = importlib.import_module(f"{__package__}.{module_name}")
    getattr(module, function_name)(timer, **json.loads(sys.argv[2]))
