"""Samples groups of completions. Each prompt runs once, for both sampling and the loss."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import TopPLogitsWarper
from trl.trainer.utils import selective_log_softmax

from flyvla.errors import require, require_positive
from flyvla.head import IGNORE_INDEX, Context
from flyvla.policy.model import Policy, split_completion
from flyvla.policy.observation import EncodedObservation
from flyvla.runtime.preprocessor import TokenizedPrompt
from flyvla.trunks.base import DecoderInput
from flyvla.trunks.small_batch_linear import select_linear_mode


@dataclass
class SamplingConfig:
    """The sampling keys of a GRPO stage."""

    group_size: int = 4
    temperature: float = 0.9
    top_p: float = 0.9
    top_k: int | None = 40

    def __post_init__(self) -> None:
        require_positive(self, "temperature", "top_p", "top_k")
        require(self.top_p <= 1, f"top_p is {self.top_p}, expected at most 1.")
        require(self.group_size >= 2, f"group_size is {self.group_size}, expected at least 2 completions to compare.")


class GroupSampler:
    """Runs `prompt` with its encoded `observation` through `policy`, and keeps the KV cache.

    Row `i * config.group_size + j` of every result is completion `j` of prompt `i`.
    """

    def __init__(
        self, policy: Policy, prompt: TokenizedPrompt[Tensor], observation: EncodedObservation, config: SamplingConfig
    ) -> None:
        self.policy = policy
        self.config = config
        decoder_input = policy.build_decoder_input(prompt, policy.trunk.embed(prompt.ids), observation)
        hidden, cache = policy.trunk(decoder_input)
        self.prompt_indices = torch.arange(len(hidden), device=hidden.device).repeat_interleave(config.group_size)
        self._last_hidden = hidden[:, -1:].index_select(0, self.prompt_indices)
        self._cache = cache.select_rows(self.prompt_indices)
        self._next_position = decoder_input.next_position[self.prompt_indices]
        self._robot_state = observation.state[self.prompt_indices]

    @torch.no_grad()
    def sample_completions(self) -> Int[Tensor, "rows completion"]:
        """Return each completion up to its end token or the token limit, padded with `IGNORE_INDEX`."""
        trunk = self.policy.trunk
        (end_id,) = self.policy.preprocessor.answer_end_ids
        max_length = self.policy.preprocessor.config.max_answer_tokens + 1
        completion_ids = self.prompt_indices.new_full((len(self.prompt_indices), max_length), IGNORE_INDEX)
        hidden = self._last_hidden
        cache = self._cache
        rows = torch.arange(len(completion_ids), device=completion_ids.device)
        with trunk.use_merged_lora(), select_linear_mode(hidden):
            for step in range(max_length):
                token_ids = self._sample_tokens(trunk.compute_logits(hidden[:, -1]).float())
                completion_ids[rows, step] = token_ids
                (unfinished,) = (token_ids != end_id).nonzero(as_tuple=True)
                if not len(unfinished) or step + 1 == max_length:
                    break
                if len(unfinished) < len(rows):
                    rows = rows[unfinished]
                    token_ids = token_ids[unfinished]
                    cache = cache.select_rows(unfinished)
                embeddings = trunk.embed(token_ids[:, None])
                hidden, cache = trunk(DecoderInput.from_text(embeddings, self._next_position[rows] + step), cache)
        return completion_ids[:, : step + 1]

    def compute_log_probs(
        self, completion_ids: Int[Tensor, "rows completion"]
    ) -> tuple[Float[Tensor, "rows completion"], Context]:
        """Return the log-probabilities of `completion_ids` at the sampling temperature, and the head's context."""
        policy = self.policy
        queries = policy.heads[str(policy.reasoning_head_name)].queries
        assert queries is not None
        embeddings = policy.embed_continuation(queries.expand(len(completion_ids), -1, -1), completion_ids)
        decoder_input = DecoderInput.from_text(embeddings, self._next_position)
        continuation_hidden, _ = policy.trunk(decoder_input, self._cache)
        hidden = torch.cat([self._last_hidden, continuation_hidden], dim=1)
        context = Context(
            hidden=hidden,
            mask=decoder_input.mask.new_ones(hidden.shape[:2]),
            image=continuation_hidden[:, :0],
            queries=continuation_hidden,
            state=self._robot_state,
            compute_logits=policy.trunk.compute_logits,
        )
        context = split_completion(context, completion_ids)
        assert context.completion_hidden is not None
        # Logits of padding would take as much memory as those of the completions.
        mask = completion_ids != IGNORE_INDEX
        logits = policy.trunk.compute_logits(context.completion_hidden[mask]).float()
        log_probs = selective_log_softmax(logits[None], completion_ids[mask][None], self.config.temperature)
        return log_probs.new_zeros(mask.shape).masked_scatter(mask, log_probs), context

    def _sample_tokens(self, logits: Float[Tensor, "rows vocabulary"]) -> Int[Tensor, " rows"]:
        # Top-k comes first, so that top-p sorts k logits and not a vocabulary of 250,000.
        candidate_count = min(self.config.top_k or logits.shape[-1], logits.shape[-1])
        logits, token_ids = (logits / self.config.temperature).topk(candidate_count)
        logits = TopPLogitsWarper(self.config.top_p)(token_ids, logits)
        return token_ids.gather(1, torch.multinomial(logits.softmax(-1), 1))[:, 0]


class ReferencePolicy(nn.Module):
    """`policy` at the start of the stage. It copies only the trained weights, which with LoRA are the adapters."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy
        trained = set(policy.trunk.get_language_parameters())
        self.weights = {name: weight.detach().clone() for name, weight in self.named_parameters() if weight in trained}

    def compute_checksum(self) -> float:
        """Return the L1 norm of the copied weights, which identifies them."""
        return sum(float(weight.abs().sum(dtype=torch.float64)) for weight in self.weights.values())

    @torch.no_grad()
    def compute_log_probs(
        self,
        prompt: TokenizedPrompt[Tensor],
        observation: EncodedObservation,
        config: SamplingConfig,
        completion_ids: Tensor,
    ) -> Tensor:
        """Return the log-probabilities of `completion_ids` after `prompt` and `observation`, sampled with `config`."""
        self.weights = {name: weight.to(completion_ids.device) for name, weight in self.weights.items()}
        return torch.func.functional_call(self, self.weights, (prompt, observation, config, completion_ids))

    def forward(
        self,
        prompt: TokenizedPrompt[Tensor],
        observation: EncodedObservation,
        config: SamplingConfig,
        completion_ids: Tensor,
    ) -> Tensor:
        """Do the work of `compute_log_probs`, with the weights that `functional_call` has substituted."""
        return GroupSampler(self.policy, prompt, observation, config).compute_log_probs(completion_ids)[0]
