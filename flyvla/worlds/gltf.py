"""The glTF reader. It adds quantization and texture transforms to trimesh, and reports data that trimesh drops."""

import io
import json
import struct
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from PIL import Image
from trimesh.exchange.gltf.extensions import register_handler
from trimesh.visual import TextureVisuals

from flyvla.errors import require
from flyvla.geometry import Array
from flyvla.worlds.assets import (
    TEXTURE_SIZE_HINT,
    AssetResolver,
    Primitive,
    create_untextured_material,
    decode_texture,
    get_corner_uvs,
    get_instances,
)
from flyvla.worlds.rendering.textures import Material

Json = dict[str, Any]

# The magic number, version and total length, then the length and type of the JSON chunk.
GLB_HEADER = struct.Struct("<4sIII4s")
# Added to each primitive, since trimesh exposes raw accessors only to extension handlers.
ATTRIBUTE_EXTENSION = "FLYVLA_attributes"
# The largest value of each integer `componentType`.
COMPONENT_MAXIMA = {5120: 127, 5121: 255, 5122: 32767, 5123: 65535}
TRIANGLE_FAN_MODE = 6
WRAP_REPEAT = 10497
UV_TOLERANCE = 0.01

DRACO_EXTENSION = "KHR_draco_mesh_compression"
ADDED_EXTENSIONS = ("KHR_mesh_quantization", "KHR_texture_transform", "EXT_texture_avif")
SUPPORTED_PREFIXES = (*ADDED_EXTENSIONS, DRACO_EXTENSION, "EXT_texture_webp", "KHR_materials_", "KHR_lights_")
BLENDER_HINT = "Import the file in Blender and export it again."
MESHOPT_HINT = "Decompress it with `gltfpack -noq -i IN.glb -o OUT.glb`."
EXTENSION_HINTS = {
    "EXT_meshopt_compression": MESHOPT_HINT,
    "KHR_meshopt_compression": MESHOPT_HINT,
    "KHR_texture_basisu": "Convert its textures with `gltf-transform ktxdecompress IN.glb OUT.glb`.",
}


def read_gltf(file: Path, resolver: AssetResolver) -> list[Primitive]:
    """Return the primitives of the .gltf or .glb `file`, and read the files that it references with `resolver`."""
    is_binary = file.suffix.lower() == ".glb"
    header, binary_chunks = _split_glb(file.read_bytes()) if is_binary else (json.loads(file.read_bytes()), b"")
    _require_supported(header, file)
    if extensions := sorted(set(ADDED_EXTENSIONS).intersection(header.get("extensionsUsed", []))):
        # Frames that trimesh alone produced for such a file are wrong, so they must not match the cache key.
        resolver.fingerprint["extensions"] = extensions

    materials = header.get("materials", [])
    # trimesh keeps a material's name but not its index.
    indexed_materials = [material | {"name": str(index)} for index, material in enumerate(materials)]
    for primitive in _list_primitives(header):
        primitive.setdefault("extensions", {})[ATTRIBUTE_EXTENSION] = _get_attribute_accessors(primitive, header, file)
    content = json.dumps(header | {"materials": indexed_materials}).encode()
    stream = io.BytesIO(_join_glb(content, binary_chunks) if is_binary else content)
    scene = trimesh.load_scene(stream, file.suffix.lower()[1:], resolver=resolver, process=False)

    primitives = []
    textures: dict[int, Image.Image] = {}
    for triangles, mesh in get_instances(scene):
        # trimesh substitutes zeros for positions that it fails to decompress.
        require(
            DRACO_EXTENSION not in header.get("extensionsUsed", []) or mesh.vertices.any(),
            f"{file} has {DRACO_EXTENSION} data that DracoPy cannot decode. {BLENDER_HINT}",
        )
        primitives.append(Primitive(triangles, _create_material(mesh, header, textures, resolver)))
    return primitives


def _split_glb(content: bytes) -> tuple[Json, bytes]:
    magic, version, _, json_length, _ = GLB_HEADER.unpack_from(content)
    if (magic, version) != (b"glTF", 2):
        raise ValueError("the header is not that of GLB version 2")
    json_end = GLB_HEADER.size + json_length
    return json.loads(content[GLB_HEADER.size : json_end]), content[json_end:]


def _join_glb(json_chunk: bytes, binary_chunks: bytes) -> bytes:
    total_length = GLB_HEADER.size + len(json_chunk) + len(binary_chunks)
    return GLB_HEADER.pack(b"glTF", 2, total_length, len(json_chunk), b"JSON") + json_chunk + binary_chunks


def _list_primitives(header: Json) -> list[Json]:
    return [primitive for mesh in header.get("meshes", []) for primitive in mesh["primitives"]]


def _require_supported(header: Json, file: Path) -> None:
    for name in header.get("extensionsRequired", []):
        require(
            name.startswith(SUPPORTED_PREFIXES),
            f"{file} requires the glTF extension {name}, which is not supported. "
            f"{EXTENSION_HINTS.get(name, BLENDER_HINT)}",
        )
    primitives = _list_primitives(header)
    features = {
        "EXT_mesh_gpu_instancing": "EXT_mesh_gpu_instancing" in header.get("extensionsUsed", []),
        "triangle fans": any(primitive.get("mode") == TRIANGLE_FAN_MODE for primitive in primitives),
        "sparse accessors": any(
            "sparse" in header["accessors"][index]
            for primitive in primitives
            for index in primitive["attributes"].values()
        ),
    }
    for feature, is_used in features.items():
        require(not is_used, f"{file} uses {feature}, which trimesh would ignore. {BLENDER_HINT}")


