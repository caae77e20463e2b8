"""Renders a rollout in an unseen city as an animation: `python examples/film_flight.py POLICY flight.webp`."""

import textwrap
from dataclasses import replace
from pathlib import Path

import numpy as np
import typer
from PIL import Image, ImageDraw, ImageFont

from flyvla.datamodules.generation.city import City, CityConfig
from flyvla.episode import Camera
from flyvla.evaluation.rollout import PolicyNavigator, fly
from flyvla.loading import open_pilot
from flyvla.protocols import PROTOCOLS

WIDTH = 640
HEIGHT = 320
CAPTION_HEIGHT = 64


def main(policy: Path, out: Path, episode_number: int = 1) -> None:
    """Roll out POLICY on one episode, and write the animation to OUT."""
    if out.exists():
        raise typer.BadParameter(f"{out} exists. Choose another name, or delete it.")
    city = City(CityConfig())
    pilot = open_pilot(policy)
    episode = city.sample("unseen", episode_number + 1, seed=0)[-1]
    world = city.world(episode.scene)
    waypoints = replace(pilot.waypoints, execute=pilot.execute)
    (rollout,) = fly([episode], {episode.scene: world}, PolicyNavigator(pilot, seed=0), waypoints)
    poses = rollout.flight.poses
    top_down_map = world.map()
    map_points = (poses[:, :2] - (top_down_map.west, top_down_map.north)) * (1, -1) / top_down_map.extent * HEIGHT
    large_camera = Camera(episode.camera.fov, episode.camera.pitch, 2 * WIDTH, 2 * HEIGHT)

    frames = []
    for step, pose in enumerate(poses):
        frame = Image.new("RGB", (WIDTH + HEIGHT, HEIGHT + CAPTION_HEIGHT), "#1c2430")
        frame.paste(Image.fromarray(world.render(pose[None], large_camera).colour[0]).reduce(2))
        frame.paste(Image.fromarray(top_down_map.image).resize((HEIGHT, HEIGHT)), (WIDTH, 0))
        # The inset is the policy's latest input frame, at its original size.
        inset = Image.fromarray([view for view_step, view in rollout.views if view_step <= step][-1])
        frame.paste(inset, (10, 10))
        draw = ImageDraw.Draw(frame)
        draw.rectangle((9, 9, 10 + inset.width, 10 + inset.height), outline="white")
        draw.line((map_points[: step + 1] + np.array([WIDTH, 0])).ravel().tolist(), fill="#ff2d95", width=3)
        draw.circle((WIDTH + map_points[step, 0], map_points[step, 1]), 4, fill="white")
        caption = textwrap.fill(f'"{episode.instruction}"', 95)
        draw.text((16, HEIGHT + CAPTION_HEIGHT / 2), caption, font=ImageFont.load_default(20), anchor="lm")
        frames.append(frame)
    durations = [700, *[70] * (len(frames) - 2), 1500]
    frames[0].save(out, save_all=True, append_images=frames[1:], duration=durations, loop=0, quality=60)
    print(f"{episode.id}: {PROTOCOLS['openflyv2'].score(episode, rollout.flight).outcome}")


if __name__ == "__main__":
    typer.run(main)
