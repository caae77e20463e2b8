"""Loads the text that a recipe trains on: replacement instructions, and a reasoning head's rationales."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from flyvla.actions import ACTIONS
from flyvla.config.schema import Recipe
from flyvla.console import console
from flyvla.datamodules.reasoning.annotation_files import apply_instructions, read_instructions, read_rationales
from flyvla.datamodules.reasoning.ground_truth import get_rationale_vocabulary
from flyvla.datamodules.reasoning.labels import Rationales, ReasoningLabeler
from flyvla.datamodules.source import Source
from flyvla.datamodules.views import configure_views, reproject_episodes
from flyvla.episode import Camera, Episode
from flyvla.errors import UserError, require
from flyvla.policy.model import Policy
from flyvla.replies import format_completion


@dataclass(frozen=True)
class TextSupervision:
    """The contents of the files in `recipe.annotations`, and the `source` whose episodes they annotate."""

    recipe: Recipe
    source: Source
    instructions: dict[str, str] = field(default_factory=dict)  # by episode id
    rationales: Rationales | None = None

    @staticmethod
    def from_recipe(recipe: Recipe, source: Source, with_completions: bool = True) -> "TextSupervision":
        """Read the annotation files of `recipe` for `source`. Without `with_completions`, rationales are ignored."""
        paths = recipe.annotations
        reasoning = recipe.reasoning
        needs_rationales = with_completions and reasoning and reasoning.thinking
        if needs_rationales and not (paths.rationales or source.has_landmarks):
            head_name = str(recipe.reasoning_head_name)
            setting = recipe.heads[head_name].factory.no_rationale_setting
            alternative = f" To train without rationales, add heads.{head_name}.{setting}." if setting else ""
            raise UserError(
                f"heads.{head_name} learns rationales, but the data have none. Generate them with a teacher model:\n"
                "  flyvla data annotate RECIPE [KEY=VALUE ...] --url URL --model NAME --out rationales.jsonl\n"
                f"and add annotations.rationales=rationales.jsonl.{alternative}"
            )
        if paths.rationales and with_completions and not needs_rationales:
            console.print("annotations.rationales is not used: no head of this recipe writes a rationale.")
        return TextSupervision(
            recipe=recipe,
            source=source,
            instructions=read_instructions(Path(paths.instructions)) if paths.instructions else {},
            rationales=read_rationales(Path(paths.rationales)) if needs_rationales and paths.rationales else None,
        )

    def read_episodes(self, inherited_views: Sequence[Camera] = ()) -> tuple[list[Episode], list[Camera]]:
        """Return the annotated, reprojected training episodes and their views, which prefer `inherited_views`."""
        image_size = self.recipe.observation.image_size
        views = configure_views(self.source, inherited_views, image_size)
        return self._apply_annotations(reproject_episodes(self.source.read("train"), views, image_size)), views

    def get_completion_texts(self) -> Iterable[str]:
        """Return enough completion text to train a tokenizer on."""
        if not self.recipe.reasoning:
            return ()
        if self.rationales:
            return [*ACTIONS, *(str(label.rationale) for label in self.rationales.values())]
        return [*ACTIONS, *get_rationale_vocabulary()]

    def build_labeler(self, policy: Policy) -> ReasoningLabeler | None:
        """Return the labeler for the reasoning head of `policy`, if any. Every rationale must fit its token limit."""
        if not (reasoning := policy.reasoning):
            return None
        for (episode_id, frame_index), label in (self.rationales or {}).items():
            try:
                policy.preprocessor.tokenize_completion(format_completion(label.rationale, label.action))
            except UserError as error:
                raise UserError(f"Episode {episode_id}, frame {frame_index}: {error}") from error
        return ReasoningLabeler(
            policy.config.waypoints, relabel=reasoning.relabel, thinking=reasoning.thinking, rationales=self.rationales
        )

    def _apply_annotations(self, episodes: list[Episode]) -> list[Episode]:
        if self.rationales is not None:
            frame_keys = [(episode.id, index) for episode in episodes for index in range(len(episode.frames or ()))]
            annotated_count = sum(key in self.rationales for key in frame_keys)
            require(
                annotated_count,
                f"annotations.rationales={self.recipe.annotations.rationales} names none of the training frames. "
                "Annotate the data of this recipe.",
            )
            console.print(f"Training on the {annotated_count:,} of {len(frame_keys):,} frames that have a rationale.")
        if self.instructions:
            episodes = apply_instructions(episodes, self.instructions)
        return [
            replace(episode, has_generated_text=False)
            if self.rationales or episode.id in self.instructions
            else episode
            for episode in episodes
        ]
