"""Every file contains a 20 by 10 rectangle that is red to the west and blue to the east."""

import base64
import io
import json
import os
import struct

import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from flyvla.episode import Camera
from flyvla.errors import UserError
from flyvla.worlds.mesh_file import MeshFileConfig, MeshFileWorld

RED = (255, 0, 0)
BLUE = (0, 0, 255)
POSITIONS = np.array([[0, 0, 0], [20, 0, 0], [20, 10, 0], [0, 10, 0]], np.float32)
UVS = np.array([[0, 1], [1, 1], [1, 0], [0, 0]], np.float32)
COMPONENT_TYPES = {"int16": 5122, "uint16": 5123, "float32": 5126}
OBJ_VERTICES = "v 0 0 0\nv 10 0 0\nv 10 10 0\nv 0 10 0\nv 20 0 0\nv 20 10 0\nvt 0 0\nvt 1 0\nvt 1 1\nvt 0 1\n"
WEST_FACE = "f 1/1 2/2 3/3 4/4\n"
EAST_FACE = "f 2/1 5/2 6/3 3/4\n"
OBJ = f"mtllib a.mtl\n{OBJ_VERTICES}usemtl west\n{WEST_FACE}usemtl east\n{EAST_FACE}"
ASCII_BOX = trimesh.creation.box().export(file_type="ply", encoding="ascii")
MTL = "newmtl west\nmap_Kd red.png\nnewmtl east\nmap_Kd blue.png\n"


def load_world(file):
    return MeshFileWorld(MeshFileConfig(str(file), up="z", sun=None))


def render_row(world):
    camera = Camera(fov=np.pi / 2, pitch=-np.pi / 2, width=8, height=4)
    return world.render(np.array([[10, 5, 10, np.pi / 2]]), camera).colour[0, 1]


def assert_red_then_blue(file):
    world = load_world(file)
    np.testing.assert_allclose(world.bounds, [[0, 0, 0], [20, 10, 0]], atol=0.01)
    np.testing.assert_allclose(render_row(world)[[0, 2, 5, 7]], [RED, RED, BLUE, BLUE], atol=25)


def create_texture():
    return Image.fromarray(np.array([[RED, BLUE]], np.uint8).repeat(32, 0).repeat(16, 1))


def encode_texture(image_format="PNG"):
    create_texture().save(stream := io.BytesIO(), image_format)
    return stream.getvalue()


def write_gltf(file, positions=POSITIONS, uvs=UVS, image=None, texture_info=None, uv_set=0, **header_fields):
    """Integer `positions` and `uvs` are declared as normalized."""
    arrays = [positions, uvs, np.array([[0], [1], [2], [0], [2], [3]], np.uint16)]
    chunks = [*(array.tobytes() for array in arrays), image or encode_texture()]
    content = b"".join(chunks)
    offsets = np.cumsum([0, *map(len, chunks)]).tolist()
    attributes = {"POSITION": 0, f"TEXCOORD_{uv_set}": 1}
    header = {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": [{"attributes": attributes, "indices": 2, "material": 0}]}],
        "materials": [{"pbrMetallicRoughness": {"baseColorTexture": {"index": 0} | (texture_info or {})}}],
        "textures": [{"source": 0}],
        "images": [{"bufferView": 3}],
        "buffers": [{"byteLength": len(content)}],
        "bufferViews": [
            {"buffer": 0, "byteOffset": offset, "byteLength": len(chunk)}
            for offset, chunk in zip(offsets, chunks, strict=False)
        ],
        "accessors": [
            {
                "bufferView": index,
                "componentType": COMPONENT_TYPES[array.dtype.name],
                "count": len(array),
                "type": ["SCALAR", "VEC2", "VEC3"][array.shape[1] - 1],
                "normalized": index < 2 and array.dtype.kind != "f",
            }
            for index, array in enumerate(arrays)
        ],
    } | header_fields
    if file.suffix == ".gltf":
        header["buffers"][0]["uri"] = "data:application/octet-stream;base64," + base64.b64encode(content).decode()
        file.write_text(json.dumps(header))
        return file
    text = json.dumps(header).encode()
    body = struct.pack("<I4s", len(text), b"JSON") + text + struct.pack("<I4s", len(content), b"BIN\0") + content
    file.write_bytes(struct.pack("<4sII", b"glTF", 2, 12 + len(body)) + body)
    return file


