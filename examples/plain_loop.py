"""The flow head and the event memory on another backbone, with no recipe, trunk or Lightning."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from flyvla.datamodules.generation.city import City, CityConfig
from flyvla.episode import Episode
from flyvla.head import Chunk, Context, HeadShape, Targets
from flyvla.heads.flow import FlowConfig, FlowHead
from flyvla.memory import MotionAdaptiveMemory
from flyvla.runtime.events import Event, EventConfig, EventLog
from flyvla.waypoints import WaypointConfig, expert_plans

WIDTH = 64
VOCABULARY_SIZE = 512
CELL_COUNT = 8
EVENTS = EventConfig(count=4, tokens=2)
WAYPOINTS = WaypointConfig()


@dataclass(frozen=True)
class EpisodeTensors:
    """An episode as tensors, with a row for each frame."""

    words: Tensor
    images: Tensor
    events: list[list[Event[int]]]  # the anchors of an event are indices of frames
    ages: Tensor
    chunk: Chunk

    @staticmethod
    def from_episode(episode: Episode) -> "EpisodeTensors":
        frames = episode.frames
        log = EventLog(EVENTS, episode.poses[0], 0)
        events = []
        ages = []
        for frame, step in enumerate(frames.steps):
            log.observe(episode.poses[step], frame)
            events.append(list(log.events))
            ages.append(log.ages)
        plans = expert_plans(episode, frames.steps, frames.poses, WAYPOINTS)
        words = torch.tensor([zlib.crc32(word.encode()) % VOCABULARY_SIZE for word in episode.instruction.split()])
        images = torch.from_numpy(np.stack(list(episode.pictures()))).permute(0, 3, 1, 2) / 255
        chunk = Chunk(torch.tensor(plans.waypoints).float(), torch.tensor(plans.stop).float())
        return EpisodeTensors(
            words=words, images=images, events=events, ages=torch.from_numpy(np.stack(ages)), chunk=chunk
        )


class Navigator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patch_embedding = nn.Conv2d(3, WIDTH, 16, stride=16)
        self.word_embedding = nn.Embedding(VOCABULARY_SIZE, WIDTH)
        self.backbone = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.memory = MotionAdaptiveMemory(EVENTS, WIDTH, CELL_COUNT)
        shape = HeadShape(WIDTH, state_size=1, horizon=WAYPOINTS.horizon)
        self.head = FlowHead(FlowConfig(width=WIDTH, depth=1, prior="motion"), shape)

    def forward(self, batch: EpisodeTensors) -> Context:
        patches = self.patch_embedding(batch.images).flatten(2).mT
        frame_count = len(batch.images)
        slots = torch.zeros(frame_count, EVENTS.count, EVENTS.tokens, WIDTH)
        if events := [event for frame_events in batch.events for event in frame_events]:
            actions = torch.from_numpy(np.stack([event.actions for event in events]))
            anchors = patches[torch.tensor([event.anchors for event in events])].flatten(1, 2)
            slots[batch.ages >= 0] = self.memory.encode(
                actions, torch.tensor([event.length for event in events]), anchors
            )
        text = self.word_embedding(batch.words).expand(frame_count, -1, -1)
        query = self.head.queries.expand(frame_count, -1, -1)
        hidden, _ = self.backbone(torch.cat([text, self.memory.assemble(slots, batch.ages), patches, query], dim=1))
        mask = torch.ones(hidden.shape[:2], dtype=torch.bool)
        return Context(
            hidden, mask, hidden[:, -CELL_COUNT - 1 : -1], queries=hidden[:, -1:], state=torch.zeros(frame_count, 1)
        )


def train(model: Navigator, dataset: list[EpisodeTensors], epochs: int) -> Iterator[float]:
    """Train `model` on `dataset` for `epochs`, and yield the mean loss of each epoch."""
    model.head.fit(batch.chunk for batch in dataset)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for _ in range(epochs):
        total = 0.0
        for batch in dataset:
            loss = sum(model.head.losses(model(batch), Targets(batch.chunk)).values()) / len(batch.images)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        yield total / len(dataset)


def main(episodes: int = 40, epochs: int = 10) -> None:
    dataset = list(
        map(EpisodeTensors.from_episode, City(CityConfig(image_size=[64, 32])).filmed("train", episodes, seed=0))
    )
    model = Navigator()
    for loss in train(model, dataset, epochs):
        print(f"loss {loss:.3f}")
    context = model(dataset[0])
    chunk = model.head.predict(context, torch.randn(len(context.hidden), *model.head.noise_shape))
    print("first waypoint, in meters:", chunk.waypoints[0, 0].tolist())


if __name__ == "__main__":
    main()
