"""Compares the shared-prefix pass with an unbatched one, and the loss with trl's."""

import copy
from dataclasses import replace

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForImageTextToText, Idefics3Processor

from flyvla.head import IGNORE_INDEX
from flyvla.heads.language import compute_token_losses
from flyvla.policy.observation import Observation, convert_prompt_to_tensors
from flyvla.stages.advantages import compute_advantages
from flyvla.stages.grpo.loss import compute_grpo_losses
from flyvla.stages.grpo.sampling import GroupSampler, ReferencePolicy, SamplingConfig

INSTRUCTIONS = ["Stop", "Fly to the red tower, then turn left and stop"]
TEXTS = ["stop", "fly to the tower then stop", "turn left", "the", "left left left", "red", "and then", "fly and turn"]
SAMPLING = SamplingConfig()


@pytest.fixture(scope="module")
def random_smolvlm(smolvlm, tmp_path_factory):
    """The directory of a small random model with SmolVLM2's real processor and tokenizer."""
    directory = tmp_path_factory.mktemp("smol")
    config = AutoConfig.from_pretrained(smolvlm)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config.text_config.update({**sizes, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.2})
    config.vision_config.update(sizes)
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config, dtype=torch.float32).save_pretrained(directory)
    Idefics3Processor.from_pretrained(smolvlm).save_pretrained(directory)
    return directory


def create_observation(policy, instructions=INSTRUCTIONS):
    config = policy.config.observation
    preprocessor = policy.preprocessor
    batch_size = len(instructions)
    frame_count = batch_size * (config.history + 1)
    images = np.random.default_rng(0).integers(256, size=(frame_count, *config.image_size[::-1], 3), dtype=np.uint8)
    prompt = preprocessor.build_prompt(list(map(preprocessor.tokenize_instruction, instructions)))
    return Observation(
        prompt=convert_prompt_to_tensors(prompt),
        images=torch.from_numpy(images),
        frames=torch.arange(frame_count).view(batch_size, -1),
        state=torch.zeros(batch_size, 5),
        past_actions=torch.arange(batch_size * 2).view(batch_size, 2) if config.past_actions else None,
    )


def create_sampler(policy, observation, config=SAMPLING):
    return GroupSampler(policy, observation.prompt, policy.encode_observation(observation), config)


def tokenize_completions(policy):
    rows = [torch.tensor(policy.preprocessor.tokenize_completion(text)) for text in TEXTS]
    return pad_sequence(rows, batch_first=True, padding_value=IGNORE_INDEX)


