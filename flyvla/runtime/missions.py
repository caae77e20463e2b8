"""Matching HTTP requests to missions, in a protocol whose requests carry no mission id."""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np

from flyvla.errors import UserError
from flyvla.geometry import Array
from flyvla.runtime.pilot import Mission

# A mission holds a KV cache, so the least recently used ones are evicted.
MAX_MISSIONS = 16
# Records outlive their missions, so that a request for an evicted mission is rejected and does not silently restart it.
MAX_RECORDS = 1024
# In meters. UAV-Flow's evaluator reports the last waypoint that it received as its next pose.
POSITION_TOLERANCE = 1e-4


@dataclass(eq=False)
class MissionRecord:
    """A mission, and the data that identifies its requests."""

    client: Hashable
    instruction: str
    start_pose: Array
    mission: Mission | None  # None after eviction
    has_moved: bool = False
    path: Array = field(default_factory=lambda: np.empty((0, 4)))  # the waypoints of the last response

    def is_at_start(self, pose: Array) -> bool:
        """Return whether `pose` is the pose of the first request."""
        return bool(np.abs(pose - self.start_pose).max() <= POSITION_TOLERANCE)

    def is_on_path(self, pose: Array) -> bool:
        """Return whether `pose` is a waypoint of the last response, other than the start pose."""
        distances = np.linalg.norm(self.path[:, :3] - pose[:3], axis=1)
        return bool((distances <= POSITION_TOLERANCE).any()) and not self.is_at_start(pose)

    def get_mission(self) -> Mission:
        """Return the mission, or raise a UserError if it was evicted."""
        if self.mission is None:
            raise UserError(f"This mission has expired: the server keeps the latest {MAX_MISSIONS}. Call /reset.")
        return self.mission


class MissionRegistry:
    """The missions of a server. `start_mission` creates one from an instruction.

    Programs that share one `client` key are distinguished by instruction, and then by pose.
    """

    def __init__(self, start_mission: Callable[[str], Mission]) -> None:
        self._start_mission = start_mission
        self._records: deque[MissionRecord] = deque(maxlen=MAX_RECORDS)  # the most recently used is first
        self._unused_resets: deque[Hashable] = deque(maxlen=MAX_RECORDS)
        self._restarting_clients: deque[Hashable] = deque(maxlen=MAX_RECORDS)  # no new mission since their last reset

    def reset(self, client: Hashable) -> None:
        """Record that `client` is about to start a mission. None is deleted, since it may be another program's."""
        self._unused_resets.append(client)
        if client not in self._restarting_clients:
            self._restarting_clients.append(client)

    def get_or_create_record(self, client: Hashable, instruction: str, pose: Array) -> MissionRecord:
        """Return the record of the mission that a request of `client`, with `instruction` and `pose`, belongs to."""
        if record := self._find_record(client, instruction, pose):
            self._records.remove(record)
            record.has_moved |= not record.is_at_start(pose)
        else:
            mission = self._start_mission(instruction)
            record = MissionRecord(client=client, instruction=instruction, start_pose=pose, mission=mission)
            for clients in (self._unused_resets, self._restarting_clients):
                if client in clients:
                    clients.remove(client)
        self._records.appendleft(record)
        if len(self._records) > MAX_MISSIONS:
            self._records[MAX_MISSIONS].mission = None
        return record

    def _find_record(self, client: Hashable, instruction: str, pose: Array) -> MissionRecord | None:
        client_records = [record for record in self._records if record.client == client]
        candidates = [record for record in client_records if record.instruction == instruction]
        if continued := next((record for record in candidates if record.is_on_path(pose)), None):
            return continued
        if not candidates or client in self._restarting_clients:
            return None
        latest = candidates[0]
        is_repeated = latest.mission is None or (latest.has_moved and latest is not client_records[0])
        return None if latest.is_at_start(pose) and (is_repeated or client in self._unused_resets) else latest
