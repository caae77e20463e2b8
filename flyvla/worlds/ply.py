"""The PLY reader. Unlike trimesh, it selects a texture per face, and keeps vertex colors if the UVs are unused."""

import itertools
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from trimesh.exchange.ply import load_ply

from flyvla.errors import require
from flyvla.geometry import Array
from flyvla.worlds.assets import AssetResolver, Primitive, create_untextured_material, decode_texture
from flyvla.worlds.rendering.textures import Material

MESHLAB_HINT = "Export the mesh as OBJ from MeshLab."


def read_ply_header(file: Path) -> bytes:
    """Return the header of `file`, between the `ply` magic number and `end_header`."""
    with file.open("rb") as stream:
        require(stream.read(3).lower() == b"ply", f"{file} cannot be read as a PLY file: it has no PLY header.")
        lines = list(itertools.takewhile(lambda line: line.strip() != b"end_header", stream))
    return b"".join(lines)


def load_ply_fields(file: Path) -> dict[str, Any]:
    """Return trimesh's mesh arguments for `file`, in the stored vertex order, and the raw elements as `elements`."""
    with file.open("rb") as stream:
        fields = load_ply(stream, fix_texture=False, skip_materials=True)
    elements = fields.pop("metadata")["_ply_raw"]
    for name, element in elements.items():
        # trimesh checks the length of a binary file, but not of an ASCII one.
        if element["length"] and isinstance(columns := element.get("data", {}), dict):
            row_count = min(map(len, columns.values()), default=0)
            require(
                row_count == element["length"],
                f"{file} is truncated: element {name} has {row_count:,} of {element['length']:,} rows.",
            )
    return fields | {"elements": elements}


def read_ply(file: Path, resolver: AssetResolver) -> list[Primitive]:
    """Return one primitive per texture of the PLY mesh `file`, and read the textures with `resolver`."""
    texture_names = re.findall(rb"(?im)^comment\s+TextureFile\s+(.*\S)", read_ply_header(file))
    fields = load_ply_fields(file)
    if fields.get("faces") is None:
        return []
    if not texture_names:
        arguments: dict[str, Any] = {
            key: fields.get(key) for key in ("vertices", "faces", "vertex_colors", "face_colors")
        }
        mesh = trimesh.Trimesh(**arguments, process=False)
        return [Primitive(mesh.triangles, create_untextured_material(mesh))]

    polygons = fields["faces"]
    face_element = fields["elements"]["face"]
    require(
        len(polygons) == face_element["length"], f"{file} has a texture and polygons of mixed sizes. {MESHLAB_HINT}"
    )
    if "texcoord" in face_element["properties"]:
        uvs = _get_property(face_element, "texcoord").reshape(polygons.size, 2)
    else:
        require("visual" in fields, f"{file} has a TextureFile but no texture coordinates. {MESHLAB_HINT}")
        uvs = fields["visual"].uv[polygons.ravel()]
    if "texnumber" in face_element["properties"]:
        texture_indices = _get_property(face_element, "texnumber").ravel()
    else:
        require(len(texture_names) == 1, f"{file} has several TextureFile comments but no texnumber. {MESHLAB_HINT}")
        texture_indices = np.zeros(len(polygons), int)

    positions = fields["vertices"][polygons.ravel()]
    polygon_corners = np.arange(polygons.size).reshape(polygons.shape)
    primitives = []
    for index in np.unique(texture_indices).tolist():
        require(
            0 <= index < len(texture_names), f"{file} has texnumber {index} and no TextureFile for it. {MESHLAB_HINT}"
        )
        corners = trimesh.geometry.triangulate_quads(polygon_corners[texture_indices == index])
        texture = decode_texture(resolver.read_texture(os.fsdecode(texture_names[index])), file)
        material = Material(corner_colors=np.ones((len(corners), 3, 3)), texture=texture, uvs=uvs[corners])
        primitives.append(Primitive(positions[corners], material))
    return primitives


def _get_property(element: dict[str, Any], name: str) -> Array:
    values = element["data"][name]
    # In a binary file, a list property is a record of its length and its items.
    return values["f1"] if values.dtype.names else values
