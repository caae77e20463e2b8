import html
import json
import re

import numpy as np
import pytest
from PIL import Image

from flyvla.datamodules.readers.flights import FlightLogReader
from flyvla.datamodules.readers.splits import SplitConfig
from flyvla.errors import UserError
from flyvla.storage.images import resize_image

NAMES = [f"flight-{index}" for index in range(20)]


def read_split_ids(root, **settings):
    source = FlightLogReader(SplitConfig(str(root), **settings))
    return {split: [episode.id for episode in source.read(split)] for split in source.splits}


def test_splits_partition_flights_and_exclusion_reassigns_none(write_flights, tmp_path):
    splits = read_split_ids(write_flights(tmp_path, NAMES))
    assert set().union(*splits.values()) == set(NAMES) and sum(map(len, splits.values())) == len(NAMES)
    (tmp_path / "bad.txt").write_text(f"\ufeff{splits['train'][0]}\r\n\r\n")
    assert read_split_ids(tmp_path, exclude=str(tmp_path / "bad.txt")) == splits | {"train": splits["train"][1:]}
    with pytest.raises(UserError, match='Unknown excluded id "flight-77"'):
        read_split_ids(tmp_path, exclude=["flight-77"])


def test_split_by_scene_holds_out_whole_scenes(write_flights, tmp_path):
    write_flights(tmp_path, NAMES[:4])
    for name in NAMES[2:4]:
        (tmp_path / name / "flights.yaml").write_text("scene: harbor")
    splits = read_split_ids(tmp_path, split_by="scene", held_out={"unseen": ["harbor"]})
    assert splits == {"train": NAMES[:2], "unseen": NAMES[2:4]}
    with pytest.raises(UserError, match="Split train is empty"):
        read_split_ids(tmp_path, split_by="scene", held_out={"unseen": ["harbor", "site"]})


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("oak/poses.csv", "x,y,z,yaw\n0,0,9,0\n3,NaN,9,0", r'oak: .*poses.csv, line 3: y is "NaN"'),
        ("oak/poses.csv", "x,y,z,yaw\n0,0,9,0\n3,0,9,0", "4 images for 2 rows"),
        ("oak/poses.csv", "x,y,z,yaw\n0,0,9,0\n3000,0,9,0", "line 3: the position is over 500 m"),
        ("oak/poses.csv", "x,y,z,qw,qx,qy,qz\n0,0,9,0,0,0,0", "quaternion's norm"),
        ("oak/poses.csv", "x,y,z,yaw,image\n0,0,9,0,7.png", "line 2: .*7.png does not exist"),
        ("oak/poses.csv", "north,east,down,yaw\n0,0,9,0", "no column z"),
        ("oak/instruction.txt", " \n", "instruction.txt is empty"),
        ("oak/8.png", "broken", "oak: .*8.png cannot be read"),
        ("flights.yaml", "{length: m, fov: 90}", "frame needs a value. Add it to flights.yaml"),
        ("flights.yaml", "{frame: enu, length: m, fov: 90}", "Declare `angle"),
        ("flights.yaml", "{frame: enu, length: yd, fov: 90}", 'Unknown length "yd"'),
    ],
)
def test_invalid_flight_raises_error_with_its_cause(write_flights, tmp_path, file, content, message):
    (write_flights(tmp_path, ["elm", "oak"]) / file).write_text(content)
    with pytest.raises(UserError, match=message):
        read_split_ids(tmp_path, held_out={})


def test_invalid_held_out_flight_fails_before_training(write_flights, tmp_path):
    (write_flights(tmp_path, ["elm", "oak"]) / "oak/instruction.txt").unlink()
    with pytest.raises(UserError, match="oak: "):
        FlightLogReader(SplitConfig(str(tmp_path), held_out={"unseen": ["oak"]})).read("train")


def test_image_decode_error_in_training_names_episode(write_flights, run_cli, tmp_path):
    (write_flights(tmp_path / "flights", ["oak"]) / "oak/10.png").write_text("broken")
    data = f"data={{source: flights, root: {tmp_path / 'flights'}, held_out: {{val: null, unseen: null}}}}"
    settings = [data, "heads.grounding=null", "eval.splits=[train]", "stages.sft={steps: 1, batch_size: 4}"]
    error = run_cli("train", "demo", *settings, "--out", tmp_path / "run", status=2)
    assert re.search(r"Episode oak: .*10.png cannot be read as an image", error)


