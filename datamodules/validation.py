"""The summary of a dataset's contents, and the issues that make episodes invalid."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from flyvla.episode import Episode
from flyvla.errors import UserError
from flyvla.geometry import compute_arc_lengths

MAX_EXAMPLE_COUNT = 5
# In degrees. A larger mean angle between yaw and course is reported.
YAW_ERROR_THRESHOLD = 30

# The values of `DatasetIssue.kind`.
MALFORMED = "malformed"
NO_FRAMES = "no_frames"
UNREADABLE_FRAMES = "unreadable_frames"
ACTION_MISMATCH = "actions_disagree_with_poses"
REPEATED_ID = "repeated_id"

# The exceptions that parsing a malformed record can raise.
PARSE_ERRORS = (UserError, KeyError, IndexError, TypeError, ValueError)


@dataclass(frozen=True)
class DatasetIssue:
    """The reason that one episode is invalid. The field names are stored in `left-out.json`."""

    id: str
    scene: str
    kind: str
    cause: str

    @staticmethod
    def from_parse_error(episode_id: str, scene: str, error: Exception) -> "DatasetIssue":
        """Return the issue of the record `episode_id` in `scene`, whose parsing raised `error`."""
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else str(error)
        return DatasetIssue(id=episode_id, scene=scene, kind=MALFORMED, cause=cause)

    @staticmethod
    def from_episode(episode: Episode, kind: str, cause: str) -> "DatasetIssue":
        """Return an issue of `episode` with the category `kind` and the message `cause`."""
        return DatasetIssue(id=episode.id, scene=episode.scene, kind=kind, cause=cause)

    def __str__(self) -> str:
        return f"{self.id}: {self.cause.rstrip('.')}."


@dataclass(frozen=True)
class TableReport:
    """The rows dropped from the pose table of a valid flight, and the angle between its yaw and its course."""

    id: str
    row_count: int
    dropped_rows: dict[str, int]  # row counts by cause
    yaw_error: float | None  # the mean angle to the course in degrees; None for a hover

    @property
    def notes(self) -> list[str]:
        """The messages for the user. There are none if no row was dropped and yaw follows the course."""
        notes = []
        if self.dropped_rows:
            causes = ", ".join(f"{row_count:,} {cause}" for cause, row_count in self.dropped_rows.items())
            notes.append(f"dropped {sum(self.dropped_rows.values()):,} of {self.row_count:,} rows ({causes})")
        if self.yaw_error and self.yaw_error > YAW_ERROR_THRESHOLD:
            notes.append(f"yaw differs from the course by {self.yaw_error:.0f} degrees on average")
        return notes


@dataclass(frozen=True)
class DatasetScanResult:
    """Episodes and their issues. An episode with an issue is also in `episodes` if it could be parsed."""

    episodes: list[Episode]
    issues: list[DatasetIssue] = field(default_factory=list)
    reports: list[TableReport] = field(default_factory=list)

    @staticmethod
    def from_items(items: Iterable[Episode | DatasetIssue]) -> "DatasetScanResult":
        """Separate `items` into episodes and issues. An episode that repeats an id becomes an issue."""
        result = DatasetScanResult([])
        episode_ids = set()
        for item in items:
            if isinstance(item, DatasetIssue):
                result.issues.append(item)
            elif item.id in episode_ids:
                result.issues.append(DatasetIssue.from_episode(item, REPEATED_ID, "several episodes have this id"))
            else:
                episode_ids.add(item.id)
                result.episodes.append(item)
        return result

    @staticmethod
    def join(results: Iterable["DatasetScanResult"]) -> "DatasetScanResult":
        """Concatenate the episodes, issues and reports of `results`."""
        joined = DatasetScanResult([])
        for result in results:
            joined.episodes.extend(result.episodes)
            joined.issues.extend(result.issues)
            joined.reports.extend(result.reports)
        return joined

    @property
    def valid_episodes(self) -> list[Episode]:
        """The episodes that have no issue."""
        invalid_ids = {issue.id for issue in self.issues}
        return [episode for episode in self.episodes if episode.id not in invalid_ids]

    @property
    def issues_by_category(self) -> dict[str, list[DatasetIssue]]:
        """The issues, grouped by `DatasetIssue.kind`."""
        groups: dict[str, list[DatasetIssue]] = {}
        for issue in self.issues:
            groups.setdefault(issue.kind, []).append(issue)
        return groups

    def compute_path_length(self) -> float:
        """Return the total meters of all valid episodes, including those that only lack frames."""
        invalid_ids = {issue.id for issue in self.issues if issue.kind != NO_FRAMES}
        paths = (episode.poses for episode in self.episodes if episode.id not in invalid_ids)
        return float(sum(compute_arc_lengths(path)[-1] for path in paths))

    def format_summary(self) -> str:
        """Return the totals, the pose table notes and the issues, as text for the terminal."""
        counts = self.to_dict()
        counts["scenes"] = len(counts["scenes"])
        nouns = ("episodes", "steps", "frames", "scenes")
        totals = ", ".join(f"{counts[noun]:,} {noun[:-1] if counts[noun] == 1 else noun}" for noun in nouns)
        return "\n".join(filter(None, [totals, self.format_reports(), self.format_issues()]))

    def format_reports(self) -> str:
        """Return the notes of at most `MAX_EXAMPLE_COUNT` pose tables, one table per line."""
        # Dropping stationary rows is routine, so those reports sort last and do not displace reports of lost data.
        reports = sorted(
            (report for report in self.reports if report.notes),
            key=lambda report: report.dropped_rows.keys() == {"stationary"} and len(report.notes) == 1,
        )
        lines = [f"{report.id}: {'; '.join(report.notes)}." for report in reports[:MAX_EXAMPLE_COUNT]]
        if (omitted_count := len(reports) - MAX_EXAMPLE_COUNT) > 0:
            lines.append(f"{omitted_count:,} more flights have notes. `flyvla data inspect --json` lists all.")
        return "\n".join(lines)

    def format_issues(self, example_count: int = MAX_EXAMPLE_COUNT) -> str:
        """Return the number of issues in each category, with at most `example_count` examples of each."""
        return "\n".join(
            f"{len(issues):,} for {category}{', such as' * (len(issues) > example_count)}:\n  "
            + "\n  ".join(map(str, issues[:example_count]))
            for category, issues in self.issues_by_category.items()
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the summary that `flyvla data inspect --json` prints."""
        groups = self.issues_by_category
        return {
            "episodes": len(self.episodes),
            "steps": sum(len(episode.poses) for episode in self.episodes),
            "frames": sum(len(episode.frames or ()) for episode in self.episodes),
            "path_length": round(self.compute_path_length(), 3),
            "dropped_rows": {report.id: report.dropped_rows for report in self.reports if report.dropped_rows},
            "yaw_error": {report.id: report.yaw_error for report in self.reports},
            "scenes": dict(Counter(episode.scene for episode in self.episodes)),
            "problems": {category: len(issues) for category, issues in groups.items()},
            "faulty": {category: {issue.id: issue.cause for issue in issues} for category, issues in groups.items()},
        }