def write_files(directory, files):
    """Write `files` beside red.png and blue.png, and return the path of the first."""
    for name, color in {"red.png": RED, "blue.png": BLUE}.items():
        Image.new("RGB", (4, 4), color).save(directory / name)
    for name, content in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory / next(iter(files))


def create_ply(encoding, texture_names=("red.png", "blue.png")):
    vertices = np.array([[0, 0, 0], [10, 0, 0], [10, 10, 0], [0, 10, 0], [20, 0, 0], [20, 10, 0]], "<f4")
    faces = [
        [4, *corners, 8, 0, 0, 1, 0, 1, 1, 0, 1, index] for index, corners in enumerate([(0, 1, 2, 3), (1, 4, 5, 2)])
    ]
    header = (
        f"ply\nformat {encoding} 1.0\n"
        + "".join(f"comment TextureFile {name}\n" for name in texture_names)
        + "element vertex 6\nproperty float x\nproperty float y\nproperty float z\nelement face 2\n"
        "property list uchar int vertex_indices\nproperty list uchar float texcoord\n"
        "property int texnumber\nend_header\n"
    )
    if encoding == "ascii":
        return header + "".join(" ".join(map(str, row)) + "\n" for row in [*vertices.tolist(), *faces])
    return header.encode() + vertices.tobytes() + b"".join(struct.pack("<B4iB8fi", *face) for face in faces)


@pytest.mark.parametrize("name", ["a.glb", "a.gltf"])
def test_quantized_gltf_attributes_are_dequantized(tmp_path, name):
    positions = np.round((POSITIONS - (10, 5, 0)) / 10 * 32767).astype(np.int16)
    nodes = [{"mesh": 0, "translation": [10, 5, 0], "scale": [10, 10, 10]}]
    uvs = (UVS * 65535).astype(np.uint16)
    assert_red_then_blue(write_gltf(tmp_path / name, positions, uvs, nodes=nodes))


@settings(max_examples=10, deadline=None, derandomize=True)
@given(angle=st.floats(-3, 3), scale=st.tuples(*[st.floats(0.5, 16)] * 2), offset=st.tuples(*[st.floats(-2, 2)] * 2))
def test_texture_transform_is_applied(tmp_path_factory, angle, scale, offset):
    # As in the extension's example, rotation is counterclockwise with v down: (1, 0) goes to (cos, -sin).
    rotated = (UVS - offset) @ (1, 1j) * np.exp(1j * angle)
    stored = (np.column_stack([rotated.real, rotated.imag]) / scale).astype(np.float32)
    info = {"extensions": {"KHR_texture_transform": {"rotation": angle, "scale": scale, "offset": offset}}}
    assert_red_then_blue(write_gltf(tmp_path_factory.mktemp("gltf") / "a.glb", uvs=stored, texture_info=info))


def test_uv_set_of_material_is_used(tmp_path):
    assert_red_then_blue(write_gltf(tmp_path / "a.glb", texture_info={"texCoord": 1}, uv_set=1))


def test_avif_texture_is_read(tmp_path):
    textures = [{"extensions": {"EXT_texture_avif": {"source": 0}}}]
    assert_red_then_blue(write_gltf(tmp_path / "a.glb", image=encode_texture("AVIF"), textures=textures))


