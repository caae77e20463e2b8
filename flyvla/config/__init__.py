"""Recipe handling: YAML loading, overrides, typed schemas and the component registries."""
