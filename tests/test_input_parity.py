"""For every built-in recipe, training and every inference path give the model the same inputs for one trajectory."""

import base64
import http.client
import io
import json
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageOps

from flyvla.aircraft.camera import CapturedFrame
from flyvla.aircraft.control_loop import ControlLoop
from flyvla.camera import create_camera
from flyvla.config.loader import list_builtin_recipes, read_recipe
from flyvla.config.schema import load_recipe
from flyvla.datamodules.generation.city import City, CityConfig
from flyvla.errors import UserError
from flyvla.evaluation.open_loop import _predict_batch
from flyvla.evaluation.rollout import PolicyNavigator, RolloutState, run_rollouts
from flyvla.loading import open_pilot
from flyvla.policy.serialization import save_policy
from flyvla.policy.torch_backend import create_torch_pilot
from flyvla.runtime.server import PolicyServer, ServerSession
from flyvla.training.builder import build_stages
from flyvla.training.stage_policies import create_untrained_policy
from flyvla.worlds import RenderOutput, World

INSTRUCTION = "Fly to the oak."
STEP_LENGTH = 3.0
ROW_COUNT = 37
# The policy was trained with a level camera. The aircraft's is wider, tilted, and 4:3.
TRAINING_CAMERA = create_camera(90, 0, (128, 64))
CAMERA = create_camera(110, -5, (160, 120))


def render_frame(x):
    noise = np.random.default_rng(round(x)).integers(256, size=(6, 8, 3), dtype=np.uint8)
    return np.array(Image.fromarray(noise).resize((CAMERA.width, CAMERA.height)))


class NoiseWorld(World):
    def render(self, poses, camera):
        assert camera == CAMERA
        return RenderOutput(np.stack([render_frame(pose[0]) for pose in poses]))


class MockBackend:
    """Returns pixels as vision tokens, records each step's frames and state, and predicts a straight path."""

    def __init__(self, horizon):
        self.steps = []
        self.waypoints = np.arange(1, horizon + 1)[None, :, None] * np.array([STEP_LENGTH, 0, 0, 0])

    def run(self, graph, rows):
        if graph == "step":
            for row in rows:
                frames = [value[0] for name, value in row.items() if name.startswith("frame_")]
                self.steps.append((np.stack(frames), row["state"][0]))
        outputs = {"waypoints": self.waypoints, "stop": np.zeros(self.waypoints.shape[:2])}
        return [outputs | {"tokens": row.get("pixels"), "content": 0, "no_event": 0} for row in rows]

    def fetch(self, value):
        return value


def build_training_stage(name, write_flights, directory):
    """Fine-tune with the recipe's observation and waypoints, on a small trunk."""
    root = write_flights(directory / "flights", ["oak"], ROW_COUNT)
    (root / "flights.yaml").write_text("{frame: enu, length: m, angle: degrees, fov: 110, pitch: -5}")
    for row in range(ROW_COUNT):
        Image.fromarray(render_frame(STEP_LENGTH * row)).save(root / "oak" / f"{row + 8}.png")
    builtin_recipe = read_recipe(name)
    settings = {key: builtin_recipe.get(key, {}) for key in ("observation", "waypoints")}
    settings["observation"]["image_size"] = [64, 64]
    settings |= {"heads": {"flow": {"width": 32, "depth": 1}}, "stages": {"sft": {}}, "eval": {"splits": ["train"]}}
    settings["data"] = {"source": "flights", "root": str(root), "held_out": {"val": None, "unseen": None}}
    (directory / "recipe.yaml").write_text(json.dumps(settings))
    recipe = load_recipe(str(directory / "recipe.yaml"))
    start = create_untrained_policy(recipe, recipe.data.build())
    start.cameras = [TRAINING_CAMERA]
    start.trained_steps = 1
    save_policy(start, directory / "start", recipe.to_yaml())
    return build_stages(load_recipe(str(directory / "recipe.yaml"), [f"start={directory / 'start'}"])).pop()[1].stage