def test_draco_is_decoded_and_damaged_draco_is_rejected(tmp_path):
    visual = trimesh.visual.TextureVisuals(uv=UVS, material=trimesh.visual.material.PBRMaterial())
    visual.material.baseColorTexture = create_texture()
    mesh = trimesh.Trimesh(POSITIONS, [[0, 1, 2], [0, 2, 3]], visual=visual, process=False)
    content = trimesh.exchange.gltf.export_glb(mesh, extension_draco=True)
    assert_red_then_blue(write_files(tmp_path, {"a.glb": content}))
    with pytest.raises(UserError, match="KHR_draco_mesh_compression data"):
        load_world(write_files(tmp_path, {"a.glb": content.replace(b"DRACO", b"OCARD")}))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"extensionsRequired": ["EXT_meshopt_compression"]}, "EXT_meshopt_compression.*gltfpack"),
        ({"extensionsRequired": ["KHR_texture_basisu"]}, "KHR_texture_basisu.*ktxdecompress"),
        ({"extensionsUsed": ["EXT_mesh_gpu_instancing"]}, "EXT_mesh_gpu_instancing.*Blender"),
        ({"meshes": [{"primitives": [{"attributes": {"POSITION": 0}, "mode": 6}]}]}, "triangle fans.*Blender"),
        ({"image": b"not an image"}, "texture of material '0'"),
        ({"images": [{"uri": "missing.png"}]}, "needs 'missing.png'"),
        ({"uv_set": 1}, "without TEXCOORD_0"),
        ({"uvs": 2 * UVS, "samplers": [{"wrapS": 33648}], "textures": [{"source": 0, "sampler": 0}]}, "wrapS is 33648"),
    ],
)
def test_unsupported_gltf_feature_is_reported(tmp_path, arguments, message):
    with pytest.raises(UserError, match=message):
        load_world(write_gltf(tmp_path / "a.glb", **arguments))


def test_oversized_embedded_texture_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(UserError, match=r"too large.*8192.*Blender"):
        load_world(write_gltf(tmp_path / "a.glb"))


def rename_materials(text, encoding):
    return text.replace("west", "材质一").replace("east", "材质二").encode(encoding)


TWO_LIBRARIES = {"a.mtl": "newmtl west\nmap_Kd red.png\n", "b.mtl": "newmtl east\nmap_Kd blue.png\n"}
COLORED_VERTICES = "".join(
    f"v {x} {y} 0 {'1 0 0' if left == 0 else '0 0 1'}\n"
    for left in (0, 10)
    for x, y in [(left, 0), (left + 10, 0), (left + 10, 10), (left, 10)]
)
READABLE_FILES = {
    "two mtllib lines": {"a.obj": f"mtllib b.mtl\n{OBJ}", **TWO_LIBRARIES},
    "two libraries on a line": {"a.obj": OBJ.replace("a.mtl", "a.mtl b.mtl"), **TWO_LIBRARIES},
    "latin-1 comment": {"a.obj": f"# Gelände\n{OBJ}".encode("latin-1"), "a.mtl": MTL},
    "gbk names": {"a.obj": rename_materials("# comment\n" * 200 + OBJ, "gbk"), "a.mtl": rename_materials(MTL, "gbk")},
    "bom, tabs and crlf": {"a.obj": "\ufeff" + OBJ.replace(" ", "\t").replace("\n", "\r\n  "), "a.mtl": "\ufeff" + MTL},
    "mtllib in a comment": {"a.obj": f"# mtllib old.mtl\n{OBJ}", "a.mtl": MTL},
    "degenerate face": {"a.obj": f"{OBJ}usemtl dot\nf 1/1 1/1 1/1\n", "a.mtl": f"{MTL}newmtl dot\nKd 0 0 0\n"},
    "texture options": {
        "a.obj": OBJ,
        "a.mtl": "newmtl west\nmap_Kd -s 0.5 1 1 two colors.png\n"
        "newmtl east\nmap_Kd -bm 1.0 -s 0.5 1 -o 0.5 0 0 -clamp on two colors.png\n",
        "two colors.png": encode_texture(),
    },
    "library in a subdirectory": {
        "a.obj": OBJ.replace("a.mtl", "materials\\a.mtl"),
        "materials/a.mtl": "newmtl west\nmap_Kd -s 0.5 a.png\nnewmtl east\nmap_Kd C:\\scans\\blue.png\n",
        "materials/a.png": encode_texture(),
    },
    "vertex colors with a material": {
        "a.obj": f"mtllib a.mtl\n{COLORED_VERTICES}usemtl gray\nf 1 2 3 4\nf 5 6 7 8\n",
        "a.mtl": "newmtl gray\nKd 0.8 0.8 0.8\n",
    },
    "ascii ply with two textures": {"a.ply": create_ply("ascii")},
    "binary ply with two textures": {"a.ply": create_ply("binary_little_endian")},
}


