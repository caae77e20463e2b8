"""The OBJ reader. It adds multiple material libraries and texture options to trimesh."""

import io
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from trimesh.exchange.obj import parse_mtl
from trimesh.visual import TextureVisuals

from flyvla.errors import require
from flyvla.geometry import Array
from flyvla.worlds.assets import (
    AssetResolver,
    Primitive,
    create_untextured_material,
    decode_texture,
    get_corner_uvs,
    get_instances,
)
from flyvla.worlds.rendering.textures import Material

BLENDER_HINT = "Import the file in Blender and export it as GLB."
# The names that exporters write after `usemtl` for faces that have no material.
PLACEHOLDER_NAMES = {"", "(null)", "None", "default"}
TEXTURE_OPTION = re.compile(
    r"-(s|o|t|mm|bm|boost|texres|blendu|blendv|cc|clamp|imfchan|type)((?: (?:[-+.\deE]+|on|off|[rgbmlz])(?= ))+) "
)


@dataclass(frozen=True)
class MtlDefinition:
    """A `newmtl` block of a material library."""

    diffuse: Array  # RGB, from 0 to 1
    texture_statement: str  # the arguments of map_Kd, or ""
    directory: str  # of its library, relative to the OBJ file


def read_obj(file: Path, resolver: AssetResolver) -> list[Primitive]:
    """Return the primitives of the OBJ `file`, and read its material libraries and textures with `resolver`."""
    text = _decode_statements(file.read_bytes())
    relative_face = re.search(r"^f .*-\d", text, re.MULTILINE)
    require(
        not relative_face or text.find("\nv ", relative_face.end()) < 0,
        f"{file} has vertices after a face with negative indices, which trimesh would misread. {BLENDER_HINT}",
    )
    libraries = [name for line in _find_arguments("mtllib", text) for name in re.split(r"(?i)(?<=\.mtl) ", line)]
    definitions = {
        name: definition for library in libraries for name, definition in _read_library(library, resolver).items()
    }
    text = _escape_invalid_bytes(text)
    used_names = set(_find_arguments("usemtl", text))
    for name in sorted(used_names - definitions.keys() - PLACEHOLDER_NAMES):
        require(not libraries, f"{file} uses material {name!r}, which is not defined in {', '.join(libraries)}.")

    # A library that contains only the names makes trimesh group the faces by material and label each group.
    names_library = "".join(f"newmtl {name}\n" for name in definitions)
    stream = io.StringIO(f"mtllib names\n{text}")
    scene = trimesh.load_scene(stream, "obj", resolver={"names": names_library}, process=False)
    primitives = []
    for triangles, mesh in get_instances(scene):
        visual: Any = mesh.visual
        name = visual.material.name if isinstance(visual, TextureVisuals) else ""
        if name in used_names & definitions.keys():
            material = _create_material(mesh, name, definitions[name], resolver)
        else:
            material = create_untextured_material(mesh)
            has_colors = visual.kind == "vertex" or "color" in mesh.vertex_attributes
            require(
                used_names or not definitions or has_colors,
                f"{file} has no usemtl statement, so its material {next(iter(definitions), '')!r} is unused. "
                "Add `usemtl NAME` before the faces, or remove the mtllib statement.",
            )
        primitives.append(Primitive(triangles, material))
    return primitives


def _decode_statements(content: bytes) -> str:
    """Return one statement per line with single spaces and no comment lines."""
    # The format declares no encoding. Escaped bytes keep material names distinct and equal across files.
    text = content.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n").replace("\\\n", " ")
    lines = (" ".join(line.split()) for line in text.splitlines())
    return "\n".join(line for line in lines if not line.startswith("#"))


def _escape_invalid_bytes(text: str) -> str:
    """Escape the surrogates in `text`, because trimesh encodes material and object names as UTF-8."""
    return text.encode("utf-8", "backslashreplace").decode()


def _find_arguments(keyword: str, text: str) -> list[str]:
    return re.findall(rf"^{keyword} (.*)", text, re.MULTILINE)


def _read_library(name: str, resolver: AssetResolver) -> dict[str, MtlDefinition]:
    # Under another keyword, trimesh returns the arguments of map_Kd instead of opening them as a file name.
    text = re.sub(r"(?im)^map_kd ", "texture_statement ", _decode_statements(resolver.get(name)))
    directory = posixpath.dirname(name.replace("\\", "/"))
    return {
        _escape_invalid_bytes(material_name): MtlDefinition(
            diffuse=np.broadcast_to(fields.get("diffuse", 0.4), 3),
            texture_statement=" ".join(fields.get("texture_statement", [])),
            directory=directory,
        )
        for material_name, fields in parse_mtl(text).items()
    }


def _create_material(mesh: trimesh.Trimesh, name: str, definition: MtlDefinition, resolver: AssetResolver) -> Material:
    if not definition.texture_statement:
        return create_untextured_material(mesh, definition.diffuse.clip(0, 1))
    options = {}
    file_name = definition.texture_statement
    while match := TEXTURE_OPTION.match(file_name):
        options[match[1]] = match[2].split()
        file_name = file_name[match.end() :]
    scale = np.array([*options.get("s", []), 1, 1][:2], float)
    offset = np.array([*options.get("o", []), 0, 0][:2], float)
    uvs = get_corner_uvs(mesh, resolver.file, name) * scale + offset
    require(
        options.get("clamp") != ["on"] or np.abs(uvs - 0.5).max() <= 0.5,
        f"{resolver.file}: material {name!r} has `-clamp on` and texture coordinates outside 0 to 1, "
        "and only repeating textures are supported. Bake the texture in Blender.",
    )
    texture = decode_texture(resolver.read_texture(file_name, definition.directory), resolver.file)
    # Exporters write a gray Kd beside every texture, and viewers ignore it.
    return Material(np.ones((len(mesh.faces), 3, 3)), texture, uvs)
