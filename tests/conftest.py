"""Fixtures that several test packages use: reduced recipes, trained policies, small models, data and servers."""

import functools
import gc
import json
import re
import shutil
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import hypothesis
import numpy as np
import pyarrow
import pytest
import torch
import trimesh
from huggingface_hub import snapshot_download
from PIL import Image
from pyarrow import parquet
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from flyvla import cli
from flyvla.actions import ACTIONS
from flyvla.config.schema import load_recipe
from flyvla.datamodules.generation.city import City, CityConfig
from flyvla.datamodules.readers.openfly import read_annotations
from flyvla.datamodules.reasoning.ground_truth import get_rationale_vocabulary
from flyvla.datamodules.validation import DatasetScanResult
from flyvla.export.bundle import export_bundle
from flyvla.replies import TAGS
from flyvla.training.runner import train
from flyvla.training.stage_policies import create_untrained_policy
from flyvla.trunks.loading import PRETRAINED
from flyvla.worlds.city import generate_city_geometry

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")

IMAGE_SIZE = [128, 64]  # of all small recipes, so that they use the same cached data
QWEN_SPECIAL_TOKENS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
    "<|motion|>",
    "<think>",
    "</think>",
]


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def isolate_result_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("flyvla.storage.cache.RESULTS_DIRECTORY", str(tmp_path_factory.mktemp("results")))
        yield


