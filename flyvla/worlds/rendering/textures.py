"""Packs the vertex colors and mipmapped textures of a mesh into flat arrays for the rendering kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL.Image import Image

from flyvla.errors import require
from flyvla.geometry import Array

# The kernel uses int32 indices.
MAX_TEXELS = 2**31 - 1


@dataclass(frozen=True)
class Material:
    """The appearance of consecutive faces: `texture` times `corner_colors`, transparent where alpha is below 0.5."""

    corner_colors: Array  # [faces, 3 corners, 3], from 0 to 1
    texture: Image | None = None
    uvs: Array | None = None  # [faces, 3 corners, 2], with v up


@dataclass(frozen=True)
class TextureAtlas:
    """All materials of a mesh, in the layout of `kernels.TextureBuffers`."""

    corner_colors: Array  # [faces, 3 corners, 3]
    uvs: Array  # [faces, 3 corners, 2]
    base_level_indices: Array  # [faces], the row in `mip_levels` of the face's full-size texture, or -1
    texel_densities: Array  # [faces], texels per meter
    mip_levels: Array  # [levels, 4]: the offset into `texels`, the width, the height, and the number of smaller levels
    texels: Array  # [texels, 4], uint8 RGBA


def build_texture_atlas(materials: Sequence[Material], triangles: Array) -> TextureAtlas:
    """Pack `materials`, which cover `triangles` in order. Mipmaps keep distant textures from aliasing."""
    face_count = len(triangles)
    uvs = np.zeros((face_count, 3, 2))
    base_level_indices = np.full(face_count, -1)
    texel_densities = np.zeros(face_count)
    mip_levels: list[tuple[int, ...]] = []
    texels = [np.zeros((0, 4), np.uint8)]
    base_level_by_texture = {}
    face_offset = 0
    texel_offset = 0
    for material in materials:
        faces = slice(face_offset, face_offset + len(material.corner_colors))
        face_offset = faces.stop
        image = material.texture
        if image is None or material.uvs is None:
            continue
        uvs[faces] = material.uvs
        texel_triangles = np.pad(material.uvs * image.size, [(0, 0), (0, 0), (0, 1)])
        surface_areas = np.maximum(_compute_areas(triangles[faces]), 1e-12)
        texel_densities[faces] = np.sqrt(_compute_areas(texel_triangles) / surface_areas)
        # Textures are deduplicated by content, because each instance of a mesh has a separate copy.
        texture_key = (image.size, hash(image.tobytes()))
        if texture_key not in base_level_by_texture:
            base_level_by_texture[texture_key] = len(mip_levels)
            for smaller_level_count in reversed(range(max(image.size).bit_length())):
                mip_levels.append((texel_offset, *image.size, smaller_level_count))
                texels.append(np.asarray(image.convert("RGBA")).reshape(-1, 4))
                texel_offset += len(texels[-1])
                require(
                    texel_offset <= MAX_TEXELS,
                    f"The textures and their mipmaps have over {MAX_TEXELS:,} texels. Reduce their resolution.",
                )
                image = image.reduce(2)
        base_level_indices[faces] = base_level_by_texture[texture_key]
    return TextureAtlas(
        corner_colors=np.concatenate([material.corner_colors for material in materials]),
        uvs=uvs,
        base_level_indices=base_level_indices,
        texel_densities=texel_densities,
        mip_levels=np.array(mip_levels, int).reshape(-1, 4),
        texels=np.concatenate(texels),
    )


def _compute_areas(triangles: Array) -> Array:
    edges = triangles[:, 1:] - triangles[:, :1]
    return np.linalg.norm(np.cross(edges[:, 0], edges[:, 1]), axis=-1) / 2