@pytest.mark.parametrize("case", READABLE_FILES)
def test_obj_and_ply_materials_are_preserved(tmp_path, case):
    assert_red_then_blue(write_files(tmp_path, READABLE_FILES[case]))


def test_ply_vertex_colors_are_preserved_despite_unused_uvs(tmp_path):
    properties = [*(f"float {name}" for name in "xyzst"), *(f"uchar {name}" for name in ("red", "green", "blue"))]
    rows = [f"{x} {y} 0 0 0 255 0 0" for x, y, _ in POSITIONS]
    lines = ["ply", "format ascii 1.0", "element vertex 4", *(f"property {definition}" for definition in properties)]
    lines += ["element face 2", "property list uchar int vertex_indices", "end_header", *rows, "3 0 1 2", "3 0 2 3\n"]
    np.testing.assert_allclose(
        render_row(load_world(write_files(tmp_path, {"a.ply": "\n".join(lines)})))[2], RED, atol=1
    )


def test_16_bit_texture_is_scaled(tmp_path):
    file = write_files(tmp_path, {"a.obj": OBJ, "a.mtl": MTL})
    Image.fromarray(np.full((4, 4), 0x8000, np.uint16)).save(tmp_path / "red.png")
    np.testing.assert_allclose(render_row(load_world(file))[1], 128, atol=1)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.obj": f"mtllib a.mtl\n{OBJ_VERTICES}{WEST_FACE}", "a.mtl": MTL}, "material 'west' is unused"),
        ({"a.obj": OBJ, **TWO_LIBRARIES}, "material 'east', which is not defined in a.mtl"),
        ({"a.obj": OBJ.replace(EAST_FACE, "f 2 5 6 3\n"), "a.mtl": MTL}, "'east' has a texture, but"),
        ({"a.obj": f"{OBJ_VERTICES}f -3 -2 -1\nv 0 0 5\nf -3 -2 -1\n"}, "negative indices.*Blender"),
        ({"a.ply": create_ply("ascii", ["red.png"])}, "texnumber 1"),
        ({"a.ply": ASCII_BOX.strip().rsplit(b"\n", 2)[0]}, "truncated: element face has 10 of 12"),
    ],
)
def test_file_that_would_be_misread_is_rejected(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        load_world(write_files(tmp_path, files))


@pytest.mark.parametrize(
    ("name", "referenced_name"), [("a.obj", "red.png"), ("a.obj", "a.mtl"), ("a.ply", "red.png"), ("a.gltf", "red.png")]
)
def test_identity_covers_every_referenced_file(tmp_path, name, referenced_name):
    write_files(tmp_path, {"a.obj": OBJ, "a.mtl": MTL, "a.ply": create_ply("ascii")})
    write_gltf(tmp_path / "a.gltf", images=[{"uri": "red.png"}])
    before = repr(load_world(tmp_path / name).identity)
    assert repr(load_world(tmp_path / name).identity) == before
    os.utime(tmp_path / referenced_name, ns=(0, 0))
    assert repr(load_world(tmp_path / name).identity) != before