@pytest.fixture(scope="session", autouse=True)
def forbid_rank_launch():
    """Lightning starts further ranks by rerunning the command line, which here is pytest."""

    def fail_test(*_):
        pytest.fail("Run a job with several ranks in a subprocess.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("flyvla.cluster.Cluster._launch_on_loopback", fail_test)
        yield


@pytest.fixture(scope="session", autouse=True)
def cache_onnx_registry():
    """Torch rebuilds its ONNX operator registry for each graph, which takes longer than tracing a small one."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    gc.set_threshold(100_000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib)))
        yield


@pytest.fixture
def limit_rollout_steps(monkeypatch):
    """An untrained policy never stops."""
    monkeypatch.setattr("flyvla.evaluation.rollout._compute_step_limit", lambda *_: 5)


@pytest.fixture(scope="session")
def real_data_directory():
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("OpenFly's files are not distributed with flyvla")
    return directory


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Run `flyvla ...`, check its exit status, and return its stdout, or its stderr if `status` is nonzero."""

    def run_command(*arguments, status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["flyvla", *map(str, arguments)])
        monkeypatch.setattr(sys, "path", list(sys.path))
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        output = capsys.readouterr()
        assert exit_info.value.code == status, output.err
        return output.err if status else output.out

    return run_command


def remove_stage_overrides(overrides):
    return [override for override in overrides if not override.startswith("stages")]


@pytest.fixture(scope="session")
def small_overrides(tmp_path_factory):
    """Overrides that reduce the demo to seconds."""
    return [
        f"data.cache={tmp_path_factory.mktemp('data')}",
        "data.episodes=12",
        "data.cities=2",
        *(f"{section}.image_size={IMAGE_SIZE}" for section in ("data", "observation")),
        "stages.sft.steps=6",
        "stages.sft.batch_size=8",
        "stages.sft.micro_batch_size=4",
        "stages.sft.held_out=null",
        "eval.episodes=6",
        "machine.accelerator=cpu",
        "machine.cpu_processes=1",
    ]


@pytest.fixture(scope="session")
def trained_policy(small_overrides, tmp_path_factory):
    """The directory of a briefly trained policy that uses past frames."""
    overrides = [*small_overrides, "observation.history=2", "stages.sft.steps=40"]
    return train(load_recipe("demo", overrides), tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="session")
def bundle(trained_policy, tmp_path_factory):
    directory = tmp_path_factory.mktemp("bundle")
    export_bundle(trained_policy, directory)
    return directory


@pytest.fixture(scope="session")
def v2_overrides(small_overrides):
    """Overrides that reduce `openflyv2-nano` to seconds."""
    settings = "{steps: 4, batch_size: 6, micro_batch_size: 3, held_out: null}"
    stages = [f"stages.{name}={settings}" for name in ("history", "memory")]
    return [*remove_stage_overrides(small_overrides), *stages, "eval.questions=3"]


@pytest.fixture(scope="session")
def v2_policy(v2_overrides, tmp_path_factory):
    """The directory of a briefly trained policy with event memory, the motion prior and a language head."""
    return train(load_recipe("openflyv2-nano", v2_overrides), tmp_path_factory.mktemp("v2"))


@pytest.fixture(scope="session")
def rl_overrides(v2_overrides, v2_policy):
    """Overrides that reduce `openflyv2-nano-rl` to two rounds of four steps."""
    return [
        *remove_stage_overrides(v2_overrides),
        f"start={v2_policy}",
        "stages.rl={tasks: 4, batch_size: 2, updates: 2, epochs: 2, starts: {decisions: 3}}",
        "stages.rl.held_out={splits: [val], episodes: 2, samples: 4, times: 2}",
    ]


@pytest.fixture(scope="session")
def freefly_overrides(small_overrides):
    """Overrides that reduce `freefly-nano` to seconds, in which it still learns the completion format."""
    return [
        *remove_stage_overrides(small_overrides),
        "trunk.nano.depth=2",
        "stages.glance={steps: 120, batch_size: 8, micro_batch_size: 8, held_out: null}",
        "stages.sft={steps: 30, batch_size: 8, micro_batch_size: 8, held_out: null}",
        "stages.grpo={steps: 2, batch_size: 4, micro_batch_size: 2, held_out: {samples: 4, episodes: 0}}",
    ]


@pytest.fixture(scope="session")
def freefly_policy(freefly_overrides, tmp_path_factory):
    return train(load_recipe("freefly-nano", freefly_overrides), tmp_path_factory.mktemp("freefly"))


@pytest.fixture(scope="session")
def freefly_bundle(freefly_policy, tmp_path_factory):
    directory = tmp_path_factory.mktemp("bundle")
    export_bundle(freefly_policy, directory)
    return directory


@pytest.fixture
def build_engines(run_cli, tmp_path_factory, monkeypatch):
    """Build every engine of a bundle. Small weights are shared between engines too, as a real trunk's would be."""

    def build_and_check(directory):
        pytest.importorskip("tensorrt_rtx", reason="tensorrt-rtx has no wheel for this platform")
        cache_directory = tmp_path_factory.mktemp("engines")
        monkeypatch.setenv("XDG_CACHE_HOME", str(cache_directory))
        monkeypatch.setattr("flyvla.runtime.tensorrt.engines.MIN_SHARED_BYTES", 1024)
        run_cli("engine", directory)
        graph_names = {file.name.split("-")[0] for file in cache_directory.rglob("*.engine") if file.stat().st_size}
        assert graph_names == {file.stem for file in directory.glob("*.onnx")}

    return build_and_check


@pytest.fixture
def copy_directory(tmp_path):
    return lambda directory: Path(shutil.copytree(directory, tmp_path / directory.name))


@pytest.fixture(scope="session")
def make_policy():
    """Create the demo's policy with overrides. No parameter stays zero, which could hide a bug."""

    class InstructionSource:
        lenient = False

        def get_instructions(self):
            return ["Fly to the red tower, then turn left and stop at the blue globe."]

    def create_policy(*overrides):
        recipe = load_recipe("demo", [f"observation.image_size={IMAGE_SIZE}", *overrides])
        policy = create_untrained_policy(recipe, InstructionSource())
        with torch.no_grad():
            for parameter in policy.parameters():
                if not parameter.any():
                    parameter.normal_(std=0.02)
        return policy.eval()

    return create_policy


@pytest.fixture(scope="session")
def smolvlm():
    try:
        snapshot_download(PRETRAINED["smolvlm"], allow_patterns=["*.json", "*.txt", "*.safetensors"])
    except OSError as error:
        pytest.skip(f"SmolVLM2 cannot be downloaded: {error}")
    return PRETRAINED["smolvlm"]


@pytest.fixture(scope="session")
def small_smolvlm(tmp_path_factory):
    """The config of a small SmolVLM2, for `trunk.random_weights`."""
    directory = tmp_path_factory.mktemp("smol")
    sizes = {"intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = AutoConfig.for_model(
        "smolvlm",
        text_config={"model_type": "llama", "vocab_size": 1024, "hidden_size": 48, "num_key_value_heads": 2, **sizes},
        vision_config={"hidden_size": 32, "image_size": 128, "patch_size": 16, **sizes},
        scale_factor=2,
        pad_token_id=0,
    )
    config.save_pretrained(directory)
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE())).save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))
    return str(directory)


