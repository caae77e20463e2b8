"""The inference graphs of a policy. The torch backend runs these modules, and export traces the same ones."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields

import torch
from torch import Tensor, nn

from flyvla.errors import require
from flyvla.head import ActionPrefix, Context
from flyvla.memory import MotionAdaptiveMemory
from flyvla.policy.model import Policy, PrefixCache
from flyvla.policy.observation import EncodedObservation
from flyvla.runtime.backend import HEAD_OUTPUT_PREFIX
from flyvla.runtime.decoding import NEXT_PREFIX
from flyvla.runtime.preprocessor import TokenizedPrompt
from flyvla.trunks.base import DecoderInput, KvCache

PROMPT_NAMES = [field.name for field in fields(TokenizedPrompt)]


class InferenceGraph(nn.Module):
    """A module that takes the tensors named in `input_names` and returns those named in `output_names`, in order."""

    input_names: list[str]
    output_names: list[str]

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy
        self.cached_length = policy.preprocessor.cached_length
        self.cache_names = [
            name for layer_index in range(len(policy.trunk.decoder.layers)) for name in _get_cache_names(layer_index)
        ]
        self.token_input_names = ["token", "position", "mask", *self.cache_names]
        self.token_output_names = [NEXT_PREFIX + name for name in self.token_input_names]
        # For each input that grows by one with every token, the axis that grows. All other shapes are static.
        self.dynamic_axes: dict[str, int] = {}

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Call `compute` with `tensors`, which are in the order of `input_names`."""
        return self.compute(dict(zip(self.input_names, tensors, strict=True)))

    def compute(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        """Return the outputs for `inputs`, in the order of `output_names`."""
        raise NotImplementedError

    def get_prompt(self, inputs: Mapping[str, Tensor]) -> TokenizedPrompt[Tensor]:
        """Return the prompt tensors of `inputs`."""
        return TokenizedPrompt(**{name: inputs[name] for name in PROMPT_NAMES})

    def get_kv_cache(self, inputs: Mapping[str, Tensor], mask: Tensor) -> KvCache:
        """Return the cache tensors of `inputs`. `mask` marks the cached tokens that are not padding."""
        tensors = [inputs[name] for name in self.cache_names]
        return KvCache(list(zip(tensors[::2], tensors[1::2], strict=True)), mask)

    def select_next_token(self, decoder_input: DecoderInput, hidden: Tensor, cache: KvCache) -> tuple[Tensor, ...]:
        """Return the tensors of `token_output_names`, from the trunk's `hidden` and `cache` for `decoder_input`."""
        token = self.policy.trunk.compute_logits(hidden[:, -1]).argmax(-1)
        return token, decoder_input.next_position, cache.mask, *_flatten_cache(cache)

    def get_head_output_names(self, head_names: Sequence[str]) -> list[str]:
        """Return the graph's names for the named outputs of the heads in `head_names`."""
        return [
            f"{HEAD_OUTPUT_PREFIX}{head_name}/{output_name}"
            for head_name in head_names
            for output_name in self.policy.heads[head_name].output_names
        ]

    def predict_head_outputs(self, head_names: Sequence[str], contexts: Mapping[str, Context]) -> list[Tensor]:
        """Return the tensors of `get_head_output_names(head_names)`. `contexts` has the context of each head."""
        tensors = []
        for head_name in head_names:
            head = self.policy.heads[head_name]
            outputs = head.predict_outputs(contexts[head_name])
            require(
                set(outputs) == set(head.output_names),
                f"heads.{head_name}: predict_outputs returned {sorted(outputs)}, "
                f"expected its output_names, {sorted(head.output_names)}.",
            )
            batch_size = contexts[head_name].hidden.shape[0]
            for name in head.output_names:
                tensor = outputs[name]
                require(
                    tensor.ndim and tensor.shape[0] == batch_size,
                    f"heads.{head_name}: the output {name} has shape {list(tensor.shape)}, "
                    f"expected the batch size, {batch_size}, as its first axis.",
                )
                # The dtype must not depend on autocast or on the export precision.
                tensors.append(tensor.float() if tensor.is_floating_point() else tensor)
        return tensors


class InstructionGraph(InferenceGraph):
    """Prefills the instruction, once per mission.

    It also embeds the text tokens of the step graph, which therefore needs no embedding table.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.input_names = ["ids", "positions", "mask"]
        self.output_names = ["text", "hidden", *self.cache_names, *(["no_event"] if policy.memory else [])]

    def compute(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        """Run the instruction tokens in `inputs`, and return what later steps reuse."""
        text = self.policy.trunk.embed(inputs["ids"])
        decoder_input = DecoderInput(text[:, None], inputs["positions"], inputs["mask"])
        hidden, cache = self.policy.trunk(decoder_input[: self.cached_length])
        outputs = (text[:, self.cached_length :], hidden, *_flatten_cache(cache))
        if not self.policy.memory:
            return outputs
        # A placeholder for empty event slots, with the right shape and already on the device.
        return *outputs, text[:, :1].repeat(1, self.policy.config.observation.events.tokens, 1)


class VisionGraph(InferenceGraph):
    """Encodes one frame."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.input_names = ["pixels"]
        self.output_names = ["tokens"]

    def compute(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        """Return the image tokens of the frame in `inputs`."""
        return (self.policy.trunk.encode_images(inputs["pixels"]),)


class EventGraph(InferenceGraph):
    """Encodes one event after it has ended."""

    def __init__(self, policy: Policy, memory: MotionAdaptiveMemory) -> None:
        super().__init__(policy)
        self.memory = memory
        self.input_names = ["actions", "length", "first", "last"]
        self.output_names = ["content"]

    def compute(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        """Return the memory tokens of the event in `inputs`."""
        patches = torch.cat([inputs["first"][:, 0], inputs["last"][:, 0]], dim=1)
        return (self.memory.encode(inputs["actions"], inputs["length"], patches),)


class ObservationGraph(InferenceGraph):
    """Base class of the graphs that run the trunk on an encoded observation, once per decision."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        config = policy.config.observation
        self.frame_names = [f"frame_{index}" for index in range(config.past_frames + 1)]
        self.event_names = [f"event_{index}" for index in range(config.event_slots)]
        self.input_names = [*PROMPT_NAMES, "text", "hidden", *self.cache_names, *self.frame_names, "state"]
        if self.event_names:
            self.input_names += [*self.event_names, "ages"]
        if config.past_actions:
            self.input_names += ["past_actions"]

    def build_observation(self, inputs: Mapping[str, Tensor]) -> EncodedObservation:
        """Assemble the frames, robot state, events, committed waypoints and past actions of `inputs`."""
        return EncodedObservation(
            frames=[inputs[name] for name in self.frame_names],
            state=inputs["state"],
            events=torch.stack([inputs[name] for name in self.event_names], dim=1) if self.event_names else None,
            ages=inputs.get("ages"),
            committed=ActionPrefix(inputs["committed"], inputs["committed_mask"]) if "committed" in inputs else None,
            past_actions=self.policy.embed_actions(inputs.get("past_actions")),
        )

    def get_prefix_cache(self, inputs: Mapping[str, Tensor]) -> PrefixCache:
        """Return the outputs of the instruction graph that `inputs` holds."""
        return PrefixCache(inputs["hidden"], self.get_kv_cache(inputs, inputs["mask"][:, : self.cached_length]))


class StepGraph(ObservationGraph):
    """Predicts waypoints in meters with the head named `head`, and the named outputs of `output_heads`."""

    def __init__(self, policy: Policy, head: str, output_heads: Sequence[str] = ()) -> None:
        super().__init__(policy)
        self.head = head
        self.output_heads = output_heads
        self.input_names += ["noise"]
        if policy.heads[head].max_committed:
            self.input_names += ["committed", "committed_mask"]
        self.output_names = ["waypoints", "stop", *self.get_head_output_names(output_heads)]

    def compute(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        """Return the chunk and the named outputs for the observation in `inputs`."""
        if self.output_heads:
            contexts = self._compute_contexts(inputs, [self.head, *self.output_heads])
        else:
            contexts = {self.head: self.compute_context(inputs)}
        chunk = self.policy.heads[self.head].predict(contexts[self.head], inputs["noise"])
        return chunk.waypoints, chunk.stop, *self.predict_head_outputs(self.output_heads, contexts)

    def compute_context(self, inputs: Mapping[str, Tensor]) -> Context:
        """Run the trunk on `inputs`, and return the context of the head that predicts waypoints."""
        return self._compute_contexts(inputs, [self.head])[self.head]

    def _compute_contexts(self, inputs: Mapping[str, Tensor], head_names: Sequence[str]) -> dict[str, Context]:
        return self.policy.compute_contexts(
            list(dict.fromkeys(head_names)),
            self.get_prompt(inputs),
            inputs["text"],
            self.build_observation(inputs),
            prefix=self.get_prefix_cache(inputs),
        )


class ReasoningStepGraph(ObservationGraph):
    """Predicts the first token of a reasoning head's completion, and the named outputs of `output_heads`."""

    def __init__(self, policy: Policy, output_heads: Sequence[str] = ()) -> None:
        super().__init__(policy)
        self.output_heads = output_heads
        self.output_names = [*self.token_output_names, *self.get_head_output_names(output_heads)]

    def compute(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        """Prefill the observation in `inputs`, and return the first token, the KV cache and the named outputs."""
        policy = self.policy
        prompt = self.get_prompt(inputs)
        observation = self.build_observation(inputs)
        decoder_input = policy.build_decoder_input(prompt, inputs["text"], observation)
        prefix = self.get_prefix_cache(inputs)
        hidden, cache = policy.trunk(decoder_input, prefix.state)
        token_outputs = self.select_next_token(decoder_input, hidden, cache)

        # As in training, the other heads' queries follow the prompt and do not attend to the completion.
        contexts = {}
        for name in self.output_heads:
            query_hidden = None
            if (queries := policy.heads[name].queries) is not None:
                query_input = decoder_input.append_text(queries.expand(hidden.shape[0], -1, -1))
                query_hidden, _ = policy.trunk(query_input[hidden.shape[1] :], cache)
            prompt_hidden = torch.cat([prefix.hidden, hidden], dim=1)
            contexts[name] = policy.build_context(prompt, observation, prompt_hidden, query_hidden)
        return *token_outputs, *self.predict_head_outputs(self.output_heads, contexts)


class QuestionGraph(InferenceGraph):
    """Prefills a question and its encoded frame, and predicts the first token of the answer."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.input_names = [*PROMPT_NAMES, "frame"]
        self.output_names = self.token_output_names

    def compute(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        """Prefill the question in `inputs`, and return the first answer token and the KV cache."""
        prompt = self.get_prompt(inputs)
        observation = EncodedObservation(frames=[inputs["frame"]], state=inputs["frame"].new_zeros(0))
        decoder_input = self.policy.build_decoder_input(prompt, self.policy.trunk.embed(prompt.ids), observation)
        hidden, cache = self.policy.trunk(decoder_input, None)
        return self.select_next_token(decoder_input, hidden, cache)


class TokenGraph(InferenceGraph):
    """Decodes one token of an answer or a completion."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.input_names = self.token_input_names
        self.output_names = self.token_output_names
        self.dynamic_axes = {"mask": 1}
        # The recurrent state of a linear-attention layer has a static shape.
        layer_types = policy.trunk.decoder.config.to_dict().get("layer_types")
        for layer_index in range(len(policy.trunk.decoder.layers)):
            if not layer_types or layer_types[layer_index] != "linear_attention":
                self.dynamic_axes |= dict.fromkeys(_get_cache_names(layer_index), 2)

    def compute(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        """Run the token in `inputs`, and return the next token and the updated KV cache."""
        decoder_input = self.embed_token(inputs)
        hidden, cache = self.policy.trunk(decoder_input, self.get_kv_cache(inputs, inputs["mask"]))
        return self.select_next_token(decoder_input, hidden, cache)

    def embed_token(self, inputs: Mapping[str, Tensor]) -> DecoderInput:
        """Return the decoder input for the token and the position in `inputs`."""
        return DecoderInput.from_text(self.policy.trunk.embed(inputs["token"][:, None]), inputs["position"])


class WaypointGraph(TokenGraph):
    """Predicts the waypoints in meters and the named outputs of the reasoning head `head`, after its completion.

    The head's context holds only the hidden states of its queries.
    """

    def __init__(self, policy: Policy, head: str) -> None:
        super().__init__(policy)
        self.head = head
        self.output_heads = [head] if policy.heads[head].output_names else []
        if math.prod(policy.heads[head].noise_shape or (0,)):
            self.input_names = [*self.input_names, "noise"]
        self.output_names = ["waypoints", "stop", *self.get_head_output_names(self.output_heads)]

    def compute(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        """Run the head's queries after the completion cached in `inputs`, and return the chunk."""
        head = self.policy.heads[self.head]
        assert head.queries is not None
        last_token = self.embed_token(inputs)
        decoder_input = last_token.append_text(head.queries.expand(last_token.mask.shape[0], -1, -1))
        hidden = self.policy.trunk(decoder_input, self.get_kv_cache(inputs, inputs["mask"]))[0][:, 1:]
        empty = hidden[:, :0]
        context = Context(hidden=hidden, mask=decoder_input.mask[:, 1:], image=empty, queries=hidden, state=empty)
        chunk = head.predict(context, inputs.get("noise", empty))
        return chunk.waypoints, chunk.stop, *self.predict_head_outputs(self.output_heads, {self.head: context})


def build_inference_graphs(policy: Policy, head: str) -> dict[str, InferenceGraph]:
    """Return the graphs of `policy` by name, in evaluation mode. `head` names the head that predicts waypoints."""
    has_reasoning = policy.heads[head].reasoning is not None
    # The outputs of a reasoning head follow its completion, so the step graph cannot compute them.
    output_heads = [name for name, module in policy.heads.items() if module.output_names and not module.reasoning]
    graphs = {
        "instruction": InstructionGraph(policy),
        "vision": VisionGraph(policy),
        "step": ReasoningStepGraph(policy, output_heads) if has_reasoning else StepGraph(policy, head, output_heads),
    }
    if policy.memory:
        graphs["event"] = EventGraph(policy, policy.memory)
    if policy.writes_text:
        graphs["question"] = QuestionGraph(policy)
    if policy.writes_text or has_reasoning:
        graphs["token"] = TokenGraph(policy)
    if has_reasoning:
        graphs["waypoints"] = WaypointGraph(policy, head)
    return {name: graph.eval() for name, graph in graphs.items()}


def _get_cache_names(layer_index: int) -> list[str]:
    return [f"cache_{layer_index}_0", f"cache_{layer_index}_1"]


def _flatten_cache(cache: KvCache) -> list[Tensor]:
    return [tensor for layer in cache.layers for tensor in layer]
