"""CPU ray casting of triangle meshes with Warp."""
