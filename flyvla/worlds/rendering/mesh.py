"""Rendering and collision queries for a triangle mesh."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import warp as wp

from flyvla.episode import Camera, Landmark
from flyvla.geometry import Array, wrap_angle
from flyvla.worlds import RenderOutput, TopDownMap, World
from flyvla.worlds.rendering import kernels
from flyvla.worlds.rendering.textures import TextureAtlas

DEVICE = "cpu"
MAP_SIZE_PIXELS = 640
MAP_CAMERA_HEIGHT = 3000.0
ORIGIN = np.zeros(3)
# The array fields of `kernels.TextureBuffers` and `kernels.SceneBuffers`.
TEXTURE_DTYPES = {
    "corner_colors": wp.vec3,
    "uvs": wp.vec2,
    "base_level_indices": wp.int32,
    "texel_densities": wp.float32,
    "mip_levels": wp.vec4i,
    "texels": wp.vec4ub,
}
SCENE_DTYPES = {"face_colors": wp.vec3, "shader_ids": wp.int32, "landmark_ids": wp.uint8}
ARRAY_DTYPES: dict[str, Any] = {
    "points": wp.vec3,
    "indices": wp.int32,
    "groups": wp.int32,
    **SCENE_DTYPES,
    **TEXTURE_DTYPES,
}


@dataclass(frozen=True)
class TriangleMesh:
    """Unindexed triangles with per-face attributes."""

    triangles: Array  # [faces, 3 corners, 3]
    colors: Array  # [faces, 3], from 0 to 1
    shader_ids: Array  # [faces], constants of `kernels`
    landmark_ids: Array  # [faces], 1 + the index of the face's landmark, or 0

    @staticmethod
    def concatenate(meshes: Sequence["TriangleMesh"]) -> "TriangleMesh":
        """Return one mesh with the faces of all `meshes`."""
        return TriangleMesh(
            triangles=np.concatenate([mesh.triangles for mesh in meshes]),
            colors=np.concatenate([mesh.colors for mesh in meshes]),
            shader_ids=np.concatenate([mesh.shader_ids for mesh in meshes]),
            landmark_ids=np.concatenate([mesh.landmark_ids for mesh in meshes]),
        )


class MeshWorld(World):
    """Renders the color, depth and landmark ids of `mesh`, and answers collision queries.

    The region of interest extends `half_width` meters from `center` along x and y. The kernels use coordinates
    relative to `center`, because float32 would round georeferenced coordinates to half a meter. `sun_direction`
    points toward the sun, and None disables shading. `texture_atlas` colors the faces with the `TEXTURED` shader.
    """

    supports_depth = True

    def __init__(
        self,
        mesh: TriangleMesh,
        landmarks: Sequence[Landmark],
        half_width: float,
        sun_direction: Array | None,
        center: Array = ORIGIN,
        texture_atlas: TextureAtlas | None = None,
    ) -> None:
        self.landmarks = tuple(landmarks)
        self.half_width = half_width
        self._center = center
        vertices = mesh.triangles.reshape(-1, 3)
        self.bounds = np.array([vertices.min(axis=0), vertices.max(axis=0)])
        self._sun_direction = np.zeros(3) if sun_direction is None else sun_direction / np.linalg.norm(sun_direction)
        self._has_transparency = bool(texture_atlas and (texture_atlas.texels[:, 3] < 128).any())
        arrays = {
            "points": vertices - center,
            "indices": np.arange(len(vertices)),
            "groups": _group_by_size(mesh.triangles),
            "face_colors": mesh.colors,
            "shader_ids": mesh.shader_ids,
            "landmark_ids": mesh.landmark_ids,
            **(vars(texture_atlas) if texture_atlas else {}),
        }
        self._arrays = {name: _to_warp(values, ARRAY_DTYPES[name]).numpy() for name, values in arrays.items()}
        self._create_warp_objects()

    def __getstate__(self) -> dict[str, Any]:
        """Omit Warp's objects, which hold pointers, so that a spawned process can unpickle the world."""
        return {name: value for name, value in vars(self).items() if name not in ("_mesh", "_scene", "_textures")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._create_warp_objects()

    def _create_warp_objects(self) -> None:
        arrays: dict[str, Any] = {
            name: wp.array(values, dtype=ARRAY_DTYPES[name], device=DEVICE, copy=False)
            for name, values in self._arrays.items()
        }
        self._mesh = wp.Mesh(
            arrays["points"], arrays["indices"], bvh_constructor="sah", bvh_leaf_size=2, groups=arrays["groups"]
        )
        self._scene: Any = kernels.SceneBuffers()
        self._scene.mesh = self._mesh.id
        self._scene.sun_direction = wp.vec3(*self._sun_direction)
        for name in SCENE_DTYPES:
            setattr(self._scene, name, arrays[name])
        self._textures: Any = kernels.TextureBuffers()
        self._textures.has_transparency = self._has_transparency
        for name in TEXTURE_DTYPES.keys() & arrays.keys():
            setattr(self._textures, name, arrays[name])
        # Compile now, so that rendering threads do not race to compile on first use.
        wp.load_module(kernels, device=DEVICE, block_dim=1)

    def render(self, poses: Array, camera: Camera) -> RenderOutput:
        """Implement `World.render`, with up to one thread per CPU core."""
        # Wrapping before the conversion to float32 makes yaws that differ by full turns give identical pixels.
        poses = np.column_stack([poses[:, :3] - self._center, wrap_angle(poses[:, 3])])

        def render_batch(batch_poses: Array) -> list[Array]:
            return self._launch_kernel(
                kernels.render_pixels,
                shape=(len(batch_poses), camera.height, camera.width),
                inputs=[self._textures, _to_warp(batch_poses, wp.vec4), camera.pitch, 1 / camera.focal_length],
                output_dtypes=[wp.vec3ub, wp.float32, wp.uint8],
            )

        # A kernel launch uses one core, and releases the GIL.
        thread_count = min(len(poses), os.cpu_count() or 1)
        if thread_count == 1:
            colors, depths, landmark_ids = render_batch(poses)
        else:
            with ThreadPoolExecutor(thread_count) as pool:
                batches = list(pool.map(render_batch, np.array_split(poses, thread_count)))
            colors, depths, landmark_ids = map(np.concatenate, zip(*batches, strict=True))
        return RenderOutput(colour=colors, depth=depths, landmark_ids=landmark_ids)

    def clearance(self, points: Array, max_distance: float) -> Array:
        """Implement `World.clearance`."""
        (offsets,) = self._launch_kernel(
            kernels.query_clearance,
            shape=points.size // 3,
            inputs=[self._to_local_points(points), max_distance],
            output_dtypes=[wp.vec3],
        )
        return offsets.reshape(points.shape)

    def check_landmark_visibility(self, points: Array) -> Array:
        """Return a [points, landmarks] mask: whether the horizontal ray from each of `points` hits each landmark."""
        starts = np.repeat(points[:, None], len(self.landmarks), axis=1)
        ends = starts.copy()
        ends[..., :2] = [(landmark.x, landmark.y) for landmark in self.landmarks]
        (hit_ids,) = self._launch_kernel(
            kernels.query_landmark_ids,
            shape=starts.size // 3,
            inputs=[self._to_local_points(starts), self._to_local_points(ends)],
            output_dtypes=[wp.uint8],
        )
        return hit_ids.reshape(starts.shape[:2]) == np.arange(1, len(self.landmarks) + 1)

    def map(self) -> TopDownMap:
        """Render the region of interest from above, with a 15% margin."""
        half_extent = 1.15 * self.half_width
        fov = 2 * np.arctan(half_extent / MAP_CAMERA_HEIGHT)
        camera = Camera(fov=fov, pitch=-np.pi / 2, width=MAP_SIZE_PIXELS, height=MAP_SIZE_PIXELS)
        x, y, z = self._center.tolist()
        output = self.render(np.array([[x, y, z + MAP_CAMERA_HEIGHT, np.pi / 2]]), camera)
        return TopDownMap(output.colour[0], west=x - half_extent, north=y + half_extent, extent=2 * half_extent)

    def _to_local_points(self, points: Array) -> Any:
        return _to_warp(points.reshape(-1, 3) - self._center, wp.vec3)

    def _launch_kernel(self, kernel: Any, shape: Any, inputs: list[Any], output_dtypes: list[Any]) -> list[Array]:
        outputs = [wp.empty(shape, dtype=dtype, device=DEVICE) for dtype in output_dtypes]
        wp.launch(kernel, dim=shape, inputs=[self._scene, *inputs], outputs=outputs, device=DEVICE)
        return [output.numpy() for output in outputs]


def _to_warp(values: Array, dtype: Any) -> Any:
    return wp.array(values, dtype=dtype, device=DEVICE)


def _group_by_size(triangles: Array) -> Array:
    """Return a BVH group for each of `triangles`, by the logarithm of its extent.

    Each group gets a separate subtree. Otherwise a ground-sized face would enlarge the bounding boxes of small ones.
    """
    extents = np.ptp(triangles, axis=1).max(axis=1)
    return np.log2(np.maximum(extents / max(np.median(extents), 1e-6), 1)).astype(int) // 4
