"""The simulator process that a world starts from its `command`."""

import os
import shlex
import signal
import socket
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from flyvla.config.registry import ComponentRegistry
from flyvla.errors import UserError, require

TERMINATE_TIMEOUT_SECONDS = 10.0


class CommandRegistry(ComponentRegistry):
    """Subjects a `command` to the same trust check as an import path, since both run arbitrary code."""

    def parse_section(self, section: Any, config_key: str, trust_code: bool = True) -> Any:
        """Raise a UserError that names the command `section` and its `config_key`, unless `trust_code` is true."""
        require(
            trust_code, f"{config_key} runs `{shlex.join(section)}`. Allow it with --trust-code, or set it to null."
        )


COMMAND = CommandRegistry(package="", selector="")


class SimulatorProcess:
    """Starts `command`, which is expected to listen on `host` and `port`."""

    def __init__(self, command: Sequence[str], host: str, port: int) -> None:
        # Otherwise the client would connect to the server that already uses the port, which may have another scene.
        try:
            socket.create_server((host, port)).close()
        except OSError as error:
            raise ConnectionError(f"the command was not run, because port {port} is not free ({error})") from error
        try:
            # A new process group lets `stop` also terminate the binary that a start script runs.
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, start_new_session=True
            )
        except OSError as error:
            raise UserError(f"The world's command `{shlex.join(command)}` cannot be run: {error.strerror}.") from error

    def get_exit_status(self) -> int | None:
        """Return the exit status, or None if the process is still running."""
        return self._process.poll()

    def stop(self) -> None:
        """Send SIGTERM to the process group, and then SIGKILL once the process has exited or timed out."""
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(self._process.pid, signal.SIGTERM)
            self._process.wait(TERMINATE_TIMEOUT_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