def _get_texture_info(material: Json) -> Json:
    """Return the base color's `textureInfo` merged with its KHR_texture_transform, or {} if there is none."""
    glossy = material.get("extensions", {}).get("KHR_materials_pbrSpecularGlossiness", {})
    texture_info = glossy.get("diffuseTexture") or material.get("pbrMetallicRoughness", {}).get("baseColorTexture", {})
    return texture_info | texture_info.get("extensions", {}).get("KHR_texture_transform", {})


def _get_attribute_accessors(primitive: Json, header: Json, file: Path) -> Json:
    """Map each attribute that is rendered to its accessor's index and, if it is normalized, its divisor."""
    texture_info = _get_texture_info(header["materials"][primitive["material"]]) if "material" in primitive else {}
    sources = {
        "POSITION": "POSITION",
        "COLOR_0": "COLOR_0",
        "TEXCOORD_0": f"TEXCOORD_{texture_info.get('texCoord', 0)}",
    }
    require(
        not texture_info or sources["TEXCOORD_0"] in primitive["attributes"],
        f"{file} has a textured primitive without {sources['TEXCOORD_0']}. {BLENDER_HINT}",
    )
    attributes = {}
    for name, source in sources.items():
        if (index := primitive["attributes"].get(source)) is not None:
            accessor = header["accessors"][index]
            divisor = COMPONENT_MAXIMA.get(accessor["componentType"]) if accessor.get("normalized") else None
            attributes[name] = [index, divisor]
    return attributes


@register_handler(ATTRIBUTE_EXTENSION, scope="primitive_preprocess")
def _dequantize_attributes(context: Any) -> None:
    """Append float copies of the accessors, which other primitives may share. This runs after Draco's handler."""
    accessors = context["accessors"]
    for name, (index, divisor) in context["data"].items():
        values = accessors[index].astype(float)
        context["primitive"]["attributes"][name] = len(accessors)
        accessors.append(np.maximum(values / divisor, -1) if divisor else values)


@register_handler("EXT_texture_avif", scope="texture_source")
def _get_avif_source(context: Any) -> int:
    return context["data"]["source"]


def _create_material(
    mesh: trimesh.Trimesh, header: Json, textures: dict[int, Image.Image], resolver: AssetResolver
) -> Material:
    """Return the material of `mesh`. `textures` caches the decoded texture of each material index."""
    material: Any = mesh.visual.material if isinstance(mesh.visual, TextureVisuals) else None
    if not material:
        return create_untextured_material(mesh)
    file = resolver.file
    index = int(material.name)
    colors = create_untextured_material(mesh, 1.0).corner_colors
    if material.baseColorFactor is not None:
        colors = colors * (material.baseColorFactor[:3] / 255)
    if not (texture_info := _get_texture_info(header["materials"][index])):
        return Material(colors)

    name = header["materials"][index].get("name", str(index))
    texture = header["textures"][texture_info["index"]]
    if material.baseColorTexture is None and "source" in texture:
        # trimesh hides the cause. For an external file, reading it again raises the specific error.
        uri = header["images"][texture["source"]].get("uri", "data:")
        if not uri.startswith("data:"):
            resolver.read_texture(uri)
    require(
        material.baseColorTexture is not None,
        f"{file}: the texture of material {name!r} is too large, damaged, or not PNG, JPEG, WebP or AVIF. "
        f"{TEXTURE_SIZE_HINT} Resize or replace it in Blender and export the file again.",
    )
    if index not in textures:
        textures[index] = decode_texture(material.baseColorTexture, file, material.alphaMode in ("MASK", "BLEND"))

    uvs = _transform_uvs(get_corner_uvs(mesh, file, name), texture_info)
    sampler = header["samplers"][texture["sampler"]] if "sampler" in texture else {}
    for axis, key in enumerate(("wrapS", "wrapT")):
        require(
            sampler.get(key, WRAP_REPEAT) == WRAP_REPEAT or np.abs(uvs[..., axis] - 0.5).max() <= 0.5 + UV_TOLERANCE,
            f"{file}: material {name!r} clamps or mirrors texture coordinates outside 0 to 1 ({key} is "
            f"{sampler.get(key)}), and only REPEAT is supported. Bake the texture in Blender.",
        )
    return Material(colors, textures[index], uvs)


def _transform_uvs(uvs: Array, transform: Json) -> Array:
    """Apply KHR_texture_transform, which is defined with v pointing down, to `uvs` with v pointing up."""
    angle = transform.get("rotation", 0.0)
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    scaled = _flip_v(uvs) * transform.get("scale", 1.0)
    return _flip_v(scaled @ rotation.T + transform.get("offset", 0.0))


def _flip_v(uvs: Array) -> Array:
    return uvs * (1, -1) + (0, 1)
