import pytest

from flyvla.config.schema import load_recipe
from flyvla.datamodules.mirroring import WordSwap
from flyvla.errors import UserError
from flyvla.training.builder import build_stages


def collect_examples(overrides):
    """Return the pairs of instruction and side in two training steps."""
    _, module = build_stages(load_recipe("demo", overrides)).pop()
    decode = module.policy.preprocessor.tokenizer.decode
    batches = map(module.stage.load_batch, range(module.stage.steps))
    micro_batches = [assignment.micro_batch for batch in batches for assignment in batch.assignments]
    return {
        (decode(ids[mask].tolist()).lower(), "left" if waypoints[-1, 1] > 0 else "right")
        for micro_batch in micro_batches
        for ids, mask, waypoints in zip(
            micro_batch.observation.prompt.ids,
            micro_batch.observation.prompt.mask,
            micro_batch.targets.chunk.waypoints,
            strict=True,
        )
        if abs(waypoints[-1, 1]) > 1
    }


@pytest.fixture
def write_left_turns(write_flights, tmp_path):
    def write(instruction):
        root = write_flights(tmp_path / "flights", ["oak"])
        (root / "oak" / "instruction.txt").write_text(instruction)
        (root / "oak" / "poses.csv").write_text("x,y,z,yaw\n0,0,30,0\n3,0,30,20\n5,2,30,50\n6,5,30,80\n")
        data = f"data={{source: flights, root: {root}, held_out: {{val: null, unseen: null}}}}"
        stage = "stages.sft={steps: 2, batch_size: 4}"
        return [data, stage, "heads.grounding=null", "eval.splits=[train]", "machine.cpu_processes=1"]

    return write


@pytest.mark.parametrize("instruction", ["Nach links abbiegen.", "Orbit it counter-clockwise.", "Stop right above it."])
def test_user_instruction_is_never_paired_with_mirrored_motion(write_left_turns, instruction):
    ((text, side),) = collect_examples(write_left_turns(instruction))
    assert side == "left" and "left" not in text


def test_mirror_words_enable_mirroring_of_user_instructions(write_left_turns):
    overrides = write_left_turns("Nach links abbiegen.")
    examples = collect_examples([*overrides, "stages.sft.mirror_words=[[links, rechts]]"])
    assert {("rechts" in text.replace(" ", ""), side) for text, side in examples} == {(False, "left"), (True, "right")}
    with pytest.raises(UserError, match="pairs of distinct words"):
        load_recipe("demo", [*overrides, "stages.sft.mirror_words=[[links, rechts], [links, droite]]"])


def test_replaced_instructions_of_generated_episodes_are_not_mirrored(small_overrides, tmp_path):
    (tmp_path / "instructions.jsonl").write_text('{"episode": "train-0-00000", "instruction": "Head east."}\n')
    recipe = load_recipe("demo", [*small_overrides, f"annotations.instructions={tmp_path / 'instructions.jsonl'}"])
    dataset = build_stages(recipe).pop()[1].stage.datasets.navigation
    assert [dataset.sample(index, mirrored=True).episode_key[1] for index in (0, len(dataset) - 1)] == [False, True]


def test_word_swaps_keep_capitals_and_prefer_phrases():
    swap = WordSwap.from_config([["clockwise", "counter-clockwise"], ["links", "rechts"], ["左", "右"]])
    assert swap.apply("Links, counter-clockwise, 向左转, blinks") == "Rechts, clockwise, 向右转, blinks"
