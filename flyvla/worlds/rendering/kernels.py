"""Ray casting and shading kernels, which Warp compiles on first use.

`footprint` is the width in meters that one pixel covers at the hit point.
"""

# Warp interprets these annotations as its own types, and needs casts to mark a variable as mutable.
# mypy: ignore-errors

import warp as wp

wp.config.log_level = wp.LOG_WARNING
wp.set_module_options({"enable_backward": False})

# Shader ids, one per face.
PLAIN = 0
FACADE = 1
WATER = 2
TEXTURED = 3  # vertex colors, multiplied by a texture if the face has one

MAX_RAY_DISTANCE = 4000.0
# After a ray has passed through this many transparent texels, its next hit counts as opaque.
MAX_TRANSPARENT_HITS = 16
HAZE_DISTANCE = 900.0
FLOOR_HEIGHT = 4.0
WINDOW_SPACING = 3.5
HORIZON_COLOR = wp.constant(wp.vec3(0.83, 0.87, 0.91))
ZENITH_COLOR = wp.constant(wp.vec3(0.45, 0.63, 0.87))


@wp.struct
class SceneBuffers:
    """The id of a `wp.Mesh`, and the per-face arrays of its `TriangleMesh`."""

    mesh: wp.uint64
    face_colors: wp.array(dtype=wp.vec3)
    shader_ids: wp.array(dtype=wp.int32)
    landmark_ids: wp.array(dtype=wp.uint8)
    sun_direction: wp.vec3  # zero disables shading


@wp.struct
class TextureBuffers:
    """The arrays of a `TextureAtlas`."""

    corner_colors: wp.array2d(dtype=wp.vec3)
    uvs: wp.array2d(dtype=wp.vec2)
    base_level_indices: wp.array(dtype=wp.int32)
    texel_densities: wp.array(dtype=float)
    mip_levels: wp.array(dtype=wp.vec4i)
    texels: wp.array(dtype=wp.vec4ub)
    has_transparency: bool


@wp.func
def compute_sky_color(ray: wp.vec3) -> wp.vec3:
    """Return the color of the sky in the unit direction `ray`."""
    return wp.lerp(HORIZON_COLOR, ZENITH_COLOR, wp.clamp(ray[2] * 2.2, 0.0, 1.0))


@wp.func
def filter_square_wave(x: float, filter_width: float) -> float:
    """Return a square wave of period 1 at `x`, box-filtered over `filter_width` to prevent aliasing."""
    start = x - 0.5 * filter_width
    end = x + 0.5 * filter_width
    start_integral = 0.5 * wp.floor(start) + wp.clamp(start - wp.floor(start) - 0.25, 0.0, 0.5)
    end_integral = 0.5 * wp.floor(end) + wp.clamp(end - wp.floor(end) - 0.25, 0.0, 0.5)
    return (end_integral - start_integral) / filter_width


@wp.func
def compute_facade_color(wall_color: wp.vec3, point: wp.vec3, normal: wp.vec3, footprint: float) -> wp.vec3:
    """Return `wall_color` with procedural windows, at `point` on a wall that faces `normal`."""
    column = wp.dot(point, wp.normalize(wp.vec3(-normal[1], normal[0], 0.0))) / WINDOW_SPACING
    row = point[2] / FLOOR_HEIGHT
    window_color = wall_color * 0.35 + wp.vec3(0.04, 0.07, 0.11)
    if (int(wp.floor(column)) * 7 + int(wp.floor(row)) * 13) % 11 == 0:
        # A lit window fades with distance, or it would color a whole pixel that it only partly covers.
        window_color = wp.lerp(wp.vec3(1.0, 0.92, 0.68), window_color, wp.clamp(footprint * 0.7, 0.0, 1.0))
    column_coverage = filter_square_wave(column, 1.3 * footprint / WINDOW_SPACING)
    row_coverage = filter_square_wave(row, 1.3 * footprint / FLOOR_HEIGHT)
    return wp.lerp(wall_color, window_color, column_coverage * row_coverage)


