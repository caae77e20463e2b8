"""The model card of a policy directory, in the Hugging Face Hub's format."""

import re
from pathlib import Path

import torch
import yaml

from flyvla import __version__
from flyvla.config.redaction import redact_model_name
from flyvla.policy.model import Policy
from flyvla.trunks.loading import PRETRAINED

CARD_TEMPLATE = """\
# A flyvla policy

It maps a camera frame and an instruction to the next waypoints of a drone, in meters forward, left and up.

| Property | Value |
|---|---|
{rows}

```console
flyvla predict POLICY --image frame.png --instruction "Fly to the red tower."{trust_option}
flyvla eval POLICY{trust_option}
flyvla export POLICY --out bundle{trust_option}
```

POLICY is this directory, or its id on the Hub. `recipe.yaml` has the training settings, with absolute paths and
secrets replaced by `???`.

## Limits

This card reports no metrics: `flyvla eval` measures them. The policy does not avoid obstacles, and is trained only on
the cameras and scenes of its dataset.
"""


def render_model_card(policy: Policy) -> str:
    """Return the README.md of `policy`, with the Hub's YAML front matter."""
    config = policy.config
    observation = config.observation
    trunk = config.trunk
    waypoints = config.waypoints
    base_model = PRETRAINED.get(trunk.name, redact_model_name(trunk.name))
    is_pretrained = trunk.name != "nano" and not trunk.random_weights
    tuning = f"LoRA of rank {trunk.lora.rank}" if trunk.lora else "frozen" if trunk.frozen else "trained in full"
    memory = f"{observation.event_slots} events" if policy.memory else f"{observation.past_frames} past frames"
    spacing = f"{waypoints.spacing:g} m" if waypoints.spacing else "one step of the data"
    rows = {
        "Trunk": f"{_format_code(base_model)}, {'pretrained' if is_pretrained else 'from random weights'}, {tuning}",
        "Heads": ", ".join(_format_code(head.name) for head in config.heads.values()),
        "Parameters": f"{sum(map(torch.numel, policy.parameters())):,}",
        "Input": "{} by {} pixels, and {}".format(*observation.image_size, memory),
        "Output": f"{waypoints.horizon} waypoints, {spacing} apart, of which {waypoints.execute} are executed",
        "Training": f"{policy.trained_steps:,} steps, with flyvla {__version__}",
    }
    metadata = {"library_name": "flyvla", "pipeline_tag": "robotics", "tags": ["drone", "vision-language-action"]}
    # The Hub rejects a card whose base model is not a Hub id.
    if is_pretrained and _is_hub_id(base_model):
        metadata["base_model"] = base_model
    body = CARD_TEMPLATE.format(
        rows="\n".join(f"| {name} | {value} |" for name, value in rows.items()),
        trust_option=" --trust-code" if any(":" in head.name for head in config.heads.values()) else "",
    )
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---\n\n{body}"


def _is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).exists()


def _format_code(text: str) -> str:
    """Escape `text` as inline code, so that a user-supplied name cannot break the Markdown table."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {' '.join(text.split())} {fence}".replace("|", "\\|")
