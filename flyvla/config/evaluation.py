"""The `eval` section of a recipe."""

from dataclasses import dataclass, field

from flyvla.config.chat_client import ChatClientConfig
from flyvla.errors import require, require_at_most, require_choice, require_positive
from flyvla.protocols import PROTOCOLS

DEFAULT_EPISODE_COUNT = 300  # per generated split
MAX_EPISODE_COUNT = 1_000_000
UPPER_LIMITS = {
    "episodes": MAX_EPISODE_COUNT,
    "batch_size": 100_000,
    "questions": 1_000_000,
    "flow_steps": 10_000,
    "latency": 10_000,
}


@dataclass
class EvalConfig:
    """The settings of `flyvla eval`."""

    splits: list[str] = field(default_factory=lambda: ["unseen"])
    # The maximum per split. None selects all episodes of a recorded split, and DEFAULT_EPISODE_COUNT otherwise.
    episodes: int | None = None
    scenes: list[str] = field(default_factory=list)  # empty selects all scenes
    seed: int = 0
    head: str | None = None  # None selects the first head that predicts waypoints
    flow_steps: int | None = None  # None keeps the policy's setting
    protocol: str | None = None  # None selects the benchmark's protocol, or openflyv2 if it has none
    latency: int = 0  # the simulated inference time of one chunk, in waypoints
    asynchronous: bool = True  # whether the drone executes waypoints during inference, instead of waiting
    controls: bool = True  # whether to also evaluate the control conditions
    batch_size: int = 50
    report_flights: int = 300  # trajectories plotted per split, failures first
    questions: int = 300  # per VQA task, if the recipe has a `questions` section
    judge: ChatClientConfig | None = None

    def __post_init__(self) -> None:
        require_positive(self, "episodes", "flow_steps", "batch_size", "report_flights")
        require(self.splits, "splits is empty, expected at least one split name.")
        for key, value in {"seed": self.seed, "latency": self.latency, "questions": self.questions}.items():
            require(value >= 0, f"{key} is {value}, expected 0 or more.")
        for key, limit in UPPER_LIMITS.items():
            require_at_most(self, key, limit)
        if self.protocol is not None:
            require_choice("protocol", self.protocol, PROTOCOLS)
