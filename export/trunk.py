"""Saving a policy's trunk in the format of transformers."""

from pathlib import Path

from transformers import PreTrainedTokenizerFast

from flyvla.policy.serialization import load_policy
from flyvla.storage.files import require_empty_directory, write_directory_atomically, write_json


def save_trunk(policy_path: str | Path, output_directory: str | Path, trust_code: bool = False) -> None:
    """Save the trunk of the policy at `policy_path` to `output_directory`, with any LoRA merged.

    Heads and memory are omitted. Loading a policy with heads from outside flyvla requires `trust_code`.
    """
    require_empty_directory(Path(output_directory))
    policy = load_policy(policy_path, trust_code=trust_code)
    trunk = policy.trunk
    preprocessor = policy.preprocessor
    trunk.merge_lora()
    # Qwen3.5's stock EOS is the end-of-document token, with which generation would run past the end of a turn.
    (end_token_id,) = preprocessor.answer_end_ids
    for config in (trunk.model.config.get_text_config(), trunk.model.generation_config):
        config.eos_token_id = end_token_id
    with write_directory_atomically(Path(output_directory)) as temp_directory:
        trunk.model.save_pretrained(temp_directory)
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=preprocessor.tokenizer, eos_token=trunk.template.answer_end
        )
        tokenizer.save_pretrained(temp_directory)
        write_json(temp_directory / "preprocessor_config.json", trunk.get_image_processor_config())
        require_empty_directory(Path(output_directory))
