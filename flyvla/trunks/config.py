"""The `trunk` section of a recipe."""

from dataclasses import dataclass, field, fields

from flyvla.errors import require, require_positive


@dataclass
class LoraConfig:
    """The low-rank adapters of the decoder's linear layers."""

    rank: int = 16
    alpha: int = 32

    def __post_init__(self) -> None:
        require_positive(self, "rank", "alpha")


@dataclass
class NanoConfig:
    """The dimensions of the `nano` trunk."""

    width: int = 96
    depth: int = 2
    vision_width: int = 72
    vision_depth: int = 1
    head_size: int = 24
    patch: int = 8  # the side of a patch in pixels; one image token covers 2x2 patches
    vocabulary: int = 1024  # the maximum vocabulary size
    init_scale: float = 0.06

    def __post_init__(self) -> None:
        require_positive(self, *(setting.name for setting in fields(self) if setting.name != "vision_depth"))
        require(self.vision_depth >= 0, f"vision_depth is {self.vision_depth}, expected 0 or more.")
        require(self.head_size % 4 == 0, f"head_size is {self.head_size}, expected a multiple of 4.")
        require(
            self.width % self.head_size == self.vision_width % self.head_size == 0,
            f"width is {self.width} and vision_width is {self.vision_width}, "
            f"expected multiples of head_size ({self.head_size}).",
        )


@dataclass
class TrunkConfig:
    """The backbone model, and which of its parameters are trainable."""

    name: str = "nano"  # or smolvlm, qwen3.5, qwen3-vl, or the Hub id or directory of a model of those families
    frozen: bool = False
    lora: LoraConfig | None = None
    random_weights: bool = False  # load the model's config and tokenizer, but not its weights
    nano: NanoConfig = field(default_factory=NanoConfig)

    def __post_init__(self) -> None:
        require(not (self.frozen and self.lora), "frozen and lora are mutually exclusive. Remove one of them.")
        require(
            self.name != "nano" or not (self.frozen or self.lora),
            "nano starts from random weights, so it does not support frozen or lora. Set frozen=false and lora=null.",
        )
