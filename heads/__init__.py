"""The built-in heads: modules on a `[batch, tokens, width]` tensor. `flyvla.head` defines their interface."""

BUILT_IN = {
    "dual": "flyvla.heads.dual:DualHead",
    "flow": "flyvla.heads.flow:FlowHead",
    "grounding": "flyvla.heads.grounding:GroundingHead",
    "language": "flyvla.heads.language:LanguageHead",
    "waypoint": "flyvla.heads.waypoint:WaypointHead",
}
