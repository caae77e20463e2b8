"""Concurrent, resumable requests to a teacher model. Each result is appended to a file when it arrives."""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

from filelock import FileLock, Timeout

from flyvla.action_scale import OPENFLY_SCALE
from flyvla.console import track_progress
from flyvla.datamodules.reasoning.chat_client import ChatClient
from flyvla.datamodules.reasoning.teacher_prompts import (
    REQUEST_CLASSES,
    AnnotationConfig,
    AnnotationRequest,
    RejectedResponseError,
)
from flyvla.episode import Episode
from flyvla.errors import UserError, require
from flyvla.storage.cache import compute_hash

MAX_ATTEMPTS = 2
MAX_TOKENS = 256
SAMPLE_SEED = 0
RECORD_PREFIX = b'{"labels": "model-labelled"'

Record = dict[str, Any]


def run_annotation_job(
    teacher: ChatClient,
    task: str,
    config: AnnotationConfig,
    episodes: Sequence[Episode],
    output_path: Path,
    limit: int | None = None,
) -> Counter[str]:
    """Request from `teacher` the annotations of `episodes` that `output_path` lacks, and append them to it.

    `task` is a key of `REQUEST_CLASSES`, and `config` holds the recipe sections that the requests depend on.
    If `limit` is set, request only a sample of that size, stratified by scene.

    Return the record counts: "kept" and "rejected" in this call, and "before" for earlier calls.
    """
    paths = {"kept": output_path, "rejected": get_rejected_path(output_path)}
    job_id = _compute_job_id(task, config)
    metadata = {"labels": "model-labelled", "teacher": teacher.config.model, "job": job_id}
    output_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(output_path.with_name(f".{output_path.name}.lock"), timeout=0):
            completed_keys = {key for path in paths.values() for key in _recover_completed_keys(path, job_id)}
            candidates = REQUEST_CLASSES[task].iter_requests(config, episodes)
            if limit is not None:
                candidates = _shuffle_by_scene(candidates)
            remaining = (
                request for request in candidates if (request.episode.id, request.frame_index) not in completed_keys
            )
            requests = list(itertools.islice(remaining, limit))
            counts = Counter(before=len(completed_keys))
            records = _map_concurrently(partial(_request_record, teacher), requests, teacher.config.concurrency)
            for record in track_progress(records, f"Writing {task}", len(requests)):
                status = "rejected" if "rejected" in record else "kept"
                with paths[status].open("a", encoding="utf-8") as file:
                    file.write(json.dumps({**metadata, **record}) + "\n")
                counts[status] += 1
    except Timeout as error:
        raise UserError(f"Another process is writing {output_path}. Wait for it, or pass a different --out.") from error
    return counts


def get_rejected_path(output_path: Path) -> Path:
    """Return the path of the file, next to `output_path`, that stores the rejected responses."""
    return output_path.with_name(f"{output_path.stem}.rejected{output_path.suffix}")


def _shuffle_by_scene(requests: Iterable[AnnotationRequest]) -> Iterator[AnnotationRequest]:
    """Return `requests` in a seeded random order that is round-robin over the scenes."""
    rng = Random(SAMPLE_SEED)
    requests_by_scene: dict[str, list[AnnotationRequest]] = defaultdict(list)
    for request in requests:
        requests_by_scene[request.episode.scene].append(request)
    ranked_requests: list[tuple[int, AnnotationRequest]] = []
    for scene_requests in rng.sample(list(requests_by_scene.values()), len(requests_by_scene)):
        rng.shuffle(scene_requests)
        ranked_requests += enumerate(scene_requests)
    return (request for _, request in sorted(ranked_requests, key=lambda pair: pair[0]))


def _request_record(teacher: ChatClient, request: AnnotationRequest) -> Record:
    """Return the first valid response to `request`, or a record of the last rejection after `MAX_ATTEMPTS`."""
    key_fields = {"episode": request.episode.id, "frame": request.frame_index}
    content = request.build_content()
    for _ in range(MAX_ATTEMPTS):
        response = teacher.request_completion(content, max_tokens=MAX_TOKENS)
        try:
            if response is None:
                raise RejectedResponseError(f"the response exceeds {MAX_TOKENS} tokens")
            return {**key_fields, **request.parse_response(response)}
        except RejectedResponseError as error:
            reason = str(error)
    return {**key_fields, "rejected": reason, "reply": response}


def _map_concurrently(
    function: Callable[[AnnotationRequest], Record], requests: Sequence[AnnotationRequest], concurrency: int
) -> Iterator[Record]:
    """Yield `function(request)` in completion order, with at most `concurrency` calls running.

    After an exception no call is started. Running calls are already billed, so their results are yielded first.
    """
    pending = iter(requests)
    error = None
    with ThreadPoolExecutor(concurrency) as pool:
        running = {pool.submit(function, request) for request in itertools.islice(pending, concurrency)}
        while running:
            finished, running = wait(running, return_when=FIRST_COMPLETED)
            error = error or next(filter(None, (future.exception() for future in finished)), None)
            yield from (future.result() for future in finished if not future.exception())
            if not error:
                running |= {pool.submit(function, request) for request in itertools.islice(pending, len(finished))}
    if error:
        raise error


def _compute_job_id(task: str, config: AnnotationConfig) -> str:
    """Hash the settings that must be equal for two jobs to share an output file. Each record stores the result."""
    action_settings = (config.waypoints.spacing, config.relabel) if task == "rationales" else None
    if action_settings and config.waypoints.action_scale != OPENFLY_SCALE:
        return compute_hash((task, action_settings, config.waypoints.action_scale))[:12]
    return compute_hash((task, action_settings))[:12]


def _recover_completed_keys(path: Path, job_id: str) -> set[tuple[str, int | None]]:
    """Return the (episode id, frame index) of each record in `path`, and truncate a partially written last line."""
    if not path.exists():
        return set()
    keys = set()
    valid_size = 0
    mismatch_message = (
        f"{path} contains data of another task or other settings, and was not modified. Pass a different --out."
    )
    with path.open("r+b") as file:
        for line in file:
            try:
                record = json.loads(line) if line.strip() else None
            except (ValueError, RecursionError):
                is_partial_record = not line.endswith(b"\n") and line.startswith(RECORD_PREFIX[: len(line)])
                require(is_partial_record, mismatch_message)
                file.truncate(valid_size)
                break
            if record is not None:
                require(isinstance(record, dict) and record.get("job") == job_id, mismatch_message)
                keys.add((record["episode"], record["frame"]))
            if not line.endswith(b"\n"):
                file.write(b"\n")
            valid_size += len(line)
    return keys
