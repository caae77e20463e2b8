"""The 20 Hz control loop and its flight log. Inference runs on another thread, so it never delays a setpoint."""

import json
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flyvla.aircraft.camera import CapturedFrame, VideoCapture
from flyvla.aircraft.guidance import FlightLimits, SetpointGenerator
from flyvla.aircraft.mavlink import MavlinkConnection
from flyvla.episode import Camera
from flyvla.errors import UserError, require
from flyvla.geometry import Array
from flyvla.runtime.pilot import Mission, Pilot
from flyvla.waypoints import Plan

CONTROL_PERIOD_SECONDS = 0.05
MAX_FRAME_AGE_SECONDS = 0.5
# Measured from the exposure of the plan's frame. An older plan is discarded.
MAX_PLAN_AGE_SECONDS = 10.0
# Without `send_setpoints` the aircraft never reaches a waypoint, so the next plan is requested after this interval.
DRY_RUN_REPLAN_SECONDS = 1.0
POLICY_STOPPED = "the policy has stopped"
POLICY_FAILED = "the policy has failed"

EventLogger = Callable[..., None]


@contextmanager
def open_flight_log(path: Path | None, echo: Callable[[str], None]) -> Iterator[EventLogger]:
    """Create the log file `path`, and yield a function that appends one event to it as a line of JSON.

    The default `path` contains the current time. An event that has a `reason` is also printed with `echo`.
    """
    path = path or Path(time.strftime("flight-%Y%m%d-%H%M%S.jsonl"))
    start_time = time.monotonic()
    if path.exists():
        raise UserError(f"{path} already exists, and a flight log is never overwritten. Pass a different --log.")
    with path.open("x", encoding="utf-8", buffering=1) as file:
        echo(f"Log: {path}")

        def log_event(event: str, **values: Any) -> None:
            record = {"time": round(time.monotonic() - start_time, 3), "event": event, **values}
            file.write(json.dumps(record, default=lambda array: array.round(3).tolist()) + "\n")
            if "reason" in values:
                echo(f"{event.capitalize()}: {values['reason']}.")

        yield log_event


@dataclass
class InferenceRequest:
    """A call of `Pilot.step` on the inference thread."""

    frame: CapturedFrame
    pose: Array  # at the exposure of `frame`
    plan: "Future[Plan]"
    is_canceled: bool = False


