"""Code shared by the mesh readers: resolves the files that a mesh references, and converts trimesh's meshes."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import trimesh
from PIL import Image
from trimesh.visual import TextureVisuals

from flyvla.errors import UserError, require
from flyvla.geometry import Array
from flyvla.storage.cache import get_file_fingerprint
from flyvla.worlds.rendering.textures import Material

DEFAULT_GRAY = 0.7
TEXTURE_SIZE_HINT = "A texture may be up to 8192 pixels per side."


@dataclass(frozen=True)
class Primitive:
    """Triangles that share a material."""

    triangles: Array  # [faces, 3 corners, 3]
    material: Material


class AssetResolver(trimesh.resolvers.FilePathResolver):
    """Reads the files that a mesh references, which must be in its directory or a subdirectory."""

    def __init__(self, file: Path) -> None:
        super().__init__(str(file))
        self.file = file
        # All inputs of cached frames, except the fingerprint of `file` itself.
        self.fingerprint: dict[str, object] = {}

    def find_path(self, name: str, directory: str = "") -> Path:
        """Find `name` in `directory`, or else beside the mesh, since exporters often write absolute paths."""
        reference = PurePosixPath(name.strip().replace("\\", "/"))
        root = self.file.parent.resolve()
        for candidate in (directory / reference, str(reference).lstrip("/"), reference.name):
            path = (root / candidate).resolve()
            if path.is_relative_to(root) and path.is_file():
                return path
        raise UserError(f"{self.file} needs {name!r}, which is not in its directory or a subdirectory.")

    def get(self, name: str, directory: str = "") -> bytes:
        """Return the content of the file `name` in `directory`, and add that file to `fingerprint`."""
        path = self.find_path(name, directory)
        self.fingerprint[str(path.relative_to(self.file.parent.resolve()))] = get_file_fingerprint(path)
        return path.read_bytes()

    def read_texture(self, name: str, directory: str = "") -> Image.Image:
        """Open the image file `name` in `directory`, without decoding its pixels."""
        content = self.get(name, directory)
        try:
            return Image.open(io.BytesIO(content))
        except (OSError, Image.DecompressionBombError) as error:
            raise UserError(
                f"{self.file} needs {name} ({type(error).__name__}). {TEXTURE_SIZE_HINT} "
                "Save it as a PNG or JPEG of that size, for example with ImageMagick."
            ) from error


@contextmanager
def report_parse_errors(file: Path, description: str) -> Iterator[None]:
    """Convert any exception from parsing `file` to a UserError. `description` names the expected content."""
    require(file.is_file(), f"{file} does not exist.")
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{file} cannot be read as {description}: {type(error).__name__}: {error}.") from error


def get_instances(scene: trimesh.Scene) -> list[tuple[Array, trimesh.Trimesh]]:
    """Return the triangles of each mesh instance in the frame of `scene`, with its untransformed mesh."""
    nodes = (scene.graph[node] for node in scene.graph.nodes_geometry)
    meshes = ((matrix, scene.geometry[name]) for matrix, name in nodes)
    return [
        (trimesh.transform_points(mesh.vertices, matrix)[mesh.faces], mesh)
        for matrix, mesh in meshes
        if isinstance(mesh, trimesh.Trimesh) and len(mesh.faces)
    ]


def get_corner_colors(mesh: trimesh.Trimesh) -> Array | None:
    """Return the vertex or face colors as [faces, 3 corners, 3] from 0 to 1, or None if `mesh` has neither."""
    visual: Any = mesh.visual
    if visual.kind == "face":
        return np.broadcast_to(visual.face_colors[:, None, :3] / 255, (len(mesh.faces), 3, 3))
    if visual.kind == "vertex":
        return visual.vertex_colors[mesh.faces, :3] / 255
    # If the mesh has a material, trimesh stores vertex colors on the visual for glTF and on the mesh for OBJ.
    colors = mesh.vertex_attributes.get("color")
    if isinstance(visual, TextureVisuals):
        colors = visual.vertex_attributes.get("color", colors)
    return None if colors is None else trimesh.visual.color.to_rgba(colors)[mesh.faces, :3] / 255


def create_untextured_material(mesh: trimesh.Trimesh, default_color: Array | float = DEFAULT_GRAY) -> Material:
    """Return a material with the vertex or face colors of `mesh`, or with `default_color` if it has neither."""
    colors = get_corner_colors(mesh)
    return Material(np.full((len(mesh.faces), 3, 3), default_color) if colors is None else colors)


def get_corner_uvs(mesh: trimesh.Trimesh, file: Path, material_name: str) -> Array:
    """Return the UVs of `mesh` as [faces, 3 corners, 2]. `file` and `material_name` are for the error message."""
    uvs = mesh.visual.uv if isinstance(mesh.visual, TextureVisuals) else None
    require(
        uvs is not None and len(uvs) == len(mesh.vertices),
        f"{file}: material {material_name!r} has a texture, but its faces have no texture coordinates. "
        "Export the mesh again with UV coordinates, for example from Blender.",
    )
    return np.asarray(uvs, float)[mesh.faces]


def decode_texture(texture: Image.Image, file: Path, has_alpha: bool = False) -> Image.Image:
    """Decode `texture` of the mesh `file` to 8-bit RGB, or to RGBA if `has_alpha` is true."""
    try:
        if texture.mode.startswith("I;16"):
            # `convert` clips 16-bit values at 255.
            texture = Image.fromarray((np.asarray(texture) >> 8).astype(np.uint8))
        return texture.convert("RGBA" if has_alpha else "RGB")
    except OSError as error:
        raise UserError(f"A texture of {file} cannot be read: {error}.") from error
