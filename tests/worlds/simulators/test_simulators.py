"""Tests the simulator clients against the mock server in benchmarks/simulator.py."""

import json
import math
import socket
import sys
from pathlib import Path

import numpy as np
import pytest

from flyvla.config.registry import WORLD
from flyvla.config.schema import load_data_recipe, load_evaluation_config, load_recipe
from flyvla.datamodules.arrow_store import write_episodes
from flyvla.datamodules.generation.city import SPLITS, City, CityConfig
from flyvla.episode import Camera
from flyvla.errors import UserError
from flyvla.evaluation.trajectory_files import read_trajectories
from flyvla.training.runner import train
from flyvla.worlds.city import build_city
from flyvla.worlds.simulators import airsim, unrealcv

WORLD_TYPES = ["airsim", "cosys_airsim", "unrealcv"]
# Written by `make official-clients`.
OFFICIAL_REQUESTS = json.loads(Path(__file__).with_name("official-requests.json").read_text())
CAMERA = Camera(fov=np.pi / 2, pitch=-0.2, width=128, height=64)
POSE = np.array([[10.0, -20, 40, 2.5]])
VAL_CITY_SEED = [SPLITS.index("val"), 0, 0]
VAL_SCENE = "city-val-0-0"


@pytest.fixture(autouse=True)
def redirect_socket_directory(tmp_path, monkeypatch):
    """The mock creates UnrealCV's Unix socket beside its log."""
    monkeypatch.setattr(unrealcv, "SOCKET_DIRECTORY", tmp_path)


def build_world(world_type, port, **settings):
    return WORLD.parse_section({"type": world_type, "port": port, "patience": 1, **settings}, "world").build()


def serialize_requests(requests):
    """Return `requests` as JSON, with floats rounded to 12 decimals and no negative zero."""
    return json.dumps(json.loads(json.dumps(requests), parse_float=lambda text: round(float(text), 12) + 0.0))


def count_image_requests(server):
    return sum("simGetImages" in request or "lit png" in str(request) for request in server.read_requests())


@pytest.mark.parametrize("world_type", WORLD_TYPES)
def test_requests_match_official_client_and_pixels_match_city(world_type, start_simulator):
    server = start_simulator(world_type)
    world = build_world(world_type, server.port)
    for *pose, pitch in OFFICIAL_REQUESTS["views"]:
        poses = np.array([pose])
        camera = Camera(fov=np.pi / 2, pitch=pitch, width=128, height=64)
        np.testing.assert_array_equal(world.render(poses, camera).colour, build_city([0]).render(poses, camera).colour)
    expected = OFFICIAL_REQUESTS[world_type]
    if world_type == "unrealcv":
        # The official client first requests the list of commands.
        expected = [[magic, request_id - 1, command] for magic, request_id, command in expected[1:]]
    assert serialize_requests(server.read_requests()) == serialize_requests(expected)


@pytest.mark.parametrize(
    ("world_type", "fault"),
    [("airsim", "hang"), ("airsim", "empty"), ("airsim", "fall"), ("unrealcv", "hang"), ("unrealcv", "empty")],
)
def test_transient_fault_is_retried(world_type, fault, start_simulator):
    server = start_simulator(world_type, "--fault", fault, "--fault-frame", 1)
    colors = build_world(world_type, server.port, timeout=0.6, patience=20).render(POSE, CAMERA).colour
    np.testing.assert_array_equal(colors, build_city([0]).render(POSE, CAMERA).colour)
    assert count_image_requests(server) >= 2


@pytest.mark.parametrize(
    ("world_type", "server_arguments", "message"),
    [
        ("airsim", ["airsim", "--fault", "fall"], "camera is 9.0 m .* Disable physics"),
        ("airsim", ["cosys_airsim"], "(?s)invalid number of arguments.*cosys_airsim"),
        ("airsim", ["airsim", "--size", 64, 64], "returned 64x64"),
        ("unrealcv", ["airsim"], "timed out"),
    ],
)
def test_persistent_fault_is_reported(world_type, server_arguments, message, start_simulator):
    port = start_simulator(*server_arguments).port
    with pytest.raises(UserError, match=message):
        build_world(world_type, port, timeout=0.5 if world_type == "unrealcv" else 20).render(POSE, CAMERA)


