"""The policy: one trunk, an optional event memory, and any number of heads."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from jaxtyping import Float, Int
from tokenizers import Tokenizer
from torch import Tensor, nn

from flyvla.actions import NO_ACTION
from flyvla.config.registry import ComponentSpec
from flyvla.episode import Camera
from flyvla.errors import require, require_choice
from flyvla.head import IGNORE_INDEX, Context, Head, HeadShape
from flyvla.memory import MotionAdaptiveMemory
from flyvla.policy.observation import EncodedObservation, Observation, SharedPrefixes
from flyvla.runtime.history import STATE_SIZE
from flyvla.runtime.preprocessor import ObservationConfig, Preprocessor, TokenizedPrompt
from flyvla.runtime.reasoning import ReasoningSpec
from flyvla.trunks.base import DecoderInput, KvCache, Trunk, pad_levels
from flyvla.trunks.config import TrunkConfig
from flyvla.waypoints import WaypointConfig


@dataclass(frozen=True)
class PolicyConfig:
    """The recipe sections that define a policy's architecture."""

    trunk: TrunkConfig
    observation: ObservationConfig
    waypoints: WaypointConfig
    heads: Mapping[str, ComponentSpec]

    def get_head_setting(self, head_name: str, key: str) -> Any:
        """Return the setting `key` of the head `head_name`, or None if its `Config` declares no such field."""
        return asdict(self.heads[head_name].config).get(key)

    def with_head_setting(self, key: str, value: Any) -> "PolicyConfig":
        """Return a copy with `key` set to `value` in every head whose `Config` declares that field."""
        changed_heads = {
            name: replace(head, config=replace(head.config, **{key: value}))
            for name, head in self.heads.items()
            if key in asdict(head.config)
        }
        require(changed_heads, f'None of the policy\'s heads has the setting "{key}". Remove {key}={value}.')
        return replace(self, heads={**self.heads, **changed_heads})


@dataclass(frozen=True)
class PrefixCache:
    """The hidden states and the KV cache of the first tokens of a prompt."""

    hidden: Float[Tensor, "batch tokens width"]
    state: KvCache


