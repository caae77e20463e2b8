"""Selection of the camera views that a policy trains on, and reprojection of episodes into them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from PIL import Image

from flyvla.camera import crop_camera, find_view, has_same_geometry, reproject_image, require_view, warp_image
from flyvla.datamodules.source import Source
from flyvla.episode import Camera, Episode, ImageSequence, get_image_identity, iterate_images


def configure_views(source: Source, inherited: Sequence[Camera], size: Sequence[int]) -> list[Camera]:
    """Choose views for the training data of `source`, pass them to `source.set_views`, and return them.

    `inherited` and `size` are as in `choose_views`.
    """
    views = choose_views(source.get_cameras(), inherited, size)
    source.set_views(views)
    return views


def choose_views(cameras: Iterable[Camera], inherited: Sequence[Camera], size: Sequence[int]) -> list[Camera]:
    """Return views for the input `size` such that each of `cameras`, one per episode, covers at least one.

    The `inherited` views of an earlier policy are kept where possible. Without any, the most frequent camera is the
    first view. A camera that covers none is cropped to the first view's aspect ratio, so pixels keep their shape.
    """
    distinct_cameras = [camera for camera, _ in Counter(cameras).most_common()]
    views = list(inherited or distinct_cameras[:1])
    for camera in distinct_cameras:
        cropped = crop_camera(camera, views[0].width / views[0].height)
        view = find_view(camera, views)
        # Frames rendered at the input size would have to be upscaled for a narrower view.
        is_input_size = [camera.width, camera.height] == list(size) and cropped == camera
        if view is None or (is_input_size and not has_same_geometry(camera, view)):
            views.append(cropped)
    return list(dict.fromkeys(require_view(camera, views) for camera in distinct_cameras))


def reproject_episodes(episodes: Sequence[Episode], views: Sequence[Camera], size: Sequence[int]) -> list[Episode]:
    """Return `episodes` with frames that are reprojected, when they are read, to one of `views` at `size`."""
    views_by_camera = {camera: require_view(camera, views) for camera in {episode.frame_camera for episode in episodes}}

    def reproject_episode(episode: Episode) -> Episode:
        frames = episode.frames
        camera = episode.frame_camera
        if not frames or has_same_geometry(camera, view := views_by_camera[camera]):
            return episode
        images = ReprojectedImages(
            source=frames.images, frame_count=len(frames), camera=camera, view=view, size=tuple(size)
        )
        labels = None if frames.landmark_ids is None else replace(images, source=frames.landmark_ids, is_label=True)
        return replace(episode, frames=replace(frames, images=images, landmark_ids=labels, camera=view))

    return list(map(reproject_episode, episodes))


@dataclass(frozen=True)
class ReprojectedImages:
    """The images of `source`, reprojected from `camera` to `view` at `size` on access."""

    source: ImageSequence
    frame_count: int
    camera: Camera
    view: Camera
    size: tuple[int, ...]
    is_label: bool = False  # pixel values are ids, which must not be interpolated

    @property
    def identity(self) -> object:
        """The identity of `source` and the reprojection parameters, or None if `source` has no identity."""
        source_identity = get_image_identity(self.source)
        return source_identity and (source_identity, self.camera, self.view, self.size)

    def __getitem__(self, index: int) -> Image.Image:
        return self._reproject_image(self.source[index])

    def __iter__(self) -> Iterator[Image.Image]:
        return map(self._reproject_image, iterate_images(self.source, self.frame_count))

    def _reproject_image(self, image: Image.Image) -> Image.Image:
        if self.is_label:
            return warp_image(
                image, camera=self.camera, view=self.view, size=self.size, resample=Image.Resampling.NEAREST
            )
        return reproject_image(image, self.camera, self.view, self.size)
