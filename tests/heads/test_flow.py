import pytest
import torch

from flyvla.head import Chunk, Context, HeadShape, Targets
from flyvla.heads.action_normalizer import ActionNormalizer
from flyvla.heads.flow import FlowConfig, FlowHead

SHAPE = HeadShape(width=8, state_size=2, horizon=4)


def build_context(hidden, mask=None):
    mask = torch.ones(hidden.shape[:2], dtype=torch.bool) if mask is None else mask
    return Context(hidden, mask, image=hidden[:, :0], queries=hidden[:, -1:], state=torch.zeros(len(hidden), 2))


def build_diagonal_chunks(lateral_steps):
    """Return horizontal chunks that move 3 m forward and `lateral_steps` meters left at each step."""
    steps = torch.stack(
        [torch.full_like(lateral_steps, 3), lateral_steps, 0 * lateral_steps, 0 * lateral_steps], dim=-1
    )[:, None].expand(-1, 4, -1)
    return Chunk(steps.cumsum(1), torch.zeros(len(lateral_steps), 4))


def test_normalization_spans_minus_one_to_one_and_is_invertible():
    chunk = Chunk((5 * torch.randn(50, 4, 4)).cumsum(1), torch.rand(50, 4))
    normalizer = ActionNormalizer(axes=4)
    normalizer.fit([Chunk(chunk.waypoints[:20], chunk.stop[:20]), Chunk(chunk.waypoints[20:], chunk.stop[20:])])
    actions = normalizer.normalize(chunk)
    torch.testing.assert_close(
        torch.stack(actions[..., :4].flatten(0, 1).aminmax(dim=0)), torch.tensor([[-1.0], [1.0]]).expand(2, 4)
    )
    torch.testing.assert_close(vars(normalizer.denormalize(actions)), vars(chunk), atol=1e-4, rtol=0)


def test_constant_and_nearly_constant_coordinates_stay_bounded():
    normalizer = ActionNormalizer(axes=3)
    chunk = build_diagonal_chunks(torch.tensor([0.0, 0.002]))
    normalizer.fit([chunk])
    assert normalizer.active_channels.tolist() == [0, 1, 0, 1]
    assert normalizer.normalize(build_diagonal_chunks(torch.tensor([0.1]))).abs().max() <= 1
    torch.testing.assert_close(
        normalizer.denormalize(100 * torch.randn(2, 4, 4)).waypoints, chunk.waypoints[..., :3], atol=0.01, rtol=0
    )


def test_masked_tokens_are_ignored():
    head = FlowHead(FlowConfig(width=16), SHAPE)
    hidden = torch.randn(1, 5, 8)
    noise = torch.randn(1, 4, 4)
    torch.nn.init.normal_(head.expert.action_out.weight, std=0.05)
    padded = build_context(torch.cat([9 * torch.randn(1, 3, 8), hidden], dim=1), torch.arange(8)[None] >= 3)
    torch.testing.assert_close(
        head.predict(padded, noise).waypoints, head.predict(build_context(hidden), noise).waypoints
    )


def test_one_step_gives_the_mean_and_many_steps_give_the_modes():
    """The first cue always means left. The second means left or right at random."""
    torch.manual_seed(0)
    head = FlowHead(FlowConfig(width=32, depth=1, source_share=0.25), SHAPE)
    cues = torch.randn(2, 1, 8)
    head.fit([build_diagonal_chunks(torch.tensor([-1.0, 1.0]))])
    optimizer = torch.optim.Adam(head.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 700)
    cue_indices = torch.arange(64) % 2
    for _ in range(700):
        lateral_steps = torch.where((cue_indices == 1) & (torch.rand(64) < 0.5), -1.0, 1.0)
        optimizer.zero_grad()
        head.losses(build_context(cues[cue_indices]), Targets(build_diagonal_chunks(lateral_steps)))[
            "velocity"
        ].backward()
        optimizer.step()
        schedule.step()

    def predict_lateral_steps(cue, steps):
        head.config.steps = steps
        with torch.no_grad():
            return head.predict(build_context(cues[[cue] * 200]), torch.randn(200, 4, 4)).waypoints[:, -1, 1] / 4

    assert predict_lateral_steps(0, steps=1).mean() == pytest.approx(1, abs=0.1)
    assert predict_lateral_steps(1, steps=1).abs().mean() < 0.25
    modes = predict_lateral_steps(1, steps=20)
    assert modes.abs().mean() > 0.85 and 0.3 < (modes > 0).float().mean() < 0.7


def test_committed_entries_get_no_noise_and_no_loss():
    head = FlowHead(FlowConfig(width=16, max_committed=2, committed_share=0.5), SHAPE)
    chunk = build_diagonal_chunks(torch.randn(400))
    head.fit([chunk])
    captured = {}

    def capture_inputs(_, inputs, velocity):
        velocity.retain_grad()
        captured.update(noisy=inputs[0], committed=inputs[1] == 0, velocity=velocity)

    head.expert.register_forward_hook(capture_inputs)
    head.losses(build_context(torch.randn(400, 3, 8)), Targets(chunk))["velocity"].backward()
    committed = captured["committed"]
    assert committed.float().mean(0).tolist() == pytest.approx([0.5, 0.25, 0, 0], abs=0.07)
    torch.testing.assert_close(captured["noisy"][committed], head.range.normalize(chunk)[committed])
    assert torch.equal(captured["velocity"].grad.any(-1), ~committed)