class Policy(nn.Module):
    """The model that `config` describes, built on `trunk` and its `tokenizer`."""

    def __init__(self, config: PolicyConfig, trunk: Trunk, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.config = config
        self.trunk = trunk
        self.preprocessor = Preprocessor(config.observation, trunk.template, tokenizer)
        shape = HeadShape(
            width=trunk.width,
            state_size=STATE_SIZE,
            horizon=config.waypoints.horizon,
            action_scale=config.waypoints.action_scale,
            image_grid=(trunk.template.rows, trunk.template.columns),
        )
        heads = {name: head.build(shape) for name, head in config.heads.items()}
        for name, head in heads.items():
            _validate_capabilities(name, head)
        self.heads: Mapping[str, Head] = nn.ModuleDict(heads)  # type: ignore[assignment]

        observation = config.observation
        cell_count = trunk.template.rows * trunk.template.columns
        self.memory = (
            MotionAdaptiveMemory(observation.events, trunk.width, cell_count) if observation.event_slots else None
        )
        self.actions = nn.Embedding(NO_ACTION + 1, trunk.width) if observation.past_actions else None
        if self.actions:
            nn.init.normal_(self.actions.weight, std=0.02)

        reasoning_head_names = [name for name, head in heads.items() if head.reasoning]
        require(
            len(reasoning_head_names) <= 1,
            f"The heads {' and '.join(reasoning_head_names)} each write a completion, expected at most one. Keep one.",
        )
        self.reasoning_head_name = next(iter(reasoning_head_names), None)
        self.cameras: list[Camera] = []  # the views that it was trained with
        self.trained_steps = 0

    @property
    def reasoning(self) -> ReasoningSpec | None:
        """The settings of the head that writes a completion, if there is one."""
        return self.heads[self.reasoning_head_name].reasoning if self.reasoning_head_name else None

    @property
    def writes_text(self) -> bool:
        """Whether the policy can answer questions."""
        return any(head.writes_text for head in self.heads.values())

    @property
    def target_names(self) -> tuple[str, ...]:
        """The union of the heads' `target_names`."""
        return tuple(dict.fromkeys(name for head in self.heads.values() for name in head.target_names))

    def inherit_weights(self, previous: "Policy") -> None:
        """Copy the weights and statistics of every module that `previous`, which shares this trunk, also has."""
        state = self.state_dict()
        inherited = {
            key: value for key, value in previous.state_dict().items() if key in state and not key.startswith("trunk.")
        }
        if previous.config.waypoints.action_scale != self.config.waypoints.action_scale:
            for name, head in self.heads.items():
                for key in head.action_scale_keys:
                    inherited.pop(f"heads.{name}.{key}", None)
        for key, value in inherited.items():
            require(
                value.shape == state[key].shape,
                f"{key} is {list(value.shape)} in the earlier policy and {list(state[key].shape)} in this one. "
                "Keep its size, or give the head another name to train a new one.",
            )
        self.load_state_dict(inherited, strict=False)
        self.trained_steps = previous.trained_steps

    def to_manifest(self) -> dict[str, Any]:
        """Return the manifest entries that a policy directory and a bundle have in common."""
        return {
            "trained_steps": self.trained_steps,
            "cameras": [asdict(camera) for camera in self.cameras],
            "observation": asdict(self.config.observation),
            "waypoints": asdict(self.config.waypoints),
        }

    def resolve_action_head(self, name: str | None = None) -> str:
        """Return the key of the waypoint-predicting head with the name or alias `name`, by default the first."""
        action_heads = {key: head for key, head in self.heads.items() if head.noise_shape is not None}
        require(action_heads, "None of the policy's heads predicts waypoints. Add one, such as heads.flow={}.")
        if not name:
            return next(iter(action_heads))
        key_by_name = {key: key for key in action_heads}
        key_by_name |= {alias: key for key, head in action_heads.items() for alias in head.aliases}
        require_choice("action head", name, key_by_name)
        return key_by_name[name]

    def forward(
        self,
        observation: Observation,
        past_gradients: bool = True,
        completion_ids: Int[Tensor, "batch completion"] | None = None,
        head_names: Iterable[str] | None = None,
    ) -> dict[str, Context]:
        """Return the context of `observation` for each of `head_names`, by default the heads that learn navigation.

        With `past_gradients`, gradients reach the vision tower through past frames too.
        Only the reasoning head attends to `completion_ids`.
        """
        if head_names is None:
            head_names = [name for name, head in self.heads.items() if head.learns_navigation]
        prompt = observation.prompt
        encoded = self.encode_observation(observation, past_gradients)
        text_embeddings = self.trunk.embed(prompt.ids)
        prefix = None
        for shared in filter(None, (observation.instruction_prefixes, observation.history_prefixes)):
            decoder_input = self.build_decoder_input(prompt, text_embeddings, encoded)
            prefix = self._extend_prefix(prefix, decoder_input[: -shared.suffix_length], shared)
            text_embeddings = text_embeddings[:, -shared.suffix_length :]
        return self.compute_contexts(
            head_names, prompt, text_embeddings, encoded, prefix=prefix, completion_ids=completion_ids
        )

    def compute_vqa_context(self, observation: Observation) -> Context:
        """Return the context of the VQA batch `observation`, whose prompts may include answer tokens."""
        prompt = observation.prompt
        encoded = self.encode_observation(observation)
        hidden, _ = self.trunk(self.build_decoder_input(prompt, self.trunk.embed(prompt.ids), encoded))
        return self.build_context(prompt, encoded, hidden, None)

    def encode_observation(self, observation: Observation, past_gradients: bool = True) -> EncodedObservation:
        """Encode the images and events of `observation`. Without `past_gradients`, past frames are detached."""
        images = observation.images
        batch_size = len(observation.state)
        if observation.image_features is not None:
            features = observation.image_features
        elif past_gradients or len(images) == batch_size:
            features = self.trunk.encode_images(images)
        else:
            with torch.no_grad():
                past_features = self.trunk.encode_images(images[batch_size:])
            features = torch.cat([self.trunk.encode_images(images[:batch_size]), past_features])
        encoded = EncodedObservation(
            frames=list(_select_rows(features, observation.frames).unbind(1)),
            state=observation.state,
            past_actions=self.embed_actions(observation.past_actions),
        )
        if not (self.memory and (events := observation.events)):
            return encoded
        anchor_features = _select_rows(features[:, 0], events.anchors).flatten(1, 2)
        embeddings = self.memory.encode(events.actions, events.lengths, anchor_features)
        empty_slots = embeddings.new_zeros(*events.ages.shape, *embeddings.shape[1:])
        return replace(encoded, events=empty_slots.index_put((events.ages >= 0,), embeddings), ages=events.ages)

    def embed_actions(self, actions: Int[Tensor, "batch actions"] | None) -> Tensor | None:
        """Return the embeddings of the past `actions`, or None if the policy takes no past actions."""
        return self.actions(actions) if self.actions and actions is not None else None

    def compute_contexts(
        self,
        head_names: Iterable[str],
        prompt: TokenizedPrompt[Tensor],
        text_embeddings: Float[Tensor, "batch tokens width"],
        encoded: EncodedObservation,
        prefix: PrefixCache | None = None,
        completion_ids: Int[Tensor, "batch completion"] | None = None,
    ) -> dict[str, Context]:
        """Run `prompt` with `encoded` once, then the queries of each of `head_names`, and return their contexts.

        `text_embeddings` embeds the tokens after `prefix`. The reasoning head's queries follow `completion_ids`.
        """
        shared_input = self.build_decoder_input(prompt, text_embeddings, encoded)
        queries_by_head = {name: self.heads[name].queries for name in head_names}
        completions = {name: completion_ids if name == self.reasoning_head_name else None for name in queries_by_head}
        batch_size = text_embeddings.shape[0]
        input_by_head = {
            name: shared_input.append_text(
                self.embed_continuation(queries.expand(batch_size, -1, -1), completions[name])
            )
            for name, queries in queries_by_head.items()
            if queries is not None
        }
        shared_length = text_embeddings.shape[1]
        kv_cache = prefix.state if prefix else None
        if len(input_by_head) == 1:
            # The only queries need not be hidden from another head, so they run in the prompt's forward pass.
            ((name, head_input),) = input_by_head.items()
            hidden, _ = self.trunk(head_input, kv_cache)
            query_states = {name: hidden[:, shared_length:]}
            hidden = hidden[:, :shared_length]
        else:
            hidden, kv_cache = self.trunk(shared_input, kv_cache)
            query_states = {
                name: self.trunk(head_input[shared_length:], kv_cache)[0] for name, head_input in input_by_head.items()
            }

        hidden = torch.cat([prefix.hidden, hidden], dim=1) if prefix else hidden
        return {
            name: split_completion(self.build_context(prompt, encoded, hidden, query_states.get(name)), completion)
            for name, completion in completions.items()
        }

    def embed_continuation(
        self, queries: Float[Tensor, "batch queries width"], completion_ids: Int[Tensor, "batch completion"] | None
    ) -> Float[Tensor, "batch tokens width"]:
        """Return the embeddings of `completion_ids` with `queries` directly after each row, so padding comes last."""
        if completion_ids is None:
            return queries
        embeddings = torch.cat([self.trunk.embed(completion_ids.clamp(min=0)), queries], dim=1)
        indices = _compute_query_indices(completion_ids, query_count=queries.shape[1], width=queries.shape[2])
        return embeddings.scatter(1, indices, queries)

    def build_decoder_input(
        self, prompt: TokenizedPrompt[Tensor], text_embeddings: Tensor, encoded: EncodedObservation
    ) -> DecoderInput:
        """Return the last tokens of `prompt`, which `text_embeddings` embeds, with `encoded` in their slots."""
        segments = encoded.frames
        level_count = encoded.frames[0].shape[1]
        if encoded.past_actions is not None:
            segments = [pad_levels(encoded.past_actions, level_count), *segments]
        if self.memory and encoded.ages is not None and encoded.events is not None:
            segments = [pad_levels(self.memory.assemble(encoded.events, encoded.ages), level_count), *segments]
        suffix = slice(-text_embeddings.shape[1], None)
        slots = prompt.slots[:, None, suffix, None]
        slot_indices = slots.clamp(min=0).expand(-1, level_count, -1, text_embeddings.shape[-1])
        slot_embeddings = torch.cat(segments, dim=2).gather(2, slot_indices)
        embeddings = torch.where(slots >= 0, slot_embeddings, pad_levels(text_embeddings, level_count))
        return DecoderInput(embeddings, prompt.positions[:, suffix], prompt.mask[:, suffix])

    def build_context(
        self, prompt: TokenizedPrompt[Tensor], encoded: EncodedObservation, hidden: Tensor, query_states: Tensor | None
    ) -> Context:
        """Return a head's context from the `hidden` states of `prompt` and `encoded`, and its `query_states`."""
        image = hidden.gather(1, prompt.current[..., None].expand(-1, -1, hidden.shape[-1]))
        mask = prompt.mask
        if encoded.ages is not None:
            # Empty slots come first. Only heads can mask them: Qwen3.5's recurrent layers would read them anyway.
            empty_token_count = (encoded.ages < 0).sum(1, keepdim=True) * self.config.observation.events.tokens
            mask = mask & ((prompt.slots < 0) | (prompt.slots >= empty_token_count))
        if query_states is None:
            query_states = hidden[:, :0]
        else:
            hidden = torch.cat([hidden, query_states], dim=1)
            mask = torch.cat([mask, mask.new_ones(query_states.shape[:2])], dim=1)
        return Context(
            hidden=hidden,
            mask=mask,
            image=image,
            queries=query_states,
            state=encoded.state,
            committed=encoded.committed,
            compute_logits=self.trunk.compute_logits,
        )

    def _extend_prefix(
        self, prefix: PrefixCache | None, decoder_input: DecoderInput, shared: SharedPrefixes
    ) -> PrefixCache:
        """Append `decoder_input` to `prefix`, running each of the unique rows in `shared` once."""
        kv_cache = prefix.state.select_rows(shared.unique_rows) if prefix else None
        hidden, kv_cache = self.trunk(decoder_input.select_rows(shared.unique_rows), kv_cache)
        hidden = hidden.index_select(0, shared.inverse_indices)
        hidden = torch.cat([prefix.hidden, hidden], dim=1) if prefix else hidden
        return PrefixCache(hidden, kv_cache.select_rows(shared.inverse_indices))


def split_completion(context: Context, completion_ids: Int[Tensor, "batch completion"] | None) -> Context:
    """Separate the states of `completion_ids` from those of the queries. `context.queries` initially holds both."""
    if completion_ids is None:
        return context
    states = context.queries
    token_count = states.shape[1]
    query_count = token_count - completion_ids.shape[1]
    unpadded_lengths = (completion_ids != IGNORE_INDEX).sum(1, keepdim=True) + query_count
    continuation_mask = torch.arange(token_count, device=states.device) < unpadded_lengths
    return replace(
        context,
        mask=torch.cat([context.mask[:, :-token_count], continuation_mask], dim=1),
        queries=states.gather(1, _compute_query_indices(completion_ids, query_count, width=states.shape[2])),
        completion_hidden=context.hidden[:, -token_count - 1 : -query_count - 1],
    )


def _validate_capabilities(name: str, head: Head) -> None:
    """Raise UserError if the declarations of `head`, which has the key `name`, are malformed or inconsistent."""
    declarations = {
        "target_names": head.target_names,
        "metric_names": head.metric_names,
        "output_names": head.output_names,
    }
    for attribute, names in declarations.items():
        require(
            isinstance(names, tuple | list) and all(isinstance(item, str) for item in names),
            f'heads.{name}: {attribute} is {names!r}, expected a tuple of strings, such as ("depth",).',
        )
    require(
        not head.reasoning or (head.queries is not None and head.noise_shape is not None),
        f"heads.{name} declares `reasoning`, so it must predict waypoints from queries that follow its completion. "
        "Set its `queries` and `noise_shape`.",
    )


def _compute_query_indices(
    completion_ids: Int[Tensor, "batch completion"], query_count: int, width: int
) -> Int[Tensor, "batch queries width"]:
    completion_lengths = (completion_ids != IGNORE_INDEX).sum(1, keepdim=True)
    indices = completion_lengths + torch.arange(query_count, device=completion_ids.device)
    return indices[..., None].expand(-1, -1, width)


def _select_rows(table: Tensor, indices: Tensor) -> Tensor:
    # Unlike advanced indexing, index_select sums its gradient in a fixed order on the CPU, so runs are reproducible.
    return table.index_select(0, indices.flatten()).unflatten(0, indices.shape)
