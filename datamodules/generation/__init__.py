"""Episode generation (OpenFlyV2 section 4.2), in the built-in city or in a user's world."""
