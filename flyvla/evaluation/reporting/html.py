"""Jinja setup for self-contained HTML pages. Autoescaping keeps user text from being parsed as markup."""

import base64
from collections.abc import Callable, Iterable
from typing import Any

import jinja2
from PIL import Image

from flyvla.evaluation.reporting.sprite_sheet import encode_webp
from flyvla.geometry import Array


def render_page(template_name: str, filters: Iterable[Callable[..., Any]] = (), **variables: Any) -> str:
    """Render the template `template_name` with `variables`. Each of `filters` is registered under its function name."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        trim_blocks=True,
        # Otherwise, a renamed attribute would silently render as an empty string.
        undefined=jinja2.StrictUndefined,
    )
    for function in (format_svg_points, encode_data_uri, encode_pixels_uri, *filters):
        environment.filters[function.__name__] = function
    return environment.get_template(template_name).render(**variables)


def format_svg_points(path: Array) -> str:
    """Return the first two columns of `path` as the `points` attribute of an SVG polyline."""
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in path[:, :2])


def encode_data_uri(content: bytes, image_format: str) -> str:
    """Return a data URI for `content`, an image that is encoded in `image_format`."""
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def encode_pixels_uri(pixels: Array) -> str:
    """Return a WebP data URI for the RGB array `pixels`."""
    return encode_data_uri(encode_webp(Image.fromarray(pixels)), "webp")