@wp.func
def sample_texture(textures: TextureBuffers, face: int, u: float, v: float, footprint: float) -> wp.vec4:
    """Return the RGBA color of `face`, where its first two corners have the barycentric weights `u` and `v`."""
    w = 1.0 - u - v
    rgb = (
        textures.corner_colors[face, 0] * u + textures.corner_colors[face, 1] * v + textures.corner_colors[face, 2] * w
    )
    vertex_color = wp.vec4(rgb[0], rgb[1], rgb[2], 1.0)
    base_level_index = textures.base_level_indices[face]
    if base_level_index < 0:
        return vertex_color
    level_of_detail = int(wp.log2(wp.max(footprint * textures.texel_densities[face], 1.0)))
    level = textures.mip_levels[base_level_index + wp.min(level_of_detail, textures.mip_levels[base_level_index][3])]
    texel_offset = level[0]
    width = level[1]
    height = level[2]
    uv = textures.uvs[face, 0] * u + textures.uvs[face, 1] * v + textures.uvs[face, 2] * w
    column = wp.min(int((uv[0] - wp.floor(uv[0])) * float(width)), width - 1)
    row = wp.min(int((wp.ceil(uv[1]) - uv[1]) * float(height)), height - 1)
    return wp.cw_mul(vertex_color, wp.vec4(textures.texels[texel_offset + row * width + column])) / 255.0


@wp.func
def skip_transparent_hits(
    scene: SceneBuffers, textures: TextureBuffers, origin: wp.vec3, ray: wp.vec3, pixel_angle: float
) -> float:
    """Return the distance from `origin` along `ray` to just behind the last transparent texel that it passes."""
    distance = float(0.0)  # noqa: UP018
    for _ in range(MAX_TRANSPARENT_HITS):
        hit = wp.mesh_query_ray(scene.mesh, origin + ray * distance, ray, MAX_RAY_DISTANCE)
        if not hit.result:
            break
        footprint = (distance + hit.t) * pixel_angle
        if sample_texture(textures, face=hit.face, u=hit.u, v=hit.v, footprint=footprint)[3] >= 0.5:
            break
        distance += hit.t + 0.01
    return distance


@wp.func
def shade_surface(
    scene: SceneBuffers, face: int, base_color: wp.vec3, point: wp.vec3, normal: wp.vec3, ray: wp.vec3, footprint: float
) -> wp.vec3:
    """Return `base_color` after the shader of `face`, sunlight and shadows, where `ray` hits it at `point`."""
    color = base_color
    if wp.length_sq(scene.sun_direction) == 0.0:
        return color
    if scene.shader_ids[face] == FACADE and wp.abs(normal[2]) < 0.6:
        color = compute_facade_color(color, point, normal, footprint)
    if scene.shader_ids[face] == WATER:
        ripple = wp.sin(point[0] * 0.9 + 2.0 * wp.sin(point[1] * 0.5)) / (1.0 + 4.0 * footprint)
        color = wp.lerp(color, compute_sky_color(-ray), 0.25 + 0.1 * ripple)
    sunlight = wp.max(wp.dot(normal, scene.sun_direction), 0.0)
    if sunlight > 0.0:  # noqa: SIM102 (nesting skips the shadow ray)
        if wp.mesh_query_ray_anyhit(scene.mesh, point + normal * 0.1, scene.sun_direction, MAX_RAY_DISTANCE):
            sunlight = 0.0
    return color * (0.72 + 0.06 * normal[2] + 0.42 * sunlight)


