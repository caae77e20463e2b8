"""The VQA training dataset: one sample per conversation, with labels on the answer tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from flyvla.datamodules.batch import MicroBatch
from flyvla.datamodules.grounding_labels import GroundingLabel, GroundingLabeler, stack_grounding_labels
from flyvla.datamodules.vqa.source import QuestionSource
from flyvla.datamodules.vqa.tokenization import tokenize_conversation
from flyvla.geometry import Array
from flyvla.head import IGNORE_INDEX, VqaTargets
from flyvla.policy.observation import Observation
from flyvla.runtime.preprocessor import Preprocessor, TokenizedDialogue


@dataclass(frozen=True)
class VqaSample:
    """A tokenized conversation and its resized image. Its length is the token count."""

    dialogue: TokenizedDialogue
    image: Array
    grounding_label: GroundingLabel | None

    def __len__(self) -> int:
        return len(self.dialogue)


class VqaDataset:
    """The training split of `source`, encoded by `preprocessor`.

    If `with_grounding_labels` is true, conversations that have a `subject` also get targets for the grounding head.
    """

    def __init__(self, source: QuestionSource, preprocessor: Preprocessor, with_grounding_labels: bool) -> None:
        self._conversations = source.read("train")
        self._preprocessor = preprocessor
        episodes = source.get_episodes()
        template = preprocessor.template
        self._grounding_labeler = (
            GroundingLabeler(episodes, template.rows, template.columns) if with_grounding_labels and episodes else None
        )

    def __len__(self) -> int:
        return len(self._conversations)

    def sample(self, index: int) -> VqaSample:
        """Load and encode conversation `index`."""
        conversation = self._conversations[index]
        grounding_label = None
        if self._grounding_labeler and (subject := conversation.subject):
            grounding_label = self._grounding_labeler.build_label(
                subject.episode, subject.frame_index, subject.landmark_indices
            )
        image = self._preprocessor.resize_image(conversation.load_image())
        dialogue = tokenize_conversation(conversation, self._preprocessor)
        return VqaSample(dialogue=dialogue, image=image, grounding_label=grounding_label)

    def collate(self, samples: Sequence[VqaSample]) -> MicroBatch[VqaTargets]:
        """Pad and stack `samples` into one micro-batch."""
        prompt = self._preprocessor.build_question_prompt([sample.dialogue for sample in samples])
        labels = np.full_like(prompt.ids, IGNORE_INDEX)
        for row, sample in zip(labels, samples, strict=True):
            dialogue = sample.dialogue
            # The label of each position is the next token.
            row[-len(dialogue.tail) - 1 : -1] = np.where(dialogue.answer_mask, dialogue.tail, IGNORE_INDEX)
        observation = Observation.from_questions(prompt, [sample.image for sample in samples])
        grounding_targets = stack_grounding_labels([sample.grounding_label for sample in samples])
        return MicroBatch(observation, VqaTargets(torch.from_numpy(labels), grounding_targets))
