"""Tokenizes VQA conversations. It imports no torch, because evaluating a bundle needs it."""

from flyvla.datamodules.vqa.source import Conversation
from flyvla.errors import UserError
from flyvla.runtime.preprocessor import Preprocessor, TokenizedDialogue


def tokenize_conversation(conversation: Conversation, preprocessor: Preprocessor) -> TokenizedDialogue:
    """Tokenize `conversation` with `preprocessor`, at its box scale. A UserError names the conversation's id."""
    try:
        return preprocessor.tokenize_dialogue(conversation.scale_box(preprocessor.template.box_scale).turns)
    except UserError as error:
        raise UserError(f"{conversation.id}: {error}") from error