def compute_gradients(loss, policy):
    policy.zero_grad()
    loss.backward()
    return {name: parameter.grad for name, parameter in policy.named_parameters() if parameter.grad is not None}


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", pytest.param("random_smolvlm", marks=pytest.mark.download)])
def test_shared_prefix_matches_unbatched_pass(family, checkpointing, make_policy, request):
    settings = "observation={image_size: [128, 128], history: 1, past_actions: 2}"
    policy = make_policy(f"trunk.name={request.getfixturevalue(family)}", settings, "heads.flow.type=dual")
    observation = create_observation(policy)
    completion_ids = tokenize_completions(policy)
    row_weights = torch.randn(8)

    # One full sequence per pass, so there is no padding, KV cache or shared prefix.
    expected_log_probs = torch.zeros(completion_ids.shape)
    expected_queries = []
    for row, padded_ids in enumerate(completion_ids):
        token_ids = padded_ids[padded_ids != IGNORE_INDEX][None]
        prompt_index = row // 4
        row_observation = replace(
            create_observation(policy, [INSTRUCTIONS[prompt_index]]),
            images=observation.images,
            frames=observation.frames[[prompt_index]],
            past_actions=observation.past_actions[[prompt_index]],
        )
        context = policy(row_observation, completion_ids=token_ids)["flow"]
        token_losses = compute_token_losses(context, context.completion_hidden, token_ids, 0.9)
        expected_log_probs[row, : token_ids.shape[1]] = -token_losses[0]
        expected_queries.append(context.queries)
    expected_loss = expected_log_probs.sum(1) @ row_weights + torch.cat(expected_queries).sin().sum()
    expected_gradients = compute_gradients(expected_loss, policy)

    policy.trunk.checkpointing = checkpointing
    row_counts = []
    policy.trunk.decoder.layers[0].mlp.register_forward_pre_hook(lambda _, inputs: row_counts.append(len(inputs[0])))
    log_probs, context = create_sampler(policy, observation).compute_log_probs(completion_ids)
    gradients = compute_gradients(log_probs.sum(1) @ row_weights + context.queries.sin().sum(), policy)

    assert row_counts == [2, 8] + [8, 2] * checkpointing
    torch.testing.assert_close(log_probs, expected_log_probs, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(context.queries, torch.cat(expected_queries), atol=1e-3, rtol=1e-3)
    assert gradients.keys() == expected_gradients.keys()
    for name, expected in expected_gradients.items():
        assert (gradients[name] - expected).norm() <= 1e-3 * expected.norm() + 1e-4, name


@pytest.mark.download
@pytest.mark.filterwarnings("ignore")
def test_loss_and_gradients_match_trl(random_smolvlm, make_policy, tmp_path, monkeypatch):
    from trl import GRPOConfig, GRPOTrainer

    policy = make_policy(
        f"trunk.name={random_smolvlm}",
        "observation={image_size: [128, 128], order: image_first}",
        "heads.flow.type=dual",
    )
    observation = create_observation(policy)
    completion_ids = tokenize_completions(policy)
    beta = 0.3
    rewards = [1.0, 0.0, 2.5, None, 0.2, -1.0, 0.2, 3.0]

    processor = Idefics3Processor.from_pretrained(random_smolvlm, padding_side="left")
    processor.image_processor.do_image_splitting = False
    processor.image_processor.size = {"longest_edge": 128}
    processor.image_processor.max_image_size = {"longest_edge": 128}
    processor.image_seq_len = 4
    rows = [
        {"prompt": [{"role": "user", "content": text}], "image": Image.fromarray(image.numpy())}
        for text, image in zip(INSTRUCTIONS, observation.images, strict=True)
    ]
    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    trainer = GRPOTrainer(
        model=str(random_smolvlm),
        reward_funcs=lambda **_: rewards,
        args=GRPOConfig(tmp_path, num_generations=4, beta=beta, temperature=0.9, loss_type="grpo", **options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=processor,
    )
    id_lists = [row[row != IGNORE_INDEX].tolist() for row in completion_ids]
    monkeypatch.setattr(trainer, "_generate_single_turn", lambda *_: (id_lists, None, None))

    for model in (trainer.model, trainer.ref_model):
        model.load_state_dict(policy.trunk.model.state_dict())
    # Both models get the same perturbation after their references are copied, so that the KL term is nonzero.
    reference = ReferencePolicy(policy)
    trl_parameters = dict(trainer.model.named_parameters())
    language_parameters = {
        name: parameter
        for name, parameter in policy.trunk.model.named_parameters()
        if parameter in set(policy.trunk.get_language_parameters())
    }
    for name, parameter in language_parameters.items():
        parameter.data += 0.02 * torch.randn_like(parameter)
        trl_parameters[name].data.copy_(parameter)

    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions([copy.deepcopy(row) for row in rows for _ in range(4)])
    expected_loss = trainer.compute_loss(trainer.model, inputs)
    expected_loss.backward()

    encoded = policy.encode_observation(observation)
    log_probs, _ = GroupSampler(policy, observation.prompt, encoded, SAMPLING).compute_log_probs(completion_ids)
    advantages = compute_advantages(torch.tensor(np.array(rewards, np.float32)).view(2, 4)).flatten()
    policy_losses, kl = compute_grpo_losses(
        log_probs=log_probs,
        reference_log_probs=reference.compute_log_probs(observation.prompt, encoded, SAMPLING, completion_ids),
        advantages=advantages,
        completion_mask=completion_ids != IGNORE_INDEX,
    )
    loss = (policy_losses + beta * kl).mean()
    loss.backward()

    assert kl.min() > 1e-4
    torch.testing.assert_close(advantages, inputs["advantages"])
    torch.testing.assert_close(loss, expected_loss, atol=1e-6, rtol=1e-3)
    for name, parameter in language_parameters.items():
        assert (parameter.grad - trl_parameters[name].grad).norm() <= 1e-3 * parameter.grad.norm(), name


def test_sampling_follows_temperature_top_k_and_top_p(make_policy, monkeypatch):
    policy = make_policy("heads.flow.type=dual", "observation.max_answer_tokens=3")
    (end_id,) = policy.preprocessor.answer_end_ids
    logits = torch.full((20,), -9.0)
    logits[[10, end_id, 11, 12, 13]] = 0.5 * torch.tensor([0.4, 0.3, 0.2, 0.06, 0.04]).log()
    monkeypatch.setattr(policy.trunk, "compute_logits", lambda hidden: logits.expand(len(hidden), -1))
    observation = create_observation(policy, ["Stop"])

    def measure_frequencies(**options):
        config = SamplingConfig(group_size=2000, temperature=0.5, **options)
        completion_ids = create_sampler(policy, observation, config).sample_completions()
        is_after_end = (completion_ids == end_id).cumsum(1) - (completion_ids == end_id).int() > 0
        assert completion_ids.shape[1] == 4 and torch.equal(is_after_end, completion_ids == IGNORE_INDEX)
        return [(completion_ids[:, 0] == token_id).float().mean() for token_id in (10, end_id, 11, 12)]

    np.testing.assert_allclose(measure_frequencies(top_p=1.0, top_k=2), [4 / 7, 3 / 7, 0, 0], atol=0.03)
    np.testing.assert_allclose(measure_frequencies(top_p=0.85, top_k=None), [4 / 9, 3 / 9, 2 / 9, 0], atol=0.03)


def test_lora_reference_copies_only_initial_adapters(qwen3_vl, make_policy):
    policy = make_policy(f"trunk={{name: {qwen3_vl}, lora: {{rank: 2}}}}", "heads.flow.type=dual")
    observation = create_observation(policy)
    completion_ids = tokenize_completions(policy)
    reference = ReferencePolicy(policy)
    assert reference.weights and all("lora_" in name for name in reference.weights)

    initial_log_probs, _ = create_sampler(policy, observation).compute_log_probs(completion_ids)
    for parameter in policy.trunk.get_language_parameters():
        parameter.data *= 2
    encoded = policy.encode_observation(observation)
    reference_log_probs = reference.compute_log_probs(observation.prompt, encoded, SAMPLING, completion_ids)
    torch.testing.assert_close(reference_log_probs, initial_log_probs)
    log_probs, _ = create_sampler(policy, observation).compute_log_probs(completion_ids)
    assert (log_probs - initial_log_probs).abs().max() > 0.01


def test_sampling_applies_adapters_and_leaves_weights_unchanged(qwen3_vl, make_policy, monkeypatch):
    trunk = f"trunk={{name: {qwen3_vl}, lora: {{rank: 2}}}}"
    policy = make_policy(trunk, "heads.flow.type=dual", "observation.max_answer_tokens=8")
    observation = create_observation(policy)

    def sample_completions():
        torch.manual_seed(0)
        return create_sampler(policy, observation).sample_completions()

    initial_ids = sample_completions()
    for parameter in policy.trunk.get_language_parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    parameters = list(policy.parameters())
    expected_state = copy.deepcopy(policy.state_dict())
    merged_ids = sample_completions()
    assert list(map(id, policy.parameters())) == list(map(id, parameters))
    torch.testing.assert_close(policy.state_dict(), expected_state, atol=0, rtol=0)
    monkeypatch.setattr("flyvla.trunks.base.MAX_COPIED_WEIGHT_COUNT", 0)
    assert torch.equal(sample_completions(), merged_ids) and not torch.equal(merged_ids, initial_ids)
