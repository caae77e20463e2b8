"""Vision-language backbones. `base` defines the interface of all families, and `loading` creates them."""
