"""The entry point of evaluation: runs a pilot on a source's splits and writes the result files."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from flyvla.config.evaluation import EvalConfig
from flyvla.console import console
from flyvla.datamodules.generation.city import City
from flyvla.datamodules.source import Source
from flyvla.datamodules.vqa.city import CityQuestionSource
from flyvla.datamodules.vqa.source import Conversation, QuestionSource
from flyvla.distributed import SINGLE_PROCESS, DistributedContext
from flyvla.episode import Episode
from flyvla.errors import require
from flyvla.evaluation.closed_loop import ClosedLoopResult, evaluate_closed_loop
from flyvla.evaluation.latency import LatencyModel
from flyvla.evaluation.llm_judge import LlmJudge
from flyvla.evaluation.open_loop import evaluate_open_loop, predict_open_loop
from flyvla.evaluation.output import ANSWERS_FILE, METRICS_FILE, REPORT_FILE, TRAJECTORIES_FILE, lock_output_directory
from flyvla.evaluation.reporting.report import SplitResult, render_report
from flyvla.evaluation.result_cache import EpisodeResultCache
from flyvla.evaluation.splits import EvalSplit, select_splits
from flyvla.evaluation.trajectory_files import format_trajectory_line
from flyvla.evaluation.vqa import format_prediction_line, predict_answers, require_scorable, score_predictions
from flyvla.runtime.pilot import Pilot
from flyvla.storage.trained_episodes import TrainedEpisodes
from flyvla.worlds import require_one_process_per_simulator


def evaluate(
    pilot: Pilot,
    source: Source,
    config: EvalConfig,
    output_directory: Path,
    title: str,
    questions: QuestionSource | None = None,
    baseline: Pilot | None = None,
    distributed: DistributedContext = SINGLE_PROCESS,
    trained_episodes: TrainedEpisodes | None = None,
) -> dict[str, Any]:
    """Evaluate `pilot` on the splits of `source` that `config` selects, and return the metrics.

    It writes `metrics.json`, `flights.jsonl`, `answers.jsonl` and a `report.html` named `title` to
    `output_directory`. After an interruption, a second call with the same `output_directory` resumes.
    `questions` adds VQA metrics. `baseline` runs the same episodes as a further control, and is compared with the
    pilot episode by episode. Episodes are sharded over the ranks of `distributed`, and rank 0 does all other work.
    `trained_episodes` are excluded from every split except `train`.
    """
    compared_pilots = [pilot, baseline] if baseline else [pilot]
    for compared_pilot in compared_pilots:
        LatencyModel(config.latency, config.asynchronous).require_supported(compared_pilot)
    # A reasoning head is evaluated in each of its modes, unless `config.head` selects one.
    pilots = [pilot, *(pilot.flown_by(head) for head in pilot.heads if head != pilot.head and not config.head)]
    trajectory_files = [TRAJECTORIES_FILE, *(f"flights-{head_pilot.head}.jsonl" for head_pilot in pilots[1:])]
    filenames = [METRICS_FILE, ANSWERS_FILE, REPORT_FILE, *trajectory_files]

    # Only rank 0 has an `output`. The other ranks write to the result cache after they have synchronized with it.
    with lock_output_directory(output_directory, filenames) if distributed.is_global_zero else nullcontext() as output:
        preprocessors = [compared_pilot.preprocessor for compared_pilot in compared_pilots]
        splits = select_splits(source, config, preprocessors, trained_episodes or TrainedEpisodes())
        _require_worlds(source, splits, distributed, needs_closed_loop=bool(baseline or config.latency))

        # VQA and head metrics precede the rollouts, so that an error in an LLM judge or in a head is raised early.
        vqa_predictions = {}
        vqa_scores = {}
        if output:
            conversations = _sample_conversations(pilot, questions, source=source, splits=splits, config=config)
            judge = LlmJudge(config.judge) if config.judge and conversations else None
            vqa_predictions = {
                name: predict_answers(pilot.answer_questions, split_conversations, config.batch_size)
                for name, split_conversations in conversations.items()
            }
            lines = [
                format_prediction_line(prediction, name)
                for name, predictions in vqa_predictions.items()
                for prediction in predictions
            ]
            output.write_file(ANSWERS_FILE, "".join(lines))
            vqa_scores = {name: score_predictions(predictions, judge) for name, predictions in vqa_predictions.items()}

        result_cache = EpisodeResultCache(output_directory, distributed)
        head_metrics = {
            split.name: _evaluate_heads(pilot, source, split, config=config, distributed=distributed)
            for split in splits
        }
        results = {
            split.name: _evaluate_split(
                pilots, source, split, config=config, baseline=baseline, result_cache=result_cache
            )
            for split in splits
        }
        metrics = _collect_metrics(pilots, splits, results=results, vqa_scores=vqa_scores, head_metrics=head_metrics)
        # A barrier: the result cache is cleared below, and another rank may still be reading it.
        distributed.all_gather("read")
        if not output:
            return metrics

        output.remove_stale_files([METRICS_FILE, ANSWERS_FILE, *trajectory_files])
        output.write_file(METRICS_FILE, json.dumps(metrics, indent=2, allow_nan=False) + "\n")
        for index, filename in enumerate(trajectory_files):
            pilot_results = {name: split_results[index] for name, split_results in results.items()}
            output.write_file(filename, _format_trajectory_lines(pilot_results))
        head_names = [head_pilot.head if head_pilot.reasoning else None for head_pilot in pilots]
        results_by_head = {
            (name, head_name): result
            for name, split_results in results.items()
            for head_name, result in zip(head_names, split_results, strict=True)
        }
        vqa_only_scores = {name: scores for name, scores in vqa_scores.items() if name not in results}
        report = render_report(
            title,
            results=results_by_head,
            config=config,
            vqa_predictions=vqa_predictions,
            prototypes=pilot.prototypes,
            question_splits=vqa_only_scores,
            head_metrics=head_metrics,
        )
        output.write_file(REPORT_FILE, report)
        result_cache.clear()
    return metrics


def _require_worlds(
    source: Source, splits: Sequence[EvalSplit], distributed: DistributedContext, needs_closed_loop: bool
) -> None:
    worlds = source.get_worlds(episode for split in splits for episode in split.episodes)
    require_one_process_per_simulator(worlds.values(), distributed.world_size)
    for split in splits:
        scenes = {episode.scene for episode in split.episodes}
        scenes_with_worlds = sorted(scenes & worlds.keys())
        require(
            scenes_with_worlds or not needs_closed_loop,
            f"--baseline and eval.latency need closed loop, but the scenes of {split.name} have no world. "
            "Add data.worlds, or remove those options.",
        )
        require(
            len(scenes_with_worlds) in (0, len(scenes)),
            f"Only some scenes of {split.name} have a world. "
            f"Select them with eval.scenes=[{','.join(scenes_with_worlds)}].",
        )


def _collect_metrics(
    pilots: Sequence[Pilot],
    splits: Sequence[EvalSplit],
    *,
    results: Mapping[str, Sequence[SplitResult]],
    vqa_scores: Mapping[str, dict[str, Any]],
    head_metrics: Mapping[str, Mapping[str, dict[str, float]]],
) -> dict[str, Any]:
    """Return the contents of metrics.json."""
    metrics = {}
    for split in splits:
        rollout_metrics = {
            pilot.head: result.metrics for pilot, result in zip(pilots, results[split.name], strict=True)
        }
        for pilot_metrics in rollout_metrics.values():
            pilot_metrics.update(split.summarize_omissions())
        primary_metrics = rollout_metrics[pilots[0].head]
        if split.name in vqa_scores:
            primary_metrics["questions"] = vqa_scores[split.name]
        by_head = dict(rollout_metrics) if pilots[0].reasoning else {}
        for head_name, means in head_metrics[split.name].items():
            # A head may have the name of a reasoning mode, whose rollout metrics then take precedence.
            by_head[head_name] = means | by_head.get(head_name, {})
        metrics[split.name] = primary_metrics | ({"heads": by_head} if by_head else {})
    return metrics | {name: {"questions": scores} for name, scores in vqa_scores.items() if name not in metrics}


def _sample_conversations(
    pilot: Pilot, questions: QuestionSource | None, *, source: Source, splits: Iterable[EvalSplit], config: EvalConfig
) -> dict[str, list[Conversation]]:
    """Return the conversations to evaluate, by the name that they are reported under."""
    if not (questions and config.questions):
        return {}
    if not pilot.supports_vqa:
        console.print("No questions are asked: the policy has no language head.")
        return {}
    # The city's `unseen` is unrelated to a split of that name in another dataset.
    prefix = "city/" if isinstance(questions, CityQuestionSource) and not isinstance(source, City) else ""
    conversations_by_name = {}
    for split in splits:
        if split.name in questions.splits:
            sampled = questions.sample(split.name, config.questions, config.seed)
            conversations = [conversation.scale_box(pilot.preprocessor.template.box_scale) for conversation in sampled]
            require_scorable(conversations, pilot.preprocessor, config.judge)
            conversations_by_name[prefix + split.name] = conversations
        else:
            console.print(f"No questions are asked in {split.name}: questions.splits has no split of that name.")
    return conversations_by_name


def _evaluate_heads(
    pilot: Pilot, source: Source, split: EvalSplit, *, config: EvalConfig, distributed: DistributedContext
) -> dict[str, dict[str, float]]:
    """Return the metrics that the heads of the pilot's policy declare. A bundle has no head code, and so has none."""
    # Evaluating a bundle must not import torch. A TorchBackend can only exist if its module is already imported.
    if "flyvla.policy.torch_backend" not in sys.modules:
        return {}
    from flyvla.policy.torch_backend import TorchBackend

    if not isinstance(pilot.backend, TorchBackend):
        return {}
    policy = pilot.backend.graphs["step"].policy
    if not any(head.metric_names for head in policy.heads.values()):
        return {}
    if not (episodes := _load_episodes_with_frames(source, split, config)):
        console.print(f"Head metrics are not measured in {split.name}: its episodes have no frames.")
        return {}
    from flyvla.evaluation.head_metrics import compute_head_metrics

    return compute_head_metrics(
        policy, episodes, source, batch_size=config.batch_size, seed=config.seed, distributed=distributed
    )


