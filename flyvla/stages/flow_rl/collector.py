"""Collects groups of rollouts through the pilot, and stores the trunk's output for each decision."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from flyvla.evaluation.rollout import PolicyNavigator, RolloutState, run_rollouts
from flyvla.head import Context
from flyvla.heads.action_expert import ActionExpert
from flyvla.policy.graphs import StepGraph
from flyvla.policy.model import Policy
from flyvla.policy.torch_backend import TorchBackend, create_torch_pilot
from flyvla.runtime.pilot import Mission, Pilot
from flyvla.stages.flow_rl.task_sampler import RolloutTask
from flyvla.stages.flow_rl.terms import Rollout
from flyvla.stages.flow_rl.transitions import DenoisingPath, NoiseMask, StochasticFlowSampler
from flyvla.waypoints import Plan
from flyvla.worlds import World


@dataclass(frozen=True)
class RolloutBuffer:
    """One row per decision, with all inputs of an update, so that the trunk does not run again."""

    context: Context
    path: DenoisingPath
    noise_mask: NoiseMask
    rollout_indices: Int[Tensor, " batch"]  # the rollout of each decision

    def __len__(self) -> int:
        return len(self.rollout_indices)

    def __getitem__(self, rows: Tensor) -> "RolloutBuffer":
        mask = self.context.mask[rows]
        # The expert is invariant to token order. Masked tokens are sorted last, and fully masked columns are dropped.
        order = mask.argsort(dim=1, descending=True, stable=True)[:, : int(mask.sum(1).max())]
        hidden = self.context.hidden[rows[:, None], order]
        context = Context(
            hidden=hidden,
            mask=mask.gather(1, order),
            image=hidden[:, :0],
            queries=self.context.queries[rows],
            state=self.context.state[rows],
        )
        return RolloutBuffer(
            context=context,
            path=self.path[rows],
            noise_mask=self.noise_mask[rows],
            rollout_indices=self.rollout_indices[rows],
        )


class StochasticStepGraph(StepGraph):
    """The step graph of `policy` and `head`, which samples `expert` with `sampler` and records every decision."""

    def __init__(self, policy: Policy, head: str, expert: ActionExpert, sampler: StochasticFlowSampler) -> None:
        super().__init__(policy, head)
        self.expert = expert
        self.sampler = sampler
        self.noise_mask = torch.empty(0)  # set by the caller, for the rows of the next call
        self._recorded: dict[str, list[Tensor]] = defaultdict(list)

    def compute(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        """Return the sampled waypoints and stop values for the named `inputs`."""
        context = self.compute_context(inputs)
        path = self.sampler.sample(self.expert, context, inputs["noise"], self.noise_mask)
        self._record(
            hidden=context.hidden,
            mask=context.mask,
            queries=context.queries,
            state=context.state,
            path=path,
            noise_mask=self.noise_mask,
        )
        chunk = self.sampler.head.range.denormalize(path[:, -1])
        return chunk.waypoints, chunk.stop

    def pop_buffer(self, rollout_indices: Sequence[int]) -> RolloutBuffer:
        """Return and clear the recorded decisions. `rollout_indices` gives the rollout of each."""
        tensors = {name: torch.cat(batches) for name, batches in self._recorded.items()}
        self._recorded.clear()
        context = Context(
            hidden=tensors["hidden"],
            mask=tensors["mask"],
            image=tensors["hidden"][:, :0],
            queries=tensors["queries"],
            state=tensors["state"],
        )
        return RolloutBuffer(
            context=context,
            path=tensors["path"],
            noise_mask=tensors["noise_mask"],
            rollout_indices=torch.tensor(rollout_indices, device=tensors["path"].device),
        )

    def _record(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            self._recorded[name].append(tensor)


def collect_rollouts(
    step_graph: StochasticStepGraph,
    tasks: Sequence[RolloutTask],
    worlds: Mapping[str, World],
    channels: Sequence[Sequence[str]],
    group_size: int,
    seed: Sequence[int],
) -> tuple[list[Rollout], RolloutBuffer]:
    """Run `group_size` rollouts of each of `tasks` in `worlds` with `step_graph`, all in one batch.

    `channels` lists the explored channels of each task. A rollout's noise is seeded by `seed` and its index.
    Return the rollouts, ordered by task, and their decisions.
    """
    sampler = step_graph.sampler
    backend = TorchBackend(step_graph.policy, step_graph.head)
    backend.graphs["step"] = step_graph
    pilot = replace(
        create_torch_pilot(step_graph.policy, step_graph.head), backend=backend, noise_shape=sampler.noise_shape
    )
    agent = PolicyNavigator(pilot, seed=0)
    rollout_tasks: list[RolloutTask] = []
    for task, mission in zip(tasks, create_task_missions(pilot, tasks), strict=True):
        for _ in range(group_size):
            state = RolloutState(
                episode=task.episode, world=worlds[task.episode.scene], poses=[task.pose], max_steps=task.max_steps
            )
            agent.missions[state] = mission.fork([*seed, len(rollout_tasks)])
            rollout_tasks.append(task)
    index_by_state = {state: index for index, state in enumerate(agent.missions)}
    noise_masks = torch.stack(list(map(sampler.build_noise_mask, channels))).repeat_interleave(group_size, dim=0)
    rollout_indices: list[int] = []

    def predict_plans(states: Sequence[RolloutState]) -> list[Plan]:
        active_indices = [index_by_state[state] for state in states]
        rollout_indices.extend(active_indices)
        step_graph.noise_mask = noise_masks[active_indices]
        return agent(states)

    run_rollouts(list(index_by_state), predict_plans, pilot.execute)
    rollouts = [Rollout(task, state.flight) for task, state in zip(rollout_tasks, index_by_state, strict=True)]
    return rollouts, step_graph.pop_buffer(rollout_indices)


def create_task_missions(pilot: Pilot, tasks: Sequence[RolloutTask]) -> list[Mission]:
    """Return a mission of `pilot` for each of `tasks`, whose history is the expert's frames before the task's start."""
    missions = pilot.start_all([task.episode.instruction for task in tasks], [0] * len(tasks))
    for task, mission in zip(tasks, missions, strict=True):
        frames = task.episode.frames
        assert frames
        frame_indices = np.flatnonzero(frames.steps < task.start).tolist()
        images = [frames.images[index] for index in frame_indices]
        # As in SFT, the poses lie on the path: a frame's perturbation is not part of the executed motion.
        poses = task.episode.poses[frames.steps[frame_indices]]
        pilot.observe_frames(mission, images, poses, task.episode.frame_camera)
    return missions