@pytest.fixture
def format_data_override(tmp_path, write_site):
    """Store episodes without frames, and return a function that formats their `data=` override with a simulator."""
    write_site(tmp_path, VAL_CITY_SEED)
    write_episodes(tmp_path / "val", City(CityConfig()).sample("val", 4, 0))

    def format_override(world_type, port):
        obstacles = f"{{path: {tmp_path / 'site.ply'}, up: z}}"
        worlds = f"{{{VAL_SCENE}: {{type: {world_type}, port: {port}, patience: 0.5, obstacles: {obstacles}}}}}"
        return f"data={{source: stored, cache: {tmp_path / 'cache'}, root: {tmp_path}, worlds: {worlds}}}"

    return format_override


@pytest.mark.parametrize("world_type", WORLD_TYPES)
def test_evaluation_resumed_after_simulator_crash_matches_direct_rendering(
    world_type, start_simulator, format_data_override, trained_policy, run_cli, tmp_path
):
    arguments = ["eval", trained_policy, "--quick", "eval={splits: [val], episodes: 4, batch_size: 1}", "--out"]
    run_cli(*arguments, tmp_path / "direct")
    trajectories = read_trajectories(tmp_path / "direct/flights.jsonl")
    # The policy executes three waypoints per frame.
    frame_counts = [math.ceil((len(trajectory.poses) - 1) / 3) for trajectory in trajectories]

    crash_frame = sum(frame_counts[:2]) + 2
    crashing_server = start_simulator(
        world_type, "--city", *VAL_CITY_SEED, "--fault", "crash", "--fault-frame", crash_frame
    )
    output = run_cli(*arguments, tmp_path / "out", format_data_override(world_type, crashing_server.port), status=2)
    assert "rerun to resume" in output
    assert not (tmp_path / "out/metrics.json").exists()
    restarted_server = start_simulator(world_type, "--city", *VAL_CITY_SEED)
    run_cli(*arguments, tmp_path / "out", format_data_override(world_type, restarted_server.port))
    assert (tmp_path / "out/flights.jsonl").read_text() == (tmp_path / "direct/flights.jsonl").read_text()
    assert count_image_requests(restarted_server) == sum(frame_counts[2:])


def test_world_reconnects_after_simulator_restart(start_simulator):
    server = start_simulator("unrealcv")
    world = build_world("unrealcv", server.port)
    expected = world.render(POSE, CAMERA).colour
    server.kill()
    server.wait()
    start_simulator("unrealcv", "--port", server.port)
    np.testing.assert_array_equal(world.render(POSE, CAMERA).colour, expected)


@pytest.mark.skipif(sys.platform != "linux", reason="UnrealCV uses a Unix socket only on Linux")
def test_later_unrealcv_clients_use_unix_socket_unless_it_is_stale(start_simulator):
    server = start_simulator("unrealcv")
    expected = build_city([0]).render(POSE, CAMERA).colour
    for is_restart in (False, False, False, True):
        if is_restart:
            server.kill()
            server.wait()
            server = start_simulator("unrealcv", "--port", server.port)
        world = build_world("unrealcv", server.port, timeout=2, patience=5)
        np.testing.assert_array_equal(world.render(POSE, CAMERA).colour, expected)
        world.close()


def test_packaged_airsim_settings_match_openfly_camera(start_simulator, tmp_path):
    # OpenFly's camera is 1 m below the vehicle. Looking up makes the mock's 1080p frame fast to render.
    camera = Camera(fov=np.pi / 2, pitch=0.6, width=1920, height=1080)
    pose = np.array([[10.0, -20, 50, 2.5]])
    server = start_simulator("airsim", "--settings", airsim.SETTINGS_FILE)
    colors = build_world("airsim", server.port).render(pose, camera).colour
    np.testing.assert_array_equal(colors, build_city([0]).render(pose - (0, 0, 1, 0), camera).colour)

    (tmp_path / "multirotor.json").write_text(
        airsim.SETTINGS_FILE.read_text().replace('"VehicleType": "ComputerVision"', '"VehicleType": "SimpleFlight"')
    )
    server = start_simulator("airsim", "--settings", tmp_path / "multirotor.json")
    with pytest.raises(UserError, match=r"(?s)not available.*airsim-settings\.json"):
        build_world("airsim", server.port).render(pose, camera)


