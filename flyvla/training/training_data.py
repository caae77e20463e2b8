"""A recipe's training data, read once for all of its stages."""

from collections.abc import Sequence

from flyvla.config.schema import Recipe
from flyvla.console import console
from flyvla.datamodules.dataset import NavigationDataset
from flyvla.datamodules.generation.base import GeneratedSource
from flyvla.datamodules.history import fit_history_spacing
from flyvla.datamodules.readers.annotated import AnnotatedReader
from flyvla.datamodules.source import Source
from flyvla.datamodules.step_batches import TrainingDatasets
from flyvla.datamodules.token_limits import filter_tokenizable
from flyvla.datamodules.vqa.dataset import VqaDataset
from flyvla.datamodules.vqa.source import Conversation, QuestionSource
from flyvla.datamodules.vqa.tokenization import tokenize_conversation
from flyvla.errors import require
from flyvla.evaluation.vqa import require_scorable
from flyvla.head import GROUNDING
from flyvla.policy.model import Policy
from flyvla.storage.cache import compute_hash
from flyvla.storage.trained_episodes import TrainedEpisodes
from flyvla.training.text_supervision import TextSupervision
from flyvla.trunks.base import Trunk


class TrainingData:
    """Opens the sources of `recipe`. Episodes are generated or read by the first call of `create_datasets`."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.source: Source = recipe.data.build()
        self.questions: QuestionSource | None = recipe.questions.build(self.source) if recipe.questions else None
        self.conversations: Sequence[Conversation] = self.questions.get_preview() if self.questions else ()
        self.text_supervision = TextSupervision.from_recipe(recipe, self.source)
        self._trunk: Trunk | None = None  # whose tokenizer and cameras the episodes were read for

    def create_datasets(self, policy: Policy, stage_name: str) -> TrainingDatasets:
        """Return the datasets of `stage_name`, and store their cameras and history spacing in `policy`."""
        if policy.trunk is not self._trunk:
            self._check_recipe(policy)
            self._read_episodes(policy)
        policy.cameras = self._cameras
        self._match_history_spacing(policy, stage_name)
        navigation = NavigationDataset.from_policy(self._episodes, policy, self._labeler, self.source)
        return TrainingDatasets(navigation, self._vqa_dataset, self.source)

    def compute_fingerprint(self, datasets: TrainingDatasets) -> str:
        """Return a hash of everything that `datasets` teach, except for pixels."""
        turns = (conversation.turns for conversation in self.conversations)
        return compute_hash(datasets.navigation.fingerprint.encode(), *turns)

    def record_episodes(self) -> TrainedEpisodes:
        """Return the record of the training episodes that evaluation must exclude."""
        # Generated splits are disjoint by construction, and those of a benchmark are defined by its publisher.
        if isinstance(self.source, GeneratedSource | AnnotatedReader):
            return TrainedEpisodes()
        return TrainedEpisodes.from_episodes(self._episodes)

    def _read_episodes(self, policy: Policy) -> None:
        self._labeler = self.text_supervision.build_labeler(policy)
        episodes, self._cameras = self.text_supervision.read_episodes(policy.cameras)
        self._episodes = filter_tokenizable(episodes, policy.preprocessor, self.source.lenient)
        self._vqa_dataset = None
        if self.questions:
            self._vqa_dataset = VqaDataset(self.questions, policy.preprocessor, GROUNDING in policy.target_names)
        self._trunk = policy.trunk

    def _match_history_spacing(self, policy: Policy, stage_name: str) -> None:
        """Store the spacing that the training frames really have, so that inference uses the same."""
        observation = policy.config.observation
        if not observation.past_frames:
            return
        spacing = fit_history_spacing(self._episodes, observation, policy.config.waypoints)
        if spacing != observation.history_spacing:
            console.print(
                f"Stage {stage_name}: past frames are {spacing:g} m apart, in training and in flight. "
                f"observation.history_spacing={observation.history_spacing:g} would need denser frames."
            )
            observation.history_spacing = spacing

    def _check_recipe(self, policy: Policy) -> None:
        """Report conflicts now, including those of evaluation, which would otherwise appear hours later."""
        recipe = self.recipe
        questions = self.questions
        for split in recipe.eval.splits:
            self.source.require_split(split)
        policy.resolve_action_head(recipe.eval.head)
        require(
            not (recipe.trunk.frozen and (policy.reasoning or questions)),
            "trunk.frozen=true conflicts with text losses (questions or a head's completion), which need a "
            "trainable trunk. Use trunk.lora instead.",
        )
        if not questions:
            require(recipe.start or not policy.writes_text, "The language head needs a `questions` section.")
            return
        require(policy.writes_text, "No head learns from `questions`. Add heads.language={}.")
        for conversation in self.conversations:
            tokenize_conversation(conversation, policy.preprocessor)
        if recipe.eval.questions and not questions.is_generated:
            for split in set(recipe.eval.splits) & set(questions.splits):
                require_scorable(questions.read(split), policy.preprocessor, recipe.eval.judge)