@wp.kernel
def render_pixels(
    scene: SceneBuffers,
    textures: TextureBuffers,
    poses: wp.array(dtype=wp.vec4),
    pitch: float,
    pixel_angle: float,
    colors: wp.array3d(dtype=wp.vec3ub),
    depths: wp.array3d(dtype=float),
    landmark_ids: wp.array3d(dtype=wp.uint8),
):
    """Write `colors`, `depths` and `landmark_ids` for a pinhole camera at `poses`, of focal length 1/`pixel_angle`."""
    view, row, column = wp.tid()
    pose = poses[view]
    origin = wp.vec3(pose[0], pose[1], pose[2])
    forward = wp.vec3(wp.cos(pose[3]) * wp.cos(pitch), wp.sin(pose[3]) * wp.cos(pitch), wp.sin(pitch))
    right = wp.vec3(wp.sin(pose[3]), -wp.cos(pose[3]), 0.0)
    x = (float(column) + 0.5 - 0.5 * float(colors.shape[2])) * pixel_angle
    y = (float(row) + 0.5 - 0.5 * float(colors.shape[1])) * pixel_angle
    ray = wp.normalize(forward + right * x + wp.cross(forward, right) * y)

    color = compute_sky_color(ray)
    depths[view, row, column] = wp.inf
    landmark_ids[view, row, column] = wp.uint8(0)
    hit = wp.mesh_query_ray(scene.mesh, origin, ray, MAX_RAY_DISTANCE)
    skipped_distance = float(0.0)  # noqa: UP018
    # This is a second query, because offsetting the origin of the first is slower in scenes without transparency.
    if textures.has_transparency:
        skipped_distance = skip_transparent_hits(scene, textures, origin=origin, ray=ray, pixel_angle=pixel_angle)
        hit = wp.mesh_query_ray(scene.mesh, origin + ray * skipped_distance, ray, MAX_RAY_DISTANCE)
    if hit.result:
        distance = skipped_distance + hit.t
        normal = hit.normal * -wp.sign(wp.dot(hit.normal, ray))
        footprint = distance * pixel_angle
        base_color = scene.face_colors[hit.face]
        if scene.shader_ids[hit.face] == TEXTURED:
            texel = sample_texture(textures, face=hit.face, u=hit.u, v=hit.v, footprint=footprint)
            base_color = wp.vec3(texel[0], texel[1], texel[2])
        point = origin + ray * distance
        surface_color = shade_surface(
            scene, face=hit.face, base_color=base_color, point=point, normal=normal, ray=ray, footprint=footprint
        )
        # Haze depends only on the horizontal distance, so that the top-down map has none.
        haze = distance * wp.sqrt(1.0 - ray[2] * ray[2]) / HAZE_DISTANCE
        color = wp.lerp(HORIZON_COLOR, surface_color, wp.exp(-haze * (0.4 + haze)))
        depths[view, row, column] = distance
        landmark_ids[view, row, column] = scene.landmark_ids[hit.face]
    color = wp.min(color, wp.vec3(1.0)) * 255.0
    colors[view, row, column] = wp.vec3ub(wp.uint8(color[0]), wp.uint8(color[1]), wp.uint8(color[2]))


@wp.kernel
def query_landmark_ids(
    scene: SceneBuffers,
    starts: wp.array(dtype=wp.vec3),
    ends: wp.array(dtype=wp.vec3),
    landmark_ids: wp.array(dtype=wp.uint8),
):
    """Write to `landmark_ids` the id of the first face on each ray from `starts` through `ends`, or 0."""
    index = wp.tid()
    hit = wp.mesh_query_ray(scene.mesh, starts[index], wp.normalize(ends[index] - starts[index]), MAX_RAY_DISTANCE)
    landmark_ids[index] = wp.uint8(0)
    if hit.result:
        landmark_ids[index] = scene.landmark_ids[hit.face]


@wp.kernel
def query_clearance(
    scene: SceneBuffers, points: wp.array(dtype=wp.vec3), max_distance: float, offsets: wp.array(dtype=wp.vec3)
):
    """Write the result of `World.clearance` for `points` and `max_distance` to `offsets`."""
    index = wp.tid()
    offsets[index] = wp.vec3(0.0, 0.0, 2.0 * max_distance)
    nearest = wp.mesh_query_point_no_sign(scene.mesh, points[index], max_distance)
    if nearest.result:
        offsets[index] = points[index] - wp.mesh_eval_position(scene.mesh, nearest.face, nearest.u, nearest.v)