def _evaluate_split(
    pilots: Sequence[Pilot],
    source: Source,
    split: EvalSplit,
    *,
    config: EvalConfig,
    baseline: Pilot | None,
    result_cache: EpisodeResultCache,
) -> Sequence[SplitResult]:
    """Return one result per pilot: closed-loop if the split's scenes have worlds, and otherwise open-loop."""
    if not (worlds := source.get_worlds(split.episodes)):
        predictions = predict_open_loop(pilots[0], split.name, split.episodes, config, result_cache=result_cache)
        protocol_name = source.get_split_info(split.name).protocol
        return [evaluate_open_loop(pilot, predictions, protocol_name) for pilot in pilots]
    results = [
        evaluate_closed_loop(
            pilot,
            split.name,
            split.episodes,
            worlds=worlds,
            protocol=split.protocol,
            config=config,
            result_cache=result_cache,
            baseline=baseline and _match_reasoning_mode(baseline, pilot),
        )
        for pilot in pilots
    ]
    if pilots[0].reasoning:
        # ADE and action accuracy need frames on the expert's path, where the correct action is known.
        if not (episodes := _load_episodes_with_frames(source, split, config)):
            console.print(f"ADE and action accuracy are not measured in {split.name}: its episodes have no frames.")
            return results
        predictions = predict_open_loop(pilots[0], split.name, episodes, config, result_cache=result_cache)
        for pilot, result in zip(pilots, results, strict=True):
            open_loop_metrics = evaluate_open_loop(pilot, predictions).metrics
            result.metrics.update(ade=open_loop_metrics["ade"], actions=open_loop_metrics["actions"])
            result.metrics["intervals"]["ade"] = open_loop_metrics["intervals"]["ade"]
    return results


def _load_episodes_with_frames(source: Source, split: EvalSplit, config: EvalConfig) -> list[Episode]:
    """Return the episodes of `split` with frames like those of training, or none if any of them lacks frames."""
    episode_ids = {episode.id for episode in split.episodes}
    sampled = source.filmed(split.name, split.sample_count, config.seed, config.scenes)
    episodes = [episode for episode in sampled if episode.id in episode_ids]
    return episodes if all(episode.frames for episode in episodes) else []


def _match_reasoning_mode(baseline: Pilot, pilot: Pilot) -> Pilot:
    """Return `baseline` in the mode of `pilot`, if both have a reasoning head."""
    return baseline.flown_by(pilot.head) if baseline.reasoning and pilot.reasoning else baseline


def _format_trajectory_lines(results: Mapping[str, SplitResult]) -> str:
    return "".join(
        format_trajectory_line(
            rollout.flight, split=split, protocol=result.metrics["protocol"], outcome=rollout.score.outcome
        )
        for split, result in results.items()
        if isinstance(result, ClosedLoopResult)
        for rollout in result.rollouts
    )
