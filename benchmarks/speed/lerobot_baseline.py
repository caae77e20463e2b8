"""LeRobot's SmolVLA. This module runs in LeRobot's environment, so it must not import flyvla."""

from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.smolvla.configuration_smolvla import SmolVLAConfig
from lerobot.policies.smolvla.modeling_smolvla import SmolVLAPolicy

from .timer import RoundTimer


def time_smolvla(timer: RoundTimer, trajectory_path: str, word_count: int, **settings: Any) -> None:
    """Predict one action chunk per round from the frames in `trajectory_path`, with `settings` for `SmolVLAConfig`.

    The instruction has `word_count` words and is tokenized once. LeRobot's normalizers are omitted.
    """
    with np.load(trajectory_path) as arrays:
        frames = arrays["frames"]
        instruction = " ".join(str(arrays["text"]).split()[:word_count])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    input_features = {
        "observation.images.front": PolicyFeature(FeatureType.VISUAL, (3, *frames.shape[1:3])),
        "observation.state": PolicyFeature(FeatureType.STATE, (5,)),
    }
    output_features = {"action": PolicyFeature(FeatureType.ACTION, (4,))}
    config = SmolVLAConfig(
        input_features=input_features, output_features=output_features, device=device, load_vlm_weights=True, **settings
    )
    policy = SmolVLAPolicy(config).to(device).eval()
    # It loads in bf16, which most CPUs emulate much more slowly than they run fp32.
    policy = policy.float() if device == "cpu" else policy
    model = policy.model.vlm_with_expert
    token_ids = model.processor.tokenizer(instruction + "\n", return_tensors="pt")["input_ids"].to(device)
    timer.end_round(
        version=version("lerobot"), expert_parameter_count=sum(map(torch.numel, model.lm_expert.parameters()))
    )
    for frame in frames:
        batch = {
            "observation.images.front": torch.from_numpy(frame).to(device).permute(2, 0, 1)[None] / 255,
            "observation.state": torch.zeros(1, 5, device=device),
            "observation.language.tokens": token_ids,
            "observation.language.attention_mask": torch.ones_like(token_ids, dtype=torch.bool),
        }
        with torch.inference_mode():
            policy.predict_action_chunk(batch).cpu()
        timer.end_round()
