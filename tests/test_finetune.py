import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from flyvla.config.schema import load_recipe
from flyvla.errors import UserError
from flyvla.loading import open_pilot
from flyvla.policy.serialization import load_policy
from flyvla.training.builder import build_stages
from flyvla.training.runner import train
from flyvla.training.validator import Validator


@pytest.mark.parametrize("start", ["trained_policy", "v2_policy"])
def test_finetune_continues_any_policy_at_lower_rate_with_validation(start, request, write_flights, tmp_path, capsys):
    start = request.getfixturevalue(start)
    root = write_flights(tmp_path / "flights", ["ash", "elm", "oak"])
    recipe = load_recipe("finetune", [f"start={start}", f"data.root={root}", "stages.sft.epochs=8"])
    config = recipe.stages["sft"].config
    assert config.optimiser.lr < 2e-3 and not config.mirror

    before = load_policy(start)
    after = load_policy(train(recipe, tmp_path / "run"))
    assert re.findall(r"Validation at step (\d+): val/loss", capsys.readouterr().err) == ["0", "1", "2"]
    assert after.cameras == before.cameras and after.trained_steps == before.trained_steps + 2
    assert after.state_dict().keys() == {key for key in before.state_dict() if not key.startswith("heads.grounding")}


@pytest.mark.parametrize("best_step", range(4))
def test_finetune_keeps_weights_with_lowest_validation_loss(
    best_step, trained_policy, write_flights, tmp_path, monkeypatch, capsys
):
    root = write_flights(tmp_path / "flights", ["ash", "elm", "oak"])
    recipe = load_recipe("finetune", [f"start={trained_policy}", f"data.root={root}", "stages.sft.steps=3"])
    compute_sample_metrics = Validator.compute_sample_metrics
    states = []

    def compute_mock_metrics(validator):
        loss = 1.0 if len(states) == best_step else 2.0
        states.append({name: tensor.clone() for name, tensor in validator._stage.policy.state_dict().items()})
        return compute_sample_metrics(validator) | {"val/loss": loss}

    monkeypatch.setattr(Validator, "compute_sample_metrics", compute_mock_metrics)
    final_state = load_policy(train(recipe, tmp_path / "run")).state_dict()
    matches = [all(torch.equal(final_state[name], tensor.cpu()) for name, tensor in state.items()) for state in states]
    assert matches == [step == best_step for step in range(4)]
    assert f"keeps its best weights, from step {best_step}." in capsys.readouterr().err


def test_overrides_apply_to_inherited_settings(trained_policy):
    recipe = load_recipe(
        "finetune", [f"start={trained_policy}", "data.root=.", "heads.flow.steps=2", "waypoints.execute=1"]
    )
    head_config = recipe.heads["flow"].config
    assert (head_config.steps, head_config.width, recipe.waypoints.execute) == (2, 64, 1)


def test_missing_start_policy_is_reported(tmp_path):
    with pytest.raises(UserError, match=r"start: .*nowhere does not exist"):
        load_recipe("finetune", [f"start={tmp_path / 'nowhere'}", "data.root=."])


@pytest.mark.parametrize("imported", [False, True])
def test_video_frames_are_cropped_before_downscaling(imported, trained_policy, write_flights, run_cli, tmp_path):
    av = pytest.importorskip("av")
    root = write_flights(tmp_path / "flights", ["ash", "oak"])
    stripes = np.zeros((288, 256, 3), np.uint8)
    stripes[np.arange(288) % 8 < 4] = 255
    for flight in ("ash", "oak"):
        for image in (root / flight).glob("*.png"):
            image.unlink()
        with av.open(root / flight / "video.mkv", "w") as video:
            stream = video.add_stream("ffv1", 1, width=256, height=288, pix_fmt="bgr0")
            for frame in [*[av.VideoFrame.from_ndarray(stripes) for _ in range(4)], None]:
                video.mux(stream.encode(frame))
    overrides = [f"start={trained_policy}", f"data.root={root}", f"data.cache={tmp_path / 'cache'}"]
    if imported:
        run_cli("data", "import", "finetune", *overrides, "--out", tmp_path / "stored")
        overrides = [f"start={trained_policy}", "data.source=stored", f"data.root={tmp_path / 'stored'}"]
    _, module = build_stages(load_recipe("finetune", overrides)).pop()
    training_input = module.stage.datasets.navigation.build_batch([(0, False)]).observation.images[0].numpy()
    inference_input = open_pilot(trained_policy).preprocess(stripes)
    assert inference_input.std() > 60 and np.abs(training_input - inference_input.astype(float)).mean() < 3


def test_finetune_reduces_ade_on_real_frames(real_data_directory, trained_policy, run_cli, tmp_path):
    root = tmp_path / "flights"
    frames = list((real_data_directory / "openfly" / "frames").rglob("*.jpg"))
    frames.sort(key=lambda frame: (frame.parent, int(frame.stem)))
    for index in range(4):
        (directory := root / f"flight{index}").mkdir(parents=True)
        (directory / "instruction.txt").write_text(f"Fly past building {index}.")
        (directory / "poses.csv").write_text("x,y,z,yaw\n" + "".join(f"{3 * row},{index},30,0\n" for row in range(8)))
        for frame in frames[8 * index : 8 * index + 8]:
            shutil.copyfile(frame, directory / frame.name)
    (root / "flights.yaml").write_text("{frame: enu, length: m, angle: degrees, fov: 90}")
    run_cli("train", "finetune", f"start={trained_policy}", f"data.root={root}", "--out", tmp_path / "run")
    errors = []
    for policy in (trained_policy, tmp_path / "run" / "policy"):
        run_cli("eval", policy, f"data={{source: flights, root: {root}}}", "--out", tmp_path / "eval")
        errors.append(json.loads((tmp_path / "eval" / "metrics.json").read_text())["unseen"]["ade"])
    # Most of the error remains, since a new flight does not show where it will stop.
    assert errors[1] < errors[0]


def test_version_1_policy_keeps_its_split_method():
    start = Path(__file__).parent / "stored" / "v1" / "flights-run" / "policy"
    assert load_recipe("finetune", [f"start={start}", "data.root=."]).data.config.split_method == "rank"