@pytest.mark.parametrize(
    ("command", "message"),
    [([sys.executable, "-c", "raise SystemExit(3)"], "exited with status 3"), (["./missing.sh"], "cannot be run")],
)
def test_failing_command_is_reported(command, message):
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    with pytest.raises(UserError, match=message):
        build_world("airsim", free_port, command=command, patience=60).render(POSE, CAMERA)


def test_command_is_not_run_while_port_is_in_use(start_simulator):
    server = start_simulator("airsim")
    with pytest.raises(UserError, match="is not free"):
        build_world("airsim", server.port, command=[sys.executable, "-c", ""], patience=0.1).render(POSE, CAMERA)
    assert not server.read_requests()


def test_command_in_stored_recipe_requires_trust_code(tmp_path):
    data = {"source": "stored", "root": "data", "worlds": {"city": {"type": "airsim", "command": ["./start.sh"]}}}
    (tmp_path / "recipe.yaml").write_text(json.dumps({"data": data, "eval": {}}))
    with pytest.raises(UserError, match=r"data\.worlds\.city\.command runs .* --trust-code"):
        load_evaluation_config(tmp_path / "recipe.yaml", [], trust_code=False)
    load_evaluation_config(tmp_path / "recipe.yaml", [], trust_code=True)
    load_evaluation_config(tmp_path / "recipe.yaml", ["data.worlds.city.command=null"], trust_code=False)


def test_missing_frames_are_rendered_once_and_cached(start_simulator, format_data_override):
    first_server = start_simulator("airsim", "--city", *VAL_CITY_SEED)
    second_server = start_simulator("airsim")
    for server in (first_server, second_server):
        overrides = [format_data_override("airsim", server.port), "observation.image_size=[128,64]"]
        episodes = load_data_recipe("demo", overrides).data.build().read("val")
        assert count_image_requests(first_server) == sum(len(episode.poses) for episode in episodes)
        assert count_image_requests(second_server) == 0
    episode = episodes[2]
    expected = build_city(VAL_CITY_SEED).render(episode.poses[[5]], episode.camera).colour[0]
    assert np.abs(np.asarray(episode.load_image(5), int) - expected).mean() < 2


def test_route_generation_and_flow_rl_render_in_simulator(start_simulator, write_site, trained_policy, tmp_path):
    server = start_simulator("unrealcv")
    _, landmarks_override = write_site(tmp_path)
    overrides = [
        f"data.world={{type: unrealcv, port: {server.port}}}",
        landmarks_override,
        "data.episodes=2",
        f"data.cache={tmp_path}",
        "stages={sft: null, rl: {objective: flow_rl, tasks: 1, batch_size: 1, held_out: null}}",
        f"start={trained_policy}",
        "observation.image_size=[128,64]",
        "heads.grounding=null",
    ]
    recipe = load_recipe("site", overrides)
    source = recipe.data.build()
    frame_count = sum(len(episode.frames) for episode in source.read("train"))
    source.world("site").close()
    assert count_image_requests(server) == frame_count
    train(recipe, tmp_path / "run")
    assert count_image_requests(server) >= frame_count + 4


def test_two_scenes_cannot_use_same_simulator(tmp_path):
    write_episodes(tmp_path / "val", City(CityConfig()).sample("val", 11, 0))
    worlds = f"{{{VAL_SCENE}: {{type: airsim}}, city-val-0-1: {{type: airsim}}}}"
    source = load_data_recipe("demo", [f"data={{source: stored, root: {tmp_path}, worlds: {worlds}}}"]).data.build()
    with pytest.raises(UserError, match="both use the simulator"):
        source.sample("val", 1, 0)
    with pytest.raises(UserError, match="both use the simulator"):
        source.read("val")
    assert len(source.sample("val", 20, 0, [VAL_SCENE])) == 10