def test_gps_flight_with_world_requires_origin(write_flights, tmp_path):
    (write_flights(tmp_path, ["oak"]) / "oak/flights.yaml").write_text("frame: gps")
    with pytest.raises(UserError, match="declare the `origin`"):
        read_split_ids(tmp_path, held_out={}, worlds={"site": {"type": "mesh", "path": "site.glb"}})


def test_degrees_declared_as_radians_are_rejected(write_flights, tmp_path):
    (write_flights(tmp_path, ["oak"], 1) / "oak/flights.yaml").write_text("angle: radians")
    (tmp_path / "oak/poses.csv").write_text("x,y,z,yaw\n0,0,9,270")
    with pytest.raises(UserError, match="Check that `angle: radians`"):
        read_split_ids(tmp_path, held_out={})


def test_hover_rows_are_dropped_and_images_may_be_sparse(write_flights, tmp_path):
    jitter = np.random.default_rng(0).uniform(-0.05, 0.05, 200)
    rows = [f"{x},0,9,0,{'8.png' if row == 0 else ''}" for row, x in enumerate(jitter)] + ["3,0,9,0,", "6,0,9,0,11.png"]
    (write_flights(tmp_path, ["oak"]) / "oak/poses.csv").write_text("\n".join(["x,y,z,yaw,image", *rows]))
    (episode,) = FlightLogReader(SplitConfig(str(tmp_path), held_out={})).read("train")
    assert episode.poses[:, 0].round().tolist() == [0, 3, 6] and episode.frames.steps.tolist() == [0, 2]
    assert episode.load_image(1).getpixel((0, 0)) == (30, 0, 0)


def test_gray_rgba_16_bit_and_rotated_images_give_same_frame(write_flights, tmp_path, run_cli):
    root = write_flights(tmp_path / "flights", ["oak"])
    gray = np.tile(np.arange(0, 256, 4, dtype=np.uint8), (32, 1))
    upright = Image.fromarray(gray)
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(root / "oak/8.png", exif=exif)
    upright.save(root / "oak/9.png")
    upright.convert("RGBA").save(root / "oak/10.png")
    Image.fromarray(gray.astype(np.uint16) * 257).save(root / "oak/11.png")
    (episode,) = FlightLogReader(SplitConfig(str(root), held_out={})).read("train")
    assert (episode.camera.width, episode.camera.height) == (64, 32)
    for image in episode.pictures():
        np.testing.assert_array_equal(resize_image(image, (64, 32)), upright.convert("RGB"))


def test_inspect_lists_issues_escapes_html_and_projects_waypoints(write_flights, tmp_path, run_cli):
    root = write_flights(tmp_path / "flights", ["ash", "elm", "oak"])
    markup = "<script>{{x}}"
    (root / "ash/10.png").write_text("broken")
    (root / "elm/poses.csv").write_text("x,y,z,yaw\nnan,0,0,0")
    (root / "oak/poses.csv").write_text("x,y,z,yaw\n0,0,9,0\n6,2,9,0\n12,4,9,0\n18,6,9,0")
    (root / "oak/instruction.txt").write_text(markup)
    summary = json.loads(run_cli("data", "inspect", root, "--json", "--out", tmp_path / "page.html"))
    assert (summary["episodes"], summary["steps"], summary["decoded_frames"]) == (2, 8, 8)
    assert {category: list(ids) for category, ids in summary["faulty"].items()} == {
        "malformed": ["elm"],
        "unreadable_frames": ["ash"],
    }
    page = (tmp_path / "page.html").read_text()
    assert "<script>" not in page and markup in html.unescape(page)
    # The waypoints are a third of the way from the center of the 360-pixel image to its left edge.
    assert page.count("<article") == 1 and page.count('<circle cx="120.0"') >= 12


def test_instruction_is_normalized_to_nfc(write_flights, tmp_path):
    (write_flights(tmp_path, ["oak"]) / "oak/instruction.txt").write_text("To the cafe\u0301.", encoding="utf-8")
    assert FlightLogReader(SplitConfig(str(tmp_path), held_out={})).get_instructions() == ["To the caf\xe9."]