class ControlLoop:
    """Runs one `mission` of `pilot` on an aircraft, within `limits`.

    `capture` supplies the frames, and `camera_model` describes their geometry. `connection` supplies the telemetry,
    and receives the setpoints if `send_setpoints` is true. Every plan and setpoint is passed to `log_event`.
    """

    def __init__(
        self,
        pilot: Pilot,
        mission: Mission,
        capture: VideoCapture,
        camera_model: Camera,
        connection: MavlinkConnection,
        limits: FlightLimits,
        log_event: EventLogger,
        send_setpoints: bool,
    ) -> None:
        self.pilot = pilot
        self.mission = mission
        self.capture = capture
        self.camera_model = camera_model
        self.connection = connection
        self.telemetry = connection.telemetry
        self.limits = limits
        self.log_event = log_event
        self.send_setpoints = send_setpoints
        self._request: InferenceRequest | None = None
        self._poses_since_request: list[Array] = []
        self._hold_reason: str | None = None
        self._end_reason: str | None = None
        self._last_plan_time = 0.0
        self._last_tick_time = 0.0
        self._end_time = 0.0

    def run(self, linger: float | None = None) -> str:
        """Run the mission, and return the reason why it ended. No setpoint is sent after this returns.

        `linger` is the time in seconds to hold position after the policy stops or fails. With None, the position is
        held until the flight mode changes or another fault occurs.
        """
        self._wait_for_control()
        self.setpoint_generator = SetpointGenerator(
            self.limits,
            self.telemetry.pose,
            execute_count=self.pilot.execute,
            committed_count=min(self.pilot.max_committed, self.pilot.execute),
        )
        self.telemetry.estimator_was_reset = False
        self.log_event("flying", reason="setpoints are being sent" if self.send_setpoints else "plans are only logged")
        while True:
            now = self._wait_for_tick()
            if fault := self._detect_fault(now):
                self.log_event("released", reason=fault)
                return self._end_reason or fault
            pose = self.telemetry.pose
            if not self._end_reason:
                self._poses_since_request.append(pose)
                self._update_plan(now, pose)
            # The nominal period is used, so that a late tick does not make the setpoint jump.
            setpoint = self.setpoint_generator.advance_setpoint(pose, CONTROL_PERIOD_SECONDS)
            if self.send_setpoints:
                self.connection.send_setpoint(setpoint)
            self.log_event("setpoint", pose=pose, setpoint=setpoint)
            if self._end_reason and (
                not self.send_setpoints or (linger is not None and now - self._end_time >= linger)
            ):
                self.log_event("released", reason="the mission has ended")
                return self._end_reason

    def _wait_for_tick(self) -> float:
        """Sleep until the next control period, update the telemetry, and return the current time."""
        time.sleep(max(self._last_tick_time + CONTROL_PERIOD_SECONDS - time.monotonic(), 0))
        self._last_tick_time = time.monotonic()
        self.connection.poll_messages()
        return time.monotonic()

    def _wait_for_control(self) -> None:
        telemetry = self.telemetry
        logged_reason = None
        while True:
            if not telemetry.is_fresh(self._wait_for_tick()):
                reason = "there is no position"
            elif not self.send_setpoints:
                return
            elif not self.limits.floor <= telemetry.pose[2] <= self.limits.ceiling:
                reason = "the aircraft is not between the floor and the ceiling"
            elif telemetry.accepts_setpoints:
                return
            else:
                reason = f"the aircraft is not armed in {'Offboard' if telemetry.is_px4 else 'Guided'} mode"
                # PX4 rejects a switch to Offboard mode unless it is already receiving setpoints.
                if telemetry.is_px4:
                    self.connection.send_setpoint(telemetry.pose)
            if reason != logged_reason:
                self.log_event("waiting", reason=reason)
                logged_reason = reason

    def _detect_fault(self, now: float) -> str | None:
        """Return the reason to stop sending setpoints, or None if there is none."""
        if not self.telemetry.is_fresh(now):
            return "the pose is stale"
        if self.telemetry.estimator_was_reset:
            return "the estimator was reset"
        if self.send_setpoints and not self.telemetry.accepts_setpoints:
            return "the mode has changed"
        return None

    def _update_plan(self, now: float, pose: Array) -> None:
        generator = self.setpoint_generator
        frame = self.capture.latest_frame
        request = self._request
        if generator.has_arrived:
            return self._end_mission(POLICY_STOPPED)
        if now - frame.arrival_time > MAX_FRAME_AGE_SECONDS:
            return self._hold_position("the frame is stale", pose)
        if request and request.plan.done():
            self._request = None
            self._receive_plan(request, now, pose)
        elif request and not request.is_canceled and generator.is_exhausted and len(generator.committed):
            self._log_hold("the chunk is late")
        elif not request:
            if not self.send_setpoints and now - self._last_plan_time > DRY_RUN_REPLAN_SECONDS:
                generator.hold_position(pose)
            if generator.needs_plan:
                self._request_plan(frame)

    def _request_plan(self, frame: CapturedFrame) -> None:
        pose = self.telemetry.interpolate_pose(frame.exposure_time)
        committed = self.setpoint_generator.committed
        request = InferenceRequest(frame=frame, pose=pose, plan=Future())
        self._request = request
        recent_poses = self._poses_since_request
        self._poses_since_request = []

        def run_inference() -> None:
            try:
                height, width = frame.image.shape[:2]
                require(
                    (width, height) == (self.camera_model.width, self.camera_model.height),
                    f"The camera's frame size changed from {self.camera_model.width}x{self.camera_model.height} "
                    f"to {width}x{height}.",
                )
                plan = self.pilot.step(
                    self.mission,
                    frame.to_rgb(),
                    pose,
                    committed=committed,
                    flown=recent_poses,
                    camera=self.camera_model,
                )
                request.plan.set_result(plan)
            except Exception as error:
                request.plan.set_exception(error)

        # A daemon thread, because the process joins an executor's threads at exit even if the model has hung.
        threading.Thread(target=run_inference, daemon=True).start()

    def _receive_plan(self, request: InferenceRequest, now: float, pose: Array) -> None:
        if error := request.plan.exception():
            self.setpoint_generator.hold_position(pose)
            return self._end_mission(f"{POLICY_FAILED}: {str(error).rstrip('.')}")
        latency = now - request.frame.exposure_time
        if latency > MAX_PLAN_AGE_SECONDS:
            self._hold_position("the chunk is too old to fly", pose)
        elif not request.is_canceled:
            plan = request.plan.result()
            self._hold_reason = None
            self._last_plan_time = now
            was_clamped = self.setpoint_generator.follow_plan(plan, request.pose)
            self.log_event(
                "plan",
                pose=request.pose,
                latency=np.array(latency),
                waypoints=plan.waypoints,
                stop=plan.stop,
                confined=was_clamped,
                **({"reply": plan.reply.text} if plan.reply else {}),
            )

    def _hold_position(self, reason: str, pose: Array) -> None:
        """Hold the pose at which `reason` first occurred, so that the setpoint does not drift with the aircraft."""
        if self._hold_reason != reason:
            self.setpoint_generator.hold_position(pose)
        if self._request:
            self._request.is_canceled = True
        self._log_hold(reason)

    def _log_hold(self, reason: str) -> None:
        if self._hold_reason != reason:
            self.log_event("holding", reason=reason)
        self._hold_reason = reason

    def _end_mission(self, reason: str) -> None:
        self._end_reason = reason
        self._end_time = time.monotonic()
        self._log_hold(reason)