def run_python_api(pilot, poses, **_):
    mission = pilot.start(INSTRUCTION)
    for pose in poses:
        pilot.step(mission, render_frame(pose[0]), pose, camera=CAMERA)


def run_closed_loop(pilot, poses, episode):
    rollout = RolloutState(episode=episode, world=NoiseWorld(), poses=[poses[0]], max_steps=ROW_COUNT)
    run_rollouts([rollout], PolicyNavigator(pilot, 0), pilot.execute)


def run_server(pilot, poses, **_):
    with PolicyServer("127.0.0.1", 0, ServerSession(pilot, fov=110, pitch=-5)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for x, *_ in poses:
            Image.fromarray(render_frame(x)[..., ::-1]).save(file := io.BytesIO(), "PNG")
            body = {"image": base64.b64encode(file.getvalue()).decode(), "proprio": [100 * x, 0, 0, 0]}
            connection = http.client.HTTPConnection("127.0.0.1", server.server_port, timeout=20)
            connection.request("POST", "/predict", json.dumps(body | {"instr": INSTRUCTION}))
            assert connection.getresponse().status == 200
        server.shutdown()


def run_aircraft(pilot, poses, **_):
    mavlink = SimpleNamespace(telemetry=SimpleNamespace(interpolate_pose=poses.__getitem__))
    control_loop = ControlLoop(
        pilot=pilot,
        mission=pilot.start(INSTRUCTION),
        capture=None,
        camera_model=CAMERA,
        connection=mavlink,
        limits=None,
        log_event=None,
        send_setpoints=False,
    )
    control_loop.setpoint_generator = SimpleNamespace(committed=())
    for index, pose in enumerate(poses):
        bgr_image = np.ascontiguousarray(render_frame(pose[0])[..., ::-1])
        control_loop._request_plan(CapturedFrame(image=bgr_image, arrival_time=index, exposure_time=index))
        control_loop._request.plan.result(timeout=20)


@pytest.mark.parametrize("name", list_builtin_recipes())
def test_every_inference_path_gives_model_training_inputs(name, write_flights, run_cli, tmp_path, monkeypatch):
    stage = build_training_stage(name, write_flights, tmp_path)
    policy = stage.policy
    dataset = stage.datasets.navigation
    observation = dataset.build_batch((row, False) for row in range(ROW_COUNT)).observation
    training_steps = list(zip(observation.images[observation.frames].numpy(), observation.state.numpy(), strict=True))
    (episode,) = stage.datasets.source.read("train")
    assert policy.cameras == [TRAINING_CAMERA] and episode.camera == CAMERA

    def record_steps(run_path):
        pilot = replace(create_torch_pilot(policy), backend=MockBackend(policy.config.waypoints.horizon))
        run_path(pilot)
        return pilot.backend.steps

    def predict_first_frame(pilot):
        monkeypatch.setattr("flyvla.loading.open_pilot", lambda *_, **__: pilot)
        image = tmp_path / "flights" / "oak" / "8.png"
        run_cli("predict", "any", "--image", image, "--instruction", INSTRUCTION, "--fov", 110, "--pitch", -5)

    np.testing.assert_equal(record_steps(predict_first_frame), training_steps[:1])
    np.testing.assert_equal(record_steps(lambda pilot: _predict_batch(pilot, [episode], 0)), training_steps)
    np.testing.assert_equal(record_steps(lambda pilot: run_python_api(pilot, episode.poses)), training_steps)

    # In closed loop, one frame is observed per decision.
    execute = create_torch_pilot(policy).execute
    closed_loop_steps = record_steps(lambda pilot: run_python_api(pilot, episode.poses[::execute]))
    for run_path in (run_closed_loop, run_server, run_aircraft):
        np.testing.assert_equal(
            record_steps(lambda pilot, run_path=run_path: run_path(pilot, episode.poses[::execute], episode=episode)),
            closed_loop_steps,
        )

    def find_rows(steps):
        rows = {frames[-1].tobytes(): row for row, (frames, _) in enumerate(training_steps)}
        return np.array([[rows[frame.tobytes()] for frame in frames] for frames, _ in steps])

    # A past frame is the first one observed at each multiple of the spacing, so it is late by less than a decision.
    delays = find_rows(closed_loop_steps) - find_rows(training_steps[::execute])
    assert delays.min() >= 0 and delays.max() < execute


def test_past_frame_spacing_matches_generated_training_data(small_overrides):
    recipe = load_recipe("demo", [*small_overrides, "observation.history=2"])
    stage = build_stages(recipe).pop()[1].stage
    dataset = stage.datasets.navigation
    gaps = []
    for index in range(len(dataset)):
        oldest, newer, _ = dataset.get_frame_reference(index).episode.frames.steps[dataset.sample(index).frames]
        gaps += [STEP_LENGTH * (newer - oldest)] if oldest else []
    pilot = replace(create_torch_pilot(stage.policy), backend=MockBackend(12))
    mission = pilot.start(INSTRUCTION)
    for row in range(0, 80, pilot.execute):
        pilot.step(mission, np.full((64, 128, 3), row, np.uint8), (STEP_LENGTH * row, 0, 0, 0))
    rows = np.array([frames[:2, 0, 0, 0] for frames, _ in pilot.backend.steps], float)
    assert np.mean(STEP_LENGTH * np.diff(rows[rows[:, 0] > 0])) == pytest.approx(np.mean(gaps), rel=0.15)


def test_execute_count_is_limited_by_history_spacing(make_policy):
    pilot = create_torch_pilot(make_policy("observation={history: 3, history_spacing: 3}", "waypoints.execute=3"))
    assert pilot.execute == 1


@pytest.mark.parametrize("size", [(128, 72), (128, 96)])
def test_taller_camera_gives_same_trajectories(size, trained_policy, run_cli, limit_rollout_steps, tmp_path):
    def evaluate(image_size):
        output_directory = tmp_path / str(image_size[1])
        settings = [f"data.image_size={list(image_size)}", "eval={episodes: 2, controls: false}"]
        run_cli("eval", trained_policy, *settings, "--out", output_directory)
        return [json.loads(line)["poses"] for line in (output_directory / "flights.jsonl").read_text().splitlines()]

    np.testing.assert_allclose(evaluate(size), evaluate((128, 64)), atol=0.01)


def test_narrower_camera_is_rejected_in_evaluation(trained_policy):
    city = City(CityConfig())
    (episode,) = city.sample("val", 1, 0)
    rollout = RolloutState(
        episode=replace(episode, camera=create_camera(70, 0, (128, 64))),
        world=city.world(episode.scene),
        poses=[episode.poses[0]],
        max_steps=1,
    )
    with pytest.raises(UserError, match="sees 70 by 39 degrees"):
        run_rollouts([rollout], PolicyNavigator(open_pilot(trained_policy), 0), 1)


@pytest.mark.parametrize("image_type", ["rotated", "16-bit"])
def test_python_pilot_decodes_image_like_predict_command(image_type, bundle, run_cli, tmp_path):
    image = Image.fromarray(render_frame(0))
    exif = Image.Exif()
    if image_type == "rotated":
        exif[0x0112] = 6
        image.rotate(90, expand=True).save(tmp_path / "frame.png", exif=exif)
    else:
        Image.fromarray(np.array(ImageOps.grayscale(image), np.uint16) * 257).save(tmp_path / "frame.png")
    printed = json.loads(run_cli("predict", bundle, "--image", tmp_path / "frame.png", "--instruction", INSTRUCTION))
    pilot = open_pilot(bundle)
    plan = pilot.step(pilot.start(INSTRUCTION), Image.open(tmp_path / "frame.png"))
    np.testing.assert_allclose(plan.waypoints, printed["waypoints"], atol=1e-4)
