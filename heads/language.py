"""The language head: the trunk's next-token prediction, trained only on answer tokens."""

from dataclasses import dataclass

from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional as F

from flyvla.head import IGNORE_INDEX, Context, Head, HeadShape, VqaTargets


@dataclass
class LanguageHeadConfig:
    """The settings of `LanguageHead`."""

    weight: float = 1.0


class LanguageHead(Head):
    """A head without parameters, which uses the trunk's output layer."""

    Config = LanguageHeadConfig
    learns_navigation = False
    learns_answers = True
    writes_text = True

    def __init__(self, config: LanguageHeadConfig, shape: HeadShape) -> None:
        super().__init__()
        self.config = config

    def answer_losses(self, context: Context, answers: VqaTargets) -> dict[str, Tensor]:
        """Return the cross-entropy of `context` on the labeled tokens of `answers`."""
        return {"answer": compute_token_losses(context, context.hidden, answers.labels).sum()}

    def answer_counts(self, answers: VqaTargets) -> dict[str, Tensor]:
        """Return the number of labeled tokens in `answers`."""
        return {"answer": (answers.labels != IGNORE_INDEX).sum()}


def compute_token_losses(
    context: Context,
    hidden: Float[Tensor, "batch tokens width"],
    labels: Int[Tensor, "batch tokens"],
    temperature: float = 1.0,
) -> Float[Tensor, "batch tokens"]:
    """Return the negative log-probability of `labels` given `hidden`, and zero where a label is `IGNORE_INDEX`.

    The logits come from `context.compute_logits`, divided by `temperature`.
    """
    if context.compute_logits is None:
        raise ValueError("compute_token_losses needs context.compute_logits, which is None.")
    # Logits at every position would take more memory than the rest of the step, with a vocabulary of 250,000.
    has_label = labels != IGNORE_INDEX
    losses = F.cross_entropy(
        context.compute_logits(hidden[has_label]).float() / temperature, labels[has_label], reduction="none"
    )
    return losses.new_zeros(labels.shape).masked_scatter(has_label, losses)