@pytest.fixture(scope="session")
def qwen3_vl(tmp_path_factory):
    return save_small_qwen(
        directory=tmp_path_factory.mktemp("vl"),
        model_type="qwen3_vl",
        text_settings={"head_dim": 16},
        rope_settings={"mrope_section": [4, 2, 2]},
        deepstack_indices=[0, 1],
    )


@pytest.fixture(scope="session")
def qwen3_5(tmp_path_factory):
    return save_small_qwen(
        directory=tmp_path_factory.mktemp("hybrid"),
        model_type="qwen3_5",
        text_settings={
            "head_dim": 32,
            "layer_types": ["linear_attention", "full_attention", "linear_attention"],
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 12,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        },
        rope_settings={"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5},
        deepstack_indices=None,
    )


@pytest.fixture(params=["qwen3_vl", "qwen3_5", pytest.param("smolvlm", marks=pytest.mark.download)])
def pretrained_trunk(request):
    """A Hub id or a directory, for each model family."""
    return str(request.getfixturevalue(request.param))


def save_small_qwen(directory, model_type, text_settings, rope_settings, deepstack_indices):
    """Save a random model of the real class, in the layout of a download."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=QWEN_SPECIAL_TOKENS, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    texts = ["user assistant", *ACTIONS, *TAGS, *get_rationale_vocabulary(), *City(CityConfig()).get_instructions()]
    tokenizer.train_from_iterator(texts, trainer)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=QWEN_SPECIAL_TOKENS[0]).save_pretrained(directory)
    image_processor_config = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "image_mean": [0.5, 0.4, 0.3],
        "image_std": [0.5, 0.3, 0.2],
        "patch_size": 16,
    }
    (directory / "preprocessor_config.json").write_text(json.dumps(image_processor_config))

    vision_config = {
        "depth": 3,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_heads": 2,
        "out_hidden_size": 48,
        "num_position_embeddings": 36,
    }
    config = AutoConfig.for_model(
        model_type,
        text_config={
            "vocab_size": tokenizer.get_vocab_size(),
            "hidden_size": 48,
            "intermediate_size": 64,
            "num_hidden_layers": 3,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, **rope_settings},
            **text_settings,
        },
        vision_config=vision_config | ({"deepstack_visual_indexes": deepstack_indices} if deepstack_indices else {}),
        tie_word_embeddings=True,
        vision_start_token_id=3,
        vision_end_token_id=4,
        image_token_id=5,
        video_token_id=6,
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter += 0.1 * torch.randn_like(parameter)
            # As initialized, the recurrent state decays within a few tokens, which would hide a lost cache.
            if name.endswith("A_log"):
                parameter.fill_(-4.0)
    model.save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def write_openfly():
    """Write `records` in a layout of OpenFly's downloads. Their frames cycle through `encoded_images`."""

    def write_dataset(root, records, encoded_images, layout):
        (root / "Annotation").mkdir(parents=True, exist_ok=True)
        for split in ("train", "seen", "unseen"):
            (root / "Annotation" / f"{split}.json").write_text(json.dumps(records))
        episodes = DatasetScanResult.from_items(read_annotations(root / "Annotation" / "train.json")).episodes
        for record, episode in zip(records, episodes, strict=True):
            frames = [encoded_images[step % len(encoded_images)] for step in range(len(episode.poses))]
            if layout != "parquet":
                (root / episode.id).mkdir(parents=True)
                for stem, frame in zip(record["index_list"], frames, strict=False):
                    (root / episode.id / f"{stem}.png").write_bytes(frame)
                continue
            rows = [
                {"frame_index": step, "image": {"bytes": frame, "path": None}, "pos": pose[:3].tolist(), "yaw": pose[3]}
                for step, (frame, pose) in enumerate(zip(frames, episode.poses, strict=True))
            ]
            file = root / "traj" / f"{episode.id}.parquet"
            file.parent.mkdir(parents=True, exist_ok=True)
            parquet.write_table(pyarrow.Table.from_pylist(rows[::-1]), file, row_group_size=4)
        return root

    return write_dataset


@pytest.fixture(scope="session")
def write_site():
    """Write a built-in city as a user's site: a mesh file and a landmark table. Return the recipe overrides."""

    def write_files(directory, city=0):
        mesh, landmarks, _ = generate_city_geometry(city)
        vertices = mesh.triangles.reshape(-1, 3)
        faces = np.arange(len(vertices)).reshape(-1, 3)
        mesh_path = directory / "site.ply"
        trimesh.Trimesh(vertices, faces, face_colors=mesh.colors.clip(0, 1), process=False).export(mesh_path)
        rows = [
            f"the {landmark.size} {landmark.label},{landmark.x},{landmark.y},{landmark.top}\n"
            for landmark in landmarks[:10]
        ]
        (directory / "landmarks.csv").write_text("name,x,y,top\n" + "".join(rows))
        return [f"data.world={{type: mesh, path: {mesh_path}, up: z}}", f"data.landmarks={directory / 'landmarks.csv'}"]

    return write_files


@pytest.fixture(scope="session")
def write_flights():
    """Write flight logs along the x axis, with an image for each row."""

    def write_dataset(root, names, row_count=4):
        root.mkdir(parents=True, exist_ok=True)
        (root / "flights.yaml").write_text("{frame: enu, length: m, angle: degrees, fov: 90}")
        pose_table = "x,y,z,yaw\n" + "".join(f"{3 * row},0,30,0\n" for row in range(row_count))
        for name in names:
            (root / name).mkdir()
            (root / name / "instruction.txt").write_text(f"Fly to the {name}.\n")
            (root / name / "poses.csv").write_text(pose_table)
            for row in range(row_count):
                Image.new("RGB", (64, 32), (10 * row, 0, 0)).save(root / name / f"{row + 8}.png")
        return root

    return write_dataset


@pytest.fixture
def start_simulator(tmp_path):
    """Start a mock simulator. The process has a `port`, and `read_requests()` returns what it has received."""
    processes = []

    def start_process(protocol, *options):
        log_path = tmp_path / f"requests-{len(processes)}.jsonl"
        arguments = [
            sys.executable,
            Path(__file__).parents[1] / "benchmarks/simulator.py",
            protocol,
            log_path,
            *options,
        ]
        process = subprocess.Popen(list(map(str, arguments)), stdout=subprocess.PIPE)
        processes.append(process)
        process.port = int(process.stdout.readline())
        process.read_requests = lambda: list(map(json.loads, log_path.read_text().splitlines()))
        return process

    yield start_process
    for process in processes:
        process.kill()
        process.communicate()


def create_valid_rationale(prompt):
    return f"The tower is near, so I {re.search('next action is: (.*).', prompt)[1]}."


@pytest.fixture
def teacher():
    """A chat endpoint on loopback. It responds with `create_response(prompt)`, or with status 400 if that is None."""
    active_handlers = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            (message,) = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
            server.requests.append((self.headers["Authorization"], message["content"]))
            active_handlers.append(self)
            time.sleep(0.02)
            server.max_concurrency = max(server.max_concurrency, len(active_handlers))
            active_handlers.remove(self)
            text = server.create_response(message["content"][-1]["text"])
            self.send_response(400 if text is None else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": text}}]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.max_concurrency = 0
        server.create_response = create_valid_rationale
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()
