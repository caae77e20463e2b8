import pytest
from tokenizers import Tokenizer, models

from flyvla.errors import UserError
from flyvla.runtime.preprocessor import ChatTemplate, ObservationConfig, Preprocessor
from flyvla.trunks.nano import train_tokenizer
from flyvla.vqa import DialogueTurn

TEMPLATE = ChatTemplate(
    opening="<|im_start|>",
    lead="",
    image_opening="",
    image_closing="",
    closing="",
    rows=1,
    columns=1,
    spatial_positions=False,
)
TOKENIZE_FUNCTIONS = {
    "instruction": lambda preprocessor, text: preprocessor.tokenize_instruction(text),
    "question": lambda preprocessor, text: preprocessor.tokenize_dialogue([DialogueTurn("fly", "fly")], text),
    "answer": lambda preprocessor, text: preprocessor.tokenize_dialogue([DialogueTurn("fly", text)]),
    "completion": lambda preprocessor, text: preprocessor.tokenize_completion(text),
}


@pytest.mark.parametrize("text_type", TOKENIZE_FUNCTIONS)
def test_lone_surrogate_raises_printable_user_error(text_type):
    text = "fly \ud83d"
    preprocessor = Preprocessor(ObservationConfig(), TEMPLATE, train_tokenizer([text], 300))
    with pytest.raises(UserError, match=rf"The {text_type} .* U\+D83D at index 4") as error:
        TOKENIZE_FUNCTIONS[text_type](preprocessor, text)
    assert str(error.value).isascii()
    assert TOKENIZE_FUNCTIONS[text_type](preprocessor, "fly \U0001f681")


@pytest.mark.parametrize("text_type", TOKENIZE_FUNCTIONS)
def test_text_with_zero_tokens_is_rejected(text_type):
    preprocessor = Preprocessor(ObservationConfig(), TEMPLATE, Tokenizer(models.BPE({"f": 0}, [])))
    with pytest.raises(UserError, match=f'The {text_type} "stop" encodes to zero tokens'):
        TOKENIZE_FUNCTIONS[text_type](preprocessor, "stop")
